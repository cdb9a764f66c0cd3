"""Where a tile's operands lie in memory, and which lane loads what.

Data is `[wave, row, piece, the piece's words]` and scales are `[wave, row, block]`, for one step.
An operand is a stream of each; float A has no scales. A stream is a base address, the lanes'
offsets from it, whether each lane's row exists, its block in the step, and how the base advances.

A kernel says which rows a tile has with a function, `PICK(row in the tile, rows)`, where `rows` is
whatever that needs. It returns a base row, each row's distance from it, and whether the row exists.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import geometry, hardware, mx

WAVES = gl.constexpr(geometry.GEMM_WAVES)
WAVE_BLOCKS = gl.constexpr(geometry.WAVE_BLOCKS)


@gluon.constexpr_function
def _for_mfma(words):
    """As the matrix instructions take an operand: 16 rows, then 4 pieces, across the lanes."""
    return hardware.blocked((1, 1, 1, words), (1, 16, 4, 1), (4, 1, 1, 1), (3, 1, 2, 0))


@gluon.constexpr_function
def _coalesced(pieces):
    """For what goes through LDS: neighbouring lanes read neighbouring bytes."""
    return hardware.blocked((1, 1, 1, 4), (1, 64 // pieces, pieces, 1), (4, 1, 1, 1), (3, 2, 1, 0))


@gluon.jit
def consecutive(row, rows):
    first, end = rows
    return first, row, row < end - first


@gluon.jit
def activations(
    data, stride, scales, scale_stride, shuffled, PICK: gl.constexpr, rows, SPEC: gl.constexpr
):
    """A tile's rows of A. `shuffled` is the layout of their scales."""
    # A piece is 16 bytes, but a lane that feeds the matrix cores from floats takes a whole block.
    WORDS: gl.constexpr = 4 if SPEC.tiled or SPEC.a_scaled else SPEC.a_block_words
    PIECES: gl.constexpr = SPEC.a_block_words // WORDS
    LAYOUT: gl.constexpr = _coalesced(WAVE_BLOCKS * PIECES) if SPEC.tiled else _for_mfma(WORDS)
    streams = (_data(data, stride, 0, PICK, rows, SPEC.rows, SPEC.tiled, PIECES, WORDS, LAYOUT),)
    if SPEC.a_scaled:
        streams += (_scales(scales, scale_stride, shuffled, PICK, rows, SPEC.rows, SPEC.tiled),)
    return streams


@gluon.jit
def weights(
    data, stride, shuffled, scales, scale_stride, scales_shuffled, PICK: gl.constexpr, rows,
    SPEC: gl.constexpr,
):  # fmt: skip
    """A tile's rows of B."""
    return (
        _data(data, stride, shuffled, PICK, rows, SPEC.columns, SPEC.tiled, 1, 4, _for_mfma(4)),
        _scales(scales, scale_stride, scales_shuffled, PICK, rows, SPEC.columns, SPEC.tiled),
    )


@gluon.jit
def load(operand, block, end):
    """Starts the loads of the step at `block`. What lies past an edge is not read, and is zero."""
    scales = ()
    if len(operand) > 1:
        base, offsets, exists, ahead, shuffled = operand[1]
        base += mx.scale_offsets(0, block, 0, shuffled)
        scales = (hardware.load(base, offsets, exists & (ahead < end - block)),)
    base, offsets, exists, ahead, advance = operand[0]
    mask = exists & (ahead < end - block)
    return (hardware.load(base + block * advance, offsets, mask[:, :, :, None]),) + scales  # noqa: RUF005


@gluon.jit
def _places(ROWS: gl.constexpr, TILED: gl.constexpr, PIECES: gl.constexpr, LAYOUT: gl.constexpr):
    """Each lane's row in the tile and piece in the step, with PIECES to a block."""
    EACH: gl.constexpr = hardware.without_axis(LAYOUT, 3)
    wave, piece = hardware.index(WAVES, 0, EACH), hardware.index(WAVE_BLOCKS * PIECES, 2, EACH)
    if TILED:
        row = wave * (ROWS // WAVES) + hardware.index(ROWS // WAVES, 1, EACH)
    else:
        row = hardware.index(ROWS, 1, EACH)
        piece += wave * (WAVE_BLOCKS * PIECES)
    return row, piece


@gluon.jit
def _data(
    data, stride, shuffled, PICK: gl.constexpr, rows, ROWS: gl.constexpr, TILED: gl.constexpr,
    PIECES: gl.constexpr, WORDS: gl.constexpr, LAYOUT: gl.constexpr,
):  # fmt: skip
    row, piece = _places(ROWS, TILED, PIECES, LAYOUT)
    first, row, exists = PICK(row, rows)
    base = (data + first.to(gl.int64) * stride).to(gl.pointer_type(gl.uint32))
    stride >>= 2
    next_piece = gl.where(shuffled != 0, 16 * WORDS, WORDS)
    offsets = (row & -16) * stride + (row & 15) * gl.where(shuffled != 0, WORDS, stride)
    offsets = (offsets + piece * next_piece)[:, :, :, None] + hardware.index(WORDS, 3, LAYOUT)
    return base, offsets, exists, piece // PIECES, next_piece * PIECES


@gluon.jit
def _scales(
    scales, stride, shuffled, PICK: gl.constexpr, rows, ROWS: gl.constexpr, TILED: gl.constexpr
):
    row, block = _places(ROWS, TILED, 1, _for_mfma(4))
    first, row, exists = PICK(row, rows)
    base = mx.scale_tile(scales, first & -32, 0, stride, shuffled)
    offsets = mx.scale_offsets(row + (first & 31), block, stride, shuffled)
    return base, offsets, exists, block, shuffled
