"""Build the AMD objects and their manifest: `python -m f4gemm.gpus.cdna.source.build`.

Needs no GPU and no ROCm, but the `emulator` extra, which checks the machine code.
The same sources and Triton give the same bytes in any folder.
"""

import argparse
import dataclasses
import hashlib
import importlib
import json
import multiprocessing
import os
import re
import struct
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon._runtime import GluonASTSource
from triton.language import constexpr

from f4gemm._errors import Error, MissingDependencyError
from f4gemm._files import replacing
from f4gemm.emulator import analysis
from f4gemm.gpus.cdna.source.geometry import LANES
from f4gemm.gpus.cdna.source.recipes import LOADS_IN_FLIGHT, Recipe, recipes
from f4gemm.hsaco.manifest import BUILT, MANIFEST, BuiltObject, Parameter
from f4gemm.hsaco.reader import KernelInfo, read_code_object

TRITON_VERSION = "3.6.0"
INTRINSICS = Path(__file__).with_name("intrinsics.ll")
_CODES = {"*u8": "Q", "i64": "q", "i32": "i", "u32": "I", "u16": "H", "u8": "B", "fp32": "f"}
_ALIGNMENT = 16
_SIMD_REGISTERS = 512  # per lane


class BuildError(Error):
    """An object came out of the compiler without a property that its recipe demands."""


def build_files(names: Sequence[str] = ()) -> dict[str, bytes]:
    """The whole content of built/, by file name. `names` limits it to those objects."""
    if triton.__version__ != TRITON_VERSION:
        raise MissingDependencyError(
            f"the objects are built with Triton {TRITON_VERSION}, and this is "
            f"{triton.__version__}: pip install triton=={TRITON_VERSION}"
        )
    workers = min(len(os.sched_getaffinity(0)), 8)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        built = list(pool.map(_build_named, names or [each.name for each in recipes()]))
    objects = [dataclasses.asdict(obj) for obj, _ in built]
    manifest = {"triton": TRITON_VERSION, "sources": sources_digest(), "objects": objects}
    text = json.dumps(manifest, indent=1)
    text = re.sub(r"\[[^][{}]+\]", lambda row: json.dumps(json.loads(row[0])), text)  # one a line
    return {obj.file_name: image for obj, image in built} | {MANIFEST: f"{text}\n".encode()}


def sources_digest() -> str:
    """Of this folder's files, and of the constants that the kernels take from elsewhere."""
    digest = hashlib.sha256(INTRINSICS.read_bytes())
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py")):
        names = vars(importlib.import_module(f"f4gemm.gpus.cdna.source.{path.stem}"))
        constants = [each.value for each in names.values() if isinstance(each, constexpr)]
        numbers = [each for each in constants if isinstance(each, int | float)]
        digest.update(path.read_bytes() + repr(numbers).encode())
    return digest.hexdigest()


def _build_named(name: str) -> tuple[BuiltObject, bytes]:
    """A recipe cannot be pickled, so a worker finds its own."""
    return build_object(next(each for each in recipes() if each.name == name))


def build_object(recipe: Recipe) -> tuple[BuiltObject, bytes]:
    """Compiles `recipe`, and checks the machine code against it."""
    symbol = f"f4gemm_{recipe.name}"
    compiled = _compile(recipe, symbol)
    image: bytes = compiled.asm["hsaco"]
    code_object = read_code_object(image, symbol)
    kernel = code_object.kernel(symbol)
    flow = analysis.Flow(code_object, kernel)
    if hazards := analysis.find_hazards(flow):
        raise BuildError(f"{recipe.name}: {hazards[0]}; hazards in all: {len(hazards)}")
    opcodes = Counter(operation.opcode for operation in flow.operations.values())
    loop = analysis.main_loop(flow)
    counts = {**opcodes, LOADS_IN_FLIGHT: loop.loads_in_flight if loop else 0}
    report = {
        "bytes": len(image),
        "instructions": opcodes.total(),
        "vector_registers": kernel.descriptor.vector_registers,
        "scalar_registers": kernel.metadata[".sgpr_count"],
        "spills": kernel.metadata[".vgpr_spill_count"] + kernel.metadata[".sgpr_spill_count"],
        "scratch_bytes": kernel.descriptor.scratch_bytes,
        "s_barrier": opcodes["s_barrier"],
        **{name: counts.get(name, 0) for name in recipe.requires},
    }
    obj = BuiltObject(
        name=recipe.name,
        arch=recipe.chip.arch,
        symbol=symbol,
        sha256=hashlib.sha256(image).hexdigest(),
        threads=recipe.waves * LANES,
        lds_bytes=compiled.metadata.shared,
        kernarg_bytes=kernel.kernarg_bytes,
        arguments=_parameters(recipe, kernel),
        report=report,
    )
    _enforce(recipe, obj)
    return obj, image


def _compile(recipe: Recipe, symbol: str) -> Any:
    source = GluonASTSource(
        gluon.jit(recipe.source.fn, repr=lambda _: symbol),
        signature=recipe.signature(),
        constexprs=dict(recipe.constants),
        attrs={
            (recipe.source.arg_names.index(name),): [["tt.divisibility", _ALIGNMENT]]
            for name in recipe.aligned
        },
    )
    options = {
        "num_warps": recipe.waves,
        "waves_per_eu": recipe.waves_per_simd,
        "enable_fp_fusion": False,  # or a result's last bit could differ from tile to tile
        "extern_libs": {"intrinsics": str(INTRINSICS)},
    }
    # No cache, which does not notice a changed intrinsics.ll; no line table, which holds paths.
    knobs = triton.knobs
    with tempfile.TemporaryDirectory() as empty, knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir = empty
        knobs.compilation.disable_line_info = True
        return triton.compile(source, GPUTarget("hip", recipe.chip.arch, LANES), options)


def _parameters(recipe: Recipe, kernel: KernelInfo) -> tuple[Parameter, ...]:
    """Names from the source and places from the metadata. Triton's own two pointers stay null."""
    parameters = []
    declared = [(name, kind) for name, kind in recipe.signature().items() if kind != "constexpr"]
    for (name, kind), argument in zip(declared, kernel.arguments[:-2], strict=True):
        if argument.size != struct.calcsize(_CODES[kind]):
            raise BuildError(f"{recipe.name}: {name} is {kind}, but takes {argument.size} bytes")
        multiple_of = _ALIGNMENT if name in recipe.aligned else 1
        parameters.append(Parameter(name, argument.offset, _CODES[kind], multiple_of))
    return tuple(parameters)


def _enforce(recipe: Recipe, obj: BuiltObject) -> None:
    found = {**obj.report, "lds_bytes": obj.lds_bytes}
    limits = {
        "spills": 0,
        "scratch_bytes": 0,
        "vector_registers": _SIMD_REGISTERS // recipe.waves_per_simd,
        "lds_bytes": recipe.max_lds_bytes,
    }
    faults = [
        f"{key} is {found[key]}, over {most}" for key, most in limits.items() if found[key] > most
    ]
    faults += [
        f"the count of {name} is {found[name]}, not {count}"
        for name, count in {**recipe.requires, "s_barrier": recipe.barriers}.items()
        if found[name] != count
    ]
    if faults:
        raise BuildError(f"{recipe.name}: {'; '.join(faults)}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=BUILT, help="folder (default: hsaco/built)")
    folder = parser.parse_args(arguments).out
    try:
        files = build_files()  # all of them first: a failure leaves the folder as it was
    except Error as error:
        parser.exit(1, f"{error}\n")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        with replacing(folder / name) as file:
            file.write(content)
    for stale in folder.glob("f4gemm_*.co"):
        if stale.name not in files:
            stale.unlink()
    for entry in json.loads(files[MANIFEST])["objects"]:
        facts = {"lds_bytes": entry["lds_bytes"], **entry["report"]}
        print(f"{entry['name']:28}", *(f"{key}={value}" for key, value in facts.items()))


if __name__ == "__main__":
    main()
