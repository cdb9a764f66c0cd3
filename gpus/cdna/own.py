"""Our own gfx950 GEMM kernels, with a planner's functions: which can run a problem, and how."""

from functools import lru_cache

from f4gemm.gpus.cdna import own_model, own_plan
from f4gemm.gpus.cdna.source.geometry import FUSED_DTYPES, GEMM_KERNELS, GemmKernel
from f4gemm.plan.config import Config
from f4gemm.plan.launches import Device, Plan
from f4gemm.plan.problems import Problem
from f4gemm.quant.constants import BLOCK, SCALE_TILE_ROWS, ceil_div

NAMES = tuple(GEMM_KERNELS)

_SHORT_NAMES = {
    spelling: kernel.name
    for kernel in GEMM_KERNELS.values()
    for name in map(kernel.object_name, FUSED_DTYPES)
    for spelling in (name, f"f4gemm_{name}", f"f4gemm_{name}.co")
}
_MAX_SPLITS = 32  # that are worth trying; any count runs
_INVARIANT_M = 16


def resolve(name: str) -> str | None:
    """The short name for a short name, file name or symbol of ours."""
    return _SHORT_NAMES.get(name)


def candidates(problem: Problem, device: Device) -> list[Config]:
    return [
        Config(kernel.name, splits)
        for kernel in GEMM_KERNELS.values()
        if _suits_m(kernel, problem.m) and _cannot_read(problem, kernel) is None
        for splits in _useful_splits(problem, kernel, device)
    ]


def refusal(problem: Problem, config: Config, device: Device) -> str | None:
    if problem.batch_invariant:
        fixed = _invariant_splits(problem.n, problem.k, device)
        if min(config.splits, own_plan.steps(problem.k)) != fixed:
            return f"batch-invariant mode splits this K {fixed} ways, not {config.splits}"
    return _cannot_read(problem, GEMM_KERNELS[config.kernel])


def rank(problem: Problem, device: Device) -> list[tuple[Config, float]]:
    units = device.compute_units
    timed = [
        (config, own_model.estimate(problem, GEMM_KERNELS[config.kernel], config.splits, units))
        for config in candidates(problem, device)
    ]
    return sorted(timed, key=lambda entry: entry[1])


def build(problem: Problem, config: Config, device: Device) -> Plan:
    """Splits beyond one for each step of K would have no work, and are left out."""
    return own_plan.build(problem, GEMM_KERNELS[config.kernel], config.splits)


def _cannot_read(problem: Problem, kernel: GemmKernel) -> str | None:
    if kernel.fused and problem.a_dtype not in FUSED_DTYPES:
        return f"it quantizes bf16 or fp16 A, and this A is {problem.a_dtype}"
    rows, columns = kernel.tile
    k, scale_rows = problem.k, max(rows, SCALE_TILE_ROWS)
    tiles = [
        ("B", columns, problem.b_stride, k // 2),
        ("B's scales", columns, problem.b_scale_stride, k // BLOCK),
        ("A's scales", scale_rows, problem.a_scale_stride, k // BLOCK),
    ]
    if kernel.fused or problem.a_dtype == "fp4":  # otherwise the quantizer reads A, at any stride
        tiles.append(("A", rows, problem.a_stride, 2 * k))
    for name, height, stride, row_bytes in tiles:
        if not own_plan.addressable(height, stride, row_bytes):
            return f"{height} rows of {name}, {stride} bytes apart, span 2 GiB; make it contiguous"
    return None


def _suits_m(kernel: GemmKernel, m: int) -> bool:
    """Leaves out tiles that are more than half empty, and those that reread B many times over."""
    rows = kernel.tile.rows
    return (rows == 16 or m > rows // 2) and (rows == 64 or m <= 16 * rows)


def _useful_splits(problem: Problem, kernel: GemmKernel, device: Device) -> list[int]:
    """The fewest splits that reach each depth, until the GPU is full."""
    if problem.batch_invariant:
        return [_invariant_splits(problem.n, problem.k, device)]
    steps = own_plan.steps(problem.k)
    tiles = ceil_div(problem.m, kernel.tile.rows) * ceil_div(problem.n, kernel.tile.columns)
    most = min(steps, _MAX_SPLITS, ceil_div(2 * device.compute_units, tiles))
    return sorted({ceil_div(steps, ceil_div(steps, splits)) for splits in range(1, most + 1)})


@lru_cache(maxsize=1024)
def _invariant_splits(n: int, k: int, device: Device) -> int:
    """Every tile adds in the same order, so a row's bits depend on the split alone."""
    return rank(Problem.dense("quant_gemm", _INVARIANT_M, n, k), device)[0][0].splits
