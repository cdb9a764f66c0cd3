"""The Hopper kernels as a family: which tiles and splits suit a problem."""

from collections.abc import Iterator

from f4gemm.gpus.hopper import launches, model, tiles
from f4gemm.gpus.hopper.tiles import MAX_SHARED_BYTES, MAX_SPLITS, Tile
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config, Device
from f4gemm.plan.family import Family, Ranking
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.constants import ceil_div

_MAX_BLOCKS = 1 << 30
_MAX_SPLIT_BLOCKS = (1 << 28) - 1  # as far as the kernels divide exactly
_MAX_GRID_Y = (1 << 16) - 1
_TUNED_CANDIDATES = 24
_MIN_STAGED_K = 128  # staging pads rows to 256, so below this its scratch would outgrow A
_MAX_UNBUFFERED_K = 2048  # for a tile that loads nothing ahead
_MAX_PASSES = 8  # over the weights, for a tile of few tokens


class TileFamily(Family):
    def listing(self) -> Iterator[dict[str, object]]:
        """Any valid shape of tile compiles; these are the ones that the selector weighs."""
        for tile in model.TILES:
            yield {"name": tile.name, "status": "compiled on use", "notes": "GEMM"}

    def resolve(self, name: str) -> str | None:
        return tiles.parse(name).name if tiles.NAME.fullmatch(name) else None

    def unsupported(self, problem: GemmProblem, config: Config, device: Device) -> str | None:
        tile = tiles.parse(config.kernel)
        splits = _useful_splits(problem, tile, config.splits)
        if problem.batch_invariant and not (_is_invariant(problem, tile) and splits == 1):
            return "it adds in another order than the kernels of batch-invariant mode"
        return _misfit(problem, tile, splits)

    def rank(self, problem: GemmProblem, device: Device) -> Ranking:
        ranking = []
        for tile in model.TILES:
            if not _suits(problem, tile):
                continue
            most = 1 if problem.batch_invariant else _useful_splits(problem, tile, MAX_SPLITS)
            for splits in model.promising_splits(problem, tile, most, device):
                if _misfit(problem, tile, splits) is None:
                    us = model.estimate_us(problem, tile, splits, device)
                    ranking.append((Config(tile.name, splits), us))
        return ranking

    def plan(self, plan: PlanBuilder, problem: GemmProblem, config: Config, device: Device) -> int:
        tile = tiles.parse(config.kernel)
        splits = _useful_splits(problem, tile, config.splits)
        launches.plan_gemm(plan, problem, tile, splits, device)
        return splits

    def candidates(self, problem: GemmProblem, device: Device) -> list[Config]:
        ranking = sorted(self.rank(problem, device), key=lambda entry: entry[1])
        return [config for config, _ in ranking[:_TUNED_CANDIDATES]]


def _useful_splits(problem: GemmProblem, tile: Tile, splits: int) -> int:
    """Splits beyond the steps of K would have nothing to do."""
    return min(splits, ceil_div(problem.k, tile.k_step))


def _is_invariant(problem: GemmProblem, tile: Tile) -> bool:
    """For one K, these all add a row's products in the same order."""
    if problem.k < _MIN_STAGED_K:
        return tile.kind == "fused"
    return tile.kind == "wgmma" and tile.slices == 1


def _suits(problem: GemmProblem, tile: Tile) -> bool:
    """Leaves out the hopeless, since ranking is part of every cache miss."""
    if tile.tokens > max(8, 2 * problem.m - 1):
        return False
    if problem.k < _MIN_STAGED_K:
        return tile.kind == "fused"
    if tile.depth == 1 and problem.k > _MAX_UNBUFFERED_K:
        return False
    if problem.m > _MAX_PASSES * tile.tokens and tile.tokens < 64:
        return False
    return not problem.batch_invariant or _is_invariant(problem, tile)


def _misfit(problem: GemmProblem, tile: Tile, splits: int) -> str | None:
    if splits > MAX_SPLITS:
        return f"a cluster holds at most {MAX_SPLITS} splits, not {splits}"
    if tile.shared_bytes(problem.m, problem.k, splits) > MAX_SHARED_BYTES:
        return f"it does not fit in shared memory with {splits} split(s)"
    row_tiles = ceil_div(problem.n, tile.rows)
    blocks = ceil_div(problem.m, tile.tokens) * row_tiles * splits
    most = _MAX_BLOCKS if splits == 1 else _MAX_SPLIT_BLOCKS
    if blocks > most or (tile.kind == "fused" and row_tiles > _MAX_GRID_Y):
        return "its tiles are too small for a grid to hold them all"
    return None
