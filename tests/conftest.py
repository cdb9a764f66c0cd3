"""Fixtures for every test area. torch is imported only by those that need it."""

import importlib.util
import os
import sys
from typing import NamedTuple

import pytest

if importlib.util.find_spec("hypothesis"):  # a GPU host may run only the other tests
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("seeded")

collect_ignore = ["vllm_plugin"]  # `make test-vllm` names it

# A developer's own settings must not change what the tests see.
for variable in (
    "F4GEMM_BACKEND",
    "F4GEMM_BATCH_INVARIANT",
    "F4GEMM_KERNELS",
    "F4GEMM_MISS_LOG",
    "F4GEMM_TABLES",
    "F4GEMM_VLLM",
    "AITER_CONFIG_GEMM_A4W4",
):
    os.environ.pop(variable, None)


class Backend(NamedTuple):
    name: str
    device: str  # where its tensors go
    arch: str | None


def pytest_runtest_setup(item):
    if item.get_closest_marker("hopper"):
        import torch

        if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs an H100 or H200")


@pytest.fixture(autouse=True)
def first_call():
    """Each test starts as a new process does: no bound calls, warnings or failed kernels."""
    if backends := sys.modules.get("f4gemm.launcher.backends"):
        backends.forget_calls()
    if once := sys.modules.get("f4gemm._once"):
        once._given.clear()
    if quarantine := sys.modules.get("f4gemm.launcher.quarantine"):
        quarantine.blamed.clear()


@pytest.fixture
def emulated(request):
    """Calls run on the emulator. Yields its driver, whose `executed` lists the launches.

    It is a gfx942 in a test whose parameters name one, or one of its kernels.
    """
    _need_emulator()
    from f4gemm.launcher.backends import use_driver
    from f4gemm.launcher.drivers.emulator import EmulatorDriver

    parameters = request.node.name.partition("[")[2]
    driver = EmulatorDriver("gfx942" if "gfx942" in parameters else "gfx950")
    with use_driver(driver):
        yield driver


@pytest.fixture
def hip():
    """Calls run through real hip-python and the test runtime, which is yielded."""
    _need_emulator()
    from support import hip_runtime

    if reason := hip_runtime.unavailable():
        pytest.skip(reason)
    with hip_runtime.use() as runtime:
        yield runtime


@pytest.fixture(
    params=["reference", "emulator", "hip", pytest.param("cuda", marks=pytest.mark.hopper)]
)
def backend(request):
    """Runs the test once on each backend."""
    import f4gemm

    if request.param in ("emulator", "hip"):
        request.getfixturevalue("emulated" if request.param == "emulator" else "hip")
        yield Backend(request.param, "cpu", "gfx950")
    else:
        with f4gemm.use_backend(request.param):
            on_gpu = request.param == "cuda"
            yield Backend(request.param, "cuda" if on_gpu else "cpu", "sm90" if on_gpu else None)


def _need_emulator():
    for module in ("elftools", "rocm.llvm"):
        pytest.importorskip(module, reason="the emulator's dependencies are not installed")
