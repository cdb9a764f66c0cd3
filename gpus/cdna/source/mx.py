"""The formats inside a kernel: quantizing blocks, and finding their scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import hardware
from f4gemm.quant import constants

NAN_SCALE = gl.constexpr(constants.NAN_SCALE)


@gluon.jit
def as_pairs(pointer, FLOAT: gl.constexpr):
    """`pointer`, to integers that hold two FLOAT each: what one conversion takes."""
    return pointer.to(gl.pointer_type(gl.uint64 if FLOAT == "fp32" else gl.uint32))


@gluon.jit
def quantize(pairs, carry, FLOAT: gl.constexpr, BITS: gl.constexpr):
    """Blocks `pairs[..., 16]` as `words[..., BITS]` of e2m1 or e4m3 codes, and `scales[...]`.

    `carry` is the rounding rule. The codes of a block whose scale is 255 are arbitrary.
    """
    TOP: gl.constexpr = 2 if BITS == 4 else 8  # the exponent of the largest code
    largest, finite = _largest_magnitude(pairs, FLOAT)
    scales = gl.where(finite, gl.maximum((largest + carry) >> 23, TOP) - TOP, NAN_SCALE)
    scales = hardware.opaque(scales)
    even, odd = _alternate(pairs)
    if BITS == 4:
        p0, p2 = _alternate(even)
        p1, p3 = _alternate(odd)
        words = hardware.pack_fp4(p0, p1, p2, p3, scales, FLOAT)
    else:
        words = hardware.pack_fp8(even, odd, scales, FLOAT)
    return words, scales.to(gl.uint8)


@gluon.jit
def paired(values):
    """Float32 `[..., 2 n]` as `pairs[..., n]`."""
    low, high = _alternate(values.to(gl.uint32, bitcast=True))
    return high.to(gl.uint64) << 32 | low


@gluon.jit
def _alternate(values):
    """The even and the odd entries of the last axis."""
    LAST: gl.constexpr = len(values.shape) - 1
    return gl.split(values.reshape(values.shape[:LAST] + [values.shape[LAST] // 2, 2]))  # noqa: RUF005


@gluon.jit
def _largest_magnitude(pairs, FLOAT: gl.constexpr):
    """Its float32 bits, and whether it is finite. Compared as integers, NaN beats every number."""
    if FLOAT == "fp32":
        low, high = pairs.to(gl.uint32) & 0x7FFF_FFFF, (pairs >> 32).to(gl.uint32) & 0x7FFF_FFFF
        largest = gl.max(gl.maximum(low, high), len(pairs.shape) - 1)
        finite = largest < 0x7F80_0000
    elif FLOAT == "bf16":
        half = hardware.largest_half(pairs & 0x7FFF_7FFF)
        largest, finite = half << 16, half < 0x7F80
    else:
        half = hardware.largest_half(pairs & 0x7FFF_7FFF)
        largest, finite = _from_fp16(half).to(gl.uint32, bitcast=True), half < 0x7C00
    return largest, finite


@gluon.jit
def _from_fp16(bits):
    return bits.to(gl.uint16).to(gl.float16, bitcast=True).to(gl.float32)


@gluon.jit
def split_fp16(pairs):
    """Pairs of fp16 as two pairs of bf16 that add up to them exactly.

    The fp16 matrix instruction would need fp16 weights, which hold few of e8m0's scales.
    """
    low, high = _from_fp16(pairs), _from_fp16(pairs >> 16)
    rounded = hardware.pack_bf16(low, high)
    low -= (rounded << 16).to(gl.float32, bitcast=True)
    high -= (rounded & 0xFFFF_0000).to(gl.float32, bitcast=True)
    # No remainder is below -256. Infinity leaves NaN, which `maximum` turns into a number.
    return rounded, hardware.pack_bf16(gl.maximum(low, -256.0), gl.maximum(high, -256.0))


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
