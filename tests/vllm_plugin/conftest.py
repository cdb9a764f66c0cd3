"""These tests need the real vLLM, in the environment that `make test-vllm` makes."""

import importlib
import os

import pytest
from vllm_plugin.server import ENVIRONMENT

os.environ.update(ENVIRONMENT)  # before vLLM chooses its platform


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    # Imported on a GPU's platform, this would load vLLM's compiled extensions.
    importlib.import_module("f4gemm.serving.vllm_plugin.configs")
    store = f"file://{tmp_path_factory.mktemp('ranks')}/store"
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel()
    yield
    distributed.cleanup_dist_env_and_memory()


@pytest.fixture
def settings(one_rank):
    """The VllmConfig in force."""
    from vllm.config import VllmConfig, set_current_vllm_config

    with set_current_vllm_config(config := VllmConfig()):
        yield config


@pytest.fixture
def start(monkeypatch, settings):
    """Starts a vLLM process's plugins, through the installed entry point."""
    from vllm import envs, platforms, plugins
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers import quantization
    from vllm.platforms.interface import DeviceCapability
    from vllm_plugin.layers import is_ours

    from f4gemm.launcher import backends

    monkeypatch.setattr(quantization, "_CUSTOMIZED_METHOD_TO_QUANT_CONFIG", {})
    # vLLM's own kernels would ask the GPU. They all say yes, so that ours has to come first.
    for platform, kernels in linear._POSSIBLE_MXFP4_KERNELS.items():
        theirs = [kernel for kernel in kernels if not is_ours(kernel)]
        monkeypatch.setitem(linear._POSSIBLE_MXFP4_KERNELS, platform, theirs)
        for kernel in theirs:
            monkeypatch.setattr(kernel, "is_supported", lambda *_: (True, None))
            monkeypatch.setattr(kernel, "__init__", lambda *_: None)

    def start(platform="CPU", arch=None, switch="1"):
        monkeypatch.setenv("F4GEMM_VLLM", switch)
        monkeypatch.setattr(plugins, "plugins_loaded", False)
        plugins.load_general_plugins()
        current = platforms.current_platform
        monkeypatch.setattr(current, "_enum", platforms.PlatformEnum[platform])
        monkeypatch.setattr(backends, "architecture", lambda at: {"cuda": arch}.get(at.type, "cpu"))
        capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
        monkeypatch.setattr(type(current), "get_device_capability", capability)

    yield start
    envs.environment_variables.pop("F4GEMM_VLLM", None)


@pytest.fixture
def warnings(monkeypatch):
    from f4gemm.serving.vllm_plugin.loading import log

    given = []
    monkeypatch.setattr(log, "warning_once", lambda text, *parts: given.append(text % parts))
    return given
