"""The vLLM plugin's entry point without vLLM. tests/vllm_plugin has it inside the real one."""

import sys

import pytest

import f4gemm
from f4gemm.serving import vllm_plugin


@pytest.fixture(autouse=True)
def no_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.delitem(sys.modules, "f4gemm.serving.vllm_kernel", raising=False)
    monkeypatch.delattr("f4gemm.serving.vllm_kernel", raising=False)


def test_it_does_nothing_until_it_is_switched_on(monkeypatch):
    monkeypatch.delenv("F4GEMM_VLLM", raising=False)
    vllm_plugin.register()
    monkeypatch.setenv("F4GEMM_VLLM", "1")
    with pytest.raises(f4gemm.MissingDependencyError, match="pip install vllm"):
        vllm_plugin.register()


def test_a_misspelt_switch_is_not_taken_for_off(monkeypatch):
    monkeypatch.setenv("F4GEMM_VLLM", "on")
    with pytest.raises(f4gemm.ArgumentError, match="F4GEMM_VLLM is 'on'"):
        vllm_plugin.register()
