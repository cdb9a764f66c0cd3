"""The MX conversions for gfx942, which has no instruction for them.

Its fp8 instructions are of no use either: their e4m3 (FNUZ) has another bias and ends at 240.
Weights and quantized activations alike become bf16, which holds their values exactly.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import hardware, mx


@gluon.jit
def unpack_fp4(words, scale):
    """`words[..., 4]` of e2m1 codes, times 2 ** (scale - 127), as `[..., 16]` pairs of bf16.

    A block has eight magnitudes. Their lower bytes fill two registers and their upper bytes two
    more, and a permute then looks up four codes at once. That is two instructions for each weight.
    """
    power = _power(scale)
    small = _table(power * 0, power * 0.5, power, power * 1.5, words)
    large = _table(power * 2, power * 3, power * 4, power * 6, words)
    magnitudes = _zip(words & 0x0707_0707, words >> 4 & 0x0707_0707)
    signs = _zip(words << 4, words)
    p0, p1 = _look_up(magnitudes[0], signs[0], small, large)
    p2, p3 = _look_up(magnitudes[1], signs[1], small, large)
    return hardware.in_turn(hardware.in_turn(p0, p2), hardware.in_turn(p1, p3))


@gluon.jit
def quantize(pairs, carry, FLOAT: gl.constexpr, BITS: gl.constexpr):
    """As `mx.quantize`, for e2m1."""
    gl.static_assert(BITS == 4)
    scales = mx.block_scales(pairs, carry, FLOAT, 2)
    low, high = mx.widen(pairs, FLOAT)
    even, odd = mx.alternate(_e2m1(low, scales) | _e2m1(high, scales) << 4)
    even, odd = mx.alternate(even | odd << 8)
    return even | odd << 16, scales.to(gl.uint8)


@gluon.jit
def rounded(pairs, carry, FLOAT: gl.constexpr, bits):
    """As `mx.quantize`, but with the values that the codes stand for, as pairs of bf16."""
    scales = mx.block_scales(pairs, carry, FLOAT, gl.where(bits == 4, 2, 8))
    low, high = mx.widen(pairs, FLOAT)
    magnitudes = mx.upper_halves(_nearest(low, scales, bits), _nearest(high, scales, bits))
    return magnitudes | mx.upper_halves(low, high) & 0x8000_8000, scales.to(gl.uint8)


@gluon.jit
def _power(scale):
    """e8m0 as float32."""
    scale = scale.to(gl.uint32)
    word = gl.where(scale == mx.NAN_SCALE, 0x7FC0_0000, gl.maximum(scale << 23, 1 << 22))
    return word.to(gl.float32, bitcast=True)


@gluon.jit
def _zip(first, second):
    """The bytes of two words in turn, as two words."""
    return (
        hardware.permute(second, first, 0x0501_0400),
        hardware.permute(second, first, 0x0703_0602),
    )


@gluon.jit
def _table(v0, v1, v2, v3, like):
    """Four floats as bf16: a word of their lower bytes and one of their upper bytes."""
    first, second = mx.upper_halves(v0, v1), mx.upper_halves(v2, v3)
    lower = hardware.permute(second, first, 0x0604_0200)
    upper = hardware.permute(second, first, 0x0705_0301)
    return hardware.spread(lower, like), hardware.spread(upper, like)


@gluon.jit
def _look_up(magnitudes, signs, small, large):
    """Four codes, one to a byte, as two pairs of bf16."""
    lower = hardware.permute(large[0], small[0], magnitudes)
    upper = hardware.permute(large[1], small[1], magnitudes)
    return _zip(lower, upper | signs & 0x8080_8080)


@gluon.jit
def _biased(x, scales, bits):
    """|x| over its scale, plus a bias whose last place is a code's, so that the adder rounds it."""
    fp4 = bits == 4
    inverse = hardware.spread((254 - scales << 23).to(gl.float32, bitcast=True), x)
    magnitude = gl.minimum(gl.abs(x) * inverse, gl.where(fp4, 6.0, 448.0))
    binade = magnitude.to(gl.int32, bitcast=True) & 0x7F80_0000
    binade = gl.maximum(binade, gl.where(fp4, 127, 121) << 23)  # the smallest normal code's
    bias = (binade + (gl.where(fp4, 22, 20) << 23)).to(gl.float32, bitcast=True)
    return magnitude + bias, bias


@gluon.jit
def _nearest(x, scales, bits):
    total, bias = _biased(x, scales, bits)
    return (total - bias) * hardware.spread(_power(scales), x)


@gluon.jit
def _e2m1(x, scales):
    total = _biased(x, scales, 4)[0].to(gl.uint32, bitcast=True)
    binades, steps = (total >> 23) - (127 + 22), total & 7
    return 2 * binades + steps | x.to(gl.uint32, bitcast=True) >> 28 & 8
