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
def index_like(like, AXIS: tl.constexpr):
    return index(like.shape[AXIS], AXIS, len(like.shape))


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
def exp2(x):
    return tl.exp2(x)


@triton.jit
def reciprocal(x):
    return 1 / x


@triton.jit
def _float(bits):
    return bits.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _code(bits, reciprocal, FLOAT: tl.constexpr, BITS: tl.constexpr):
    """One value, in the low bits of `bits`, as e2m1 or e4m3."""
    bits = bits.to(tl.uint32)
    if FLOAT == "bf16":
        bits <<= 16
    elif FLOAT == "fp16":
        half = bits.to(tl.uint16).to(tl.float16, bitcast=True)
        bits = half.to(tl.float32).to(tl.uint32, bitcast=True)
    x = _float(bits & 0x7FFF_FFFF) * reciprocal
    if BITS == 4:  # counts the midpoints below x; those above an odd code take their own tie
        code = (x > 0.25).to(tl.uint32) + (x >= 0.75) + (x > 1.25) + (x >= 1.75)
        code = code + (x > 2.5) + (x >= 3.5) + (x > 5)
    else:  # adding a number whose last place is e4m3's makes the adder round
        exponent = tl.maximum(x.to(tl.uint32, bitcast=True) >> 23, 121)
        steps = (x + _float(exponent + 20 << 23)).to(tl.uint32, bitcast=True) & 31
        code = (exponent - 121) * 8 + steps & 127
    return code + (bits >> 31 << BITS - 1)


@triton.jit
def _codes(pair, scale, FLOAT: tl.constexpr, BITS: tl.constexpr):
    reciprocal = spread(_float(254 - scale << 23), pair)
    high = _code(pair >> (32 if FLOAT == "fp32" else 16), reciprocal, FLOAT, BITS)
    return _code(pair, reciprocal, FLOAT, BITS) | high << BITS


@triton.jit
def pack_fp4(p0, p1, p2, p3, scale, FLOAT: tl.constexpr):
    low = _codes(p0, scale, FLOAT, 4) | _codes(p1, scale, FLOAT, 4) << 8
    return low | _codes(p2, scale, FLOAT, 4) << 16 | _codes(p3, scale, FLOAT, 4) << 24


@triton.jit
def pack_fp8(p0, p1, scale, FLOAT: tl.constexpr):
    return _codes(p0, scale, FLOAT, 8) | _codes(p1, scale, FLOAT, 8) << 16


@triton.jit
def permute(high, low, selectors):
    pool, word = high.to(tl.uint64) << 32 | low, low * 0
    for place in tl.static_range(0, 32, 8):
        word |= (pool >> 8 * (selectors >> place & 7) & 0xFF).to(tl.uint32) << place
    return word


@triton.jit
def in_turn(even, odd):
    return tl.interleave(even, odd)


@triton.jit
def _decode(words, scales, BITS: tl.constexpr):
    """Words of e2m1 or e4m3, with scales `[wave, row, 4]`, as float32 `[wave, row, 128]`."""
    SIGN: tl.constexpr = 8 if BITS == 4 else 128
    STEPS: tl.constexpr = 2 if BITS == 4 else 8  # in a binade
    blocks = words.reshape(scales.shape[0], scales.shape[1], 4, BITS, 1)
    codes = blocks >> (tl.arange(0, 32 // BITS) * BITS).to(tl.uint32) & 2 * SIGN - 1
    exponent, mantissa = codes % SIGN // STEPS, codes % STEPS
    units = tl.where(exponent == 0, mantissa * 2, mantissa + STEPS << exponent)
    values = units.to(tl.float32) * (0.25 if BITS == 4 else 1 / 1024)
    bits = tl.where(scales == 255, 0x7FC0_0000, tl.maximum(scales.to(tl.int32) << 23, 1 << 22))
    values = tl.where(codes < SIGN, values, -values) * _float(bits)[:, :, :, None, None]
    return values.reshape(scales.shape[0], scales.shape[1], 128)


@triton.jit
def unpack_fp4(words, scale):
    values = _decode(words, scale, 4).reshape(scale.shape[0], scale.shape[1], 4, 16, 2)
    low, high = tl.split(values)
    return low.to(tl.uint32, bitcast=True) >> 16 | high.to(tl.uint32, bitcast=True) & 0xFFFF_0000


@triton.jit
def zero_sums(WAVES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.full((WAVES, ROWS, COLUMNS), 0, tl.float32)


@triton.jit
def multiply(a, b, sums, DEPTH: tl.constexpr):
    sums = tl.dot(_float(a << 16), _float(b << 16).permute(0, 2, 1), sums)
    return tl.dot(_float(a >> 16 << 16), _float(b >> 16 << 16).permute(0, 2, 1), sums)


@triton.jit
def multiply_scaled(a, a_scale, b, b_scale, sums):
    a = _decode(a, a_scale, a.shape[2] // 4)
    return tl.dot(a, _decode(b, b_scale, 4).permute(0, 2, 1), sums)


@triton.jit
def allocate(like):
    return like


@triton.jit
def write(lds, values):
    return values


@triton.jit
def read(lds, sums):
    rows = lds.reshape(1, sums.shape[1], lds.shape[2])
    return rows.broadcast_to(sums.shape[0], sums.shape[1], lds.shape[2])


@triton.jit
def exchange(sums, RANK: tl.constexpr):
    return sums
