"""The tiles that a stack of experts chooses from, and a model of their time.

The host never sees the routing, so the model takes the mean of an even one and a skewed one. Only
the order of the estimates matters. `scripts/fit_hopper_model.py` fits the costs, on an H100.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from f4gemm.gpus.hopper.experts.launches import Sorted
from f4gemm.gpus.hopper.experts.tiles import SlotTile, Sorted16Tile
from f4gemm.gpus.hopper.model import slower
from f4gemm.plan.config import Device
from f4gemm.plan.experts import ExpertsProblem, GroupedProblem, Stack, StackProblem
from f4gemm.quant.constants import ceil_div, round_up

SHAPES = {
    "sorted16": """
        8x64_k1_d3 8x128_k1_d4 16x64_k1_d4 16x128_k1_d3 32x192_k1_d4 32x256_k1_d3
        64x192_k1_d6 64x256_k1_d6 96x192_k1_d5 96x256_k1_d4 128x256_k1_d4 160x128_k1_d4
    """,
    "sorted8": """
        32x256_k1_d4 64x192_k1_d4 64x256_k1_d4 96x128_k1_d4 96x192_k1_d4 96x256_k1_d3
        128x128_k1_d4 160x128_k1_d3
    """,
    "slots": "8x32_k4_d2 8x64_k4_d2",
}


class Costs(NamedTuple):
    """Microseconds, for one kind of GEMM. Work is counted in millions, on one multiprocessor."""

    start: float
    weight: float  # decoding
    latency: float  # likewise, but shared out over the warpgroups that run side by side
    product: float  # the tensor cores
    activation: float  # fetching it from L2
    tile: float  # setting one up, and draining it
    output: float
    tail: float  # the share of a tile's time for which the last one runs alone
    weight_byte: float  # reading memory, for the whole GPU
    slot_byte: float  # staging, and adding up shares, for the whole GPU


COSTS = {
    "sorted16": Costs(4.55, 11.3, 6.58, 0.208, 5.66, 0.939, 54.2, 0.622, 0.261, 0.553),
    "sorted8": Costs(2.05, 7.19, 6.87, 0.138, 0.0677, 0.81, 95.3, 1.5, 0.27, 0.616),
}

# A layer that runs slot by slot: its start, and a million bytes of weights.
_SLOTS_START, _SLOTS_BYTE = 7.5, 0.34
_SLOT_WARPS = 14  # for each multiprocessor, that the gate_up GEMM wants at least
_SPREADS = (-1.3, -0.4, 0.4, 1.3)  # equally likely counts, in standard deviations


class _Load(NamedTuple):
    """What a routing is expected to give."""

    experts: float
    tiles: float
    width: float  # of all the tiles together


def sorted_us(problem: StackProblem, tile: Sorted, device: Device) -> float:
    return math.sqrt(math.prod(routed_us(problem, tile, device, each) for each in (False, True)))


def routed_us(problem: StackProblem, tile: Sorted, device: Device, skewed: bool) -> float:
    slots, load = _routed(problem, tile, skewed)
    if isinstance(problem, GroupedProblem):
        return _gemm_us(problem.b, tile, slots, load, device)
    down = min(_gemm_us(problem.down, each, slots, load, device) for each in _down_tiles(tile))
    return _gemm_us(problem.gate_up, tile, slots, load, device) + down


def sorted_down(problem: ExpertsProblem, tile: Sorted, device: Device) -> Sorted16Tile:
    slots, load = _routed(problem, tile, skewed=False)
    return min(_down_tiles(tile), key=lambda it: _gemm_us(problem.down, it, slots, load, device))


def slots_us(problem: ExpertsProblem, tile: SlotTile, splits: int, device: Device) -> float:
    """Slots that share an expert share its bytes in L2, but not its decoding."""
    slots, weights = problem.m * problem.top_k, 3 * problem.n * problem.k
    warps = slots * ceil_div(2 * problem.n, 32) * tile.slices * splits / device.compute_units
    latency = 2 * max(0, _SLOT_WARPS / warps - 1) + 0.4 * (splits - 1) + tile.rows / 100
    return _SLOTS_START + slots * weights * 17 / 32e6 * _SLOTS_BYTE + latency


def slots_down(problem: ExpertsProblem) -> tuple[SlotTile, int]:
    """A warp should take about three steps. Small blocks spread evenly over the multiprocessors."""
    steps, k_slices = ceil_div(problem.n, SlotTile.k_step), max(1, 8 // problem.top_k)
    if steps <= 2:
        return SlotTile(8, 32, problem.top_k, 1), steps if problem.m == 1 else 1
    splits = ceil_div(min(4, ceil_div(steps, 3 * k_slices)), problem.m)
    return SlotTile(8, 32, problem.top_k * k_slices, 2), splits


@lru_cache(maxsize=256)
def _down_tiles(tile: Sorted) -> list[Sorted16Tile]:
    """They share the groups, and so the tokens.

    The down GEMM is never on fp8, which needs a scale for each whole row of the intermediate
    result. No block of the gate_up GEMM could know that.
    """
    if isinstance(tile, Sorted16Tile):
        return [tile]
    listed = (Sorted16Tile.of(shape) for shape in SHAPES["sorted16"].split())
    alike = [each for each in listed if each.tokens == tile.tokens]
    return alike or [Sorted16Tile(tile.tokens, 64, 1, 2)]


def _routed(problem: StackProblem, tile: Sorted, skewed: bool) -> tuple[float, _Load]:
    """The slots whose experts are here, and their load."""
    slots: float = problem.m * problem.top_k
    if isinstance(problem, ExpertsProblem) and problem.expert_map:
        slots *= min(1, problem.experts / problem.expert_map.columns)
    return slots, _load(slots, problem.m, problem.experts, tile.tokens, tile.widths, skewed)


def _gemm_us(stack: Stack, tile: Sorted, slots: float, load: _Load, device: Device) -> float:
    costs, row_tiles = COSTS[tile.kind], ceil_div(stack.n, tile.rows)
    depth = round_up(stack.k, tile.k_step) / 1e6
    side_by_side = tile.resident * (tile.threads // 128 - 1)
    per_row = depth * load.tiles * (costs.weight + costs.latency / side_by_side)
    per_row += load.width * (depth * costs.product + costs.output / 1e6)
    per_tile = load.tiles * costs.tile / tile.resident + slots * depth * costs.activation
    work = row_tiles * (tile.rows * per_row + per_tile)
    memory = load.experts * stack.n * stack.k * 17 / 32e6 * costs.weight_byte
    tail = work / (load.tiles * row_tiles) * tile.resident * costs.tail
    moved = slots * stack.n * 2 / 1e6 * costs.slot_byte
    return costs.start + slower(memory, work / device.compute_units) + tail + moved


@lru_cache(maxsize=4096)
def _load(slots: float, most: int, experts: int, tokens: int, widths: int, skewed: bool) -> _Load:
    """Each expert's count is Poisson, and at most `most`."""
    chosen = tiles = width = 0.0
    narrowest, quarter = tokens - (widths - 1) * tokens // 4, tokens // 4
    for size, mean in _popularity(slots, experts, skewed):
        used = size * -math.expm1(-mean)
        chosen += used
        for spread in _SPREADS:
            count = max(1, round(min(most, size * mean / used + spread * math.sqrt(mean))))
            full, rest = divmod(count - 1, tokens)
            tiles += used * (full + 1) / len(_SPREADS)
            last = max(narrowest, round_up(rest + 1, quarter))
            width += used * (full * tokens + last) / len(_SPREADS)
    return _Load(chosen, tiles, width)


def _popularity(slots: float, experts: int, skewed: bool) -> Iterator[tuple[int, float]]:
    """Sets of experts, and the slots of each member. Skewed, the i-th has a weight of 1 / i."""
    if not skewed:
        yield experts, slots / experts
        return
    total = math.log((experts + 0.5) / 0.5)
    for power in range(experts.bit_length()):
        first, end = 1 << power, min(2 << power, experts + 1)
        yield end - first, slots * math.log((end - 0.5) / (first - 0.5)) / total / (end - first)
