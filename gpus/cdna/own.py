"""Our own gfx950 GEMM kernels as a family: which can run a problem, and how fast."""

from collections.abc import Iterator
from functools import lru_cache

from f4gemm.gpus.cdna import own_model, own_plan
from f4gemm.gpus.cdna.source.geometry import FUSED_DTYPES, GEMM_KERNELS, GemmKernel
from f4gemm.hsaco.manifest import built_objects
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config, Device, Op
from f4gemm.plan.family import Family, Ranking, SelfTest
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.constants import SCALE_TILE_ROWS, ceil_div

SHORT_NAMES = {
    spelling: kernel.name
    for kernel in GEMM_KERNELS.values()
    for name in map(kernel.object_name, FUSED_DTYPES)
    for spelling in (name, f"f4gemm_{name}", f"f4gemm_{name}.co")
}
_MAX_SPLITS = 32  # that are worth trying; any count runs
_DECODE_M = 32
_INVARIANT_M = 16


class OwnFamily(Family):
    def listing(self) -> Iterator[dict[str, object]]:
        for name, obj in built_objects().items():
            role = "support kernel"
            if name in SHORT_NAMES:
                role = "quantize and GEMM" if GEMM_KERNELS[SHORT_NAMES[name]].fused else "GEMM"
            place = {"symbol": obj.symbol, "path": obj.path}
            yield {"name": name, "status": "built in", "notes": role, **place}

    def resolve(self, name: str) -> str | None:
        return SHORT_NAMES.get(name)

    def unsupported(self, problem: GemmProblem, config: Config, device: Device) -> str | None:
        if problem.batch_invariant:
            fixed = _invariant_splits(problem.n, problem.k, device)
            if min(config.splits, own_plan.steps(problem.k)) != fixed:
                return f"batch-invariant mode splits this K {fixed} ways, not {config.splits}"
        return _cannot_read(problem, GEMM_KERNELS[config.kernel])

    def rank(self, problem: GemmProblem, device: Device) -> Ranking:
        return [] if _left_to_aiter(problem) else _estimates(problem, device)

    def plan(self, plan: PlanBuilder, problem: GemmProblem, config: Config, device: Device) -> int:
        splits = min(config.splits, own_plan.steps(problem.k))
        own_plan.add_launches(plan, problem, GEMM_KERNELS[config.kernel], splits)
        return splits

    def tier(self, problem: GemmProblem) -> int:
        """Before or after aiter's objects, whose cost model shares no scale with ours."""
        return -1 if _fuses_in_decode(problem) else 1

    def follows_row(self, problem: GemmProblem, config: Config, timed: Op) -> bool:
        return not _left_to_aiter(problem) and timing_applies(problem, timed)

    def cost_terms(self, problem: GemmProblem, config: Config, device: Device) -> str:
        return "all launches, from a model that no measurement has calibrated"

    def self_tests(self, every_kernel: bool) -> Iterator[SelfTest]:
        for name in list(GEMM_KERNELS)[: None if every_kernel else 1]:
            yield SelfTest(Config(name, 3), (19, 144, 1824))


def timing_applies(problem: GemmProblem, timed: Op) -> bool:
    """A table row that timed the GEMM alone was never compared with a fused kernel."""
    return timed == problem.op or not _fuses_in_decode(problem)


def _fuses_in_decode(problem: GemmProblem) -> bool:
    return problem.op == "quant_gemm" and problem.m <= _DECODE_M and not _left_to_aiter(problem)


def _left_to_aiter(problem: GemmProblem) -> bool:
    return problem.aiter_only and problem.precision == "w4a4"  # aiter's objects run no other


def _estimates(problem: GemmProblem, device: Device) -> Ranking:
    units = device.compute_units
    return [
        (Config(kernel.name, splits), own_model.estimate(problem, kernel, splits, units))
        for kernel in GEMM_KERNELS.values()
        if _suits_m(kernel, problem.m) and _cannot_read(problem, kernel) is None
        for splits in _useful_splits(problem, kernel, device)
    ]


def _cannot_read(problem: GemmProblem, kernel: GemmKernel) -> str | None:
    if kernel.fused and problem.a.format not in FUSED_DTYPES:
        return f"it quantizes bf16 or fp16 A, and this A is {problem.a.format}"
    rows, columns = kernel.tile
    in_place = kernel.fused or problem.a_scale  # otherwise the quantizer reads A, at any stride
    tiles = (
        ("B", columns, problem.b),
        ("B's scales", columns, problem.b_scale),
        ("A's scales", max(rows, SCALE_TILE_ROWS), problem.a_scale),
        ("A", rows, problem.a if in_place else None),
    )
    for name, height, operand in tiles:
        if operand and not own_plan.addressable(height, operand.stride, operand.row_bytes):
            apart = f"{operand.stride} bytes apart"
            return f"{height} rows of {name}, {apart}, span 2 GiB; make it contiguous"
    return None


def _suits_m(kernel: GemmKernel, m: int) -> bool:
    """Leaves out tiles that are more than half empty, and those that reread B many times over."""
    rows = kernel.tile.rows
    return (rows == 16 or m > rows // 2) and (rows == 64 or m <= 16 * rows)


def _useful_splits(problem: GemmProblem, kernel: GemmKernel, device: Device) -> list[int]:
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
    estimates = _estimates(GemmProblem.dense("quant_gemm", _INVARIANT_M, n, k), device)
    return min(estimates, key=lambda entry: entry[1])[0].splits
