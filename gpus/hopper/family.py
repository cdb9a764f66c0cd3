"""Each kind of Hopper tile is a kernel family. This ranks its tiles and splits for a problem."""

import functools
import re
from collections.abc import Iterator

from f4gemm._errors import ArgumentError
from f4gemm.gpus.hopper import launches, model
from f4gemm.gpus.hopper.fused import FusedTile
from f4gemm.gpus.hopper.tiles import MAX_SPLITS, Tile
from f4gemm.gpus.hopper.wgmma import DirectTile, StagedTile, WideTile
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config, Device
from f4gemm.plan.family import Family, Ranking, SelfTest
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.constants import ceil_div

_NAME = re.compile(r"([a-z]+)_(\d{1,3})x(\d{1,3})_k(\d{1,2})_d(\d{1,2})")
_KINDS = {kind.kind: kind for kind in (FusedTile, StagedTile, WideTile, DirectTile)}
_TUNED_CANDIDATES = 16


@functools.lru_cache(maxsize=1024)
def parse(name: str) -> Tile:
    kind, *sizes = re.split(r"_[kd]?|x(?=\d)", name)
    tile = _KINDS[kind](*map(int, sizes))
    if flaw := tile.flaw():
        raise ArgumentError(f"kernel={name!r} cannot be built: {flaw}")
    return tile


class TileFamily(Family):
    """Any valid shape of tile compiles; `tiles` are the ones that the selector weighs."""

    def __init__(self, kind: type[Tile]) -> None:
        self.kind, self.precisions = kind.kind, kind.precisions
        self.tiles = [parse(f"{kind.kind}_{shape}") for shape in model.SHAPES[kind.kind].split()]

    def listing(self) -> Iterator[dict[str, object]]:
        for tile in self.tiles:
            yield {"name": tile.name, "status": "compiled on use", "notes": "GEMM"}

    def resolve(self, name: str) -> str | None:
        match = _NAME.fullmatch(name)
        return parse(name).name if match and match[1] == self.kind else None

    def unsupported(self, problem: GemmProblem, config: Config, device: Device) -> str | None:
        tile = parse(config.kernel)
        return tile.unsupported(problem, _useful_splits(problem, tile, config.splits))

    def rank(self, problem: GemmProblem, device: Device) -> Ranking:
        return [
            (Config(tile.name, splits), model.estimate_us(problem, tile, splits, device))
            for tile in self.tiles
            if tile.tokens < 2 * max(problem.m, self.tiles[0].tokens) and tile.suits(problem)
            for splits in _promising_splits(problem, tile, device)
            if tile.unsupported(problem, splits) is None
        ]

    def plan(self, plan: PlanBuilder, problem: GemmProblem, config: Config, device: Device) -> int:
        tile = parse(config.kernel)
        splits = _useful_splits(problem, tile, config.splits)
        launches.plan_gemm(plan, problem, tile, splits, device)
        return splits

    def candidates(self, problem: GemmProblem, device: Device) -> list[Config]:
        ranking = sorted(self.rank(problem, device), key=lambda entry: entry[1])
        return [config for config, _ in ranking[:_TUNED_CANDIDATES]]

    def self_tests(self, every_kernel: bool) -> Iterator[SelfTest]:
        for precision in self.precisions:
            for tile in self.tiles if every_kernel else self.tiles[:1]:
                yield SelfTest(Config(tile.name, 3), (19, 144, 1824), precision)


def _useful_splits(problem: GemmProblem, tile: Tile, splits: int) -> int:
    """Splits beyond the steps of K would have nothing to do."""
    return min(splits, ceil_div(problem.k, tile.k_step))


def _promising_splits(problem: GemmProblem, tile: Tile, device: Device) -> range:
    """Splits help while they fill idle multiprocessors, or even out the first few rounds."""
    most = min(MAX_SPLITS, max(1, 3 * device.compute_units // tile.count(problem)))
    return range(1, _useful_splits(problem, tile, most) + 1)


FAMILIES = tuple(map(TileFamily, _KINDS.values()))
