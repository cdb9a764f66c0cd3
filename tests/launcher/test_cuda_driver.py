"""The CUDA driver's handling of contexts and versions, against a stand-in for libcuda."""

import ctypes
from unittest.mock import MagicMock

import pytest

from f4gemm import LaunchError
from f4gemm.launcher.drivers import cuda
from f4gemm.plan.launches import ArgLayout, Launch

driver = pytest.importorskip("cuda.bindings.driver")
nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

DEVICES = {"primary": 0, "green": 0, "other device's": 1}


@pytest.fixture
def contexts(monkeypatch):
    """The thread's stack of contexts. Modules load only into the primary one."""
    stack, ok = [], driver.CUresult.CUDA_SUCCESS
    no_context = driver.CUresult.CUDA_ERROR_INVALID_CONTEXT, None

    def set_current(context):
        stack[-1:] = [context]
        return (ok,)

    answers = {
        "cuInit": lambda _: (ok,),
        "cuDeviceGet": lambda ordinal: (ok, driver.CUdevice(ordinal)),
        "cuDevicePrimaryCtxRetain": lambda _: (ok, "primary"),
        "cuDeviceGetAttribute": lambda *_: (ok, 9),
        "cuCtxGetDevice": lambda: (
            (ok, driver.CUdevice(DEVICES[stack[-1]])) if stack else no_context
        ),
        "cuCtxSetCurrent": set_current,
        "cuCtxPushCurrent": lambda context: (ok, stack.append(context)),
        "cuCtxPopCurrent": lambda: (ok, stack.pop()),
        "cuModuleLoadData": lambda _: (ok, 1) if stack[-1] == "primary" else no_context,
        "cuModuleGetFunction": lambda *_: (ok, 2),
        "cuFuncGetAttribute": lambda *_: (ok, 0),
        "cuFuncSetAttribute": lambda *_: (ok,),
        "cuGetErrorString": lambda _: (ok, b"it failed"),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(driver, name, answer)
    monkeypatch.setattr(ctypes, "CDLL", MagicMock())
    monkeypatch.setattr(cuda, "torch_gpu", MagicMock())
    return stack


def prepare():
    launch = Launch(MagicMock(), ArgLayout((), 8), {}, lambda _: (1, 1, 1), (32, 1, 1))
    cuda.CudaDriver(0).prepare(None, launch, (ctypes.c_char * 8)())


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], "primary"),
        (["green"], "green"),
        (["primary"], "primary"),
        (["other device's"], "primary"),
    ],
)
def test_the_callers_context_stays_current_if_it_is_on_the_device(contexts, before, after):
    contexts += before
    prepare()
    assert contexts == [after]


@pytest.mark.parametrize(
    ("version", "ending"),
    [(12080, r"NVRTC 13\.0.* CUDA 12\.8.*nvidia-cuda-nvrtc-cu12$"), (13000, "it failed$")],
)
def test_a_compiler_newer_than_the_driver_is_named(contexts, monkeypatch, version, ending):
    def cuModuleLoadData(image):
        return driver.CUresult.CUDA_ERROR_INVALID_IMAGE, None

    monkeypatch.setattr(driver, "cuModuleLoadData", cuModuleLoadData)
    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (0, version))
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, 13, 0))
    contexts.append("green")
    with pytest.raises(LaunchError, match=ending):
        prepare()
    assert contexts == ["green"]
