"""The quantizer: floats to packed codes and scales, padding included, in one launch."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import hardware, mx
from f4gemm.gpus.cdna.source.movers import tile_origin


@gluon.jit
def quantize(
    a,  # FLOAT [m, blocks * 32]
    a_stride,
    m,
    blocks,
    carry,
    packed,  # [m, blocks * BITS] words
    packed_stride,
    scales,  # [scale_rows, scale_stride], every byte of it
    scale_rows,
    scale_stride,
    shuffled,
    FLOAT: gl.constexpr,
    BITS: gl.constexpr,  # of a code: 4 or 8
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
):
    source, codes = (a, a_stride, m, blocks), (packed, packed_stride)
    target = (scales, scale_rows, scale_stride, shuffled)
    origin = tile_origin(ROWS, COLUMNS)
    quantize_tile(*origin, *source, carry, *codes, *target, FLOAT, BITS, ROWS, COLUMNS)


@gluon.jit
def quantize_tile(
    first_row, first_block, a, a_stride, m, blocks, carry, packed, packed_stride,
    scales, scale_rows, scale_stride, shuffled,
    FLOAT: gl.constexpr, BITS: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr,
):  # fmt: skip
    # Four lanes share a block, so a wave reads two runs of 256 elements at a time.
    PAIRS: gl.constexpr = hardware.blocked((1, 1, 4), (2, 8, 4), (8, 1, 1), (2, 1, 0))
    local_row = hardware.index(ROWS, 0, hardware.without_axis(PAIRS, 2))
    local_block = hardware.index(COLUMNS, 1, hardware.without_axis(PAIRS, 2))
    row, block = first_row + local_row, first_block + local_block

    # Lanes in the padding read the nearest real block, which spares the loads a branch each.
    source = a + gl.minimum(row, m - 1).to(gl.int64) * a_stride
    source = mx.as_pairs(source, FLOAT) + gl.minimum(block, blocks - 1) * 16
    pairs = gl.load(source[:, :, None] + hardware.index(16, 2, PAIRS))
    words, block_scales = mx.quantize(pairs, carry, FLOAT, BITS)
    real = (row < m) & (block < blocks)

    words = gl.where(hardware.spread(block_scales != mx.NAN_SCALE, words), words, 0)
    target = (packed + row.to(gl.int64) * packed_stride).to(gl.pointer_type(gl.uint32))
    target = hardware.spread(target + block * BITS, words) + hardware.index_like(words, 2)
    gl.store(target, words, hardware.spread(real, words))

    hardware.store(
        mx.scale_tile(scales, first_row, first_block, scale_stride, shuffled),
        mx.scale_offsets(local_row, local_block, scale_stride, shuffled),
        gl.where(real, block_scales, 0),
        (row < scale_rows) & (block < scale_stride),
    )
