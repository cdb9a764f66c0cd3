"""The hazard check: each rule at its exact distance, over branches, and on real objects."""

import struct

import pytest

from f4gemm.emulator import analysis
from f4gemm.hsaco import catalog
from f4gemm.hsaco.manifest import built_objects
from f4gemm.hsaco.reader import read_code_object
from support.aiter_files import need_aiter

from .assembler import assemble

pytest.importorskip("rocm.llvm")

BF16 = "v_mfma_f32_16x16x32_bf16 v[0:3], v[8:11], v[12:15], v[4:7]"
SCALED = "v_mfma_scale_f32_16x16x128_f8f6f4 v[0:3], v[8:11], {}, v[4:7], v30, v31 cbsz:4 blgp:{}"
FP4, FP8 = SCALED.format("v[12:15]", 4), SCALED.format("v[12:19]", 0)
WIDE = "v_mfma_f32_32x32x16_bf16 a[0:15], v[8:11], v[12:15], a[0:15]"
CDNA3 = "v_mfma_f32_16x16x16_bf16 v[0:3], v[8:9], v[12:13], v[4:7]"
CMPX = "v_cmpx_eq_u32 vcc, v1, v2"
TO_FP4 = "v_cvt_scalef32_pk_fp4_bf16 v1, v2, v3"
BLOCK_ENDS = ("s_branch", "s_cbranch", "s_endpgm")


def flow_of(image):
    code_object = read_code_object(image)
    return analysis.Flow(code_object, code_object.kernels[0])


def hazards(image):
    return [str(hazard) for hazard in analysis.find_hazards(flow_of(image))]


def nops(count):
    return "s_nop 0;" * count


@pytest.mark.parametrize(
    ("first", "second", "wait_states"),
    [
        (BF16, "v_mov_b32 v20, v3", 8),
        (BF16, "v_mov_b32 v3, 0", 8),
        (BF16, "ds_write_b32 v20, v0", 8),
        (FP4, "global_store_dword v20, v1, s[0:1]", 8),
        (FP8, "global_store_dword v20, v1, s[0:1]", 12),
        (WIDE, "v_accvgpr_read_b32 v1, a15", 12),
        (BF16, "v_mfma_f32_16x16x32_bf16 a[0:3], v[8:11], v[0:3], 0", 8),
        (BF16, "v_mfma_f32_16x16x32_bf16 v[20:23], v[8:11], v[8:11], v[2:5]", 6),
        (BF16, "v_mfma_f32_16x16x16_bf16 v[0:3], v[8:9], v[8:9], v[0:3]", 6),
        (BF16, "v_mov_b32 v7, 0", 3),
        (FP8, "ds_read_b32 v7, v20", 7),
        ("v_mov_b32 v15, 0", BF16, 2),
        ("v_mov_b32 v31, 0", FP4, 2),
        ("v_accvgpr_write_b32 a3, 0", WIDE, 2),
        ("v_mov_b32 v1, 0", "v_mov_b32_dpp v2, v1 row_shr:1", 2),
        ("v_mov_b32 v1, 0", "v_permlane32_swap_b32 v1, v2", 2),
        ("v_permlane16_swap_b32 v1, v15", BF16, 2),
        ("v_mov_b32 v1, 0", "v_readfirstlane_b32 s4, v1", 1),
        ("v_exp_f32 v1, v2", "v_add_f32 v3, v1, v1", 1),
        ("v_rcp_f32 v1, v2", "v_fmac_f32 v1, v2, v3", 1),
        ("v_mov_b32_sdwa v1, v2 dst_sel:WORD_1", "v_mov_b32 v3, v1", 1),
        ("v_fma_f16 v1, v2, v3, v4 op_sel:[0,0,0,1]", "v_mov_b32 v3, v1", 1),
        (TO_FP4, f"{TO_FP4} op_sel:[0,0,1,0]", 1),
        ("v_cvt_scalef32_pk_fp8_f32 v1, v2, v3, v4", "v_mov_b32 v3, v1", 1),
        ("global_store_dwordx4 v1, v[4:7], s[0:1]", "v_mov_b32 v7, 0", 2),
        ("buffer_store_dwordx3 v[4:6], v1, s[0:3], 0 offen", "v_mov_b32 v4, 0", 2),
        ("v_cmp_eq_u32 vcc, v1, v2", "v_cndmask_b32 v1, v2, v3, vcc", 2),
        ("v_mad_u64_u32 v[2:3], s[4:5], v1, v1, 0", "v_mov_b32 v1, s5", 2),
        ("v_readfirstlane_b32 s3, v1", "buffer_load_dword v2, v1, s[0:3], 0 offen", 5),
        ("v_readfirstlane_b32 s3, v1", "v_readlane_b32 s4, v1, s3", 4),
        ("v_div_scale_f32 v1, vcc, v2, v2, v3", "v_div_fmas_f32 v4, v5, v6, v7", 4),
        ("v_cmp_eq_u32 vcc, v1, v2", "v_mov_b32 v1, src_vccz", 5),
        (CMPX, "v_mov_b32_dpp v2, v1 row_shr:1", 5),
        (CMPX, "v_readfirstlane_b32 s4, v1", 4),
        (CMPX, "v_permlane32_swap_b32 v1, v2", 4),
        (CMPX, BF16, 4),
        ("s_mov_b32 m0, 0", "global_load_lds_dword v1, s[0:1]", 1),
        ("global_load_dword v1, v2, s[0:1]", "global_load_dword v2, v3, s[0:1]", 1),
    ],
)
def test_a_pair_needs_exactly_its_wait_states(first, second, wait_states):
    assert hazards(assemble(f"{first}; {nops(wait_states - 1)} {second}"))
    assert not hazards(assemble(f"{first}; s_nop {wait_states - 1}; {second}"))


@pytest.mark.parametrize(
    ("first", "second", "wait_states"),
    [
        (CDNA3, "v_mov_b32 v20, v3", 7),
        (CDNA3, "v_mfma_f32_16x16x16_bf16 v[20:23], v[8:9], v[8:9], v[2:5]", 5),
        ("v_mfma_f32_32x32x8_bf16 a[0:15], v[8:9], v[8:9], 0", "ds_write_b32 v1, a15", 11),
    ],
)
def test_gfx942_has_an_mfmas_result_one_wait_state_sooner(first, second, wait_states):
    def found(arch, count):
        return bool(hazards(assemble(f"{first}; {nops(count)} {second}", arch=arch)))

    assert found("gfx942", wait_states - 1) and not found("gfx942", wait_states)
    assert found("gfx950", wait_states)


@pytest.mark.parametrize(
    "code",
    [
        f"{WIDE}; {WIDE}",
        f"{BF16}; v_mov_b32 v8, v4",
        "v_exp_f32 v1, v2; v_rcp_f32 v1, v1",
        "global_store_dwordx2 v1, v[4:5], s[0:1]; v_mov_b32 v4, 0",
        "buffer_store_dwordx4 v[4:7], v1, s[0:3], s4 offen; v_mov_b32 v4, 0",
        "v_pk_mul_f32 v[0:1], v[2:3], v[4:5] op_sel:[1,0]",
        f"{BF16}; s_endpgm; v_mov_b32 v20, v3",
    ],
)
def test_what_needs_no_wait(code):
    assert not hazards(assemble(code))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (f"{BF16}; s_cbranch_scc0 far; s_nop 15; far: v_mov_b32 v20, v3", "has 1 of the 8"),
        (f"{BF16}; s_cbranch_scc0 far; v_mov_b32 v20, v3; far: s_nop 0", "has 1 of the 8"),
        (f"top: v_mov_b32 v20, v3; s_nop 15; {BF16}; s_nop 2; s_cbranch_scc0 top", "has 4 of"),
        (
            f"{BF16}; s_branch far; back: v_mov_b32 v20, v3; s_endpgm; far: s_branch back",
            "has 2 of the 8 wait states needed after `v_mfma_f32_16x16x32_bf16",
        ),
        ("v_pk_fma_f32 v[0:1], v[2:3], v[4:5], v[0:1] op_sel:[0,1,0]", "low half"),
        ("v_dot2_f32_f16 v1, v2, v3, v4", "not modelled"),
        ("v_mfma_f32_16x16x4_f32 v[0:3], v4, v5, 0", "not modelled"),
    ],
)
def test_branches_loops_and_single_instructions(code, message):
    (found,) = hazards(assemble(code))
    assert message in found


@pytest.mark.parametrize("name", built_objects())
def test_our_objects_have_no_hazard(name):
    assert hazards(built_objects()[name].image()) == []


@pytest.mark.parametrize("name", catalog.known())
def test_aiters_objects_have_no_hazard(name):
    assert hazards(need_aiter()[name].image()) == []


@pytest.mark.parametrize(
    "name", ["fused_16x32_a16", "packed_16x32", "tiled_64x128_a8", "epilogue", "fused_16x32_gfx942"]
)
def test_each_wait_state_that_llvm_inserted_is_required(name):
    """So the rules are no weaker than LLVM's. These have no inline assembly, which LLVM pads."""
    image = built_objects()[name].image()
    flow = flow_of(image)
    places = [address for address, op in flow.operations.items() if op.opcode == "s_nop"]
    assert len(places) > 5
    for address in places:
        assert hazards(with_a_shorter_nop(image, flow, address)), f"{address:#x}"


def with_a_shorter_nop(image, flow, address):
    """One wait state less. `s_nop 0` is removed: the rest of its basic block moves up."""
    code_object = read_code_object(image)
    shift = image.index(code_object.text) - code_object.text_address
    patched = bytearray(image)
    if (count := flow.operations[address].wait_states) > 1:
        struct.pack_into("<H", patched, address + shift, count - 2)
    else:
        ends = [a for a, op in flow.operations.items() if op.opcode.startswith(BLOCK_ENDS)]
        start, end = address + shift, min(a for a in ends if a > address) + shift
        patched[start:end] = image[start + 4 : end] + image[start : start + 4]
    return bytes(patched)
