"""f4gemm as users get it: from a wheel, an sdist or a git URL, outside the checkout."""

import os
import re
import shutil
import sys
import zipfile
from importlib import metadata

import pytest

pytest.importorskip("build")

from . import installs
from .installs import ROOT, Environment

pytestmark = [
    pytest.mark.skipif(
        not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs a git checkout"
    ),
    pytest.mark.xdist_group("installs"),
]

FOLDERS = tuple(f"{link.name}/" for link in (ROOT / "src/f4gemm").iterdir() if link.is_symlink())
AITER = "amd-aiter>=0.1.7.post2.dev18"

# What a first start on Hopper does before it needs the GPU.
COMPILE = """
import hashlib
from f4gemm.plan.problems import Operand, QuantizeProblem
from f4gemm.gpus import HOPPER

problem = QuantizeProblem(Operand.dense("bf16", 4, 64), range(4, 5), True, "even")
(launch,) = HOPPER.build_quantize(problem).launches
image = launch.kernel.image()
print(image[1:4].decode(), hashlib.sha256(image).hexdigest())
"""
DIE_BEFORE_RENAMING = """
import os, sys

sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), 9))
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return installs.snapshot(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def sources(repository, tmp_path_factory):
    """What to give pip, by route. The wheel is built from the sdist."""
    dist = tmp_path_factory.mktemp("dist")
    installs.check([sys.executable, "-m", "build", "-n", "-o", dist, repository], dist)
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    # After `name @`, the pip that comes with Python 3.11 refuses a git URL that has no host.
    git = repository.as_uri().replace("file://", "git+file://localhost", 1)
    return {"wheel": wheel, "sdist": sdist, "git": git}


def from_wheel(folder, sources, *extras):
    """The wheel, and only those packages that its metadata asks for."""
    environment = Environment(folder)
    environment.pip_install("--no-deps", "--no-index", sources["wheel"])
    (package,) = metadata.distributions(path=[str(environment.packages)])
    environment.borrow(*(found.name for found in installs.requirements(package, *extras)))
    return environment


@pytest.fixture(scope="module")
def bare(sources, tmp_path_factory):
    return from_wheel(tmp_path_factory.mktemp("bare"), sources)


@pytest.fixture(scope="module")
def full(sources, tmp_path_factory):
    environment = from_wheel(tmp_path_factory.mktemp("full"), sources, "emulator", "cuda")
    environment.borrow("amd-aiter", dependencies=False)
    if not list(environment.packages.glob("nvidia/*/lib/libnvrtc*")):  # a CUDA torch has its own
        environment.borrow("nvidia-cuda-nvrtc")
    return environment


def run_the_readme(environment):
    """The job of `make run` and the Python example, in a home that they must leave alone."""
    environment.home.chmod(0o555)
    job = re.search(r"^run:.*\n\t\S*f4gemm (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    printed = environment.run("f4gemm", *job[1].split())
    assert "32x128" in printed and "emulator" in printed and "warning" not in printed
    (example,) = installs.examples(ROOT / "README.md")
    printed = environment.run("python", "-c", f"{example}\nprint(f4gemm.__file__, *c.shape)")
    assert printed.splitlines()[-1] == f"{environment.packages}/f4gemm/__init__.py 16 2112"
    assert environment.written() == []


def test_the_wheel_holds_every_file_of_the_package_and_no_other(repository, sources):
    files = installs.check(["git", "ls-files"], repository).splitlines()
    expected = {f"f4gemm/{name}" for name in files if name.startswith(FOLDERS)} | {
        name.removeprefix("src/")
        for name in files
        if name.startswith("src/") and not (repository / name).is_symlink()
    }
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert {".cu", ".cuh", ".co", ".csv", ".json"} <= {os.path.splitext(n)[1] for n in expected}
    assert {"LICENSE", "NOTICE"} <= {os.path.basename(n) for n in names if ".dist-info/" in n}


def test_the_wheel_is_under_5_mb(sources):
    assert sources["wheel"].stat().st_size < 5_000_000


def test_the_readme_runs_from_the_wheel(full):
    run_the_readme(full)


@pytest.mark.downloads
@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_the_readme_runs_after_pip_has_fetched_the_dependencies(sources, tmp_path, route):
    environment = Environment(tmp_path)
    environment.borrow("torch")
    source = sources[route] if route == "git" else sources[route].as_uri()
    environment.pip_install(f"f4gemm[emulator] @ {source}")
    environment.pip_install("--no-deps", AITER)
    run_the_readme(environment)
    environment.run("f4gemm", "doctor")
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("dump 32x128", f"pip install --no-deps '{AITER}'"),
        ("dump fused_16x32 --asm", "pip install 'f4gemm[emulator]'"),
        (
            "launch fused_16x32 -m 1 -n 32 -k 256 --backend emulator",
            "pip install 'f4gemm[emulator]'",
        ),
        ("bench --plot times.png", "pip install matplotlib"),
    ],
)
def test_a_command_that_lacks_an_extra_says_how_to_install_it(bare, command, advice):
    printed = bare.run("f4gemm", *command.split(), status=1)
    assert advice in printed and "Traceback" not in printed


def test_hopper_without_its_extra_says_how_to_install_it(bare):
    if (bare.packages / "cuda" / "bindings").exists():
        pytest.skip("this torch brings cuda-bindings")
    assert re.search(
        "MissingDependencyError: .*pip install cuda-bindings",
        bare.run("python", "-c", COMPILE, status=1),
    )


def test_importing_is_quick_and_leaves_no_trace(bare):
    code = """
import os, sys, time, torch

def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    assert not writes and event not in ("os.mkdir", "ctypes.dlopen", "subprocess.Popen"), arguments

sys.addaudithook(watch)
start = time.thread_time()  # other work on the machine would count in wall time
import f4gemm
print(time.thread_time() - start)
from f4gemm import *
assert not torch.cuda.is_initialized()
"""
    assert float(bare.run("python", "-B", "-c", code)) < 0.1
    assert bare.written() == []


def test_hopper_kernels_compile_without_a_home_to_write_in(full, tmp_path):
    (tmp_path / "file").touch()  # unlike a read-only folder, this also stops root
    printed = full.run("python", "-c", COMPILE, HOME=tmp_path / "file")
    assert "set F4GEMM_CACHE_DIR" in printed and printed.splitlines()[-1].startswith("ELF ")


def test_eight_first_starts_at_once_after_one_was_killed_in_mid_write(full, tmp_path):
    full.run("python", "-Bc", DIE_BEFORE_RENAMING + COMPILE, status=-9, HOME=tmp_path)
    starts = [full.start("python", "-c", COMPILE, HOME=tmp_path) for _ in range(8)]
    (printed,) = {installs.finished(start) for start in starts}
    assert printed.startswith("ELF ")
    (entry,) = (tmp_path / ".cache" / "f4gemm").glob("*.bin")
    written = entry.stat().st_mtime_ns
    assert full.run("python", "-c", COMPILE, HOME=tmp_path) == printed
    assert entry.stat().st_mtime_ns == written
