"""`f4gemm dump`."""

import hashlib
import os
import struct
from pathlib import Path
from typing import Annotated, Any

import typer

from f4gemm._errors import ArgumentError, MissingDependencyError
from f4gemm.emulator import analysis
from f4gemm.emulator.architectures import ARCHITECTURES
from f4gemm.hsaco import catalog
from f4gemm.hsaco.disassembly import disassemble
from f4gemm.hsaco.manifest import BuiltObject
from f4gemm.hsaco.reader import CodeObject, KernelInfo, read_code_object, read_image
from f4gemm.plan.config import Config
from f4gemm.plan.experts import ExpertsProblem
from f4gemm.plan.gpu import Gpu
from f4gemm.plan.problems import GemmProblem
from f4gemm.tools import kernel_names, options, output

_SAMPLE_SHAPE = (8, 4096, 512)  # any will do that every tile can run


def command(
    name: Annotated[
        str, typer.Argument(help="A name from `f4gemm list`, a symbol, or any code object's path.")
    ],
    asm: Annotated[bool, typer.Option("--asm", help="Also disassemble AMD code.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show a kernel's registers, occupancy, main loop, hazards, arguments and machine code.

    Example: f4gemm dump 32x128 --asm
    """
    found = _describe(name, asm)
    if as_json:
        output.print_json(found)
        return
    kernels, listing = found.pop("kernels"), found.pop("instructions", [])
    output.print_fields(found)
    for kernel in kernels:
        arguments, modelled = kernel.pop("arguments"), kernel.pop("modelled", None)
        hazards = kernel.pop("hazards", None)
        output.say()
        output.print_fields(kernel)
        if modelled:
            _print_modelled(modelled)
        if hazards is not None:
            output.say("\n".join([f"\nhazards: {len(hazards) or 'none found'}", *hazards]))
        output.say()
        output.print_table(
            ("offset", "hex", "size", "name", "kind"),
            (
                (a["offset"], f"{a['offset']:#05x}", a["size"], a["name"], a["kind"])
                for a in arguments
            ),
        )
    if listing:
        output.say()
        output.say("\n".join(_listing_line(instruction) for instruction in listing))


def _describe(name: str, asm: bool) -> dict[str, Any]:
    ours = kernel_names.our_object(name)
    path: Path | None
    if os.path.exists(name):  # read as it is, so that an object we would refuse can be inspected
        path = Path(name).absolute()
        image = read_image(path)
    else:
        if ours is None:
            gpu, _, short = kernel_names.find(name)
            if not gpu.emulated:
                return _compiled_on_use(gpu, short, asm)
        obj = ours or catalog.resolve(name)
        image, path = obj.image(), obj.path
    code_object = read_code_object(image, repr(name))
    digest = hashlib.sha256(image).hexdigest()
    found: dict[str, Any] = {
        **_identity(ours, digest),
        "path": path,
        "sha256": digest,
        "target": code_object.target,
        "code_object_version": code_object.version,
        "code_bytes": len(code_object.text),
        "kernels": [_kernel(code_object, kernel, ours) for kernel in code_object.kernels],
    }
    return found | {"instructions": _instructions(code_object)} if asm else found


def _identity(ours: BuiltObject | None, digest: str) -> dict[str, Any]:
    if ours is not None:
        return {"name": ours.name, "source": "f4gemm"}
    for obj in catalog.known().values():
        if obj.sha256 == digest:
            notes = obj.family.notes or "any M, N in multiples of 32"
            return {"name": obj.name, "source": "aiter", "family": obj.family.name, "notes": notes}
    return {"name": None, "source": "unknown"}


def _kernel(
    code_object: CodeObject, kernel: KernelInfo, ours: BuiltObject | None
) -> dict[str, Any]:
    # Triton's metadata names no argument and omits the LDS that a launch asks for.
    names = {argument.offset: argument.name for argument in ours.arguments} if ours else {}
    return {
        "symbol": kernel.symbol,
        "entry": kernel.entry,
        "threads": kernel.max_block_size,
        "static_lds_bytes": kernel.descriptor.lds_bytes,
        **({"dynamic_lds_bytes": ours.lds_bytes} if ours else {}),
        "scratch_bytes": kernel.descriptor.scratch_bytes,
        "vector_registers": kernel.descriptor.vector_registers,
        "scalar_registers": kernel.descriptor.scalar_registers,
        "kernarg_bytes": kernel.kernarg_bytes,
        **_analysis(code_object, kernel, ours.lds_bytes if ours else 0),
        "arguments": [
            argument._replace(name=names.get(argument.offset, argument.name))._asdict()
            for argument in kernel.arguments
            if argument.name != "pad"
        ],
    }


def _analysis(code_object: CodeObject, kernel: KernelInfo, dynamic_lds: int) -> dict[str, Any]:
    if code_object.target not in ARCHITECTURES:
        return {}
    modelled = analysis.occupancy(code_object.target, kernel, dynamic_lds)._asdict()
    try:
        flow = analysis.Flow(code_object, kernel)
    except MissingDependencyError as error:
        output.note(f"the main loop and hazards are left out: {error}")
        return {"modelled": modelled}
    loop = analysis.main_loop(flow)
    return {
        "modelled": {**modelled, "main_loop": loop._asdict() if loop else None},
        "hazards": [str(hazard) for hazard in analysis.find_hazards(flow)],
    }


def _print_modelled(modelled: dict[str, Any]) -> None:
    fields = {
        "workgroups a CU holds": "{workgroups_per_cu}, limited by {limited_by}".format(**modelled)
    }
    if loop := modelled.get("main_loop"):
        mix, loads = loop["instructions"], loop["loads"]
        fields |= {
            "main loop": f"{sum(mix.values())} instructions from {loop['address']:06x}",
            "instruction mix": ", ".join(f"{count} {kind}" for kind, count in mix.items()),
            "loads": ", ".join(f"{count} x {size} B" for size, count in loads.items()),
            "always in flight": "{loads_in_flight} loads, {bytes_in_flight} B a wave".format(
                **loop
            ),
        }
    output.say("\nmodelled from the code, not measured:")
    output.print_fields(fields)


def _instructions(code_object: CodeObject) -> list[dict[str, Any]]:
    listing = []
    for instruction in disassemble(code_object):
        address, _, text, words = instruction
        entry: dict[str, Any] = {"address": address, "text": text, "words": words}
        if (target := analysis.branch_target(instruction)) is not None:
            entry["target"] = target
        listing.append(entry)
    return listing


def _listing_line(instruction: dict[str, Any]) -> str:
    target = f"  ; to {instruction['target']:06x}" if "target" in instruction else ""
    return f"{instruction['address']:06x}  {instruction['text']}{target}"


def _compiled_on_use(gpu: Gpu, name: str, asm: bool) -> dict[str, Any]:
    if asm:
        raise ArgumentError(
            f"--asm disassembles AMD code objects, and {name!r} is a {gpu.title} kernel; to see"
            " its SASS, profile `f4gemm launch` with NVIDIA's Nsight Compute"
        )
    family, _ = gpu.resolve(name)
    precision = family.precisions_of(name)[0]
    problem = (
        ExpertsProblem.dense(*_SAMPLE_SHAPE, experts=8, top_k=2, precision=precision)
        if "experts" in family.ops
        else GemmProblem.dense("quant_gemm", *_SAMPLE_SHAPE, precision)
    )
    kernels = [
        {
            "symbol": launch.kernel.symbol,
            "kernarg_bytes": launch.layout.size,
            "arguments": [
                {"name": field, "offset": at, "size": struct.calcsize(code), "kind": "by_value"}
                for field, at, code in launch.layout.fields
            ],
        }
        for launch in gpu.build(problem, Config(name), gpu.device).launches
    ]
    return {"name": name, "source": family.source, "target": gpu.arch, "kernels": kernels}
