"""`f4gemm list`."""

from typing import Annotated, Any

import typer

from f4gemm.gpus.cdna import own
from f4gemm.gpus.hopper.model import TILES
from f4gemm.hsaco import catalog, search
from f4gemm.hsaco.families import Family
from f4gemm.hsaco.manifest import built_objects
from f4gemm.tools import options, output

_COLUMNS = ("name", "arch", "source", "status", "notes")


def command(
    arch: Annotated[
        options.Arch | None, typer.Option(help="Only this architecture; sm90 is Hopper.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the kernels: aiter's gfx950 objects, ours, and Hopper's. Needs no GPU.

    A name from the first column works with `dump`, with `launch` and as `kernel=`.
    """
    kernels = [] if arch is options.Arch.sm90 else [*_aiter_objects(), *_our_objects()]
    if arch is not options.Arch.gfx950:
        kernels += _hopper_kernels()
    if as_json:
        output.print_json(kernels)
    else:
        output.print_table(_COLUMNS, ([kernel[key] for key in _COLUMNS] for kernel in kernels))
    if any(kernel["status"] == "missing" for kernel in kernels):
        output.note(f"To install the missing objects: {search.INSTALL_COMMAND}")


def family_notes(family: Family) -> str:
    """What sets a family apart from the general one."""
    traits = {
        "alpha": family.applies_alpha,
        "split-K in bf16": family.splits_k,
        "plain B": not family.b_shuffled,
        "whole tiles of M": not family.guards_rows,
        "whole tiles of N": not family.guards_columns,
        "operands under 4 GiB": not family.addresses_per_tile,
    }
    return ", ".join(trait for trait, holds in traits.items() if holds)


def _entry(name: str, arch: str, source: str, status: str, notes: str) -> dict[str, Any]:
    return dict(zip(_COLUMNS, (name, arch, source, status, notes), strict=True))


def _aiter_objects() -> list[dict[str, Any]]:
    installed, unverified = catalog.installed(), catalog.unverified()
    entries = []
    for name, obj in catalog.known().items():
        status = (
            "installed" if name in installed else "changed" if name in unverified else "missing"
        )
        entries.append(
            _entry(name, "gfx950", "aiter", status, family_notes(obj.family))
            | {"tile_m": obj.tile_m, "tile_n": obj.tile_n, "family": obj.family.name}
            | {"symbol": obj.symbol, "path": unverified.get(name, installed.get(name, obj).path)}
        )
    return entries + [
        _entry(name, "gfx950", "aiter", "unknown", "used only when named") | {"path": path}
        for name, path in unverified.items()
        if name not in catalog.known()
    ]


def _our_objects() -> list[dict[str, Any]]:
    def role(name: str) -> str:
        if own.resolve(name) is None:
            return "support kernel"
        return "quantize and GEMM" if name.startswith("fused") else "GEMM"

    return [
        _entry(obj.name, "gfx950", "f4gemm", "built in", role(obj.name))
        | {"symbol": obj.symbol, "path": obj.path}
        for obj in built_objects().values()
    ]


def _hopper_kernels() -> list[dict[str, Any]]:
    """Any valid shape of tile compiles; these are the ones that the selector weighs."""
    return [_entry(tile.name, "sm90", "f4gemm", "compiled on use", "GEMM") for tile in TILES]
