"""`f4gemm list`."""

from collections.abc import Iterator
from typing import Annotated, Any

from f4gemm.gpus import GPUS
from f4gemm.hsaco import search
from f4gemm.plan.gpu import Gpu
from f4gemm.tools import options, output

_COLUMNS = ("name", "arch", "source", "precisions", "status", "notes")


def command(
    arch: Annotated[str | None, options.arch("Only this architecture.")] = None,
    precision: Annotated[str | None, options.precision("Only the GEMMs that run this.")] = None,
    op: Annotated[str | None, options.op("Only the kernels for this.")] = None,
    as_json: options.Json = False,
) -> None:
    """List each GPU's kernels, aiter's and ours. Needs no GPU.

    A name from the first column works with `dump` and as `kernel=`; a dense one also with `launch`.
    """
    kernels = [
        kernel
        for gpu in GPUS.values()
        if arch in (None, gpu.arch)
        for kernel in _listing(gpu)
        if precision in (None, *kernel["precisions"]) and op in (None, *kernel["ops"])
    ]
    if as_json:
        output.print_json(kernels)
    else:
        output.print_table(_COLUMNS, ([kernel[key] for key in _COLUMNS] for kernel in kernels))
    if any(kernel["status"] == "missing" for kernel in kernels):
        output.note(f"To install the missing objects: {search.INSTALL_COMMAND}")


def _listing(gpu: Gpu) -> Iterator[dict[str, Any]]:
    for family in gpu.families:
        for kernel in family.listing():
            name = str(kernel["name"])
            origin = {"name": name, "arch": gpu.arch, "source": family.source}
            yield {**origin, "ops": family.ops, "precisions": family.precisions_of(name), **kernel}
