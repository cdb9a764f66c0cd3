"""Each kind of Hopper tile is a kernel family. This ranks its tiles and splits for a problem."""

import functools
import re
from collections.abc import Iterator, Mapping

from f4gemm._errors import ArgumentError
from f4gemm.gpus.hopper import launches, model
from f4gemm.gpus.hopper.fused import FusedTile
from f4gemm.gpus.hopper.tiles import MAX_SPLITS, Tile
from f4gemm.gpus.hopper.wgmma import DirectTile, StagedTile, WideTile
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config, Device, Op
from f4gemm.plan.family import Family, P, Ranking, SelfTest
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.constants import ceil_div

_NAME = re.compile(r"(\w+?)_(\d{1,3})x(\d{1,3})_k(\d{1,2})_d(\d{1,2})")
_TUNED_CANDIDATES = 16


class TileFamily(Family[P]):
    """Any valid shape of tile compiles; `tiles` are the ones that the selector weighs."""

    notes: str
    test_shape: tuple[int, ...]
    test_splits = 3

    def __init__(self, kind: type[Tile], shapes: Mapping[str, str]) -> None:
        self._kind, self.precisions = kind, kind.precisions
        self.parse = functools.lru_cache(maxsize=256)(self._parse)
        self.tiles = [self.parse(f"{kind.kind}_{shape}") for shape in shapes[kind.kind].split()]

    def listing(self) -> Iterator[dict[str, object]]:
        for tile in self.tiles:
            yield {"name": tile.name, "status": "compiled on use", "notes": self.notes}

    def resolve(self, name: str) -> str | None:
        match = _NAME.fullmatch(name)
        return self.parse(name).name if match and match[1] == self._kind.kind else None

    def candidates(self, problem: P, device: Device) -> list[Config]:
        ranking = sorted(self.rank(problem, device), key=lambda entry: entry[1])
        return [config for config, _ in ranking[:_TUNED_CANDIDATES]]

    def self_tests(self, every_kernel: bool) -> Iterator[SelfTest]:
        for precision in self.precisions:
            for tile in self.tiles if every_kernel else self.tiles[:1]:
                yield SelfTest(Config(tile.name, self.test_splits), self.test_shape, precision)

    def _parse(self, name: str) -> Tile:
        tile = self._kind.of(name.removeprefix(self._kind.kind))
        if flaw := tile.flaw():
            raise ArgumentError(f"kernel={name!r} cannot be built: {flaw}")
        return tile


class DenseFamily(TileFamily[GemmProblem]):
    notes = "GEMM"
    test_shape = (19, 144, 1824)

    def unsupported(self, problem: GemmProblem, config: Config, device: Device) -> str | None:
        tile = self.parse(config.kernel)
        return tile.unsupported(problem, useful_splits(problem.k, tile, config.splits))

    def rank(self, problem: GemmProblem, device: Device) -> Ranking:
        return [
            (Config(tile.name, splits), model.estimate_us(problem, tile, splits, device))
            for tile in self.tiles
            if tile.tokens < 2 * max(problem.m, self.tiles[0].tokens) and tile.suits(problem)
            for splits in _promising_splits(problem, tile, device)
            if tile.unsupported(problem, splits) is None
        ]

    def follows_row(self, problem: GemmProblem, config: Config, timed: Op) -> bool:
        return not problem.b_scale.uneven or self.parse(config.kernel).is_preferred(problem)

    def plan(self, plan: PlanBuilder, problem: GemmProblem, config: Config, device: Device) -> int:
        tile = self.parse(config.kernel)
        splits = useful_splits(problem.k, tile, config.splits)
        launches.plan_gemm(plan, problem, tile, splits, device)
        return splits


def useful_splits(k: int, tile: Tile, splits: int) -> int:
    """Splits beyond the steps of K would have nothing to do."""
    return min(splits, ceil_div(k, tile.k_step))


def _promising_splits(problem: GemmProblem, tile: Tile, device: Device) -> range:
    """Splits help while they fill idle multiprocessors, or even out the first few rounds."""
    most = min(MAX_SPLITS, max(1, 3 * device.compute_units // tile.count(problem)))
    return range(1, useful_splits(problem.k, tile, most) + 1)


FAMILIES = tuple(
    DenseFamily(kind, model.SHAPES) for kind in (FusedTile, StagedTile, WideTile, DirectTile)
)
