"""The GEMM for small M: stream B once, straight into the matrix cores.

A workgroup owns ROWS x COLUMNS of the output and one split of K. With few rows there is nothing
for waves to share, so they split K rather than the tile:

    one step, 512 of K:   |    wave 0     |    wave 1     |    wave 2     |    wave 3     |
    blocks of 32:         | 0   1   2   3 | 4   5   6   7 | 8   9  10  11 |12  13  14  15 |
    lanes 0-15 hold block 0 of 16 rows, lanes 16-31 block 1, and so on

That is the layout in which the scaled 16x16x128 instruction takes its operands. A lane loads a
whole block, finds its scale without asking another lane, and no wave repeats another's
quantization. The loop has no LDS and no barrier; the waves meet once, to add their sums.

An output element is summed in the same order in every tile: a wave's steps, the waves, the splits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import epilogue, geometry, hardware, mxfp4

WAVES = gl.constexpr(geometry.GEMM_WAVES)
WAVE_BLOCKS = gl.constexpr(geometry.WAVE_BLOCKS)
STEP_BLOCKS = gl.constexpr(geometry.STEP_BLOCKS)
XCDS = gl.constexpr(geometry.XCDS)

# [wave, row, block, the block's 16 bytes or pairs], and the same with one entry per block
OPERAND = gl.constexpr(hardware.blocked((1, 1, 1, 16), (1, 16, 4, 1), (4, 1, 1, 1), (3, 1, 2, 0)))
BLOCKS = gl.constexpr(hardware.without_axis(OPERAND, 3))
# [wave, row, column], with all four waves' sums of an element in one lane
SUMS = gl.constexpr(hardware.blocked((4, 1, 1), (1, 2, 32), (1, 4, 1), (2, 1, 0)))


@gluon.jit
def gemm(
    # The first 14 words arrive in registers: all that is needed to request B and float A.
    a,  # FLOAT [m, K], or packed [m, K / 2]
    b,  # packed [n, K / 2]
    b_scale,
    m,
    n,
    blocks,  # K / 32
    a_stride,
    b_stride,
    b_scale_stride,
    split_steps,  # steps in each split,
    long_splits,  # but this many of the first take one more
    b_shuffled,
    scales_shuffled,
    a_scale,  # for packed A
    a_scale_stride,
    carry,  # for float A: the rounding rule
    out,  # [splits, m, n]
    split_stride,
    bias,
    out_stride,
    bias_stride,
    alpha,
    beta,
    out_dtype,
    bias_dtype,
    FLOAT: gl.constexpr,  # the dtype of A, or None if it is packed
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
):
    first_row = gl.program_id(1) * ROWS
    first_column = _column_tile(gl.cdiv(n, COLUMNS)) * COLUMNS
    split = gl.program_id(2)
    steps = split_steps.to(gl.int32) + (split < long_splits).to(gl.int32)
    start = (split * split_steps + gl.minimum(split, long_splits.to(gl.int32))) * STEP_BLOCKS
    end = gl.minimum(start + steps * STEP_BLOCKS, blocks)

    a_rows, b_rows = (first_row, m), (first_column, n)
    lhs = _operand(a, a_stride, 0, a_scale, a_scale_stride, scales_shuffled, a_rows, ROWS, FLOAT)
    rhs = _operand(
        b, b_stride, b_shuffled, b_scale, b_scale_stride, scales_shuffled, b_rows, COLUMNS, None
    )

    # Two steps are in flight at all times, each in registers of its own.
    sums = hardware.zero_sums((WAVES, ROWS, COLUMNS))
    even = _request(lhs, rhs, start, end, FLOAT)
    odd = _request(lhs, rhs, start + STEP_BLOCKS, end, FLOAT)
    for block in range(start + 2 * STEP_BLOCKS, end, 2 * STEP_BLOCKS):
        sums = _accumulate(sums, even, carry, FLOAT)
        even = _request(lhs, rhs, block, end, FLOAT)
        sums = _accumulate(sums, odd, carry, FLOAT)
        odd = _request(lhs, rhs, block + STEP_BLOCKS, end, FLOAT)

    row = hardware.index(ROWS, 0, hardware.without_axis(SUMS, 0))
    column = first_column + hardware.index(COLUMNS, 1, hardware.without_axis(SUMS, 0))
    mask = (row < m - first_row) & (column < n)
    bias += first_row.to(gl.int64) * bias_stride
    addend = epilogue.request_bias(bias, row * bias_stride, column, mask, bias_dtype)

    sums = _accumulate(sums, even, carry, FLOAT)
    if steps % 2 == 0:
        sums = _accumulate(sums, odd, carry, FLOAT)
    total = gl.sum(hardware.exchange(sums, SUMS), 0)
    out += split * split_stride + first_row.to(gl.int64) * out_stride
    tile = (out, row * out_stride, column, mask, out_dtype)
    epilogue.finish(total, alpha, beta, addend, bias_dtype, *tile)


@gluon.jit
def _column_tile(tiles):
    """This workgroup's column of tiles, such that a column's tiles all run on one XCD.

    The hardware deals workgroups to the XCDs in turn, x fastest. Rotating each eight of a grid row
    by the row's start undoes its drift, so each part of B is fetched into only one L2.
    """
    x = gl.program_id(0)
    rotated = (x & -XCDS) + ((x + gl.program_id(1) * tiles) & (XCDS - 1))
    return gl.where(x < (tiles & -XCDS), rotated, x)


@gluon.jit
def _block_in_step():
    return hardware.index(WAVES, 0, BLOCKS) * WAVE_BLOCKS + hardware.index(WAVE_BLOCKS, 2, BLOCKS)


@gluon.jit
def _operand(
    data, stride, shuffled, scales, scale_stride, scales_shuffled, extent,
    ROWS: gl.constexpr, FLOAT: gl.constexpr,
):  # fmt: skip
    """How to read a tile's rows: which exist, their data and their scales.

    Data and scales are each a base, the lanes' offsets from it, and the advance per block.
    """
    first, rows = extent
    row, block = hardware.index(ROWS, 1, BLOCKS), _block_in_step()
    base = data + first.to(gl.int64) * stride
    if FLOAT is not None:
        base = mxfp4.as_pairs(base, FLOAT)
        stride >>= 2
    advance = gl.where(shuffled != 0, 256, 16)
    offsets = (row & -16) * stride + (row & 15) * gl.where(shuffled != 0, 16, stride)
    offsets = (offsets + block * advance)[:, :, :, None] + hardware.index(16, 3, OPERAND)

    scale_base = mxfp4.scale_tile(scales, first & -32, 0, scale_stride, scales_shuffled)
    scale_offsets = mxfp4.scale_offsets(row + (first & 31), block, scale_stride, scales_shuffled)
    scale_advance = gl.where(scales_shuffled != 0, 32, 1)
    return row < rows - first, (base, offsets, advance), (scale_base, scale_offsets, scale_advance)


@gluon.jit
def _request(lhs, rhs, block, end, FLOAT: gl.constexpr):
    """Starts the loads of the step at `block`. What lies past an edge is not read, and is zero."""
    a_rows, a, a_scale = lhs
    b_rows, b, b_scale = rhs
    inside = _block_in_step() < end - block
    a_mask, b_mask = a_rows & inside, b_rows & inside
    # Loads return in order. A comes first, so it is quantized while B is still on its way.
    a_data = _load(a, block, a_mask[:, :, :, None])
    a_scales = _load(a_scale, block, a_mask) if FLOAT is None else ()
    b_scales = _load(b_scale, block, b_mask)
    b_data = _load(b, block, b_mask[:, :, :, None])
    hardware.keep_order()
    return a_data, a_scales, b_data, b_scales


@gluon.jit
def _load(stream, block, mask):
    base, offsets, advance = stream
    return hardware.load(base + block * advance, offsets, mask)


@gluon.jit
def _accumulate(sums, step, carry, FLOAT: gl.constexpr):
    a, a_scales, b, b_scales = step
    if FLOAT is not None:
        words, a_scales = mxfp4.quantize(a, carry, FLOAT)
        # Only a change of type: the compiler leaves the bytes in their registers.
        codes = gl.join(gl.join(words, words >> 16), gl.join(words >> 8, words >> 24))
        a = codes.to(gl.uint8).reshape(a.shape)
    sums = hardware.multiply(a, a_scales, b, b_scales, sums)
    hardware.keep_order()
    return sums
