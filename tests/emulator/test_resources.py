"""The model of occupancy and of the main loop, and what it holds every shipped kernel to."""

import re

import pytest

from f4gemm.emulator import analysis
from f4gemm.emulator.analysis.operations import Unit
from f4gemm.hsaco.manifest import built_objects
from f4gemm.hsaco.reader import read_code_object

from .assembler import assemble

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytest.importorskip("rocm.llvm")

MFMA = "v_mfma_f32_16x16x32_bf16 a[0:3], v[8:11], v[12:15], a[0:3]"
WIDE, NARROW = "global_load_dwordx4 v[4:7], v0, s[0:1]", "global_load_ubyte v1, v0, s[0:1]"


def only_kernel(image):
    code_object = read_code_object(image)
    return code_object, code_object.kernels[0]


def main_loop(code):
    return analysis.main_loop(analysis.Flow(*only_kernel(assemble(code))))


@pytest.fixture(scope="module")
def recipes():
    from f4gemm.gpus.cdna.source.recipes import recipes

    return {recipe.name: recipe for recipe in recipes()}


@pytest.mark.parametrize("name", built_objects())
def test_a_shipped_kernel_does_not_spill_and_keeps_its_occupancy_and_its_loads(recipes, name):
    obj, recipe = built_objects()[name], recipes[name]
    code_object, kernel = only_kernel(obj.image())
    assert kernel.descriptor.scratch_bytes == 0
    assert kernel.metadata[".vgpr_spill_count"] == kernel.metadata[".sgpr_spill_count"] == 0
    workgroups, limit = analysis.occupancy(code_object.target, kernel, obj.lds_bytes)
    assert workgroups * recipe.waves >= 4 * recipe.waves_per_simd, limit

    flow = analysis.Flow(code_object, kernel)
    if any(operation.unit is Unit.MFMA for operation in flow.operations.values()):
        loop = analysis.main_loop(flow)
        loaded = sum(size * count for size, count in loop.loads.items())
        assert loop.instructions["mfma"]
        assert 17 * loop.loads[16] >= loaded  # all but a byte of scale for each 16
        assert loop.bytes_in_flight >= 64 * loaded // 2  # one of the two steps in a trip


def test_the_main_loop_is_the_innermost_with_the_most_mfmas():
    loop = main_loop(f"""
        first: {WIDE}; {WIDE}; {WIDE}; {MFMA}; s_cbranch_scc0 first
        outer: {MFMA}; {MFMA}; {MFMA}
        inner: {WIDE}; s_cbranch_vccz aside
        back: {MFMA}; s_barrier; v_mov_b32 v2, 0; s_cbranch_scc0 inner
        s_cbranch_scc1 outer; s_endpgm
        aside: {MFMA}; {NARROW}; s_branch back
    """)
    assert loop.instructions == {"control": 3, "mfma": 2, "vmem": 2, "valu": 1, "s_barrier": 1}
    assert loop.loads == {16: 1, 1: 1}


def test_a_branch_backwards_need_not_be_a_loop():
    assert main_loop(f"s_branch far; near: {MFMA}; s_endpgm; far: s_branch near") is None


@pytest.mark.parametrize(
    ("body", "loads", "bytes_a_lane"),
    [
        (f"{WIDE}; {NARROW}; s_waitcnt vmcnt(0)", 0, 0),
        (f"{WIDE}; {NARROW}; s_waitcnt vmcnt(1)", 1, 1),
        (f"{WIDE}; {NARROW}; s_waitcnt vmcnt(3) lgkmcnt(0)", 3, 18),
        (f"s_waitcnt vmcnt(5); {WIDE}; s_waitcnt vmcnt(2); s_waitcnt lgkmcnt(0)", 2, 32),
        (f"{WIDE}; global_store_byte v0, v1, s[0:1]; s_waitcnt vmcnt(1)", 0, 0),
    ],
)
def test_loads_in_flight(body, loads, bytes_a_lane):
    loop = main_loop(f"top: {body}; s_cbranch_scc0 top")
    assert (loop.loads_in_flight, loop.bytes_in_flight) == (loads, 64 * bytes_a_lane)


@pytest.mark.parametrize(("arch", "lds_bytes"), [("gfx950", 160 << 10), ("gfx942", 64 << 10)])
def test_occupancy_of_eight_waves_of_128_registers(arch, lds_bytes):
    _, kernel = only_kernel(assemble("s_nop 0", arch=arch))
    assert analysis.occupancy(arch, kernel, lds_bytes // 2) == (2, "vector registers")
    assert analysis.occupancy(arch, kernel, lds_bytes // 2 + 1) == (1, "LDS")


@triton.jit
def reverse(x, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    tl.store(x + SIZE - i, tl.load(x + i))


def test_occupancy_is_what_llvm_reports(tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    ours, llvms = [], []
    for size in (256, 16384, 32768):
        source = ASTSource(reverse, {"x": "*fp32", "SIZE": "constexpr"}, {"SIZE": size})
        built = triton.compile(source, GPUTarget("hip", "gfx950", 64), {"num_warps": 4})
        ours.append(analysis.occupancy("gfx950", only_kernel(built.asm["hsaco"])[1], 0)[0])
        llvms.append(int(re.search(r"; Occupancy: (\d+)", built.asm["amdgcn"])[1]))
    assert ours == llvms
    assert len(set(ours)) == 3
