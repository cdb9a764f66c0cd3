"""`out = alpha * sums + beta * bias`: at the end of a GEMM, or as a kernel that adds up splits.

The dtypes of `out` and `bias` are run-time codes, and both need only their elements' alignment.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import geometry, hardware
from f4gemm.gpus.cdna.source.movers import tile_origin

BF16 = gl.constexpr(geometry.DTYPE_CODES["bf16"])
FP16 = gl.constexpr(geometry.DTYPE_CODES["fp16"])
FP32 = gl.constexpr(geometry.DTYPE_CODES["fp32"])


@gluon.jit
def request_bias(bias, row_offsets, column, mask, dtype):
    """The upper and lower 16 bits of each bias element.

    Loading halves serves every dtype without a branch, so nothing waits until `finish`.
    """
    halves = bias.to(gl.pointer_type(gl.uint16))
    wide = dtype == FP32
    offsets = (row_offsets >> 1) + gl.where(wide, column * 2, column)
    upper = hardware.load(halves, offsets + wide.to(gl.int32), mask & (dtype != 0))
    lower = hardware.load(halves, offsets, mask & wide)
    hardware.keep_order()
    return upper, lower


@gluon.jit
def finish(sums, alpha, beta, bias, bias_dtype, out, row_offsets, column, mask, out_dtype):
    """Scales `sums`, adds what `request_bias` returned, and stores. Row offsets are in bytes."""
    result = gl.fma(sums, alpha, widen(bias, bias_dtype) * beta)
    store(result, out, row_offsets, column, mask, out_dtype)


@gluon.jit
def widen(halves, dtype):
    """What `request_bias` returned, as float32."""
    upper, lower = halves
    return gl.where(
        dtype == FP16,
        upper.to(gl.float16, bitcast=True).to(gl.float32),
        (upper.to(gl.uint32) << 16 | lower).to(gl.float32, bitcast=True),
    )


@gluon.jit
def store(result, out, row_offsets, column, mask, out_dtype):
    if out_dtype == BF16:
        _store(out, (row_offsets >> 1) + column, result.to(gl.bfloat16), mask)
    elif out_dtype == FP16:
        _store(out, (row_offsets >> 1) + column, result.to(gl.float16), mask)
    else:
        _store(out, (row_offsets >> 2) + column, result, mask)


@gluon.jit
def _store(out, offsets, values, mask):
    hardware.store(out.to(gl.pointer_type(values.dtype)), offsets, values, mask)


@gluon.jit
def reduce(
    src,  # DTYPE [splits, m, n]
    src_stride,
    split_stride,
    m,
    n,
    splits,
    out,  # [m, n]
    out_stride,
    bias,  # [m, n], or one row with stride 0
    bias_stride,
    alpha,
    beta,
    out_dtype,
    bias_dtype,
    DTYPE: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    IN_FLIGHT: gl.constexpr,  # splits that are loaded at once: a power of two
):
    """Adds the splits in index order, so the result is the same on every run."""
    gl.static_assert(ROWS == 1)  # so that rows are addressed in 64 bits, and any stride works
    ELEMENTS: gl.constexpr = hardware.blocked((1,), (64,), (4,), (0,))
    first_row, first_column = tile_origin(ROWS, COLUMNS)
    row = first_row.to(gl.int64)
    column = first_column + hardware.index(COLUMNS, 0, ELEMENTS)
    mask = (column < n) & (first_row < m)

    src += row * src_stride
    sums = gl.zeros_like(column).to(gl.float32)
    last = (splits - 1) & -IN_FLIGHT
    for first in range(0, last, IN_FLIGHT):
        batch = src + first * split_stride
        sums = _add_splits(sums, batch, split_stride, IN_FLIGHT, column, mask, DTYPE, IN_FLIGHT)
    # The bias travels with the last batch, which is usually the only one.
    addend = request_bias(bias + row * bias_stride, 0, column, mask, bias_dtype)
    batch = src + last * split_stride
    sums = _add_splits(sums, batch, split_stride, splits - last, column, mask, DTYPE, IN_FLIGHT)
    finish(
        sums, alpha, beta, addend, bias_dtype, out + row * out_stride, 0, column, mask, out_dtype
    )


@gluon.jit
def _add_splits(sums, src, stride, count, column, mask, DTYPE: gl.constexpr, MOST: gl.constexpr):
    for split in gl.static_range(MOST):
        partial = (src + split * stride).to(gl.pointer_type(DTYPE))
        sums += hardware.load(partial, column, mask & (split < count)).to(gl.float32)
    return sums
