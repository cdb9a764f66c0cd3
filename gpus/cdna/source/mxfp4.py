"""The format inside a kernel: quantizing blocks, and finding their scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import hardware
from f4gemm.quant import constants

NAN_SCALE = gl.constexpr(constants.NAN_SCALE)


@gluon.jit
def as_pairs(pointer, DTYPE: gl.constexpr):
    """`pointer`, to integers that hold two DTYPE each: the unit that becomes one packed byte."""
    return pointer.to(gl.pointer_type(gl.uint64 if DTYPE.is_fp32() else gl.uint32))


@gluon.jit
def quantize(pairs, carry, DTYPE: gl.constexpr):
    """Blocks `pairs[..., 16]` as `words[..., 4]` of eight codes, and `scales[...]`.

    `carry` is the rounding rule. The codes of a block whose scale is 255 are arbitrary.
    """
    largest, finite = _largest_magnitude(pairs, DTYPE)
    scales = gl.where(finite, gl.maximum((largest + carry) >> 23, 2) - 2, NAN_SCALE)
    scales = hardware.opaque(scales)
    even, odd = gl.split(pairs.reshape(pairs.shape[:-1] + [4, 2, 2]))  # noqa: RUF005
    p0, p2 = gl.split(even)
    p1, p3 = gl.split(odd)
    return hardware.pack_fp4(p0, p1, p2, p3, scales, DTYPE), scales.to(gl.uint8)


@gluon.jit
def _largest_magnitude(pairs, DTYPE: gl.constexpr):
    """Its float32 bits, and whether it is finite. Compared as integers, NaN beats every number."""
    if DTYPE.is_fp32():
        low, high = pairs.to(gl.uint32) & 0x7FFF_FFFF, (pairs >> 32).to(gl.uint32) & 0x7FFF_FFFF
        largest = gl.max(gl.maximum(low, high), len(pairs.shape) - 1)
        finite = largest < 0x7F80_0000
    elif DTYPE.is_bf16():
        half = hardware.largest_half(pairs & 0x7FFF_7FFF)
        largest, finite = half << 16, half < 0x7F80
    else:
        half = hardware.largest_half(pairs & 0x7FFF_7FFF)
        wide = half.to(gl.uint16).to(gl.float16, bitcast=True).to(gl.float32)
        largest, finite = wide.to(gl.uint32, bitcast=True), half < 0x7C00
    return largest, finite


@gluon.jit
def scale_offsets(row, block, stride, shuffled):
    """Where the scale of (row, block) lies; `quant/layouts.py` describes the shuffle."""
    tile = (row & -32) * stride + (block & -8) * 32
    inside = (block & 3) * 64 + (row & 15) * 4 + (block >> 2 & 1) * 2 + (row >> 4 & 1)
    return gl.where(shuffled != 0, tile + inside, row * stride + block)


@gluon.jit
def scale_tile(scales, first_row, first_block, stride, shuffled):
    """The address of a tile's first scale, for `first_row % 32 == first_block % 8 == 0`."""
    return scales + first_row.to(gl.int64) * stride + first_block * gl.where(shuffled != 0, 32, 1)
