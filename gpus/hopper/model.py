"""The tiles that Hopper calls choose from, and a model of their time.

A call costs a start, the staging of A if it has that launch, and then rounds of blocks. A round
lasts as long as the slower of reading its weights and one multiprocessor's work. Only the order of
the estimates matters. `scripts/fit_hopper_model.py` fits the costs. Those of W4A4 are an H200's,
with calls back to back; the others are an H100's, chained.
"""

import math
from typing import NamedTuple

from f4gemm.gpus.hopper.tiles import Tile
from f4gemm.plan.config import Device
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.constants import Precision, ceil_div

SHAPES = {
    "fused": """
        8x32_k8_d2 8x32_k4_d1 8x64_k4_d1 8x128_k4_d1 16x32_k8_d1 16x64_k4_d1 16x128_k4_d1
    """,
    "wgmma": """
        8x64_k3_d12 8x128_k2_d10 8x192_k1_d8 16x64_k3_d12 16x128_k2_d10 16x192_k1_d7 16x256_k1_d5
        32x64_k3_d12 32x128_k2_d8 32x128_k1_d9 32x192_k1_d6 32x256_k1_d5
        48x64_k2_d8 48x128_k1_d7 48x192_k1_d5 64x64_k2_d8 64x128_k1_d6
        80x64_k2_d6 80x192_k1_d4 96x128_k1_d5 104x192_k1_d4 112x256_k1_d3
        128x64_k2_d4 128x128_k1_d4 160x128_k1_d3 176x128_k1_d3 192x128_k1_d3
    """,
    "wide": """
        8x64_k3_d12 8x64_k1_d5 8x128_k2_d10 8x192_k1_d7 8x256_k1_d5
        16x64_k3_d12 16x64_k1_d4 16x128_k2_d8 16x192_k1_d6 16x256_k2_d4
        32x64_k4_d8 32x64_k3_d9 32x64_k1_d4 32x128_k2_d6 32x192_k1_d5 32x256_k1_d4
        48x64_k2_d6 48x128_k2_d4 48x192_k1_d4 64x64_k2_d4 64x128_k2_d4 64x192_k1_d3 64x256_k1_d3
        96x128_k1_d3 96x192_k1_d3 128x256_k1_d2
    """,
    "direct": """
        16x64_k4_d16 16x64_k1_d8 16x128_k2_d12 16x256_k1_d8 32x64_k4_d16 32x128_k2_d12 32x256_k1_d8
        48x64_k3_d12 64x64_k3_d9 64x128_k2_d8 64x192_k1_d7 96x64_k2_d6
        104x128_k1_d6 104x192_k1_d5 104x256_k1_d5 128x64_k2_d4 128x128_k1_d5 128x192_k1_d4
        128x256_k1_d4 160x128_k1_d4 176x128_k1_d4 176x192_k1_d3 208x128_k1_d3 240x128_k1_d3
        256x128_k1_d3
    """,
}


class Costs(NamedTuple):
    """Microseconds, for one kind of kernel. Work is counted in millions, on one multiprocessor."""

    start: float
    staged_column: float  # the chain of work along one token
    staged_value: float  # for the whole GPU
    block: float  # setting a block up, and draining it
    step: float  # the latency of a step of K, which a block's slices share out
    weight: float  # decoding
    product: float  # the tensor cores
    activation: float  # quantizing A (fused), or else fetching it from L2
    output: float
    partial: float  # partial sums through shared memory
    cluster: float  # a cluster's start and barriers
    remote: float  # partial sums between blocks
    weight_byte: float  # reading memory, for the whole GPU


COSTS: dict[Precision, dict[str, Costs]] = {
    "w4a4": {
        "fused": Costs(1.48, 0, 0, 0.115, 0.263, 20.9, 0.817, 47.4, 79, 0.916, 0.197, 106, 0.475),
        "wgmma": Costs(
            0.592, 75.8, 1.03, 1.84, 0.356, 13.7, 0.148, 2.86, 104, 43.7, 0.327, 201, 0.253
        ),
    },
    "w4a8": {
        "fused": Costs(
            3.54, 0, 0, 0.0021, 0.223, 28.6, 0.956, 52.8, 64.8, 50, 0.301, 114, 0.381
        ),
        "wgmma": Costs(
            3.05, 46.3, 1.46, 2.07, 0.402, 13.3, 0.178, 1.38, 98.1, 39.5, 0.519, 152, 0.351
        ),
    },
    "w4a16": {
        "fused": Costs(
            3.49, 0, 0, 0.0038, 0.0048, 26.7, 0.928, 30.4, 60.1, 50, 0.315, 119, 0.421
        ),
        "wide": Costs(
            2.99, 30.9, 2.41, 2.04, 0.273, 17.1, 0.271, 3.28, 56.7, 23.6, 0.557, 143, 0.342
        ),
        "direct": Costs(
            2.38, 0, 0, 2.04, 0.258, 26.6, 0.24, 8.4, 41.5, 23, 0.493, 151, 0.274
        ),
    },
}  # fmt: skip
# A cluster stays within one group of multiprocessors. Of 132, clusters of 1 to 8 can fill so many.
_FILLED = (132, 132, 117, 120, 110, 102, 105, 120)


def estimate_us(
    problem: GemmProblem, tile: Tile, splits: int, device: Device, costs: Costs | None = None
) -> float:
    costs = costs or COSTS[problem.precision][tile.kind]
    m, n, k = problem.m, problem.n, problem.k
    blocks = ceil_div(m, tile.tokens) * ceil_div(n, tile.rows) * splits
    at_once = max(1, device.compute_units * _FILLED[splits - 1] // _FILLED[0])
    together = min(tile.resident, ceil_div(blocks, at_once))  # blocks on one multiprocessor
    at_once *= together
    rounds = ceil_div(blocks, at_once)
    steps = ceil_div(ceil_div(k, tile.k_step), splits)
    depth = together * steps * tile.k_step / 1e6
    outputs = together * min(m, tile.tokens) * tile.rows / 1e6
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
