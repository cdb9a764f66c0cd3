"""The launches of one of our own GEMM kernels.

    convert A, unless the kernel reads it as it is -> GEMM -> reduce, if K is split

The kernels take ragged shapes and both layouts, so B is never staged.
"""

from f4gemm.gpus.cdna import support
from f4gemm.gpus.cdna.source.geometry import DTYPE_CODES, STEP_BLOCKS, STORE_COLUMNS, Chip, GemmSpec
from f4gemm.gpus.cdna.support import Chunk
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.launches import Args, Launch, M, Pointer, Rows
from f4gemm.plan.problems import ALIGNMENT, GemmProblem, Operand
from f4gemm.quant.constants import BLOCK, SCALE_TILE_ROWS, Precision, ceil_div, round_up

_MAX_OFFSET = (1 << 31) - 16  # a tile's bytes are addressed from its first, in 31 bits
_MAX_ROWS = 1 << 19  # in one launch: 16-row tiles must fit a grid's y
_MAX_PARTIAL_BYTES = 128 << 20  # beyond this, chunks of rows use the same scratch in turn
_SUM_BYTES = 4


def steps(k: int) -> int:
    """The most splits of K that can each have work."""
    return ceil_div(k, STEP_BLOCKS * BLOCK)


def converted(given: str, precision: Precision, chip: Chip) -> str:
    """The format that A has after a launch that converts it. fp16 is never rounded to bf16."""
    keeps_fp16 = (given, precision) == ("fp16", "w4a16")
    return given if keeps_fp16 else support.quantized_format(precision, chip)


def addressable(rows: int, stride: int, row_bytes: int) -> bool:
    return (rows - 1) * stride + row_bytes <= _MAX_OFFSET


def converts_a(problem: GemmProblem, spec: GemmSpec) -> bool:
    """Whether A first goes to scratch: quantized, as bf16, or with its rows closer."""
    a = problem.a
    return _changes_a(problem, spec) or (
        spec.bits == 16 and not addressable(spec.rows, a.stride, a.row_bytes)
    )


def _changes_a(problem: GemmProblem, spec: GemmSpec) -> bool:
    rounds = problem.precision != spec.precision and not problem.prepared
    return rounds or problem.a.format != spec.a_format


def stores_directly(problem: GemmProblem, spec: GemmSpec, splits: int) -> bool:
    """Whether the GEMM finishes the output itself. `reduce` takes any stride and any bias."""
    out, bias = problem.out, problem.epilogue.bias
    bias_stride = bias.stride if bias else 0
    if spec.tiled and (bias_stride or problem.n % STORE_COLUMNS or out.stride % ALIGNMENT):
        return False
    stride = max(out.stride, bias_stride)
    return splits == 1 and addressable(spec.rows, stride, problem.n * _SUM_BYTES)


def sums_stride(problem: GemmProblem, spec: GemmSpec) -> int:
    """Of the float32 rows that the GEMM leaves to `reduce`."""
    return round_up(problem.n, STORE_COLUMNS if spec.tiled else 1) * _SUM_BYTES


def add_launches(plan: PlanBuilder, problem: GemmProblem, spec: GemmSpec, splits: int) -> None:
    a, alpha = Rows(Pointer("a"), problem.a.stride), problem.epilogue.alpha
    scales = problem.a_scale if spec.a_scaled else None
    a_scale = scales and Rows(Pointer("a_scale"), scales.stride)
    if converts_a(problem, spec):
        if spec.a_scaled:
            a, a_scale = _quantize(plan, problem, spec.bits)
        else:
            a = _as_16_bits(plan, problem, spec)

    if stores_directly(problem, spec, splits):
        for chunk in support.chunks(problem.m, _MAX_ROWS):
            output = support.output_arguments(problem, chunk.first, alpha)
            plan.add(_gemm(problem, spec, 1, chunk, a, a_scale, output))
        return
    row_bytes, fewest = sums_stride(problem, spec), max(spec.rows, 64)  # whole tiles, of scales too
    fitting = _MAX_PARTIAL_BYTES // (splits * row_bytes) // fewest * fewest
    height = min(max(fitting, fewest), _MAX_ROWS, problem.m)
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
            _gemm(problem, spec, splits, chunk, a, a_scale, output),
            support.epilogue(
                problem, partials, "fp32", alpha, splits, split_stride, chunk, spec.chip
            ),
        )


def _quantize(plan: PlanBuilder, problem: GemmProblem, bits: int) -> tuple[Rows, Rows]:
    """A's scales take the layout of B's, since the GEMM has one switch for both."""
    m, k, shuffle = problem.m, problem.k, problem.b_scale.shuffled
    rows = round_up(m, SCALE_TILE_ROWS) if shuffle else m
    packed = plan.scratch("packed_a", m, k * bits // 8)
    stride = Operand.dense("e8m0", rows, k // BLOCK, shuffle).stride
    scales = plan.scratch("packed_a_scale", rows, stride)
    shuffled_rows = rows if shuffle else 0
    plan.add(support.quantize(problem.a, packed, scales, problem.rounding, shuffled_rows, bits))
    return packed, scales


def _as_16_bits(plan: PlanBuilder, problem: GemmProblem, spec: GemmSpec) -> Rows:
    a = Rows(Pointer("a"), problem.a.stride)
    dense = plan.scratch("dense_a", problem.m, 2 * problem.k)
    if not _changes_a(problem, spec):
        plan.add(support.copy(a, dense, rows=M, row_bytes=dense.stride, chip=spec.chip))
    elif spec.chip.mx:
        plan.add(support.round_to_bf16(a, dense, columns=problem.k))
    else:
        plan.add(support.as_multiplied(problem, dense))
    return dense


def _gemm(
    problem: GemmProblem,
    spec: GemmSpec,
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
        arguments["carry"] = support.carry(problem.rounding, spec.bits)
    else:
        arguments |= a_scale.from_row(chunk.first).named("a_scale")
    across, height, rows = ceil_div(problem.n, spec.columns), spec.rows, chunk.rows
    return support.launch(
        spec.name, lambda m: (across, ceil_div(rows(m), height), splits), arguments
    )
