"""Integer opcodes, assembled by LLVM, against Python's unbounded integers."""

import itertools

import numpy as np
import pytest

from .assembler import lanewise

EDGES = [0, 1, 31, 33, 0x8000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF]
ROWS = [
    *itertools.product(EDGES, repeat=3),
    *np.random.default_rng(0).integers(0, 2**32, (256, 3)).tolist(),
    *np.random.default_rng(1).integers(0, 20, (64, 3)).tolist(),
]
COLUMNS = np.array(ROWS, np.uint32).T


def signed(value, bits=32):
    value %= 1 << bits
    return value - (value >> (bits - 1) << bits)


def field(value, offset, width):
    return (value >> offset % 32) % (1 << width)


def permute(a, b, c):
    pool = list((a << 32 | b).to_bytes(8, "little"))
    pool += [255 * (pool[index] >> 7) for index in (1, 3, 5, 7)] + [0] + [255] * 243
    return int.from_bytes(bytes(pool[selector] for selector in c.to_bytes(4, "little")), "little")


VECTOR = {
    "v_subrev_u32 v20, v10, v11": lambda a, b, c: b - a,
    "v_sub_u32 v20, v10, v11 clamp": lambda a, b, c: max(a - b, 0),
    "v_add_u16 v20, v10, v11": lambda a, b, c: (a + b) % 65536,
    "v_lshlrev_b16 v20, v10, v11": lambda a, b, c: (b << a % 16) % 65536,
    "v_ashrrev_i16 v20, v10, v11": lambda a, b, c: (signed(b, 16) >> a % 16) % 65536,
    "v_lshrrev_b32 v20, v10, v11": lambda a, b, c: b >> a % 32,
    "v_ashrrev_i32 v20, v10, v11": lambda a, b, c: signed(b) >> a % 32,
    "v_mul_hi_u32 v20, v10, v11": lambda a, b, c: a * b >> 32,
    "v_mul_hi_i32 v20, v10, v11": lambda a, b, c: signed(a) * signed(b) >> 32,
    "v_mad_i32_i24 v20, v10, v11, v12": lambda a, b, c: signed(a, 24) * signed(b, 24) + c,
    "v_mad_u32_u24 v20, v10, v11, v12": lambda a, b, c: (a % 2**24) * (b % 2**24) + c,
    "v_bfe_u32 v20, v10, v11, v12": lambda a, b, c: field(a, b, c % 32),
    "v_bfe_i32 v20, v10, v11, 9": lambda a, b, c: signed(field(signed(a), b, 9), 9),
    "v_bfi_b32 v20, v10, v11, v12": lambda a, b, c: a & b | ~a & c,
    "v_bfrev_b32 v20, v10": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "v_ffbh_u32 v20, v10": lambda a, b, c: 32 - a.bit_length() if a else -1,
    "v_bcnt_u32_b32 v20, v10, v11": lambda a, b, c: a.bit_count() + b,
    "v_perm_b32 v20, v10, v11, v12": permute,
    "v_and_b32 v12, 0x0f0f0f0f, v12; v_perm_b32 v20, v10, v11, v12": lambda a, b, c: permute(
        a, b, c & 0x0F0F0F0F
    ),
    "v_alignbit_b32 v20, v10, v11, v12": lambda a, b, c: (a << 32 | b) >> c % 32,
    "v_xad_u32 v20, v10, v11, v12": lambda a, b, c: (a ^ b) + c,
    "v_add_lshl_u32 v20, v10, v11, v12": lambda a, b, c: a + b << c % 32,
    "v_lshl_or_b32 v20, v10, v11, v12": lambda a, b, c: a << b % 32 | c,
    "v_bitop3_b32 v20, v10, v11, v12 bitop3:0x6c": lambda a, b, c: a & c ^ b,
    "v_mov_b32 v20, 0; v_bitop3_b16 v20, v10, v11, v12 bitop3:0xf8": lambda a, b, c: (
        (a | b & c) % 65536
    ),
    "v_med3_i32 v20, v10, v11, v12": lambda *abc: sorted(map(signed, abc))[1],
    "v_max3_u32 v20, v10, v11, v12": max,
    "v_cmp_lt_i32 vcc, v10, v11; v_cndmask_b32 v20, v10, v12, vcc": lambda a, b, c: (
        c if signed(a) < signed(b) else a
    ),
    "v_pk_max_u16 v20, v10, v11": lambda a, b, c: (
        max(a >> 16, b >> 16) << 16 | max(a % 65536, b % 65536)
    ),
    "v_pk_sub_i16 v20, v10, v11 op_sel:[1,0] op_sel_hi:[0,0]": lambda a, b, c: (
        a - b << 16 | ((a >> 16) - b) % 65536
    ),
    "v_or_b32_sdwa v20, v10, v11 dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:BYTE_2"
    " src1_sel:DWORD": lambda a, b, c: (field(a, 16, 8) | b) << 16,
    "v_max_i32_sdwa v20, sext(v10), v11 dst_sel:DWORD dst_unused:UNUSED_PAD src0_sel:WORD_0"
    " src1_sel:BYTE_3": lambda a, b, c: max(signed(a, 16), b >> 24),
    "v_mov_b32 v20, v11; v_mov_b32_sdwa v20, v10 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE"
    " src0_sel:DWORD": lambda a, b, c: b & ~0xFF00 | a % 256 << 8,
    "v_mov_b32_sdwa v20, v10 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT"
    " src0_sel:DWORD": lambda a, b, c: signed(a, 8) << 8,
}
VECTOR_64 = {
    "v_mad_u64_u32 v[20:21], vcc, v12, v12, v[10:11]": lambda a, b, c: c * c + (b << 32 | a),
    "v_mad_i64_i32 v[20:21], vcc, v10, v11, -3": lambda a, b, c: signed(a) * signed(b) - 3,
    "v_lshl_add_u64 v[20:21], v[10:11], 2, v[12:13]": lambda a, b, c: 4 * (b << 32 | a) + c,
    "v_ashrrev_i64 v[20:21], v12, v[10:11]": lambda a, b, c: signed(b << 32 | a, 64) >> c % 64,
    "v_add_co_u32 v20, vcc, v10, v12; v_addc_co_u32 v21, vcc, 0, v11, vcc": lambda a, b, c: (
        (b << 32 | a) + c
    ),
    "v_sub_co_u32 v20, vcc, v10, v12; v_subbrev_co_u32 v21, vcc, 0, v11, vcc": lambda a, b, c: (
        (b << 32 | a) - c
    ),
}


def with_nonzero(value):
    return value, value % 2**32 != 0


def with_overflow(value):
    return value, value != signed(value)


# Sources are s20 and s21, and SCC starts as bit 0 of s22. Each gives (s24, SCC).
SCALAR = {
    "s_add_u32 s24, s20, s21": lambda a, b, scc: (a + b, a + b >= 2**32),
    "s_addc_u32 s24, s20, s21": lambda a, b, scc: (a + b + scc, a + b + scc >= 2**32),
    "s_subb_u32 s24, s20, s21": lambda a, b, scc: (a - b - scc, b + scc > a),
    "s_sub_i32 s24, s20, s21": lambda a, b, scc: with_overflow(signed(a) - signed(b)),
    "s_mov_b32 s24, s20; s_addk_i32 s24, 0xff00": lambda a, b, scc: with_overflow(signed(a) - 256),
    "s_mul_i32 s24, s20, s21": lambda a, b, scc: (a * b, scc),
    "s_mul_hi_i32 s24, s20, s21": lambda a, b, scc: (signed(a) * signed(b) >> 32, scc),
    "s_cselect_b32 s24, s20, s21": lambda a, b, scc: (a if scc else b, scc),
    "s_andn2_b32 s24, s20, s21": lambda a, b, scc: with_nonzero(a & ~b),
    "s_lshl_b32 s24, s20, s21": lambda a, b, scc: with_nonzero(a << b % 32),
    "s_ashr_i32 s24, s20, s21": lambda a, b, scc: with_nonzero(signed(a) >> b % 32),
    "s_lshr_b64 s[24:25], s[20:21], 33": lambda a, b, scc: (b >> 1, b > 1),
    "s_lshl_b64 s[24:25], s[20:21], 32": lambda a, b, scc: (0, a != 0),
    "s_lshl2_add_u32 s24, s20, s21": lambda a, b, scc: (4 * a + b, 4 * a + b >= 2**32),
    "s_bfe_i32 s24, s20, 0x80007": lambda a, b, scc: with_nonzero(signed(a >> 7, 8)),
    "s_bfe_u32 s24, s20, 0x10001f": lambda a, b, scc: with_nonzero(a >> 31),
    "s_min_i32 s24, s20, s21": lambda a, b, scc: (min(a, b, key=signed), signed(a) < signed(b)),
    "s_max_u32 s24, s20, s21": lambda a, b, scc: (max(a, b), a >= b),
    "s_abs_i32 s24, s20": lambda a, b, scc: with_nonzero(abs(signed(a))),
    "s_mov_b32 s24, s20; s_bitset1_b32 s24, s21": lambda a, b, scc: (a | 1 << b % 32, scc),
    "s_movk_i32 s24, 0x8000; s_cmpk_gt_i32 s20, 0xffff": lambda a, b, scc: (-32768, signed(a) > -1),
    "s_mov_b32 s24, 0; s_cmpk_lt_u32 s20, 0x8001": lambda a, b, scc: (0, a < 0x8001),
    "s_sext_i32_i16 s24, s20; s_cmp_lg_u64 s[20:21], 0": lambda a, b, scc: (
        signed(a, 16),
        a + b > 0,
    ),
}


@pytest.mark.parametrize("code", VECTOR)
def test_vector(code):
    assert lanewise(code, *COLUMNS)[0].tolist() == [VECTOR[code](*row) % 2**32 for row in ROWS]


@pytest.mark.parametrize("code", VECTOR_64)
def test_vector_64_bit(code):
    low, high = lanewise(code, *COLUMNS)[:2].astype(np.uint64)
    assert (high << 32 | low).tolist() == [VECTOR_64[code](*row) % 2**64 for row in ROWS]


@pytest.mark.parametrize("code", SCALAR)
def test_scalar(code):
    program = f"""
        v_readfirstlane_b32 s20, v10; v_readfirstlane_b32 s21, v11; v_readfirstlane_b32 s22, v12
        s_bitcmp1_b32 s22, 0; {code}; s_cselect_b32 s26, 1, 0
        v_mov_b32 v20, s24; v_mov_b32 v21, s26
    """
    results = lanewise(program, *np.repeat(COLUMNS, 64, axis=1))[:2, ::64]
    expected = [SCALAR[code](a, b, c & 1) for a, b, c in ROWS]
    assert results.T.tolist() == [[value % 2**32, scc] for value, scc in expected]
