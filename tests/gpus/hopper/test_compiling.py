"""NVRTC and the disk cache. Neither needs a GPU."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from f4gemm._errors import F4gemmWarning, LaunchError, MissingDependencyError
from f4gemm.gpus import HOPPER
from f4gemm.gpus.hopper import disk_cache, nvrtc
from f4gemm.gpus.hopper.program import Program
from f4gemm.plan.config import Config
from f4gemm.plan.experts import ExpertsProblem
from f4gemm.plan.problems import GemmProblem, Operand, QuantizeProblem
from support.problems import gemm_problem

PLAIN = GemmProblem.dense("quant_gemm", 64, 4096, 4096)
W4A8, W4A16 = (replace(PLAIN, precision=precision) for precision in ("w4a8", "w4a16"))
EXPERTS = ExpertsProblem.dense(4, 2880, 2880, 32, 4, "w4a8")
AWKWARD = gemm_problem(
    64,
    4090,
    4096,
    "fp4",
    b_shuffled=False,
    scales_shuffled=False,
    bias_dtype="fp16",
    out_dtype="fp32",
)


@pytest.fixture
def compiler():
    try:
        nvrtc.version()
    except MissingDependencyError as missing:
        pytest.skip(str(missing))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("F4GEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def report(program):
    flags = (*nvrtc.FLAGS, "--ptxas-options=-v")
    return nvrtc.compile_cubin(f"{program.source}.cu", program.files(), flags)[1]


@pytest.mark.parametrize(
    ("problem", "kernel"),
    [
        (PLAIN, "fused_16x64_k8_d2"),
        (PLAIN, "wgmma_112x256_k1_d3"),
        (PLAIN, "wgmma_192x128_k1_d3"),
        (W4A8, "wgmma_176x128_k1_d3"),
        (W4A16, "wide_64x128_k2_d4"),
        (W4A16, "direct_256x128_k1_d3"),
        (EXPERTS, "sorted16_128x256_k1_d4"),
        (EXPERTS, "sorted16_16x128_k1_d3"),
        (EXPERTS, "sorted8_96x192_k1_d4"),
        (EXPERTS, "slots_8x32_k4_d2"),
        (AWKWARD, "fused_8x64_k8_d2"),
        (AWKWARD, "wgmma_32x128_k2_d8"),
    ],
)
def test_kernels_compile_with_their_pipelines_intact(compiler, problem, kernel):
    for launch in HOPPER.build(problem, Config(kernel, 2), HOPPER.device).launches:
        log = report(launch.kernel)
        assert f"entry function '{launch.kernel.symbol}'" in log
        # ptxas only remarks on it when it serialises wgmma or ignores setmaxnreg.
        assert not re.search(r"warning|C75\d\d", log), log
        assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= 32, log


@pytest.mark.parametrize("kernel", ["wgmma_8x64_k3_d12", "wide_64x64_k2_d4"])
def test_streaming_copies_are_legal_instructions(compiler, cache, tmp_path, kernel):
    """ptxas cannot encode a uniform offset beside a cache policy, and does not say so."""
    nvdisasm = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(
        HOPPER.build(PLAIN, Config(kernel), HOPPER.device).launches[-1].kernel.image()
    )
    listing = subprocess.check_output([nvdisasm, "-c", cubin], text=True)
    descriptors = re.findall(r"LDGSTS.*desc\[UR(\d+)\]", listing)
    assert {int(register) % 2 for register in descriptors} == {0}  # each is a pair of registers


def test_a_warm_start_compiles_nothing(compiler, cache, monkeypatch):
    problem = QuantizeProblem(Operand.dense("fp32", 4, 64), range(4, 5), True, "floor")
    (launch,) = HOPPER.build_quantize(problem).launches
    cold = launch.kernel.image()
    assert cold.startswith(b"\x7fELF")
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *_: (b"compiled again", ""))
    assert launch.kernel.image() == cold
    other = Program(launch.kernel.source, (*launch.kernel.constants, ("UNUSED", 1)))
    assert other.image() == b"compiled again"
    monkeypatch.setattr(nvrtc, "version", lambda: "99.0")
    assert launch.kernel.image() == b"compiled again"


def test_a_failed_compilation_carries_the_log(compiler):
    with pytest.raises(LaunchError, match=r"(?s)broken\.cu.*undeclared"):
        nvrtc.compile_cubin("broken.cu", {"broken.cu": "__global__ void f() { undeclared(); }"})


@pytest.mark.parametrize("damage", [lambda _: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_made_again(cache, damage):
    disk_cache.fetch("key", lambda: b"first")
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.fetch("key", lambda: b"second") == b"second"
    assert disk_cache.fetch("key", lambda: b"third") == b"second"


def test_eight_first_starts_at_once_after_a_kill(cache):
    cache.mkdir()
    (cache / ".left-by-a-kill.tmp").write_bytes(b"half")
    content = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: disk_cache.fetch("key", lambda: content), range(64)))
    assert results == [content] * 64
    assert sorted(path.name for path in cache.iterdir()) == [".left-by-a-kill.tmp", "key.bin"]


def test_a_cache_that_cannot_be_written_only_warns(cache):
    cache.write_text("a file where the folder should be")
    with pytest.warns(F4gemmWarning, match="F4GEMM_CACHE_DIR"):
        assert disk_cache.fetch("key", lambda: b"made") == b"made"


def test_a_full_disk_leaves_nothing_behind(cache, monkeypatch):
    def fill_up(path, content):
        with path.open("wb") as file:
            file.write(content[:10])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(disk_cache.Path, "write_bytes", fill_up)
    with pytest.warns(F4gemmWarning, match="No space left"):
        assert disk_cache.fetch("key", lambda: b"made") == b"made"
    assert not list(cache.iterdir())
