"""Tests skip when a tool is absent. In CI that would let a broken set-up pass."""

import importlib
import os

import pytest

pytestmark = pytest.mark.skipif(not os.environ.get("CI"), reason="only CI must have every tool")


@pytest.mark.parametrize(
    "module",
    [
        "build",
        "hypothesis",
        "ml_dtypes",
        "pandas",
        "rocm.llvm",
        "torchao",
        "transformers",
        "triton",
    ],
)
def test_the_package_is_there(module):
    importlib.import_module(module)


def test_the_compilers_and_aiters_objects_are_there():
    from f4gemm.gpus.hopper import nvrtc
    from f4gemm.hsaco import catalog
    from support import hip_runtime

    from ..gpus.hopper import hopper_on_cpu

    assert hip_runtime.unavailable() is None
    assert hopper_on_cpu.unavailable() is None
    assert nvrtc.version()
    assert catalog.installed().keys() == catalog.known().keys()
