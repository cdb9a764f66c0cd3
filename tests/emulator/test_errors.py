"""Each thing that the emulator refuses, and that its message says where."""

import numpy as np
import pytest

from f4gemm import emulator
from f4gemm._errors import ArgumentError

from .assembler import assemble, launch

LOAD = "v_mov_b32 v1, 0; global_load_dword v2, v1, s[8:9]"


def run(code, **options):
    return launch(code, np.frombuffer(bytes(64), np.uint8), np.zeros(64, np.uint8), **options)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("v_sin_f32 v1, v0", "probe: `v_sin_f32_e32 v1, v0` at 0x.* unknown opcode v_sin_f32"),
        ("v_add_f32 v1, v0, v0 mul:2", "`v_add_f32_e64 .* unknown modifier mul"),
        ("v_mov_b32_dpp v1, v0 wave_ror:1", "unknown modifier wave_ror"),
        ("v_mov_b32 v1, src_shared_base", "known sources"),
        (".long 0xffffffff", "is no instruction of this GPU"),
        ("global_load_ushort v1, v0, s[8:9]", "`global_load_ushort .* offset 63 .*'inputs'.* 64 b"),
        ("global_store_byte v0, v0, s[10:11] offset:-1", "writes 1 bytes .* offset -1 .*'outputs'"),
        ("global_store_byte v0, v0, s[8:9]", "'inputs', which is read-only"),
        ("s_load_dword s20, s[0:1], 64", "offset 64 .*'kernel arguments'"),
        ("global_load_dword v1, v[2:3], off", "outside every buffer"),
        ("buffer_load_dword v1, off, s[20:23], 0", "unset buffer descriptor"),
        ("ds_read_b32 v1, v0", "`ds_read_b32 v1, v0` .* offset 63 of LDS, which holds 64"),
        ("spin: s_branch spin", "`s_branch 65535` .* runaway loop"),
        ("s_branch 2000", "no instruction at 0x"),
        (f"{LOAD}; v_mov_b32 v3, v2", "`v_mov_b32_e32 v3, v2` .* reads v2 before s_waitcnt"),
        (f"{LOAD}; s_waitcnt vmcnt(1) lgkmcnt(0); v_mov_b32 v3, v2", "reads v2 before"),
        (f"{LOAD}; v_mov_b32 v2, 0", "writes v2 while a load into it is in flight"),
        ("ds_read_u8 v2, v0; s_waitcnt vmcnt(0); v_mov_b32 v3, v2", "reads v2 before"),
        (
            "s_load_dword s20, s[0:1], 0; s_load_dword s21, s[0:1], 0; s_waitcnt lgkmcnt(1);"
            "s_mov_b32 s22, s20",
            "reads s20 before",
        ),
        ("v_mfma_f32_16x16x128_f8f6f4 a[0:3], v[0:7], v[0:7], 0 cbsz:1", "other than e2m1"),
    ],
)
def test_fault_names_the_instruction(code, message):
    with pytest.raises(emulator.EmulationError, match=message):
        run(code, lds=64)


def test_loop_limit_is_exact():
    code = "s_mov_b32 s20, 0; top: s_add_u32 s20, s20, 1; s_cmp_le_u32 s20, 10; s_cbranch_scc1 top"
    assert run(code, max_loops=10).instructions == 4 + 3 * 11
    with pytest.raises(emulator.EmulationError, match="over 9 times"):
        run(code, max_loops=9)


def test_scratch_is_refused():
    with pytest.raises(emulator.EmulationError, match="scratch"):
        run("s_nop 0", scratch=16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": (1, 0, 1)}, "grid="),
        ({"block": (1024, 1, 1)}, "1 to 512 threads"),
        ({"lds": 163841}, "163841"),
    ],
)
def test_launch_that_hardware_would_refuse(options, message):
    with pytest.raises(ArgumentError, match=message):
        run("s_nop 0", **options)


def test_wrong_symbol_and_wrong_buffer():
    image, shape = assemble("s_nop 0"), ((1, 1, 1), (64, 1, 1), 0)
    with pytest.raises(ArgumentError, match="'probe'"):
        emulator.run(image, "other", b"", *shape, [])
    with pytest.raises(ArgumentError, match="buffer 'x' is float64"):
        emulator.run(image, "probe", b"", *shape, [emulator.Buffer("x", 0, np.zeros(4))])


def test_unsupported_instructions_are_listed_without_running():
    image = assemble("v_sin_f32 v1, v0; v_sin_f32 v2, v0; v_mov_b32 v1, 0; v_cos_f32 v1, v0")
    reasons = emulator.unsupported_instructions(image)
    assert [reason.split()[-1] for reason in reasons] == ["v_sin_f32", "v_cos_f32"]
