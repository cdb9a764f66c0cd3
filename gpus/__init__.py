"""Internal: the GPUs that f4gemm has kernels for, and their kernel families."""

from functools import partial
from typing import Any

from f4gemm._errors import ArgumentError
from f4gemm.gpus.cdna import aiter, experts, own, producers, support
from f4gemm.gpus.cdna.source.geometry import CDNA3, CDNA4, Chip
from f4gemm.gpus.hopper import family, launches
from f4gemm.gpus.hopper.experts import family as hopper_experts
from f4gemm.gpus.hopper.producers import HopperProducers
from f4gemm.plan.family import Family
from f4gemm.plan.gpu import Gpu


def _our_families(chip: Chip) -> tuple[Family[Any], ...]:
    return own.OwnFamily(chip), experts.ExpertsFamily(chip), experts.GroupedFamily(chip)


GFX950 = Gpu(
    arch="gfx950",
    title="gfx950",
    backend="hip",
    compute_units=256,  # MI350X and MI355X
    families=(aiter.AiterFamily(), *_our_families(CDNA4)),
    naming=(
        "is not known; give a short name such as '32x128' (`f4gemm list` shows them all), a file"
        " name, a mangled symbol or the path of a .co file"
    ),
    quantizer=support.plan_quantize,
    emulated=True,
    producers=producers.CdnaProducers(CDNA4),
)
GFX942 = Gpu(
    arch="gfx942",
    title="gfx942",
    backend="hip",
    compute_units=304,  # MI300X and MI325X
    families=_our_families(CDNA3),
    naming=(
        "is no gfx942 kernel; their names look like 'fused_16x64_gfx942' (`f4gemm list --arch"
        " gfx942` shows them all)"
    ),
    quantizer=partial(support.plan_quantize, chip=CDNA3),
    emulated=True,
    producers=producers.CdnaProducers(CDNA3),
)
HOPPER = Gpu(
    arch="sm90",
    title="Hopper",
    backend="cuda",
    compute_units=132,  # H100 SXM and H200
    families=(*family.FAMILIES, *hopper_experts.FAMILIES),
    naming=(
        "is no Hopper kernel; their names look like 'fused_16x64_k4_d2' and"
        " 'wgmma_128x256_k1_d3' (`f4gemm explain --arch sm90` ranks them for a shape)"
    ),
    quantizer=launches.plan_quantize,
    read_floor=launches.read_floor_plan,
    producers=HopperProducers(),
)

GPUS = {gpu.arch: gpu for gpu in (GFX950, GFX942, HOPPER)}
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
    *others, last = (gpu.title for gpu in GPUS.values() if backend in (None, gpu.backend))
    return joiner.join([", ".join(others), last]) if others else last
