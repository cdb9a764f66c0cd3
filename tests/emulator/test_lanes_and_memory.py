"""Lane exchange, EXEC, divergence, barriers, entry state and buffer range checks."""

import numpy as np
import pytest

from .assembler import lanewise, launch

LANE = np.arange(64, dtype=np.uint32)
POISON = 0xFFFFFFFF
DESCRIPTOR = "s_mov_b64 s[12:13], s[8:9]; s_mov_b32 s14, {records}; s_mov_b32 s15, 0x20000"


@pytest.mark.parametrize(
    ("control", "expected"),
    [
        ("quad_perm:[1,0,3,2]", LANE ^ 1),
        ("row_shr:3", np.where(LANE % 16 >= 3, LANE - 3, POISON)),
        (
            "row_shl:2 row_mask:0xf bank_mask:0xf bound_ctrl:1",
            np.where(LANE % 16 < 14, LANE + 2, 0),
        ),
        ("row_ror:8", LANE ^ 8),
        ("row_half_mirror bank_mask:0x1", np.where(LANE % 16 < 4, LANE ^ 7, POISON)),
        ("row_bcast:15 row_mask:0xa", np.repeat([POISON, 15, POISON, 47], 16)),
    ],
)
def test_dpp(control, expected):
    np.testing.assert_array_equal(lanewise(f"v_mov_b32_dpp v20, v10 {control}", LANE)[0], expected)


def test_permlane32_swaps_halves():
    code = "v_mov_b32 v20, v10; v_mov_b32 v21, v11; v_permlane32_swap_b32 v20, v21"
    first, second = lanewise(code, LANE, LANE + 100)[:2].tolist()
    assert first == [*range(32), *range(100, 132)]
    assert second == [*range(32, 64), *range(132, 164)]


def test_bpermute_reads_zero_from_inactive_lanes():
    code = "s_mov_b32 exec_hi, 0; ds_bpermute_b32 v20, v10, v11 offset:4; s_waitcnt lgkmcnt(0)"
    assert lanewise(code, 4 * LANE, LANE)[0].tolist() == [*range(1, 32), 0] + [POISON] * 32


def test_lane_reads_writes_and_counts():
    code = """
        v_mbcnt_lo_u32_b32 v21, -1, 0; v_mbcnt_hi_u32_b32 v21, -1, v21
        v_readlane_b32 s20, v10, 9; s_mov_b32 exec_lo, 0; v_readfirstlane_b32 s21, v10
        v_writelane_b32 v20, s20, 0; v_writelane_b32 v20, s21, 1
    """
    written, counted = lanewise(code, LANE + 100)[:2]
    assert written[:3].tolist() == [109, 132, POISON]
    np.testing.assert_array_equal(counted, LANE)


def test_lanes_and_waves_leave_a_loop_at_different_times():
    counts = (np.arange(512) // 64 * 3 + np.arange(512) % 3).astype(np.uint32)
    code = """
        v_mov_b32 v20, 0
        again: v_cmp_lt_u32 vcc, 0, v10; s_and_saveexec_b64 s[20:21], vcc; s_cbranch_execz done
        v_add_u32 v20, v20, v10; v_add_u32 v10, -1, v10; s_branch again
        done:
    """
    np.testing.assert_array_equal(lanewise(code, counts)[0], counts * (counts + 1) // 2)


def test_paired_and_narrow_lds_accesses():
    code = """
        v_lshlrev_b32 v2, 2, v0; ds_write2st64_b32 v2, v10, v11 offset1:2
        ds_read2_b32 v[20:21], v2 offset0:128 offset1:64
        ds_read_i8 v22, v2 offset:1; ds_read_u16 v23, v2; s_waitcnt lgkmcnt(0)
    """
    results = lanewise(code, LANE + 0x1FE00, LANE, lds=768)
    assert results[:, 5].tolist() == [5, POISON, 0xFFFFFFFE, 0xFE05]


def test_ids_and_a_partial_wave():
    code = """
        v_and_b32 v1, 1023, v0; v_lshrrev_b32 v2, 10, v0; v_mad_u32_u24 v1, v2, 5, v1
        s_lshl1_add_u32 s20, s4, s3; s_mul_i32 s20, s20, 3; s_add_u32 s20, s20, s2
        v_mad_u32_u24 v1, s20, 10, v1; v_lshlrev_b32 v2, 2, v1
        global_store_dword v2, v1, s[10:11]
    """
    outputs = np.zeros(240, np.uint32)
    stats = launch(code, LANE, outputs, grid=(3, 2, 4), block=(5, 2, 1))
    np.testing.assert_array_equal(outputs, np.arange(240))
    assert (stats.workgroups, stats.instructions) == (24, 24 * 12)
    assert stats.bytes_written == {"inputs": 0, "outputs": 960}


def test_buffer_range_check_is_per_dword_and_skips_the_scalar_offset():
    code = f"""
        {DESCRIPTOR.format(records=24)}; v_lshlrev_b32 v1, 4, v0
        buffer_load_dwordx4 v[4:7], v1, s[12:15], 8 offen; s_waitcnt vmcnt(0)
        global_store_dwordx4 v1, v[4:7], s[10:11]
    """
    outputs = np.ones(256, np.uint32)
    stats = launch(code, LANE[:8], outputs)
    assert outputs.tolist() == [2, 3, 4, 5, 6, 7] + [0] * 250
    assert stats.bytes_read == {"inputs": 24, "outputs": 0}


@pytest.mark.parametrize(("wait", "seen"), [(0, LANE), (1, POISON)])
def test_a_load_into_lds_lands_only_when_waited_for(wait, seen):
    code = f"""
        {DESCRIPTOR.format(records=256)}; v_lshlrev_b32 v1, 2, v0; s_mov_b32 m0, 0x10000
        v_add_u32 v2, 0x10000, v1; ds_write_b32 v2, v1; s_waitcnt lgkmcnt(0)
        buffer_load_dword v1, s[12:15], 0 offen lds; s_waitcnt vmcnt({wait})
        ds_read_b32 v3, v2; s_waitcnt lgkmcnt(0); global_store_dword v1, v3, s[10:11]
    """
    outputs = np.zeros(64, np.uint32)
    launch(code, LANE, outputs, lds=0x10100)
    np.testing.assert_array_equal(outputs, seen)


def test_atomics_on_one_address_all_count():
    outputs = np.zeros(1, np.float32)
    code = "v_mov_b32 v1, 0; v_mov_b32 v2, 0.5; global_atomic_add_f32 v1, v2, s[10:11]"
    launch(code, LANE, outputs, grid=(3, 1, 1))
    assert outputs[0] == 96


def test_misaligned_accesses_are_counted():
    stats = launch("global_load_dword v1, v0, s[8:9]", LANE, LANE.copy())
    assert stats.misaligned_accesses == 48
