"""Our own AMD GEMM kernels as a family: which can run a problem, and how fast."""

from collections.abc import Iterator
from functools import lru_cache

from f4gemm.gpus.cdna import own_model, own_plan
from f4gemm.gpus.cdna.source.geometry import GEMM_KERNELS, GEMM_SPECS, STACK_SPECS, Chip, GemmSpec
from f4gemm.gpus.cdna.support import spellings
from f4gemm.hsaco.manifest import BuiltObject, built_objects
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config, Device, Op
from f4gemm.plan.family import Family, Ranking, SelfTest
from f4gemm.plan.problems import GemmProblem, Operand
from f4gemm.quant.constants import PRECISIONS, SCALE_TILE_ROWS, Precision, ceil_div

SHORT_NAMES = {each: spec.kernel for name, spec in GEMM_SPECS.items() for each in spellings(name)}
_MAX_SPLITS = 32  # that are worth trying; any count runs
_DECODE_M = 32
_INVARIANT_M = 16
_SAMPLE = ("fused_16x32", "tiled_64x128")  # at each precision


class OwnFamily(Family):
    precisions = PRECISIONS
    why_later = "no measurement backs that time, while aiter's objects have been timed"

    def __init__(self, chip: Chip) -> None:
        self._chip, self._kernels = chip, _kernels_of(chip.arch)

    def listing(self) -> Iterator[dict[str, object]]:
        for name, obj in built_objects().items():
            if obj.arch != self._chip.arch:
                continue
            if name in GEMM_SPECS:
                yield listed(obj, _role(GEMM_SPECS[name]))
            elif name not in STACK_SPECS:
                yield listed(obj, "support kernel")

    def resolve(self, name: str) -> str | None:
        kernel = SHORT_NAMES.get(name)
        return kernel if kernel in self._kernels else None

    def unsupported(self, problem: GemmProblem, config: Config, device: Device) -> str | None:
        spec = _object_for(problem, config.kernel)
        if spec is None:
            formats = " or ".join(each.a_format for each in GEMM_KERNELS[config.kernel])
            return f"it reads {formats} A, and this A is {problem.a.format}"
        if problem.batch_invariant and not spec.tiled:
            fixed = _invariant_splits(problem.n, problem.k, problem.precision, device)
            if min(config.splits, own_plan.steps(problem.k)) != fixed:
                return f"batch-invariant mode splits this K {fixed} ways, not {config.splits}"
        return _cannot_run(problem, spec)

    def rank(self, problem: GemmProblem, device: Device) -> Ranking:
        if self._left_to_aiter(problem):
            return []
        return [entry for entry in _estimates(problem, device) if _by_default(entry[0].kernel)]

    def candidates(self, problem: GemmProblem, device: Device) -> list[Config]:
        if self._left_to_aiter(problem):
            return []
        return [config for config, _ in _estimates(problem, device)]

    def plan(self, plan: PlanBuilder, problem: GemmProblem, config: Config, device: Device) -> int:
        splits = min(config.splits, own_plan.steps(problem.k))
        spec = _object_for(problem, config.kernel)
        assert spec, "`unsupported` is asked first"
        own_plan.add_launches(plan, problem, spec, splits)
        return splits

    def precisions_of(self, kernel: str) -> tuple[Precision, ...]:
        return GEMM_SPECS[kernel].precisions if kernel in GEMM_SPECS else ()

    def tier(self, problem: GemmProblem) -> int:
        """Before or after aiter's objects, whose cost model shares no scale with ours."""
        return -1 if _fuses_in_decode(problem) else 1

    def follows_row(self, problem: GemmProblem, config: Config, timed: Op) -> bool:
        return not self._left_to_aiter(problem) and timing_applies(problem, timed)

    def cost_terms(self, problem: GemmProblem, config: Config, device: Device) -> str:
        return "all launches, from a model that no measurement has calibrated"

    def self_tests(self, every_kernel: bool) -> Iterator[SelfTest]:
        """Ragged in M, N and K, with more than one tile each way."""
        for name in self._kernels:
            if every_kernel or name.startswith(_SAMPLE):
                spec = GEMM_SPECS[name]
                shape = spec.rows + 3, max(spec.columns + 16, 144), 1824
                for precision in spec.precisions:
                    yield SelfTest(Config(name, 1 if spec.tiled else 3), shape, precision)

    def _left_to_aiter(self, problem: GemmProblem) -> bool:
        return self._chip.mx and _aiter_only(problem)


def _kernels_of(arch: str) -> list[str]:
    return [name for name, (spec, *_) in GEMM_KERNELS.items() if spec.chip.arch == arch]


def listed(obj: BuiltObject, notes: str) -> dict[str, object]:
    place = {"symbol": obj.symbol, "path": obj.path}
    return {"name": obj.name, "status": "built in", "notes": notes, **place}


def _role(spec: GemmSpec) -> str:
    return "GEMM" if spec.a_scaled or spec.bits == 16 else "quantize and GEMM"


def timing_applies(problem: GemmProblem, timed: Op) -> bool:
    """A table row that timed the GEMM alone was never compared with a fused kernel."""
    return timed == problem.op or not _fuses_in_decode(problem)


def _fuses_in_decode(problem: GemmProblem) -> bool:
    """Or A comes from a producer. aiter's objects would then leave most of the GPU idle too."""
    from_floats = problem.op == "quant_gemm" or problem.prepared is not None
    return from_floats and problem.m <= _DECODE_M and not _aiter_only(problem)


def _aiter_only(problem: GemmProblem) -> bool:
    return problem.aiter_only and problem.precision == "w4a4"  # aiter's objects run no other


def _by_default(kernel: str) -> bool:
    """Tiled kernels add in another order, so at W4A4 they would change a released call's bits."""
    spec = GEMM_KERNELS[kernel][0]
    return not (spec.tiled and spec.precision == "w4a4")


def _estimates(problem: GemmProblem, device: Device) -> Ranking:
    objects = (_object_for(problem, kernel) for kernel in _kernels_of(device.arch))
    specs = [spec for spec in objects if spec and _cannot_run(problem, spec) is None]
    tallest, units = max((spec.rows for spec in specs), default=0), device.compute_units
    return [
        (Config(spec.kernel, splits), own_model.estimate(problem, spec, splits, units))
        for spec in specs
        if _suits_m(spec.rows, problem.m, tallest)
        for splits in _useful_splits(problem, spec, device)
    ]


def _object_for(problem: GemmProblem, kernel: str) -> GemmSpec | None:
    """The kernel's object that reads A as it is, or else as the precision converts it."""
    precision, given = problem.precision, problem.a.format
    specs = {spec.a_format: spec for spec in GEMM_KERNELS[kernel] if precision in spec.precisions}
    return specs.get(given) or specs.get(
        own_plan.converted(given, precision, GEMM_SPECS[kernel].chip)
    )


def _cannot_run(problem: GemmProblem, spec: GemmSpec) -> str | None:
    if problem.batch_invariant and spec.tiled:
        return "it adds in another order than the kernels of batch-invariant mode"
    rows, columns = spec.rows, spec.columns
    sums = Operand("fp32", rows, problem.n, own_plan.sums_stride(problem, spec))
    tiles = (
        ("B", columns, problem.b),
        ("B's scales", columns, problem.b_scale),
        ("A's scales", max(rows, SCALE_TILE_ROWS), problem.a_scale),
        ("A", rows, None if own_plan.converts_a(problem, spec) else problem.a),
        ("float32 sums", rows, sums),
    )
    for name, height, operand in tiles:
        if operand and not own_plan.addressable(height, operand.stride, operand.row_bytes):
            apart = f"{operand.stride} bytes apart"
            return f"{height} rows of {name}, {apart}, span 2 GiB; make it contiguous"
    return None


def _suits_m(rows: int, m: int, tallest: int) -> bool:
    """Leaves out tiles that are more than half empty, and those that reread B many times over."""
    return (rows == 16 or m > rows // 2) and (rows >= min(tallest, 64) or m <= 16 * rows)


def _useful_splits(problem: GemmProblem, spec: GemmSpec, device: Device) -> list[int]:
    """The fewest splits that reach each depth, until the GPU is full."""
    if problem.batch_invariant:
        return [_invariant_splits(problem.n, problem.k, problem.precision, device)]
    steps = own_plan.steps(problem.k)
    tiles = ceil_div(problem.m, spec.rows) * ceil_div(problem.n, spec.columns)
    most = min(steps, _MAX_SPLITS, ceil_div(2 * device.compute_units, tiles))
    return sorted({ceil_div(steps, ceil_div(steps, splits)) for splits in range(1, most + 1)})


@lru_cache(maxsize=1024)
def _invariant_splits(n: int, k: int, precision: Precision, device: Device) -> int:
    """Untiled kernels all add in the same order, so a row's bits depend on the split alone."""
    estimates = _estimates(GemmProblem.dense("quant_gemm", _INVARIANT_M, n, k, precision), device)
    return min(estimates, key=lambda entry: entry[1])[0].splits
