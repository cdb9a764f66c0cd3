"""The plugin inside the real vLLM: its loader, kernel selection, schemes and layers.

`make test-vllm` installs vLLM and runs these. Only the GPU is made up: vLLM's platform reports
one, its own kernels claim to support it, and ours run on the emulator.
"""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch

import f4gemm
from f4gemm.launcher import backends
from f4gemm.serving import schemes
from support.serving import assert_rounded, expected, float_linear, randn

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("vllm") is None, reason="run `make test-vllm`"
)

GPUS = {"gfx950": ("ROCM", "gfx950"), "hopper": ("CUDA", "sm90")}
FP4 = {
    "dtype": "fp4",
    "group_size": 32,
    "qscheme": "per_group",
    "scale_format": "e8m0",
    "ch_axis": -1,
}


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Starts a vLLM process's plugins on a GPU, through the entry point in pyproject.toml."""
    import tomllib
    from vllm import envs, platforms, plugins
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.config.device import DeviceConfig
    from vllm.model_executor.kernels import linear
    from vllm.platforms.interface import DeviceCapability

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["vllm.general_plugins"]["f4gemm"]
    (metadata := tmp_path / "f4gemm-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: f4gemm\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.general_plugins]\nf4gemm = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("VLLM_PLUGINS", "f4gemm")
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    # Imported on a GPU's platform, these would load vLLM's compiled extensions.
    for module in ("online.requantization", "quark.quark", "compressed_tensors.compressed_tensors"):
        importlib.import_module(f"vllm.model_executor.layers.quantization.{module}")
    # vLLM's own kernels would ask the GPU. They all say yes, so that ours has to come first.
    for platform, kernels in linear._POSSIBLE_MXFP4_KERNELS.items():
        monkeypatch.setitem(linear._POSSIBLE_MXFP4_KERNELS, platform, list(kernels))
        for kernel in kernels:
            monkeypatch.setattr(kernel, "is_supported", lambda *_: (True, None))
            monkeypatch.setattr(kernel, "__init__", lambda *_: None)

    def start(platform="ROCM", arch="gfx950", switch="1"):
        current = platforms.current_platform
        monkeypatch.setattr(current, "_enum", platforms.PlatformEnum[platform])
        monkeypatch.setattr(backends, "architecture", lambda at: {"cuda": arch}.get(at.type, "cpu"))
        capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
        monkeypatch.setattr(type(current), "get_device_capability", capability)
        monkeypatch.setenv("F4GEMM_VLLM", switch)
        monkeypatch.setattr(plugins, "plugins_loaded", False)
        plugins.load_general_plugins()

    with set_current_vllm_config(config):
        yield start
    envs.environment_variables.pop("F4GEMM_VLLM", None)


def chosen(activations="kMxfp4Dynamic"):
    from vllm.model_executor.kernels.linear import init_mxfp4_linear_kernel
    from vllm.model_executor.layers.quantization.utils import quant_utils

    return type(init_mxfp4_linear_kernel(activations and getattr(quant_utils, activations)))


def is_ours(kernel):
    return kernel.__module__.startswith("f4gemm.")


@pytest.mark.parametrize("gpu", GPUS)
def test_vllm_chooses_our_kernel_once_it_is_switched_on(start, gpu):
    from vllm.model_executor.kernels import linear

    start(*GPUS[gpu], switch="")
    assert not is_ours(chosen())
    start(*GPUS[gpu])
    start(*GPUS[gpu])  # vLLM may load a plugin again
    assert is_ours(chosen())
    assert issubclass(chosen(), linear.MxFp4LinearKernel)
    for kernels in linear._POSSIBLE_MXFP4_KERNELS.values():
        assert not any(map(is_ours, kernels[1:]))


@pytest.mark.parametrize("gpu", [("ROCM", "gfx90a"), ("CUDA", "sm80"), ("CUDA", "sm100")])
def test_other_gpus_keep_vllms_kernels(start, gpu):
    start(*gpu)
    assert not is_ours(chosen())


def test_weight_only_layers_are_declined(start, monkeypatch):
    start()
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "EmulationMxfp4LinearKernel")  # which would serve
    with pytest.raises(ValueError, match="F4gemmLinearKernel: f4gemm's plugin serves only"):
        chosen(activations=None)


def test_vllms_own_switch_turns_it_off(start, monkeypatch):
    start()
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "F4gemmLinearKernel")
    assert not is_ours(chosen())


def test_graphs_compiled_without_the_plugin_are_not_reused(start):
    from vllm import envs

    start(switch="0")
    without = envs.compile_factors()
    start()
    assert envs.compile_factors() != without


def test_a_vllm_that_does_not_fit_stops_the_start(start, monkeypatch):
    from vllm.model_executor.kernels import linear

    monkeypatch.delitem(sys.modules, "f4gemm.serving.vllm_kernel", raising=False)
    monkeypatch.delattr("f4gemm.serving.vllm_kernel", raising=False)
    monkeypatch.delattr(linear, "register_linear_kernel")
    with pytest.raises(f4gemm.MissingDependencyError, match=r"vllm==0\.35\.0"):
        start()


def quark():
    from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig

    layer = {"weight": FP4 | {"is_dynamic": False}, "input_tensors": FP4 | {"is_dynamic": True}}
    return QuarkConfig.from_config(
        {
            "global_quant_config": layer,
            "layer_quant_config": {},
            "layer_type_quant_config": {},
            "exclude": [],
            "export": {"kv_cache_group": [], "pack_method": "reorder"},
        }
    )


def compressed_tensors(bits=4):
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
        CompressedTensorsConfig,
    )

    fp4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    fp4 |= {"symmetric": True, "scale_dtype": "torch.uint8"}
    inputs = None if bits == 16 else fp4 | {"num_bits": bits, "dynamic": True}
    group = {"targets": ["Linear"], "weights": fp4, "input_activations": inputs}
    return CompressedTensorsConfig.from_config(
        {"format": "mxfp4-pack-quantized", "config_groups": {"0": group}, "ignore": []}
    )


@pytest.fixture
def load(start, monkeypatch):
    """Builds vLLM's layer for a float one, and loads it as vLLM's model loader does."""
    from vllm.model_executor import parameter
    from vllm.model_executor.layers.linear import ReplicatedLinear

    monkeypatch.setattr(parameter, "get_tensor_model_parallel_rank", lambda: 0)
    monkeypatch.setattr(parameter, "get_tensor_model_parallel_world_size", lambda: 1)
    start()

    def load(linear, config):
        layer = ReplicatedLinear(
            *(linear.in_features, linear.out_features, linear.bias is not None),
            params_dtype=linear.weight.dtype,
            quant_config=config,
            prefix="model.proj",
            return_bias=False,
            disable_tp=True,
        )
        packed, scales = f4gemm.pack(linear.weight).unpack()
        stored = {"weight_scale": scales, "bias": linear.bias}
        for name, tensor in layer.named_parameters():
            tensor.weight_loader(tensor, stored.get(name, packed).detach())
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    return load


@pytest.mark.parametrize("config", [quark, compressed_tensors])
@pytest.mark.parametrize(
    ("n", "k", "bias", "dtype"),
    [
        (256, 512, False, torch.bfloat16),
        (2560, 640, False, torch.bfloat16),  # these two need their scales padded
        (48, 5120, True, torch.bfloat16),
        (12, 96, True, torch.float16),
    ],
)
def test_vllms_layers_run_on_our_kernels(load, emulated, config, n, k, bias, dtype):
    linear = float_linear(n, k, bias, dtype=dtype)
    layer = load(linear, config())
    for leading in ((3,), (2, 20)):
        x = randn(*leading, k, dtype=dtype)
        result = layer(x)
        assert result.dtype == dtype
        assert_rounded(result, expected(x, linear.weight, linear.bias))
    assert len(emulated.executed) >= 2


@pytest.mark.parametrize("bits", [8, 16])
def test_compressed_tensors_runs_as_declared_though_vllm_asks_for_w4a4(load, bits):
    from vllm.model_executor.kernels.linear import _POSSIBLE_MXFP4_KERNELS

    for kernels in _POSSIBLE_MXFP4_KERNELS.values():
        del kernels[1:]  # vLLM asks for MXFP4 in place of fp8 only if no kernel takes fp8
    linear, x = float_linear(32, 64), randn(3, 64)
    layer = load(linear, compressed_tensors(bits))
    assert_rounded(layer(x), expected(x, linear.weight, linear.bias, precision=f"w4a{bits}"))


@pytest.mark.parametrize(("precision", "key"), [("w4a8", "kMxfp8Dynamic"), ("w4a16", None)])
def test_vllm_reads_the_precision_that_we_save(start, precision, key):
    from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
    from vllm.model_executor.layers.quantization.utils import quant_utils

    config = schemes.quark_config({"proj": schemes.Activations(precision)}, [])
    layer = config["global_quant_config"]
    match = QuarkConfig.from_config(config)._is_w_ocp_mx_a_x(
        layer["weight"], layer["input_tensors"]
    )
    assert tuple(match) == (True, key and getattr(quant_utils, key), quant_utils.kMxfp4Static)


def test_vllm_reads_the_config_that_we_save(load, tmp_path):
    from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig

    linear, x = float_linear(32, 64), randn(3, 64)
    f4gemm.save_checkpoint(torch.nn.Sequential(f4gemm.Linear.from_float(linear)), tmp_path / "m")
    config = json.loads((tmp_path / "m/config.json").read_text())["quantization_config"]
    layer = load(linear, QuarkConfig.from_config(config))
    assert_rounded(layer(x), expected(x, linear.weight, linear.bias))


def test_kernels_are_loaded_with_the_weights(load, hip):
    layer = load(float_linear(160, 768), quark())
    loaded = list(hip.loads)
    with hip.capture() as launches:
        for m in (1, 17, 200, 1024):
            layer(randn(m, 768))
    assert launches
    assert hip.loads == loaded


def test_vllm_batch_invariant(load, emulated, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer = load(float_linear(48, 2048, dtype=torch.float32), quark())
    x = randn(70, 2048, dtype=torch.float32) * torch.exp2(torch.arange(2048) // 32 % 23)
    assert layer.f4gemm_options[x.dtype].batch_invariant
    assert torch.equal(layer(x[:1]), layer(x)[:1])


def test_the_layer_compiles_whole_and_once(load):
    layer = load(float_linear(24, 96), quark())
    fast = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True), torch.no_grad():
        for m in (8, 33, 300):
            x = randn(m, 96)
            torch._dynamo.mark_dynamic(x, 0)
            assert torch.equal(fast(x), layer(x))
