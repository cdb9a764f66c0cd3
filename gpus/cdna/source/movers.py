"""Kernels that only move bytes. They give aiter's objects the padding that those depend on."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import geometry, hardware, mx

GRID_Y = gl.constexpr(geometry.GRID_Y)


@gluon.jit
def tile_origin(ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """The first row and column of this workgroup: columns along x, rows along y and then z."""
    return (gl.program_id(2) * GRID_Y + gl.program_id(1)) * ROWS, gl.program_id(0) * COLUMNS


@gluon.jit
def zero(dst, dst_stride, rows, row_bytes, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Byte by byte, for any alignment. `copy` from no rows is the fast way."""
    BYTES: gl.constexpr = hardware.blocked((1, 1), (1, 64), (4, 1), (1, 0))
    first_row, first_byte = tile_origin(ROWS, COLUMNS)
    row = first_row + hardware.index(ROWS, 0, BYTES)
    byte = first_byte + hardware.index(COLUMNS, 1, BYTES)
    gl.store(dst + row.to(gl.int64) * dst_stride + byte, 0, (row < rows) & (byte < row_bytes))


@gluon.jit
def copy(
    src,  # [rows, row_bytes]
    src_stride,
    rows,
    row_bytes,
    dst,  # [padded_rows, padded_row_bytes]: src, then zeros
    dst_stride,
    padded_rows,
    padded_row_bytes,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
):
    BYTES: gl.constexpr = hardware.blocked((1, 16), (2, 32), (4, 1), (1, 0))
    first_row, first_byte = tile_origin(ROWS, COLUMNS)
    row = first_row + hardware.index(ROWS, 0, BYTES)
    byte = first_byte + hardware.index(COLUMNS, 1, BYTES)
    data = gl.load(src + row.to(gl.int64) * src_stride + byte, (row < rows) & (byte < row_bytes), 0)
    inside = (row < padded_rows) & (byte < padded_row_bytes)
    gl.store(dst + row.to(gl.int64) * dst_stride + byte, data, inside)


@gluon.jit
def pad_scales(
    src,  # [rows, blocks], shuffled or plain; its padding is never read
    src_stride,
    rows,
    blocks,
    shuffled,
    dst,  # shuffled [padded_rows, dst_stride]: src, then zeros
    dst_stride,
    padded_rows,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
):
    SCALES: gl.constexpr = hardware.blocked((1, 1), (16, 4), (2, 2), (0, 1))
    first_row, first_block = tile_origin(ROWS, COLUMNS)
    row, block = hardware.index(ROWS, 0, SCALES), hardware.index(COLUMNS, 1, SCALES)
    scales = hardware.load(
        mx.scale_tile(src, first_row, first_block, src_stride, shuffled),
        mx.scale_offsets(row, block, src_stride, shuffled),
        (row < rows - first_row) & (block < blocks - first_block),
    )
    hardware.store(
        mx.scale_tile(dst, first_row, first_block, dst_stride, 1),
        mx.scale_offsets(row, block, dst_stride, 1),
        scales,
        (row < padded_rows - first_row) & (block < dst_stride - first_block),
    )
