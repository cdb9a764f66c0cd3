"""Our AMD kernels for stacks of experts, as two families: the whole layer, and one GEMM."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from f4gemm.gpus.cdna import experts_model, experts_plan
from f4gemm.gpus.cdna.own import listed
from f4gemm.gpus.cdna.own_plan import addressable, converted
from f4gemm.gpus.cdna.source.geometry import STACK_SPECS, STORE_COLUMNS, Chip, GemmSpec, StackSpec
from f4gemm.gpus.cdna.support import spellings
from f4gemm.hsaco.manifest import built_objects
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config, Device
from f4gemm.plan.experts import ExpertsProblem, GroupedProblem, StackProblem
from f4gemm.plan.family import Family, Ranking, SelfTest
from f4gemm.plan.problems import ALIGNMENT, Operand
from f4gemm.quant.constants import PRECISIONS, Precision

P = TypeVar("P", bound=StackProblem)
Span = tuple[str, int, Operand]  # rows of an operand that a workgroup addresses in 32 bits

_NOTES = {
    "grouped": "grouped GEMM, and the experts' down projection",
    "gate_up": "layer of experts, sorted by expert",
    "slot_gate_up": "layer of experts, for a few tokens",
}
_MAX_UNSORTED_SLOTS = 256  # each reads its expert, so more would never pay
_MAX_GRID_THREADS = (1 << 32) - 1


class _StackFamily(Family[P]):
    precisions = PRECISIONS

    def __init__(self, chip: Chip) -> None:
        specs = (spec for spec in STACK_SPECS.values() if spec.gemm.chip == chip)
        self._specs = [spec for spec in specs if spec.name.startswith(self.ops)]
        self._kernels = {each: spec.kernel for spec in self._specs for each in spellings(spec.name)}

    def listing(self) -> Iterator[dict[str, object]]:
        return (listed(built_objects()[spec.name], _NOTES[spec.role]) for spec in self._specs)

    def resolve(self, name: str) -> str | None:
        return self._kernels.get(name)

    def precisions_of(self, kernel: str) -> tuple[Precision, ...]:
        return STACK_SPECS[kernel].precisions

    def unsupported(self, problem: P, config: Config, device: Device) -> str | None:
        if config.splits != 1:
            return "it does not split K"
        given = _inputs(problem).format
        if (spec := self._object_for(problem, config.kernel)) is None:
            return f"it does not read {given} activations"
        if problem.batch_invariant and spec.gemm.tiled:
            return "it adds in another order than the kernels of batch-invariant mode"
        workgroups = experts_plan.grouping_workgroups(problem, problem.m, converts=True)
        if workgroups * built_objects()["group_rows"].threads > _MAX_GRID_THREADS:
            return "one launch cannot cover so many activations"
        for name, rows, operand in self._spans(problem, spec):
            if not addressable(rows, operand.stride, operand.row_bytes):
                return f"{rows} rows of {name}, {operand.stride} bytes apart, span 2 GiB"
        return self._refusal(problem, spec)

    def rank(self, problem: P, device: Device) -> Ranking:
        return [
            (config, self._estimate(problem, spec, device))
            for spec in self._specs
            if spec == self._object_for(problem, spec.kernel)
            and self.unsupported(problem, config := Config(spec.kernel), device) is None
        ]

    def plan(self, plan: PlanBuilder, problem: P, config: Config, device: Device) -> int:
        spec = self._object_for(problem, config.kernel)
        assert spec, "`unsupported` is asked first"
        self._add_launches(plan, problem, spec)
        return 1

    def cost_terms(self, problem: P, config: Config, device: Device) -> str:
        return "all launches with uniform routing, from a model that no measurement has calibrated"

    def self_tests(self, every_kernel: bool) -> Iterator[SelfTest]:
        """Ragged, with more than one tile each way, and K long enough for the main loop."""
        top_k = 2 if "experts" in self.ops else 1
        for spec in self._specs:
            if spec.name == spec.kernel and (every_kernel or spec.rows == 64):
                shape = 2 * spec.rows + 3, spec.gemm.columns + 32, 416 if spec.gemm.tiled else 1056
                for precision in spec.precisions:
                    yield SelfTest(Config(spec.kernel), (*shape, 3, top_k), precision)

    def _object_for(self, problem: P, kernel: str) -> StackSpec | None:
        """The kernel's object that reads A as it is, or else as the first launch converts it."""
        given = _inputs(problem).format
        for spec in self._specs:
            wanted = given if spec.role == "slot_gate_up" else _sorted_format(problem, spec)
            reads_it = (spec.kernel, spec.gemm.a_format) == (kernel, wanted)
            if reads_it and problem.precision in spec.precisions:
                return spec
        return None

    @abstractmethod
    def _spans(self, problem: P, spec: StackSpec) -> list[Span]: ...

    @abstractmethod
    def _refusal(self, problem: P, spec: StackSpec) -> str | None: ...

    @abstractmethod
    def _estimate(self, problem: P, spec: StackSpec, device: Device) -> float: ...

    @abstractmethod
    def _add_launches(self, plan: PlanBuilder, problem: P, spec: StackSpec) -> None: ...


class ExpertsFamily(_StackFamily[ExpertsProblem]):
    ops = ("experts",)

    def _spans(self, problem: ExpertsProblem, spec: StackSpec) -> list[Span]:
        gemm, gate_up = spec.gemm, problem.gate_up
        shares = problem.out._replace(stride=experts_plan.shares_stride(problem))
        hidden = Operand.dense("bf16", gemm.rows, problem.n)
        return [
            ("x", problem.m, _as_read(problem, gemm)),  # a tile may gather any of them
            ("topk_ids", problem.m, problem.topk_ids),
            ("topk_weights", problem.m, problem.topk_weights),
            ("gate_up", problem.gate_run + gemm.columns, gate_up.values),
            ("the intermediate result", gemm.rows, hidden),
            ("down", gemm.columns, problem.down.values),
            ("the result", gemm.rows, shares),
        ]

    def _refusal(self, problem: ExpertsProblem, spec: StackSpec) -> str | None:
        if spec.role == "slot_gate_up" and problem.m * problem.top_k > _MAX_UNSORTED_SLOTS:
            return f"it takes tokens times top_k up to {_MAX_UNSORTED_SLOTS}"
        return None

    def _estimate(self, problem: ExpertsProblem, spec: StackSpec, device: Device) -> float:
        return experts_model.layer(problem, spec, _down(problem, spec), device.compute_units)

    def _add_launches(self, plan: PlanBuilder, problem: ExpertsProblem, spec: StackSpec) -> None:
        experts_plan.add_layer(plan, problem, spec, _down(problem, spec))


class GroupedFamily(_StackFamily[GroupedProblem]):
    ops = ("grouped",)

    def _spans(self, problem: GroupedProblem, spec: StackSpec) -> list[Span]:
        rows = min(spec.rows, problem.m)
        return [
            ("A", rows, _as_read(problem, spec.gemm)),
            ("B", spec.gemm.columns, problem.b.values),
            ("out", rows, problem.out),
        ]

    def _refusal(self, problem: GroupedProblem, spec: StackSpec) -> str | None:
        if spec.gemm.tiled and (problem.n % STORE_COLUMNS or problem.out.stride % ALIGNMENT):
            return f"it needs N to be a multiple of {STORE_COLUMNS}, and aligned rows in the result"
        return None

    def _estimate(self, problem: GroupedProblem, spec: StackSpec, device: Device) -> float:
        return experts_model.grouped(problem, spec, device.compute_units)

    def _add_launches(self, plan: PlanBuilder, problem: GroupedProblem, spec: StackSpec) -> None:
        experts_plan.add_grouped(plan, problem, spec)


def _inputs(problem: StackProblem) -> Operand:
    return problem.x if isinstance(problem, ExpertsProblem) else problem.a


def _sorted_format(problem: StackProblem, spec: StackSpec) -> str:
    """Of A in every GEMM that follows a table of tiles."""
    return converted(_inputs(problem).format, problem.precision, spec.gemm.chip)


def _as_read(problem: StackProblem, spec: GemmSpec) -> Operand:
    """A in place, or converted: then as rows of bytes."""
    if not experts_plan.converts(problem, a := _inputs(problem), spec):
        return a
    return Operand.dense("e8m0", a.rows, experts_plan.row_bytes(spec, a.columns))


def _down(problem: ExpertsProblem, first: StackSpec) -> StackSpec:
    """It has the first GEMM's tile, since they share the table."""
    tile = replace(first.gemm, a_format=_sorted_format(problem, first))
    return STACK_SPECS[StackSpec("grouped", tile).name]
