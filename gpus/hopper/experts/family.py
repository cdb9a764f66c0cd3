"""The kernel families for a stack of experts: sorted by expert, or slot by slot."""

from typing import cast

from f4gemm.gpus.hopper.experts import launches, model
from f4gemm.gpus.hopper.experts.launches import Sorted
from f4gemm.gpus.hopper.experts.tiles import SlotTile, Sorted8Tile, Sorted16Tile
from f4gemm.gpus.hopper.family import TileFamily, useful_splits
from f4gemm.gpus.hopper.tiles import MAX_SPLITS, NOT_INVARIANT
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config, Device, Op
from f4gemm.plan.experts import ExpertsProblem, GroupedProblem, StackProblem
from f4gemm.plan.family import Ranking
from f4gemm.quant.constants import ceil_div, round_up

_MAX_TILES = 1 << 30
_MAX_STAGED_BYTES = 16 << 32
_MAX_UNSORTED_SLOTS = 128  # each reads its expert, so more would never pay


class SortedFamily(TileFamily[StackProblem]):
    ops = ("experts", "grouped")
    notes = "experts, sorted"
    test_shape, test_splits = (150, 96, 416, 3, 2), 1

    def unsupported(self, problem: StackProblem, config: Config, device: Device) -> str | None:
        tile = self._tile(config)
        if config.splits != 1:
            return "it does not split K"
        if problem.batch_invariant and not tile.is_invariant(launches.first_gemm(problem).problem):
            return NOT_INVARIANT
        rows = max(2 * problem.n, problem.k)
        tiles = launches.max_groups(problem, tile.tokens) * ceil_div(rows, tile.rows)
        if problem.m * round_up(problem.k, 256) * tile.token_bytes > _MAX_STAGED_BYTES:
            return "its staged activations would pass 64 GiB"
        return "its tiles are too small to be counted" if tiles > _MAX_TILES else None

    def rank(self, problem: StackProblem, device: Device) -> Ranking:
        return [
            (config, model.sorted_us(problem, self._tile(config), device))
            for tile in self.tiles
            if self.unsupported(problem, config := Config(tile.name), device) is None
            and self.follows_row(problem, config, problem.op)
        ]

    def follows_row(self, problem: StackProblem, config: Config, timed: Op) -> bool:
        first = problem.b if isinstance(problem, GroupedProblem) else problem.gate_up
        return not (first.scales.uneven and isinstance(self._tile(config), Sorted8Tile))

    def plan(self, plan: PlanBuilder, problem: StackProblem, config: Config, device: Device) -> int:
        tile = self._tile(config)
        if isinstance(problem, GroupedProblem):
            launches.plan_grouped(plan, problem, tile, device)
        else:
            down = model.sorted_down(problem, tile, device)
            launches.plan_sorted(plan, problem, (tile, down), device)
        return 1

    def _tile(self, config: Config) -> Sorted:
        return cast(Sorted, self.parse(config.kernel))


class SlotFamily(TileFamily[ExpertsProblem]):
    """A config is the gate_up GEMM's. The down GEMM's follows from the problem."""

    ops = ("experts",)
    notes = "experts, for a few tokens"
    test_shape = (2, 96, 416, 5, 3)

    def unsupported(self, problem: ExpertsProblem, config: Config, device: Device) -> str | None:
        if problem.batch_invariant:
            return NOT_INVARIANT
        if problem.m * problem.top_k > _MAX_UNSORTED_SLOTS:
            return f"it takes tokens times top_k up to {_MAX_UNSORTED_SLOTS}"
        tile, splits = self._first(problem, config)
        if splits > MAX_SPLITS:
            return f"a cluster holds at most {MAX_SPLITS} splits, not {splits}"
        gate_up, down = launches.first_gemm(problem), launches.down_gemm(problem, problem.out)
        if tile.rows % (2 * int(gate_up.constants["GATE_RUN"])):
            return "with the gate's rows first, it needs rows in 64s"
        down_tile, down_splits = model.slots_down(problem)
        down_fits = down_tile.fits(down.problem, down_splits, problem.top_k)
        if not (tile.fits(gate_up.problem, splits, 1) and down_fits):
            return "its tokens do not fit in shared memory, or its tiles in a grid"
        return None

    def rank(self, problem: ExpertsProblem, device: Device) -> Ranking:
        configs = (Config(tile.name, splits) for tile in self.tiles for splits in (1, 2, 4))
        return [
            (config, model.slots_us(problem, *self._first(problem, config), device))
            for config in configs
            if self.unsupported(problem, config, device) is None
        ]

    def plan(
        self, plan: PlanBuilder, problem: ExpertsProblem, config: Config, device: Device
    ) -> int:
        first = self._first(problem, config)
        launches.plan_slots(plan, problem, first, model.slots_down(problem))
        return first[1]

    def _first(self, problem: ExpertsProblem, config: Config) -> tuple[SlotTile, int]:
        tile = cast(SlotTile, self.parse(config.kernel))
        return tile, useful_splits(problem.k, tile, config.splits)


FAMILIES = (
    SortedFamily(Sorted16Tile, model.SHAPES),
    SortedFamily(Sorted8Tile, model.SHAPES),
    SlotFamily(SlotTile, model.SHAPES),
)
