"""The shipped objects are what the sources build, and the build rejects bad machine code."""

import dataclasses
import functools
import json
import shutil
import subprocess
import sys

import pytest

from f4gemm._errors import LaunchError
from f4gemm.gpus.cdna.source.geometry import GEMM_SPECS
from f4gemm.hsaco import manifest
from f4gemm.hsaco.manifest import BUILT, built_objects


@pytest.fixture
def build():
    pytest.importorskip("elftools")
    pytest.importorskip("rocm.llvm")
    pytest.importorskip("triton")
    from f4gemm.gpus.cdna.source import build

    return build


def recipe(build, name, **changes):
    return dataclasses.replace(next(r for r in build.recipes() if r.name == name), **changes)


def test_the_shipped_objects_were_built_from_these_sources(build):
    """Building them all again would take minutes."""
    recorded = json.loads((BUILT / manifest.MANIFEST).read_text())["sources"]
    assert recorded == build.sources_digest(), "run `make objects`"
    assert [each.name for each in build.recipes()] == list(built_objects())
    files = {obj.file_name for obj in built_objects().values()}
    assert {path.name for path in BUILT.iterdir()} == files | {manifest.MANIFEST}


def test_a_constant_from_another_package_counts_as_a_source(build, monkeypatch):
    from f4gemm.gpus.cdna.source import grouping

    before = build.sources_digest()
    monkeypatch.setattr(grouping, "MOST_EXPERTS", build.constexpr(2048))
    assert build.sources_digest() != before


def test_building_again_gives_the_same_bytes(build, monkeypatch, tmp_path, capsys):
    sample = ["tiled_64x128_a8", "experts_16x64_gfx942", "rms_norm_4096", "zero"]
    monkeypatch.setattr(build, "build_files", functools.partial(build.build_files, sample))
    (tmp_path / "f4gemm_withdrawn.co").touch()
    build.main(["--out", str(tmp_path)])
    fresh = {path.name: path.read_bytes() for path in tmp_path.glob("*.co")}
    assert fresh == {f"f4gemm_{name}.co": built_objects()[name].image() for name in sample}
    assert capsys.readouterr().out.count("spills=0") == len(sample)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("copy", {"aligned": ()}, "count of global_load_dwordx4 is 0, not 2"),
        ("packed_16x32", {"max_lds_bytes": 4096}, "lds_bytes is 8192, over 4096"),
        ("fused_16x32", {"waves_per_simd": 8}, r"spills is \d+, over 0"),
        ("packed_16x32", {"barriers": 2}, "count of s_barrier is 1, not 2"),
    ],
    ids=["narrow loads", "lds", "spills", "barriers"],
)
def test_bad_machine_code_fails_the_build(build, name, changes, message):
    with pytest.raises(build.BuildError, match=message):
        build.build_object(recipe(build, name, **changes))


def test_conversions_that_llvm_leaves_back_to_back_fail_the_build(build, monkeypatch, tmp_path):
    """The same kernel, without the empty inline assembly that earns the wait state."""
    text = build.INTRINSICS.read_text()
    bare = text.replace("call i32 @intrinsics_opaque(i32 %first)", "add i32 %first, 0")
    monkeypatch.setattr(build, "INTRINSICS", tmp_path / "intrinsics.ll")
    build.INTRINSICS.write_text(bare)
    with pytest.raises(build.BuildError, match=r"fp4_bf16 .* \(part of a register written"):
        build.build_object(recipe(build, "quantize_bf16"))


def test_another_triton_is_refused_and_nothing_is_written(build, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(build.triton, "__version__", "3.9.0")
    with pytest.raises(SystemExit):
        build.main(["--out", str(tmp_path)])
    assert "pip install triton==3.6.0" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_objects_are_small_and_the_emulator_knows_all_of_them(emulated):
    from f4gemm.emulator import unsupported_instructions

    images = [obj.image() for obj in built_objects().values()]
    assert sum(map(len, images)) < 2_000_000
    assert not any(map(unsupported_instructions, images))


@pytest.mark.parametrize("kernel", GEMM_SPECS.values(), ids=GEMM_SPECS)
def test_a_gemm_has_its_occupancy_and_starts_loading_without_a_wait(emulated, kernel):
    from f4gemm.hsaco.reader import read_code_object

    obj, lds_bytes = built_objects()[kernel.name], (160 if kernel.chip.mx else 64) << 10
    descriptor = read_code_object(obj.image()).kernel(obj.symbol).descriptor
    assert kernel.occupancy * descriptor.vector_registers <= 512
    assert kernel.occupancy * (obj.lds_bytes + descriptor.lds_bytes) <= lds_bytes
    offsets = {parameter.name: parameter.offset for parameter in obj.arguments}
    assert offsets["scales_shuffled"] < 4 * descriptor.preloaded_dwords


def test_planning_needs_neither_triton_nor_pyelftools():
    script = """
import sys
sys.modules.update(triton=None, elftools=None, msgpack=None)
from f4gemm.gpus import GFX950
from f4gemm.launcher.select import plan_call
from f4gemm.plan.problems import GemmProblem
problem = GemmProblem.dense("quant_gemm", 16, 2112, 7168)
for launch in plan_call(problem, GFX950.device).plan.launches:
    assert launch.kernel.image().startswith(b"\\x7fELF")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def copied(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "BUILT", shutil.copytree(BUILT, tmp_path / "built"))
    return manifest.BUILT


def test_a_changed_or_missing_object_is_never_loaded(copied):
    obj = built_objects()["copy"]
    obj.path.write_bytes(obj.image()[:-1])
    with pytest.raises(LaunchError, match=r"not the file that its manifest describes; reinstall"):
        obj.image()
    obj.path.unlink()
    with pytest.raises(LaunchError, match=r"cannot read .*f4gemm_copy\.co"):
        obj.image()


@pytest.mark.parametrize("text", ["", "[]", json.dumps({"objects": [{"arguments": []}]})])
def test_a_damaged_manifest_is_a_clear_error(copied, text):
    (copied / manifest.MANIFEST).write_text(text)
    with pytest.raises(LaunchError, match=r"manifest\.json is damaged"):
        built_objects.__wrapped__()
