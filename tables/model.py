"""A cost model of aiter's gfx950 objects, for shapes that no table has.

Each object takes all of a compute unit's LDS, so workgroups run in rounds of one per unit:

    time = start + hypot(rounds * (K steps * step + epilogue), operand bytes / bandwidth)

Ten constants, and a factor on each object's step and epilogue, are fitted to AMD's measurements by
`python -m f4gemm.tools.table.fit`. None depends on a shape.
"""

import json
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from f4gemm.hsaco.catalog import AiterObject
from f4gemm.hsaco.families import K_STEP
from f4gemm.plan.config import Config
from f4gemm.quant.constants import ceil_div

FITTED = Path(__file__).with_name("data") / "gfx950_model.json"

_BYTES_PER_VALUE = 4.25 / 8
_LARGEST_TILE = 256


class Constants(NamedTuple):
    """Times are in µs; those that scale with the tile are for 256 x 256."""

    start: float
    step_latency: float
    step_loads: float  # scales with the rows of A and B that a step reads
    step_mfma: float  # scales with the tile's area
    mfma_contention: float  # the slowdown when every compute unit is busy, as a share
    epilogue_latency: float
    epilogue_stores: float  # scales with the outputs that a tile really has
    store_contention: float
    tail_overlap: float  # the share of a last round's idle time that drifting workgroups recover
    bytes_per_us_per_unit: float


class Tile(NamedTuple):
    """Numbers for one object, or arrays for many."""

    m: Any
    n: Any
    step_factor: Any = 1.0
    epilogue_factor: Any = 1.0


class Estimate(NamedTuple):
    """A modelled time and its terms. Fields are numbers, or arrays where `evaluate` got arrays."""

    us: Any
    workgroups: Any
    rounds: Any
    k_steps: Any
    step_us: Any
    epilogue_us: Any
    memory_us: Any

    def why(self) -> str:
        return (
            f"{self.workgroups:.0f} workgroups in {self.rounds:.0f} round(s) of"
            f" {self.k_steps:.0f} K steps at {self.step_us:.2f} µs plus {self.epilogue_us:.1f} µs"
            f" to store; reading the operands takes {self.memory_us:.1f} µs"
        )


def evaluate(
    c: Constants, tile: Tile, shape: tuple[Any, Any, Any], units: Any, splits: int
) -> Estimate:
    """The model itself, for `shape` = (M, N, K).

    It uses operators only, so that numbers, numpy and the fit's autograd share one formula.
    """
    m, n, k = shape
    all_steps = ceil_div(k, K_STEP)
    k_steps = ceil_div(all_steps, splits)
    row_tiles = ceil_div(m, tile.m)
    tiles = row_tiles * ceil_div(n, tile.n)
    workgroups = tiles * ceil_div(all_steps, k_steps)
    rounds = ceil_div(workgroups, units)
    busy = workgroups / (rounds * units)
    loads = c.step_loads * (m / row_tiles + tile.n) / (2 * _LARGEST_TILE)
    mfma = c.step_mfma * tile.m * tile.n / _LARGEST_TILE**2 * (1 + c.mfma_contention * busy)
    step = tile.step_factor * (c.step_latency + loads + mfma)
    stores = c.epilogue_stores * m * n / tiles / _LARGEST_TILE**2 * (1 + c.store_contention * busy)
    epilogue = tile.epilogue_factor * (c.epilogue_latency + stores)
    paid_rounds = rounds - c.tail_overlap * (1 - busy) * (rounds - 1)
    compute = paid_rounds * (k_steps * step + epilogue)
    memory = (m + n) * k * _BYTES_PER_VALUE / (c.bytes_per_us_per_unit * units)
    us = c.start + (compute**2 + memory**2) ** 0.5  # the two overlap, but never fully
    return Estimate(us, workgroups, rounds, k_steps, step, epilogue, memory)


def estimate(obj: AiterObject, m: int, n: int, k: int, splits: int, compute_units: int) -> Estimate:
    """One object's GEMM alone. No measured row splits K, so the atomics' cost is left out."""
    tile = _tile(obj.name, obj.tile_m, obj.tile_n)
    return evaluate(_fitted()[0], tile, (m, n, k), compute_units, splits)


def rank(
    objects: Iterable[AiterObject], m: int, n: int, k: int, compute_units: int
) -> list[tuple[Config, float]]:
    """The given objects with modelled µs, best first. The caller passes only safe ones."""
    objects = list(objects)
    if not objects:
        return []
    configs, tiles = _columns(tuple((obj.name, obj.tile_m, obj.tile_n) for obj in objects))
    shape = float(m), float(n), float(k)
    times = evaluate(_fitted()[0], tiles, shape, compute_units, 1).us.tolist()
    return sorted(zip(configs, times, strict=True), key=lambda entry: entry[1])


@cache
def _fitted() -> tuple[Constants, Mapping[str, Mapping[str, float]]]:
    stored = json.loads(FITTED.read_text())
    return Constants(**stored["constants"]), stored["factors"]


def _tile(name: str, m: int, n: int) -> Tile:
    return Tile(m, n, **_fitted()[1].get(name, {}))


@lru_cache(maxsize=64)
def _columns(objects: tuple[tuple[str, int, int], ...]) -> tuple[list[Config], Tile]:
    tiles = np.array([_tile(*obj) for obj in objects])
    return [Config(name) for name, _, _ in objects], Tile(*tiles.T)
