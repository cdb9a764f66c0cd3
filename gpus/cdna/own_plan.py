"""The launches of one of our own GEMM kernels.

    quantize, unless the kernel is fused -> GEMM -> reduce, if K is split

The kernels take ragged shapes, both layouts and the whole epilogue, so nothing is ever staged.
"""

from f4gemm.gpus.cdna import support
from f4gemm.gpus.cdna.source.geometry import DTYPE_CODES, STEP_BLOCKS, GemmKernel
from f4gemm.gpus.cdna.support import Chunk
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.launches import Args, Launch, Pointer, Rows
from f4gemm.plan.problems import GemmProblem, Operand
from f4gemm.quant.constants import BLOCK, ROUNDING_CARRY, SCALE_TILE_ROWS, ceil_div, round_up

_MAX_OFFSET = (1 << 31) - 16  # a tile's bytes are addressed from its first, in 31 bits
_MAX_ROWS = 1 << 19  # in one launch: 16-row tiles must fit a grid's y
_MAX_PARTIAL_BYTES = 128 << 20  # beyond this, chunks of rows use the same scratch in turn
_SUM_BYTES = 4


def steps(k: int) -> int:
    """Loop steps in K, which is also the most splits that can each have work."""
    return ceil_div(k, STEP_BLOCKS * BLOCK)


def addressable(rows: int, stride: int, row_bytes: int) -> bool:
    return (rows - 1) * stride + row_bytes <= _MAX_OFFSET


def stores_directly(problem: GemmProblem, kernel: GemmKernel, splits: int) -> bool:
    """Whether the GEMM finishes the output itself. `reduce` has no limit on strides."""
    stride = max(operand.stride for operand in (problem.out, problem.epilogue.bias) if operand)
    return splits == 1 and addressable(kernel.tile.rows, stride, problem.n * _SUM_BYTES)


def add_launches(plan: PlanBuilder, problem: GemmProblem, kernel: GemmKernel, splits: int) -> None:
    a, alpha = Rows(Pointer("a"), problem.a.stride), problem.epilogue.alpha
    a_scale = problem.a_scale and Rows(Pointer("a_scale"), problem.a_scale.stride)
    if not a_scale and not kernel.fused:
        a, a_scale = _quantize(plan, problem)

    if stores_directly(problem, kernel, splits):
        for chunk in support.chunks(problem.m, _MAX_ROWS):
            output = support.output_arguments(problem, chunk.first, alpha)
            plan.add(_gemm(problem, kernel, 1, chunk, a, a_scale, output))
        return
    row_bytes = problem.n * _SUM_BYTES
    fitting = _MAX_PARTIAL_BYTES // (splits * row_bytes) // 64 * 64  # whole tiles of any kernel
    height = min(max(fitting, 64), _MAX_ROWS, problem.m)
    partials = plan.scratch("partial_sums", splits * height, row_bytes)
    split_stride = height * row_bytes
    output = {
        **partials.named("out"),
        "split_stride": split_stride,
        "out_dtype": DTYPE_CODES["fp32"],
        "alpha": 1.0,
    }
    for chunk in support.chunks(problem.m, height):
        plan.add(
            _gemm(problem, kernel, splits, chunk, a, a_scale, output),
            support.epilogue(problem, partials, "fp32", alpha, splits, split_stride, chunk),
        )


def _quantize(plan: PlanBuilder, problem: GemmProblem) -> tuple[Rows, Rows]:
    """A's scales take the layout of B's, since the GEMM has one switch for both."""
    m, k, shuffle = problem.m, problem.k, problem.b_scale.shuffled
    rows = round_up(m, SCALE_TILE_ROWS) if shuffle else m
    packed = plan.scratch("packed_a", m, k // 2)
    stride = Operand.dense("e8m0", rows, k // BLOCK, shuffle).stride
    scales = plan.scratch("packed_a_scale", rows, stride)
    plan.add(support.quantize(problem.a, packed, scales, problem.rounding, rows if shuffle else 0))
    return packed, scales


def _gemm(
    problem: GemmProblem,
    kernel: GemmKernel,
    splits: int,
    chunk: Chunk,
    a: Rows,
    a_scale: Rows | None,
    output: Args,
) -> Launch:
    split_steps, long_splits = divmod(steps(problem.k), splits)
    arguments = {
        **a.from_row(chunk.first).named("a"),
        **Rows(Pointer("b"), problem.b.stride).named("b"),
        **Rows(Pointer("b_scale"), problem.b_scale.stride).named("b_scale"),
        "m": chunk.rows,
        "n": problem.n,
        "blocks": problem.k // BLOCK,
        "split_steps": split_steps,
        "long_splits": long_splits,
        "b_shuffled": int(problem.b.shuffled),
        "scales_shuffled": int(problem.b_scale.shuffled),
        **output,
    }
    if a_scale is None:
        arguments["carry"] = ROUNDING_CARRY[problem.rounding]
    else:
        arguments |= a_scale.from_row(chunk.first).named("a_scale")
    across, height, rows = ceil_div(problem.n, kernel.tile.columns), kernel.tile.rows, chunk.rows
    return support.launch(
        kernel.object_name(problem.a.format),
        lambda m: (across, ceil_div(rows(m), height), splits),
        arguments,
    )
