"""A cost model that orders our own kernels' tiles and splits.

It is not fitted: these kernels have never been timed on AMD hardware. Its µs rank one config
against another, and `f4gemm tune` replaces them with measurements.
"""

from typing import NamedTuple

from f4gemm.gpus.cdna.own_plan import converts_a, steps, stores_directly
from f4gemm.gpus.cdna.source.geometry import CDNA3, CDNA4, STEP_BLOCKS, GemmSpec
from f4gemm.plan.problems import BITS, GemmProblem
from f4gemm.quant.constants import BLOCK, BLOCK_BYTES, ceil_div


class _Rates(NamedTuple):
    memory: float
    unpack: float  # a wave's time for 16 rows by 128 of K
    mfma_per_bit: float  # by 16 columns


# Assumptions, in µs and bytes per µs. A vector instruction takes 4 clocks.
_CLOCK = 1 / 2400
_LAUNCH = 2.0
_ROUND_TRIP = 1.0  # to memory under load: the time that two steps of a workgroup take at least
_CU_LOAD_RATE = 64 * 2400  # a CU's vector cache fills at 64 bytes a clock
_BARRIER = 100 * _CLOCK  # with the first read of LDS after it
_REQUEST = 64 * 4 * _CLOCK  # a step's loads and their addresses; only another wave can hide them
# A wave's time for 16 rows by 128 of K.
_QUANTIZE = 0.1  # 60 instructions
_SPLIT_FP16 = 160 * 4 * _CLOCK
_RATES = {
    # Memory: what the model of aiter's objects finds in AMD's measurements. MFMA: AMD's ISA guide
    # gives 16, 32 and 4 x 16 clocks.
    CDNA4: _Rates(4.8e6, 16 * 4 * _CLOCK, 4 * _CLOCK),
    CDNA3: _Rates(3.2e6, 88 * 4 * _CLOCK, 8 * _CLOCK),  # the same share of its peak; 8 x 16 clocks
}

_PACKED_BLOCK_BYTES = BLOCK_BYTES + 1


def estimate(problem: GemmProblem, spec: GemmSpec, splits: int, compute_units: int) -> float:
    """Modelled µs of all the launches."""
    m, n, blocks = problem.m, problem.n, problem.k // BLOCK
    depth = ceil_div(steps(problem.k), splits)
    workgroups = ceil_div(m, spec.rows) * ceil_div(n, spec.columns) * splits
    gemm = gemm_launch(spec, workgroups, depth, m, n * blocks, compute_units)
    if converts_a(problem, spec):
        gemm += small_launch(spec, m * problem.a.row_bytes)
    if not stores_directly(problem, spec, splits):
        gemm += small_launch(spec, 2 * splits * m * n * BITS["fp32"] // 8)
    return gemm


def gemm_launch(
    spec: GemmSpec, workgroups: int, depth: int, m: int, b_blocks: float, compute_units: int
) -> float:
    """Each workgroup takes `depth` 512s of K and up to `m` rows. Together they read `b_blocks`."""
    per_cu = ceil_div(workgroups, compute_units)
    round_trips = ceil_div(depth * STEP_BLOCKS, 2 * spec.step_blocks)
    waiting = ceil_div(per_cu, spec.occupancy) * round_trips * _ROUND_TRIP
    working = per_cu * depth * _work(spec, m)
    streaming = b_blocks * _PACKED_BLOCK_BYTES / _RATES[spec.chip].memory
    # The three overlap, but not perfectly: the smaller ones still break ties.
    return _LAUNCH + max(waiting, working, streaming) + 0.25 * min(waiting, working)


def _work(spec: GemmSpec, m: int) -> float:
    """A workgroup's time for 512 of K: that of its loads, vector or matrix instructions."""
    down, across, rates = spec.rows // 16, spec.columns // 16, _RATES[spec.chip]
    a_block_bytes = 4 * spec.a_block_words + spec.a_scaled
    loaded = STEP_BLOCKS * (min(m, spec.rows) * a_block_bytes + spec.columns * _PACKED_BLOCK_BYTES)
    if spec.bits == 16:
        vector = across * rates.unpack + (spec.a_terms - 1) * down * _SPLIT_FP16
    else:
        vector = 0 if spec.a_scaled else down * _QUANTIZE
    matrix = down * across * spec.a_terms * spec.bits * rates.mfma_per_bit
    barriers = STEP_BLOCKS // spec.step_blocks if spec.tiled else 0
    exposed = barriers * (_BARRIER + _REQUEST * (spec.occupancy == 1))
    return max(loaded / _CU_LOAD_RATE, vector, matrix) + exposed


def small_launch(spec: GemmSpec, bytes_moved: float) -> float:
    return _LAUNCH + _ROUND_TRIP + bytes_moved / _RATES[spec.chip].memory
