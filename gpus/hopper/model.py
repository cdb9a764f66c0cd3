"""The tiles that Hopper calls choose from, and a model of their time.

A call costs a start, the staging of A if it has that launch, and then rounds of blocks. A round
lasts as long as the slower of reading its weights and one block's work. Only the order of the
estimates matters. `scripts/fit_hopper_model.py` fits the costs; these are an H200's.
"""

import math
from typing import NamedTuple

from f4gemm.gpus.hopper.tiles import Tile, parse
from f4gemm.plan.config import Device
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.constants import ceil_div

_NAMES = """
    fused_8x32_k8_d2 fused_8x32_k4_d1 fused_8x64_k4_d1 fused_8x128_k4_d1
    fused_16x32_k8_d1 fused_16x64_k4_d1 fused_16x128_k4_d1
    wgmma_8x64_k3_d12 wgmma_8x128_k2_d10 wgmma_8x192_k1_d8
    wgmma_16x64_k3_d12 wgmma_16x128_k2_d10 wgmma_16x192_k1_d7 wgmma_16x256_k1_d5
    wgmma_32x64_k3_d12 wgmma_32x128_k2_d8 wgmma_32x128_k1_d9 wgmma_32x192_k1_d6 wgmma_32x256_k1_d5
    wgmma_48x64_k2_d8 wgmma_48x128_k1_d7 wgmma_48x192_k1_d5 wgmma_64x64_k2_d8 wgmma_64x128_k1_d6
    wgmma_80x64_k2_d6 wgmma_80x192_k1_d4 wgmma_96x128_k1_d5 wgmma_104x192_k1_d4 wgmma_112x256_k1_d3
    wgmma_128x64_k2_d4 wgmma_128x128_k1_d4 wgmma_160x128_k1_d3 wgmma_176x128_k1_d3
    wgmma_192x128_k1_d3
"""
TILES = tuple(map(parse, _NAMES.split()))


class Costs(NamedTuple):
    """Microseconds, for one kind of kernel. Work is counted in millions, on one multiprocessor."""

    start: float
    staged_column: float  # the chain of work along one token
    staged_value: float  # for the whole GPU
    block: float  # setting a block up, and draining it
    step: float  # the latency of a step of K, which a block's slices share out
    weight: float  # decoding
    product: float  # the tensor cores
    activation: float  # quantizing A (fused), or fetching it from L2 (wgmma)
    output: float
    partial: float  # partial sums through shared memory
    cluster: float  # a cluster's start and barriers
    remote: float  # partial sums between blocks
    weight_byte: float  # reading memory, for the whole GPU


COSTS = {
    "fused": Costs(1.48, 0, 0, 0.115, 0.263, 20.9, 0.817, 47.4, 79, 0.916, 0.197, 106, 0.475),
    "wgmma": Costs(0.592, 75.8, 1.03, 1.84, 0.356, 13.7, 0.148, 2.86, 104, 43.7, 0.327, 201, 0.253),
}
# A cluster stays within one group of multiprocessors. Of 132, clusters of 1 to 8 can fill so many.
_FILLED = (132, 132, 117, 120, 110, 102, 105, 120)


def promising_splits(problem: GemmProblem, tile: Tile, most: int, device: Device) -> range:
    """Splits help while they fill idle multiprocessors, or even out the first few rounds."""
    blocks = ceil_div(problem.m, tile.tokens) * ceil_div(problem.n, tile.rows)
    return range(1, min(most, max(1, 3 * device.compute_units // blocks)) + 1)


def estimate_us(
    problem: GemmProblem, tile: Tile, splits: int, device: Device, costs: Costs | None = None
) -> float:
    costs = costs or COSTS[tile.kind]
    m, n, k = problem.m, problem.n, problem.k
    blocks = ceil_div(m, tile.tokens) * ceil_div(n, tile.rows) * splits
    at_once = max(1, device.compute_units * _FILLED[splits - 1] // _FILLED[0])
    rounds = ceil_div(blocks, at_once)
    steps = ceil_div(ceil_div(k, tile.k_step), splits)
    depth, outputs = steps * tile.k_step / 1e6, min(m, tile.tokens) * tile.rows / 1e6
    read_tokens = min(m, tile.tokens) if tile.kind == "fused" else tile.tokens

    multiply = _slower(
        ceil_div(steps, tile.slices) * costs.step,
        depth * tile.rows * math.hypot(costs.weight, tile.tokens * costs.product),
    )
    multiply += depth * read_tokens * costs.activation
    memory = n * k * 17 / 32e6 * costs.weight_byte
    finish = outputs / splits * costs.output
    if not tile.cuts_k(splits):  # the same blocks go on, in even rounds
        streaming = _slower(memory, rounds * (multiply + finish) - finish) + finish + costs.block
    else:
        finish += costs.block + outputs * tile.slices * costs.partial
        finish += costs.cluster + outputs * costs.remote if splits > 1 else 0
        full = memory * at_once / blocks
        streaming = (rounds - 1) * _slower(full, multiply) + rounds * finish
        streaming += _slower(memory - (rounds - 1) * full, multiply)
    return costs.start + k / 1e6 * (costs.staged_column + m * costs.staged_value) + streaming


def _slower(first: float, second: float) -> float:
    """A soft maximum, since two things never overlap perfectly."""
    return float((first**4 + second**4) ** 0.25)
