"""The formats inside a kernel: quantizing blocks, and finding their scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import hardware
from f4gemm.quant import constants

NAN_SCALE = gl.constexpr(constants.NAN_SCALE)


@gluon.constexpr_function
def pair_type(float_format):
    """The integer that holds two such floats: what one conversion takes."""
    return gl.uint64 if float_format == "fp32" else gl.uint32


@gluon.jit
def quantize(pairs, carry, FLOAT: gl.constexpr, BITS: gl.constexpr):
    """Blocks `pairs[..., 16]` as `words[..., BITS]` of e2m1 or e4m3 codes, and `scales[...]`.

    `carry` is the rounding rule. The codes of a block whose scale is 255 are arbitrary.
    """
    scales = hardware.opaque(block_scales(pairs, carry, FLOAT, 2 if BITS == 4 else 8))
    even, odd = alternate(pairs)
    if BITS == 4:
        p0, p2 = alternate(even)
        p1, p3 = alternate(odd)
        words = hardware.pack_fp4(p0, p1, p2, p3, scales, FLOAT)
    else:
        words = hardware.pack_fp8(even, odd, scales, FLOAT)
    return words, scales.to(gl.uint8)


@gluon.jit
def block_scales(pairs, carry, FLOAT: gl.constexpr, top):
    """`top` is the exponent of the largest code."""
    largest, finite = _largest_magnitude(pairs, FLOAT)
    return gl.where(finite, gl.maximum((largest + carry) >> 23, top) - top, NAN_SCALE)


@gluon.jit
def widen(pairs, FLOAT: gl.constexpr):
    """The first and the second of each pair, as float32."""
    if FLOAT == "fp16":
        low, high = _from_fp16(pairs), _from_fp16(pairs >> 16)
    elif FLOAT == "bf16":
        low, high = _from_bits(pairs << 16), _from_bits(pairs & 0xFFFF_0000)
    else:
        low, high = _from_bits(pairs), _from_bits(pairs >> 32)
    return low, high


@gluon.jit
def narrow(low, high, DTYPE: gl.constexpr):
    """Two float32, rounded, as a pair of a 16-bit DTYPE."""
    upper = high.to(DTYPE).to(gl.uint16, bitcast=True).to(gl.uint32) << 16
    return upper | low.to(DTYPE).to(gl.uint16, bitcast=True)


@gluon.jit
def upper_halves(low, high):
    """Two float32, truncated, as a pair of bf16."""
    low, high = low.to(gl.uint32, bitcast=True), high.to(gl.uint32, bitcast=True)
    return hardware.permute(high, low, 0x0706_0302)


@gluon.jit
def paired(values):
    """Float32 `[..., 2 n]` as `pairs[..., n]`."""
    low, high = alternate(values.to(gl.uint32, bitcast=True))
    return high.to(gl.uint64) << 32 | low


@gluon.jit
def alternate(values):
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
def _from_bits(bits):
    return bits.to(gl.uint32).to(gl.float32, bitcast=True)


@gluon.jit
def _from_fp16(bits):
    return bits.to(gl.uint16).to(gl.float16, bitcast=True).to(gl.float32)


@gluon.jit
def split_fp16(pairs):
    """Pairs of fp16 as two pairs of bf16 that add up to them exactly.

    The fp16 matrix instruction would need fp16 weights, which hold few of e8m0's scales.
    """
    low, high = widen(pairs, "fp16")
    return upper_halves(low, high), upper_halves(_remainder(low), _remainder(high))


@gluon.jit
def _remainder(x):
    """What truncating to bf16 loses: never as low as -256, which replaces an infinity's NaN."""
    return gl.maximum(x - _from_bits(x.to(gl.uint32, bitcast=True) & 0xFFFF_0000), -256.0)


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
