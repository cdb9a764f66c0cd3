"""Stands in for gpus/cdna/source/hardware.py: plain Triton, with every conversion in software.

A layout is reduced to its rank. Nothing here is shared with the emulator or the torch format.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def blocked(per_lane, lanes, waves, order):
    return len(per_lane)


@triton.constexpr_function
def without_axis(rank, axis):
    return rank - 1


@triton.jit
def index(SIZE: tl.constexpr, AXIS: tl.constexpr, RANK: tl.constexpr):
    values = tl.arange(0, SIZE)
    for other in tl.static_range(RANK):
        if other != AXIS:
            values = tl.expand_dims(values, other)
    return values


@triton.jit
def last_index(like):
    return tl.arange(0, like.shape[len(like.shape) - 1])


@triton.jit
def spread(value, other):
    return tl.expand_dims(value, len(value.shape)).broadcast_to(other.shape)


@triton.jit
def load(base, offsets, mask):
    return tl.load(base + offsets, mask, 0)


@triton.jit
def store(base, offsets, value, mask):
    tl.store(base + offsets, value, mask)


@triton.jit
def keep_order():
    pass


@triton.jit
def largest_half(words):
    return tl.max(tl.maximum(words & 0xFFFF, words >> 16), len(words.shape) - 1)


@triton.jit
def opaque(words):
    return words


@triton.jit
def _code(bits, reciprocal, DTYPE: tl.constexpr):
    """Counts the midpoints below a value. Those above an odd code take their own tie."""
    if DTYPE.is_bf16():
        bits <<= 16
    elif DTYPE.is_fp16():
        half = bits.to(tl.uint16).to(tl.float16, bitcast=True)
        bits = half.to(tl.float32).to(tl.uint32, bitcast=True)
    x = (bits & 0x7FFF_FFFF).to(tl.float32, bitcast=True) * reciprocal
    code = (x > 0.25).to(tl.uint32) + (x >= 0.75) + (x > 1.25) + (x >= 1.75)
    return code + (x > 2.5) + (x >= 3.5) + (x > 5) + (bits >> 31 << 3)


@triton.jit
def _byte(pair, reciprocal, DTYPE: tl.constexpr):
    low = _code(pair.to(tl.uint32), reciprocal, DTYPE)
    return low | _code((pair >> DTYPE.primitive_bitwidth).to(tl.uint32), reciprocal, DTYPE) << 4


@triton.jit
def pack_fp4(p0, p1, p2, p3, scale, DTYPE: tl.constexpr):
    reciprocal = spread(((254 - scale) << 23).to(tl.float32, bitcast=True), p0)
    low = _byte(p0, reciprocal, DTYPE) | _byte(p1, reciprocal, DTYPE) << 8
    return low | _byte(p2, reciprocal, DTYPE) << 16 | _byte(p3, reciprocal, DTYPE) << 24


@triton.jit
def zero_sums(SHAPE: tl.constexpr):
    return tl.full(SHAPE, 0, tl.float32)


@triton.jit
def _decode(packed, scales):
    codes = tl.join(packed & 15, packed >> 4).to(tl.int32)
    exponent, mantissa = codes >> 1 & 3, codes & 1
    quarters = tl.where(exponent == 0, mantissa * 2, (2 + mantissa) << exponent)
    values = tl.where(codes < 8, quarters, -quarters).to(tl.float32) * 0.25
    bits = tl.where(scales == 255, 0x7FC0_0000, tl.maximum(scales.to(tl.int32) << 23, 1 << 22))
    values *= bits.to(tl.float32, bitcast=True)[:, :, :, None, None]
    return values.reshape(packed.shape[0], packed.shape[1], 128)


@triton.jit
def multiply(a, a_scale, b, b_scale, sums):
    return tl.dot(_decode(a, a_scale), _decode(b, b_scale).permute(0, 2, 1), sums)


@triton.jit
def exchange(sums, RANK: tl.constexpr):
    return sums
