"""Floating-point opcodes and conversions, against ml_dtypes and exact arithmetic."""

import numpy as np
import pytest

from .assembler import lanewise

ml_dtypes = pytest.importorskip("ml_dtypes")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ALL_HALVES = np.arange(65536, dtype=np.uint32)
A, B, C = np.random.default_rng(0).normal(size=(3, 256)).astype(np.float32)
QUIET_NAN, SIGNALLING_NAN, ONE, MINUS_ZERO = 0x7FC00000, 0x7F810000, 0x3F800000, 0x80000000


def one(code, *values, **options):
    """The bits of v20, for sources given as floats or as bits."""
    columns = [np.full(64, v, np.float32 if isinstance(v, float) else np.uint32) for v in values]
    return int(lanewise(code, *columns, **options)[0, 0])


def fp4(values):
    return np.clip(values, -6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8).astype(np.uint32)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("v_sub_f32 v20, -|v10|, v11", [-np.abs(A) - B]),
        ("v_mul_f32 v20, -4.0, v10", [-4 * A]),
        ("v_add_f32 v20, v10, v11 clamp", [np.clip(A + B, 0, 1)]),
        ("v_max3_f32 v20, |v10|, v11, v12", [np.max([np.abs(A), B, C], axis=0)]),
        ("v_med3_f32 v20, v10, v11, v12", [np.median([A, B, C], axis=0)]),
        ("v_mov_b32 v20, v12; v_fmac_f32 v20, v10, v11", [A.astype("f8") * B + C]),
        ("v_fmamk_f32 v20, v10, 0x40400000, v11", [A.astype("f8") * 3 + B]),
        ("v_pk_mul_f32 v[20:21], v[10:11], v[12:13] op_sel_hi:[1,0]", [A * C, B * C]),
        ("v_pk_add_f32 v[20:21], v[10:11], 1.0 op_sel_hi:[1,0] neg_hi:[1,0]", [A + 1, 1 - B]),
        ("v_pk_mov_b32 v[20:21], v[10:11], v[12:13] op_sel:[1,0]", [B, C]),
        ("v_cvt_f16_f32 v2, v10; v_cvt_f32_f16 v20, v2", [A.astype("f2")]),
    ],
)
def test_arithmetic(code, expected):
    results = lanewise(code, A, B, C)[: len(expected)].view(np.float32)
    np.testing.assert_array_equal(results, np.array(expected, np.float32))


def test_exp_is_a_power_of_two_and_never_subnormal():
    powers = [one("v_exp_f32 v20, v10", x) for x in (0.0, 0.5, -126.0, -127.0, 128.0)]
    assert powers == [ONE, 0x3FB504F3, 1 << 23, 0, 0x7F800000]


def test_rsq():
    roots = [one("v_rsq_f32 v20, v10", x) for x in (1.0, 0.5, 0.0, float("inf"))]
    assert roots == [ONE, 0x3FB504F3, 0x7F800000, 0]


def test_fma_rounds_once():
    # The product is a tie that float64 cannot tell from the sum.
    assert one("v_fma_f32 v20, v10, v10, v11", 1 + 2.0**-12, 2.0**-90) == ONE + 2**12 + 1


def test_maximum_skips_only_quiet_nans_and_orders_zeros():
    assert one("v_max_f32 v20, v10, v11", QUIET_NAN, 1.0) == ONE
    assert one("v_max_f32 v20, v10, v11", 1.0, SIGNALLING_NAN) & QUIET_NAN == QUIET_NAN
    assert one("v_maximum3_f32 v20, v10, v11, v11", QUIET_NAN, 1.0) == QUIET_NAN
    assert one("v_max_f32 v20, v10, v11", 0, MINUS_ZERO) == 0
    assert one("v_min_f32 v20, v10, v11", 0, MINUS_ZERO) == MINUS_ZERO


def test_descriptor_decides_whether_subnormals_survive():
    assert one("v_mul_f32 v20, 0.5, v10", 2.0**-126) == 0x400000
    assert one("v_mul_f32 v20, 0.5, v10", 2.0**-126, denormals=0) == 0


@pytest.mark.parametrize(
    ("value", "expected"), [(2.9, 2), (-1.5, 0), (1e20, 2**32 - 1), (float("nan"), 0)]
)
def test_float_to_unsigned_truncates_and_saturates(value, expected):
    assert one("v_cvt_u32_f32 v20, v10", value) == expected


def test_each_value_is_in_one_class():
    values = [SIGNALLING_NAN, QUIET_NAN, 0xFF800000, 0xBF800000, MINUS_ZERO + 1, MINUS_ZERO]
    values += [0, 1, ONE, 0x7F800000]
    value, bit = np.resize(np.indices((10, 10)).reshape(2, -1).T, (128, 2)).T.astype(np.uint32)
    code = "v_cmp_class_f32 vcc, v10, v11; v_cndmask_b32 v20, 0, 1, vcc"
    results = lanewise(code, np.array(values, np.uint32)[value], 1 << bit)[0]
    np.testing.assert_array_equal(results, value == bit)


@pytest.mark.parametrize("low_bits", [0x7FFF, 0x8000, 0x8001])
def test_bf16_rounding_around_every_tie(low_bits):
    values = (ALL_HALVES << 16 | low_bits).view(np.float32)
    both = lanewise("v_cvt_pk_bf16_f32 v20, v10, -v10", values)[0]
    results = both.view(ml_dtypes.bfloat16).reshape(-1, 2).astype(np.float32)
    expected = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(results, np.stack([expected, -expected], axis=1))


def fp8(values):
    return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8).astype(np.uint32)


@pytest.mark.parametrize(("part", "exponent"), [(0, 127), (1, 0), (2, 120), (3, 254)])
@pytest.mark.parametrize("source", ["f32", "bf16", "f16"])
@pytest.mark.parametrize(("bits", "encode"), [(4, fp4), (8, fp8)])
def test_narrowing_of_every_16_bit_value(bits, encode, source, part, exponent):
    half_type = np.float16 if source == "f16" else ml_dtypes.bfloat16
    values = ALL_HALVES.astype(np.uint16).view(half_type).astype(np.float32)
    operands = "v10, -v10" if source == "f32" else "v11"
    place = 2 * bits * part % 32
    select = f"{part & 1},{part >> 1}" if bits == 4 else "0," * (source == "f32") + str(part & 1)
    code = (
        f"v_mov_b32 v20, 0x5a5a5a5a; v_cvt_scalef32_pk_fp{bits}_{source} v20, {operands}, v12"
        f" op_sel:[0,0,{select}]"
    )
    scale = np.full(65536, exponent << 23 | 0x654321, np.uint32)  # its mantissa must not matter
    results = lanewise(code, values, ALL_HALVES | (ALL_HALVES ^ 0x8000) << 16, scale)[0]
    scaled = values.astype(np.float64) / 2.0 ** (exponent - 127)
    kept = 0x5A5A5A5A & ~((1 << 2 * bits) - 1 << place)
    expected = (encode(scaled) | encode(-scaled) << bits) << place | kept
    np.testing.assert_array_equal(results[~np.isnan(values)], expected[~np.isnan(values)])


@pytest.mark.parametrize("byte", range(4))
def test_bf16_from_every_fp4_pair_and_scale(byte):
    scales, pairs = np.divmod(ALL_HALVES, 256)
    code = f"v_cvt_scalef32_pk_bf16_fp4 v20, v10, v11 op_sel:[{byte & 1},{byte >> 1},0]"
    words = pairs << 8 * byte | 0x5A5A5A5A & ~(0xFF << 8 * byte)
    results = lanewise(code, words, scales << 23 | 0x654321)[0].view(ml_dtypes.bfloat16)
    codes = np.stack([pairs & 15, pairs >> 4], axis=1).astype(np.uint8)
    factors = scales.astype(np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    expected = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * factors[:, None]
    np.testing.assert_array_equal(results.astype(np.float32), expected.ravel())
