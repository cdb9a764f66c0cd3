"""`list`, `dump` and `explain`."""

from collections import Counter

import pytest

import f4gemm as library
from f4gemm.hsaco import search
from support.aiter_files import need_aiter

from .cli import f4gemm


@pytest.fixture
def objects():
    return need_aiter()


def test_every_listed_kernel_can_be_dumped(objects, monkeypatch):
    """Less the analysis, which tests/emulator/ runs on each of them."""
    monkeypatch.setattr("f4gemm.tools.dump._analysis", lambda *_: {})
    kernels = f4gemm("list --json").json
    assert Counter(kernel["status"] for kernel in kernels)["installed"] == 35
    assert {(kernel["source"], kernel["arch"]) for kernel in kernels} == {
        ("aiter", "gfx950"),
        ("f4gemm", "gfx950"),
        ("f4gemm", "gfx942"),
        ("f4gemm", "sm90"),
    }
    for kernel in kernels:
        dumped = f4gemm("dump --json", kernel["name"]).json
        assert (dumped["name"], dumped["target"]) == (kernel["name"], kernel["arch"])
    assert len(f4gemm("list").out.splitlines()) == 1 + len(kernels)
    assert "gfx950" not in f4gemm("list --arch sm90").out


def test_list_gives_each_kernels_precisions():
    kernels = {kernel["name"]: kernel["precisions"] for kernel in f4gemm("list --json").json}
    assert (kernels["32x128"], kernels["quantize_bf16"]) == (["w4a4"], [])
    assert kernels[library.explain(1, 64, 256, precision="w4a8")["kernel"]] == ["w4a8"]
    listed = [kernel["name"] for kernel in f4gemm("list --precision w4a8 --json").json]
    assert listed == [name for name, precisions in kernels.items() if "w4a8" in precisions]


def test_without_aiter_the_install_command_is_given(monkeypatch):
    monkeypatch.setattr(search, "aiter_root", lambda: None)
    listed, dumped = f4gemm("list"), f4gemm("dump 32x128")
    assert (listed.status, listed.out.count("missing"), dumped.status) == (0, 35, 1)
    assert search.INSTALL_COMMAND in listed.err
    assert search.INSTALL_COMMAND in dumped.err


def test_dump_shows_offsets_and_code(objects):
    text = f4gemm("dump 32x128 --asm").out
    assert ["368", "0x170", "4", "log2_k_split", "by_value"] in map(str.split, text.splitlines())
    assert "v_mfma_scale_f32_16x16x128_f8f6f4" in text
    listing = f4gemm("dump 32x128 --asm --json").json["instructions"]
    targets = {entry["target"] for entry in listing if "target" in entry}
    assert targets
    assert targets <= {entry["address"] for entry in listing}


def test_dump_names_our_arguments(objects):
    (kernel,) = f4gemm("dump f4gemm_quantize_bf16.co --json").json["kernels"]
    assert kernel["arguments"][0] == {"name": "a", "offset": 0, "size": 8, "kind": "global_buffer"}


def test_dump_models_occupancy_and_the_main_loop(objects):
    (kernel,) = f4gemm("dump 256x256 --json").json["kernels"]
    modelled = kernel["modelled"]
    assert (kernel["vector_registers"], modelled["workgroups_per_cu"]) == (512, 1)
    assert modelled["main_loop"]["instructions"]["mfma"] == 256
    assert kernel["hazards"] == []
    text = f4gemm("dump fused_16x32").out.partition("modelled from the code, not measured:")[2]
    for part in ("limited by vector registers", " 4 mfma", "12 x 16 B", "hazards: none found"):
        assert part in text


def test_dump_of_files(objects, tmp_path):
    path, image = tmp_path / "[bold]copy.co", objects["64x128"].image()
    path.write_bytes(image)
    assert f4gemm("dump --json", path).json["name"] == "64x128"
    assert str(path) in f4gemm("dump", path).out
    path.write_bytes(image + b"\0")
    assert f4gemm("dump --json", path).json["source"] == "unknown"
    path.write_bytes(image[:1000])
    assert "truncated" in f4gemm("dump", path).err
    assert f4gemm("dump", tmp_path).status == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dump fused16x32", "Similar names: fused_16x32"),
        ("dump sorted8_64x192_k1", "Similar names: sorted8_64x192_k1_d4"),
        ("dump wgmma_128x256_k1_d3 --asm", "Hopper kernel"),
        ("dump wgmma_128x100_k1_d3", "cannot be built"),
        ("explain -m 1 -n 1 -k 32 --table absent.csv", "absent.csv"),
        ("explain -m 1 -n 1 -k 32 --table a.csv --no-tables", "contradict"),
        ("explain -m 99999999999 -n 1 -k 32", "m is 99999999999"),
    ],
)
def test_bad_input(line, message):
    ran = f4gemm(line)
    assert ran.status == 2
    assert message in ran.err


@pytest.mark.parametrize("arch", ["gfx950", "sm90"])
def test_explain_is_the_library_call(arch):
    line = f"explain -m 64 -n 7168 -k 2048 --op gemm --no-tables --arch {arch}"
    expected = library.explain(64, 7168, 2048, op="gemm", arch=arch, tables=[])
    assert f4gemm(f"{line} --json").json == expected
    text = f4gemm(line).out
    assert "modelled, not measured" in text
    assert expected["launches"][-1]["symbol"] in text


def test_explain_takes_a_precision():
    line = "explain -m 64 -n 7168 -k 2048 --precision w4a16"
    assert f4gemm(f"{line} --json").json == library.explain(64, 7168, 2048, precision="w4a16")
    assert "quant_gemm at w4a16" in f4gemm(line).out


def test_explain_says_why_a_lower_modelled_time_ranks_later(objects):
    found = library.explain(64, 1280, 8192, tables=[])
    fastest = min(found["modelled"], key=lambda entry: entry["us"])
    assert fastest["kernel"] != found["kernel"]
    assert fastest["kernel"] in found["reason"] and "no measurement" in found["reason"]
    assert library.explain(64, 1280, 8192, arch="sm90", tables=[])["reason"].endswith("ranking")


def test_explain_follows_a_table(objects, tmp_path):
    table = tmp_path / "mine.csv"
    symbol = objects["96x384"].symbol
    table.write_text(f"cu_num,M,N,K,splitK,us,kernelName\n256,64,1536,512,0,5.0,{symbol}\n")
    found = f4gemm("explain -m 64 -n 1536 -k 512 --json --table", table).json
    assert (found["kernel"], found["origin"]) == ("96x384", "table")
