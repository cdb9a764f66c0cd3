"""Internal: the GPUs that f4gemm has kernels for, and their kernel families."""

from f4gemm._errors import ArgumentError
from f4gemm.gpus.cdna import aiter, experts, own, support
from f4gemm.gpus.hopper import family, launches
from f4gemm.plan.family import Family
from f4gemm.plan.gpu import Gpu

GFX950 = Gpu(
    arch="gfx950",
    title="gfx950",
    backend="hip",
    compute_units=256,  # MI350X and MI355X
    families=(
        aiter.AiterFamily(),
        own.OwnFamily(),
        experts.ExpertsFamily(),
        experts.GroupedFamily(),
    ),
    naming=(
        "is not known; give a short name such as '32x128' (`f4gemm list` shows them all), a file"
        " name, a mangled symbol or the path of a .co file"
    ),
    quantizer=support.plan_quantize,
    emulated=True,
)
HOPPER = Gpu(
    arch="sm90",
    title="Hopper",
    backend="cuda",
    compute_units=132,  # H100 SXM and H200
    families=family.FAMILIES,
    naming=(
        "is no Hopper kernel; their names look like 'fused_16x64_k4_d2' and"
        " 'wgmma_128x256_k1_d3' (`f4gemm explain --arch sm90` ranks them for a shape)"
    ),
    quantizer=launches.plan_quantize,
    read_floor=launches.read_floor_plan,
)

GPUS = {gpu.arch: gpu for gpu in (GFX950, HOPPER)}
DEFAULT_ARCH = GFX950.arch


def find_kernel(name: str) -> tuple[Gpu, Family, str]:
    """The GPU, family and short name of a kernel, whichever GPU it is for."""
    for gpu in GPUS.values():
        for each in gpu.families:
            if short := each.resolve(name):
                return gpu, each, short
    raise ArgumentError(f"kernel={name!r} {GFX950.naming}")


def gpu_titles(joiner: str, backend: str | None = None) -> str:
    """For messages: all the GPUs, or those of one backend."""
    return joiner.join(gpu.title for gpu in GPUS.values() if backend in (None, gpu.backend))
