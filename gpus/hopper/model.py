"""The tiles that Hopper calls choose from, and a model of their time.

A call costs a start, the staging of A if it has that launch, and then rounds of blocks. A round
lasts as long as the slower of reading its weights and one multiprocessor's work. Only the order of
the estimates matters. `scripts/fit_hopper_model.py` fits the costs, to chained calls on an H100.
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
        48x64_k2_d8 48x128_k1_d7 48x192_k1_d5 64x64_k2_d8 64x64_k3_d9 64x128_k1_d6 64x128_k2_d6
        64x192_k1_d5
        80x64_k2_d6 80x192_k1_d4 96x128_k1_d5 104x192_k1_d4 112x256_k1_d3
        128x64_k2_d4 128x128_k1_d4 160x128_k1_d3 176x128_k1_d3 192x128_k1_d3
    """,
    "wide": """
        8x64_k3_d12 8x128_k2_d10 8x192_k1_d7 8x256_k1_d5
        16x64_k3_d12 16x64_k1_d4 16x128_k2_d8 16x192_k1_d6 16x256_k2_d4
        32x64_k4_d8 32x64_k3_d9 32x64_k1_d4 32x128_k2_d6 32x192_k1_d5 32x256_k1_d4
        48x64_k2_d6 48x128_k2_d4 48x192_k1_d4 64x64_k2_d4 64x128_k2_d4 64x192_k1_d3 64x256_k1_d3
        96x64_k2_d6 96x128_k1_d6 104x192_k1_d5 128x128_k1_d5 128x256_k1_d4
        176x192_k1_d3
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
    shared_byte: float  # reading L2, for the whole GPU: operands that several blocks fetch
    split: float  # each doubling of a cluster
    last_step: float  # weights that are multiplied after memory has delivered all


_WIDE = Costs(
    3.09, 4.33, 1.88, 1.33, 0.32, 17.1, 0.272, 1.63, 55.6, 17.6, 0.44, 133, 0.346, 0.09, 0.095, 5.97
)  # fmt: skip
_QUANTIZED = {
    "fused": Costs(
        3.63, 0, 0, 0, 0.0995, 18.3, 0.876, 7.71, 9.12, 7.27, 0.0859, 161, 0.494, 0.248, 0.016, 12.9
    ),
    "wgmma": Costs(
        3.12, 7.79, 1.6, 1.29, 0.418, 13.1, 0.181, 0.3, 99.4, 50.5, 0.302, 142, 0.35, 0.1, 0.13, 5.8
    ),
    "wide": _WIDE,
}  # fmt: skip
_AS_GIVEN = {
    "fused": Costs(
        3.5, 0, 0, 0, 0.0021, 22, 0.925, 4.19, 8.14, 6.86, 0.103, 102, 0.441, 0.184, 0.016, 11.5
    ),
    "direct": Costs(
        2.4, 0, 0, 1.27, 0.316, 26.5, 0.275, 4.09, 53.3, 20.1, 0.211, 160, 0.256, 0.099, 0.115, 7.34
    ),
    "wide": _WIDE,
}  # fmt: skip
COSTS: dict[Precision, dict[str, Costs]] = {
    "w4a4": _QUANTIZED,
    "w4a8": _QUANTIZED,
    "w4a16": _AS_GIVEN,
}
# A cluster stays within one group of multiprocessors. Of 132, clusters of 1 to 8 can fill so many.
_FILLED = (132, 132, 117, 120, 110, 102, 105, 120)


def estimate_us(problem: GemmProblem, tile: Tile, splits: int, device: Device) -> float:
    costs = COSTS[problem.precision][tile.kind]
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

    multiply = slower(
        ceil_div(steps, tile.slices) * costs.step,
        depth * tile.rows * math.hypot(costs.weight, tile.tokens * costs.product),
    )
    multiply += depth * read_tokens * costs.activation
    memory = n * k * 17 / 32e6 * costs.weight_byte
    token_tiles, row_tiles = ceil_div(m, tile.tokens), ceil_div(n, tile.rows)
    fetched = token_tiles * k * (row_tiles * read_tokens * tile.token_bytes + n / 2) / 1e6
    memory = slower(memory, fetched * costs.shared_byte)
    finish = outputs / splits * costs.output + math.log2(splits) * costs.split
    finish += tile.rows * tile.slices * tile.k_step / 1e6 * costs.last_step
    if not tile.cuts_k(splits):  # the same blocks go on, in even rounds
        streaming = slower(memory, rounds * (multiply + finish) - finish) + finish + costs.block
    else:
        finish += costs.block + outputs * tile.slices * costs.partial
        finish += costs.cluster + outputs * costs.remote if splits > 1 else 0
        full = memory * at_once / blocks
        streaming = (rounds - 1) * slower(full, multiply) + rounds * finish
        streaming += slower(memory - (rounds - 1) * full, multiply)
    return costs.start + k / 1e6 * (costs.staged_column + m * costs.staged_value) + streaming


def slower(first: float, second: float) -> float:
    """A soft maximum, since two things never overlap perfectly."""
    return float((first**4 + second**4) ** 0.25)
