"""The launches of one of our own GEMM kernels.

    quantize, unless the kernel is fused -> GEMM -> reduce, if K is split

The kernels take ragged shapes, both layouts and the whole epilogue, so nothing is ever staged.
"""

from f4gemm.gpus.cdna import support
from f4gemm.gpus.cdna.source.geometry import DTYPE_CODES, STEP_BLOCKS, GemmKernel
from f4gemm.gpus.cdna.support import Args, Draft, Rows
from f4gemm.plan.config import Config
from f4gemm.plan.launches import Launch, Plan, Pointer
from f4gemm.plan.problems import FLOAT_BYTES, Float, Problem
from f4gemm.quant.constants import (
    BLOCK,
    ROUNDING_CARRY,
    SCALE_TILE_ROWS,
    ceil_div,
    round_up,
    shuffled_scale_shape,
)

_MAX_OFFSET = (1 << 31) - 16  # a tile's bytes are addressed from its first, in 31 bits
_MAX_ROWS = 1 << 19  # in one launch: 16-row tiles must fit a grid's y
_MAX_PARTIAL_BYTES = 128 << 20  # beyond this, the rows take turns in the same scratch


def steps(k: int) -> int:
    """Loop steps in K, which is also the most splits that can each have work."""
    return ceil_div(k, STEP_BLOCKS * BLOCK)


def addressable(rows: int, stride: int, row_bytes: int) -> bool:
    return (rows - 1) * stride + row_bytes <= _MAX_OFFSET


def stores_directly(problem: Problem, kernel: GemmKernel, splits: int) -> bool:
    """Whether the GEMM finishes the output itself. `reduce` has no limit on strides."""
    stride = max(problem.out_stride, problem.bias_stride)
    return splits == 1 and addressable(kernel.tile.rows, stride, problem.n * FLOAT_BYTES["fp32"])


def build(problem: Problem, kernel: GemmKernel, splits: int) -> Plan:
    splits, draft = min(splits, steps(problem.k)), Draft()
    a = Rows(Pointer("a"), problem.a_stride)
    a_scale = None if kernel.fused else Rows(Pointer("a_scale"), problem.a_scale_stride)
    if problem.a_dtype != "fp4" and not kernel.fused:
        a, a_scale = _quantize(draft, problem, problem.a_dtype)

    if stores_directly(problem, kernel, splits):
        for rows in _turns(problem.m, _MAX_ROWS):
            output = support.output_arguments(problem, rows.start, problem.alpha)
            draft.launches.append(_gemm(problem, kernel, 1, rows, a, a_scale, output))
    else:
        row_bytes = problem.n * FLOAT_BYTES["fp32"]
        fitting = _MAX_PARTIAL_BYTES // (splits * row_bytes) // 64 * 64  # whole tiles of any kernel
        height = min(max(fitting, 64), _MAX_ROWS, problem.m)
        partials, split_stride = draft.reserve(splits * height, row_bytes), height * row_bytes
        output = {
            **partials.named("out"),
            "split_stride": split_stride,
            "out_dtype": DTYPE_CODES["fp32"],
            "alpha": 1.0,
        }
        for rows in _turns(problem.m, height):
            draft.launches += [
                _gemm(problem, kernel, splits, rows, a, a_scale, output),
                support.epilogue(
                    problem,
                    partials,
                    "fp32",
                    alpha=problem.alpha,
                    splits=splits,
                    split_stride=split_stride,
                    rows=rows,
                ),
            ]
    return Plan("gfx950", Config(kernel.name, splits), tuple(draft.launches), draft.scratch_bytes)


def _turns(m: int, height: int) -> list[range]:
    return [range(first, min(first + height, m)) for first in range(0, m, height)]


def _quantize(draft: Draft, problem: Problem, dtype: Float) -> tuple[Rows, Rows]:
    """A's scales take the layout of B's, since the GEMM has one switch for both."""
    rows, columns = problem.m, problem.k // BLOCK
    if problem.scales_shuffled:
        rows, columns = round_up(rows, SCALE_TILE_ROWS), shuffled_scale_shape(rows, columns)[1]
    packed, scales = draft.reserve(problem.m, problem.k // 2), draft.reserve(rows, columns)
    draft.launches.append(
        support.quantize(
            Rows(Pointer("a"), problem.a_stride),
            packed,
            scales.pointer,
            m=problem.m,
            k=problem.k,
            dtype=dtype,
            rounding=problem.rounding,
            shuffle=problem.scales_shuffled,
            scale_rows=rows,
        )
    )
    return packed, scales


def _gemm(
    problem: Problem,
    kernel: GemmKernel,
    splits: int,
    rows: range,
    a: Rows,
    a_scale: Rows | None,
    output: Args,
) -> Launch:
    split_steps, long_splits = divmod(steps(problem.k), splits)
    arguments = {
        **a.from_row(rows.start).named("a"),
        **Rows(Pointer("b"), problem.b_stride).named("b"),
        **Rows(Pointer("b_scale"), problem.b_scale_stride).named("b_scale"),
        "m": len(rows),
        "n": problem.n,
        "blocks": problem.k // BLOCK,
        "split_steps": split_steps,
        "long_splits": long_splits,
        "b_shuffled": int(problem.b_shuffled),
        "scales_shuffled": int(problem.scales_shuffled),
        **output,
    }
    if a_scale is None:
        arguments["carry"] = ROUNDING_CARRY[problem.rounding]
    else:
        arguments |= a_scale.from_row(rows.start).named("a_scale")
    grid = ceil_div(problem.n, kernel.tile.columns), ceil_div(len(rows), kernel.tile.rows), splits
    return support.launch(kernel.object_name(problem.a_dtype), grid, arguments)
