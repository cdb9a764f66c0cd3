"""A cost model that orders our own kernels' tiles and splits.

It is not fitted: these kernels have never been timed on AMD hardware. Its µs rank one config
against another, and `f4gemm tune` replaces them with measurements.
"""

from f4gemm.gpus.cdna.own_plan import steps, stores_directly
from f4gemm.gpus.cdna.source.geometry import STEP_BLOCKS, GemmKernel
from f4gemm.plan.problems import BITS, GemmProblem
from f4gemm.quant.constants import BLOCK, BLOCK_BYTES, ceil_div

# Assumptions, in µs and bytes per µs.
_LAUNCH = 2.0
_ROUND_TRIP = 1.0  # to memory under load: the time that two steps of a workgroup take at least
_MEMORY_RATE = 4.8e6  # what the model of aiter's objects finds in AMD's measurements
_CU_LOAD_RATE = 64 * 2400  # a CU's vector cache fills at 64 bytes a clock
_QUANTIZE_STEP = 0.1  # 60 vector instructions of 4 clocks for each 16 rows

_PACKED_BLOCK_BYTES = BLOCK_BYTES + 1


def estimate(problem: GemmProblem, kernel: GemmKernel, splits: int, compute_units: int) -> float:
    """Modelled µs of all the launches."""
    m, n, blocks = problem.m, problem.n, problem.k // BLOCK
    rows, columns = kernel.tile
    depth = ceil_div(steps(problem.k), splits)
    per_cu = ceil_div(ceil_div(m, rows) * ceil_div(n, columns) * splits, compute_units)

    a_block_bytes = BLOCK * BITS["bf16"] // 8 if kernel.fused else _PACKED_BLOCK_BYTES
    step_bytes = STEP_BLOCKS * (min(m, rows) * a_block_bytes + columns * _PACKED_BLOCK_BYTES)
    step = max(step_bytes / _CU_LOAD_RATE, kernel.fused * rows // 16 * _QUANTIZE_STEP)
    waiting = ceil_div(per_cu, kernel.occupancy) * ceil_div(depth, 2) * _ROUND_TRIP
    working = per_cu * depth * step
    streaming = n * blocks * _PACKED_BLOCK_BYTES / _MEMORY_RATE
    # The three overlap, but not perfectly: the smaller ones still break ties.
    gemm = _LAUNCH + max(waiting, working, streaming) + 0.25 * min(waiting, working)

    if problem.a_scale is None and not kernel.fused:
        gemm += _small_launch(m * problem.a.row_bytes)
    if not stores_directly(problem, kernel, splits):
        gemm += _small_launch(2 * splits * m * n * BITS["fp32"] // 8)
    return gemm


def _small_launch(bytes_moved: int) -> float:
    return _LAUNCH + _ROUND_TRIP + bytes_moved / _MEMORY_RATE
