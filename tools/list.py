"""`f4gemm list`."""

from typing import Annotated

import typer

from f4gemm.gpus import GPUS
from f4gemm.hsaco import search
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
    kernels = [
        {"name": kernel["name"], "arch": gpu.arch, "source": family.source, **kernel}
        for gpu in GPUS.values()
        if arch is None or arch.value == gpu.arch
        for family in gpu.families
        for kernel in family.listing()
    ]
    if as_json:
        output.print_json(kernels)
    else:
        output.print_table(_COLUMNS, ([kernel[key] for key in _COLUMNS] for kernel in kernels))
    if any(kernel["status"] == "missing" for kernel in kernels):
        output.note(f"To install the missing objects: {search.INSTALL_COMMAND}")
