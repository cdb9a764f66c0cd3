"""The quantizer: floats to packed codes and scales, padding included, in one launch.

`ENCODE` is `mx.quantize`, or one of the two functions that stand in for it in `software.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import epilogue, geometry, hardware, mx, software
from f4gemm.gpus.cdna.source.movers import tile_origin

ROWS = gl.constexpr(geometry.QUANTIZE_TILE.rows)
BLOCKS = gl.constexpr(geometry.QUANTIZE_TILE.columns)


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
    ENCODE: gl.constexpr,
):
    target = (packed, packed_stride, scales, scale_rows, scale_stride, shuffled)
    source = (a, a_stride, m, blocks)
    _quantize_tile(tile_origin(ROWS, BLOCKS), source, target, carry, BITS, FLOAT, ENCODE)


@gluon.jit
def convert(
    a, a_stride, m, blocks, a_dtype, bits, carry, packed, packed_stride, scales, MX: gl.constexpr
):
    source, target = (a, a_stride, m, blocks), (packed, packed_stride, scales)
    convert_tile(tile_origin(ROWS, BLOCKS), source, a_dtype, bits, carry, *target, MX)


@gluon.jit
def convert_tile(
    origin, source, dtype, bits, carry, packed, packed_stride, scales, MX: gl.constexpr
):
    """A as a GEMM at `bits` reads it: codes and plain scales if the GPU has MX, and else bf16.

    At 16 bits, A is float32.
    """
    _, _, m, blocks = source
    tile = (origin, source, (packed, packed_stride, scales, m if MX else 0, blocks, 0), carry)
    if bits == 16:
        _round_to_bf16(*origin, *source, packed, packed_stride)
    elif not MX:
        _any_float(tile, bits, dtype, software.rounded)
    elif bits == 4:
        _any_float(tile, 4, dtype, mx.quantize)
    else:
        _any_float(tile, 8, dtype, mx.quantize)


@gluon.jit
def expand(a, a_stride, m, blocks, a_scale, a_scale_stride, shuffled, out, out_stride):
    """MXFP4 as bf16, for a GPU that cannot multiply its codes."""
    WORDS: gl.constexpr = hardware.blocked((1, 1, 4), (8, 8, 1), (4, 1, 1), (2, 1, 0))
    origin, local = tile_origin(ROWS, BLOCKS), _places(WORDS)
    row, block = origin[0] + local[0], origin[1] + local[1]
    real = (row < m) & (block < blocks)
    scales = hardware.load(
        mx.scale_tile(a_scale, *origin, a_scale_stride, shuffled),
        mx.scale_offsets(*local, a_scale_stride, shuffled),
        real,
    )
    words = _load_blocks(a, a_stride, m, blocks, row, block, gl.uint32, 4, WORDS)
    store_words(software.unpack_fp4(words, scales), row, block, real, out, out_stride)


@gluon.jit
def store_words(words, row, block, real, packed, stride):
    """Stores `words[row, block, the block's words]`."""
    target = (packed + row.to(gl.int64) * stride).to(gl.pointer_type(gl.uint32))
    target = hardware.spread(target + block * words.shape[2], words) + hardware.index_like(words, 2)
    gl.store(target, words, hardware.spread(real, words))


@gluon.jit
def store_blocks(
    words, block_scales, origin, local, m, blocks,
    packed, packed_stride, scales, scale_rows, scale_stride, shuffled,
):  # fmt: skip
    """Stores what `ENCODE` returned. `origin` is the first row and block of a tile of scales."""
    row, block = origin[0] + local[0], origin[1] + local[1]
    real = (row < m) & (block < blocks)
    if words.shape[2] < 16:  # bf16 values carry the NaN themselves
        words = gl.where(hardware.spread(block_scales != mx.NAN_SCALE, words), words, 0)
    store_words(words, row, block, real, packed, packed_stride)
    hardware.store(
        mx.scale_tile(scales, *origin, scale_stride, shuffled),
        mx.scale_offsets(*local, scale_stride, shuffled),
        gl.where(real, block_scales, 0),
        (row < scale_rows) & (block < scale_stride),
    )


@gluon.jit
def _any_float(tile, bits, dtype, ENCODE: gl.constexpr):
    if dtype == epilogue.BF16:
        _quantize_tile(*tile, bits, "bf16", ENCODE)
    elif dtype == epilogue.FP16:
        _quantize_tile(*tile, bits, "fp16", ENCODE)
    else:
        _quantize_tile(*tile, bits, "fp32", ENCODE)


@gluon.jit
def _quantize_tile(origin, source, target, carry, bits, FLOAT: gl.constexpr, ENCODE: gl.constexpr):
    # Four lanes share a block, so a wave reads two runs of 256 elements at a time.
    PAIRS: gl.constexpr = hardware.blocked((1, 1, 4), (2, 8, 4), (8, 1, 1), (2, 1, 0))
    local = _places(PAIRS)
    row, block = origin[0] + local[0], origin[1] + local[1]
    pairs = _load_blocks(*source, row, block, mx.pair_type(FLOAT), 16, PAIRS)
    words, scales = ENCODE(pairs, carry, FLOAT, bits)
    store_blocks(words, scales, origin, local, source[2], source[3], *target)


@gluon.jit
def _places(LAYOUT: gl.constexpr):
    """Each lane's row and block in the tile."""
    EACH: gl.constexpr = hardware.without_axis(LAYOUT, 2)
    return hardware.index(ROWS, 0, EACH), hardware.index(BLOCKS, 1, EACH)


@gluon.jit
def _load_blocks(
    a, stride, m, blocks, row, block, DTYPE: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr
):
    """Lanes in the padding read the nearest real block, which spares the loads a branch each."""
    source = (a + gl.minimum(row, m - 1).to(gl.int64) * stride).to(gl.pointer_type(DTYPE))
    source += gl.minimum(block, blocks - 1) * SIZE
    return gl.load(source[:, :, None] + hardware.index(SIZE, 2, LAYOUT))


@gluon.jit
def _round_to_bf16(first_row, first_block, a, a_stride, m, blocks, out, out_stride):
    FLOATS: gl.constexpr = hardware.blocked((1, 8), (2, 32), (8, 1), (1, 0))
    row = (first_row + hardware.index(ROWS, 0, FLOATS)).to(gl.int64)
    column = first_block * 32 + hardware.index(BLOCKS * 32, 1, FLOATS)
    mask = (row < m) & (column < blocks * 32)
    values = gl.load((a + row * a_stride).to(gl.pointer_type(gl.float32)) + column, mask)
    target = (out + row * out_stride).to(gl.pointer_type(gl.bfloat16)) + column
    gl.store(target, values.to(gl.bfloat16), mask)
