"""The selector, through `explain`."""

import json
import subprocess
import sys

import pytest

import f4gemm
from f4gemm.gpus.cdna.source.geometry import GEMM_KERNELS
from f4gemm.hsaco import catalog, search
from support.operands import Case

HEADER = "schema,arch,compute_units,card,op,M,N,K,kernel,splits,us,error,origin,by"
UNGUARDED = {"192x256", "224x256", "256x256", "128x512"}

pytestmark = pytest.mark.skipif(not catalog.installed(), reason="amd-aiter is not installed")


@pytest.fixture
def table(tmp_path):
    def write(*rows):
        path = tmp_path / "table.csv"
        lines = [f"1,gfx950,256,MI355X,{row},9.0,0.0,measured,test" for row in rows]
        path.write_text("\n".join([HEADER, *lines]) + "\n")
        return [path]

    return write


def choice(*shape, **options):
    explained = f4gemm.explain(*shape, **options)
    return explained["kernel"], explained["split_k"], explained["origin"]


def test_exact_then_nearby_then_the_model(table):
    tables = table("gemm,128,1024,4096,64x256,1", "gemm,100,1024,4096,256x256,4")
    assert choice(128, 1024, 4096, tables=tables) == ("64x256", 0, "table")
    assert choice(100, 1024, 4096, tables=tables) == ("256x256", 2, "table")
    assert choice(120, 1024, 4096, tables=tables) == ("64x256", 0, "nearby")
    modelled = f4gemm.explain(128, 1024, 2048, tables=tables)
    assert (modelled["kernel"], modelled["origin"]) == (modelled["ranking"][0], "model")


def test_the_launch_is_in_aiters_terms():
    explained = f4gemm.explain(300, 2048, 1024, op="gemm", tables=[])
    tile_m, tile_n = map(int, explained["kernel"].split("x"))
    (launch,) = json.loads(json.dumps(explained))["launches"]
    assert launch["grid"] == [-(-2048 // tile_n), -(-300 // tile_m), 1]
    assert (launch["block"], launch["lds_bytes"]) == ([256, 1, 1], 0)
    expected = {"ptr_A": "a", "M": 300, "stride_C0": 2048, "stride_A0": 1024, "stride_ScaleA0": 32}
    assert expected.items() <= launch["args"].items()


@pytest.mark.parametrize("shape", [(7000, 2112, 7168), (16384, 2880, 512), (16384, 800, 5120)])
def test_objects_that_would_overwrite_the_next_row_are_never_chosen(shape):
    explained = f4gemm.explain(*shape, op="gemm")
    assert not UNGUARDED & {explained["kernel"], *explained["ranking"]}
    assert len(explained["launches"]) == 1


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [("256x256,1", "cannot store"), ("32x128,2", "split K"), ("7x7,1", "not known")],
)
def test_an_unsafe_row_is_skipped_with_one_warning(table, kernel, cause):
    tables = table(f"gemm,100,2880,512,{kernel}", "gemm,128,2880,512,64x128,1")
    with pytest.warns(f4gemm.F4gemmWarning, match=f"table.csv:2.*{cause}") as caught:
        for _ in range(2):
            assert choice(100, 2880, 512, tables=tables) == ("64x128", 0, "nearby")
    assert len(caught) == 1


def test_decode_uses_our_kernels_unless_the_whole_operation_was_measured(table):
    tables = table("gemm,16,1024,4096,32x128,1", "quant_gemm,32,1024,2048,32x128,1")
    assert choice(16, 1024, 4096, tables=tables)[0] in GEMM_KERNELS
    assert choice(16, 1024, 4096, op="gemm", tables=tables) == ("32x128", 0, "table")
    assert choice(32, 1024, 2048, tables=tables) == ("32x128", 0, "table")
    assert choice(33, 1024, 4096, tables=[])[0] in catalog.known()


def test_one_setting_restricts_the_choice_to_aiters_objects(table, monkeypatch):
    monkeypatch.setenv("F4GEMM_KERNELS", "aiter")
    tables = table("quant_gemm,16,1024,4096,fused_16x32,1")
    for shape in ((16, 1024, 4096), (16, 48, 320)):
        explained = f4gemm.explain(*shape, tables=tables)
        assert {explained["kernel"], *explained["ranking"]} <= set(catalog.known())


def test_batch_invariance_with_aiters_objects_keeps_one_kernel(monkeypatch):
    monkeypatch.setenv("F4GEMM_KERNELS", "aiter")
    monkeypatch.setenv("F4GEMM_BATCH_INVARIANT", "1")
    assert len({choice(m, 8192, 8192) for m in (1, 64, 256, 4096)}) == 1


def test_a_row_that_does_not_suit_one_call_is_passed_over_quietly(
    emulated, table, monkeypatch, recwarn
):
    monkeypatch.setenv("F4GEMM_TABLES", str(*table("gemm,40,128,256,64x128,1")))
    case = Case(40, 128, 256)
    f4gemm.quant_gemm(*case.floats)
    assert emulated.executed[-1].launch.kernel.name == "64x128"
    case.check(f4gemm.quant_gemm(*case.floats, case.bias), beta=1, bias=case.bias)
    assert not recwarn.list


def test_without_aiter_our_kernels_serve_every_m_with_one_warning(emulated, monkeypatch):
    monkeypatch.setattr(search, "aiter_root", lambda: None)
    case = Case(70, 64, 256)
    with pytest.warns(f4gemm.F4gemmWarning, match="pip install") as caught:
        case.check(f4gemm.quant_gemm(*case.floats))
        assert choice(4096, 8192, 8192, op="gemm")[0] in GEMM_KERNELS
    assert len(caught) == 1
    with pytest.raises(f4gemm.MissingDependencyError, match=r"pip install.*amd-aiter"):
        f4gemm.quant_gemm(*case.floats, kernel="32x128")
    monkeypatch.setenv("F4GEMM_KERNELS", "aiter")
    with pytest.raises(f4gemm.MissingDependencyError, match=r"pip install.*amd-aiter"):
        f4gemm.explain(1, 64, 256)


@pytest.mark.parametrize("arch", ["gfx950", "sm90"])
@pytest.mark.parametrize("op", ["quant_gemm", "gemm"])
@pytest.mark.parametrize("shape", [(1, 1, 32), (1 << 24, 256, 256), (1, 1 << 22, 1 << 20)], ids=str)
def test_the_stated_limits_can_be_planned(arch, op, shape):
    for launch in f4gemm.explain(*shape, op=op, arch=arch)["launches"]:
        x, y, z = launch["grid"]
        assert 0 < x < 1 << 31 and 0 < y < 1 << 16 and 0 < z < 1 << 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"m": 0}, "m is 0"),
        ({"n": 2.5}, "n is 2.5"),
        ({"k": 48}, "k is 48; pass a multiple of 32"),
        ({"k": 1 << 21}, "1,048,576"),
        ({"op": "matmul"}, "op is 'matmul'"),
        ({"arch": "gfx90a"}, "arch is 'gfx90a'"),
        ({"tables": "table.csv"}, "list of CSV paths"),
    ],
)
def test_explain_refuses_bad_input(arguments, message):
    with pytest.raises(f4gemm.ArgumentError, match=message):
        f4gemm.explain(**{"m": 1, "n": 32, "k": 32, **arguments})


def test_explain_needs_no_torch():
    code = "import f4gemm, sys; f4gemm.explain(64, 64, 256); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
