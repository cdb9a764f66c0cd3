"""Single layers of the real vLLM: which ones the plugin takes, and what they compute.

Only the GPU is made up: vLLM's platform reports one, and our kernels run on the emulator.
"""

import json

import pytest
import torch
from vllm_plugin.checkpoints import compressed_tensors, quark
from vllm_plugin.layers import configured, dense, is_ours, load, load_experts, mxfp4_kernel

import f4gemm
from support.experts import Layer, random_routing
from support.serving import assert_rounded, expected, float_linear, randn

GPUS = {"gfx950": ("ROCM", "gfx950"), "hopper": ("CUDA", "sm90")}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("described", [quark, compressed_tensors])
def test_we_take_the_layers_on_our_gpus(start, gpu, described):
    start(*GPUS[gpu])
    assert is_ours(dense(configured(described("w4a4"))).scheme)


@pytest.mark.parametrize("gpu", GPUS)
def test_vllm_chooses_our_kernel_for_the_layers_that_it_quantizes(start, gpu):
    from vllm.model_executor.kernels import linear

    start(*GPUS[gpu], switch="")
    assert not is_ours(mxfp4_kernel())
    start(*GPUS[gpu])
    start(*GPUS[gpu])  # vLLM may load a plugin again
    assert is_ours(mxfp4_kernel())
    assert not mxfp4_kernel().can_implement(linear.MxFp4LinearLayerConfig(None))[0]  # weight-only
    for kernels in linear._POSSIBLE_MXFP4_KERNELS.values():
        assert not any(map(is_ours, kernels[1:]))


def test_that_kernel_computes_w4a4(start):
    start()
    linear, x, kernel = float_linear(48, 96), randn(3, 96), mxfp4_kernel()
    layer = torch.nn.Module()
    layer.weight, layer.weight_scale = (
        torch.nn.Parameter(tensor, False) for tensor in f4gemm.quantize(linear.weight.detach())
    )
    kernel.process_weights_after_loading(layer)
    result = kernel.apply_weights(layer, x, linear.bias.detach())
    assert_rounded(result, expected(x, linear.weight, linear.bias))


def assert_left(config, warnings, reason):
    assert not is_ours(dense(config).scheme.kernel)
    assert len(warnings) == 1
    assert reason in warnings[0]


@pytest.mark.parametrize("gpu", [("ROCM", "gfx90a"), ("CUDA", "sm80"), ("CUDA", "sm100")])
def test_other_gpus_keep_vllms_kernels(start, warnings, gpu):
    start(*gpu)
    assert not is_ours(mxfp4_kernel())
    assert_left(configured(compressed_tensors("w4a16")), warnings, f"and this is {gpu[1]}")


def test_vllms_own_switch_turns_it_off(start, warnings, monkeypatch):
    start(*GPUS["hopper"])
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "F4gemmLinearKernel")
    assert not is_ours(mxfp4_kernel())
    assert_left(configured(compressed_tensors("w4a4")), warnings, "VLLM_DISABLED_KERNELS")


def test_a_backend_that_the_user_names_is_kept(start, warnings, settings):
    start(*GPUS["hopper"])
    settings.kernel_config.linear_backend = "marlin"
    assert_left(configured(compressed_tensors("w4a4")), warnings, "--linear-backend is marlin")


def test_weights_that_other_kernels_have_repacked_are_not_read(start, warnings, settings):
    start(*GPUS["hopper"])
    settings.load_config.load_format = "sharded_state"
    assert_left(configured(compressed_tensors("w4a4")), warnings, "--load-format sharded_state")


def test_a_layer_that_we_leave_does_not_come_back_as_w4a4(start, warnings):
    start(*GPUS["hopper"])
    described = compressed_tensors("w4a8")
    described["config_groups"]["0"]["input_activations"]["type"] = "int"
    assert_left(configured(described), warnings, "the layer's input_activations.num_bits is 8")


def test_another_version_of_vllm_keeps_its_own_classes(start, monkeypatch):
    from vllm.model_executor.layers.quantization import get_quantization_config

    monkeypatch.setattr("vllm.__version__", "0.36.0")
    start()
    assert not is_ours(get_quantization_config("quark"))
    monkeypatch.setattr("vllm.__version__", "0.35.0")
    start()
    assert is_ours(get_quantization_config("quark"))


def test_graphs_compiled_without_the_plugin_are_not_reused(start):
    from vllm import envs

    start(switch="0")
    without = envs.compile_factors()
    start()
    assert envs.compile_factors() != without


@pytest.mark.parametrize("described", [quark, compressed_tensors])
@pytest.mark.parametrize(
    ("n", "k", "bias", "dtype", "precision"),
    [
        (256, 512, False, torch.bfloat16, "w4a4"),
        (2560, 640, False, torch.bfloat16, "w4a4"),  # these two need their scales padded
        (48, 5120, True, torch.bfloat16, "w4a8"),
        (12, 96, True, torch.float16, "w4a16"),
    ],
)
def test_dense_layers_run_on_our_kernels(start, emulated, described, n, k, bias, dtype, precision):
    start()
    linear = float_linear(n, k, bias, dtype=dtype)
    layer = load(linear, configured(described(precision)))
    for leading in ((3,), (2, 20)):
        x, launched = randn(*leading, k, dtype=dtype), len(emulated.executed)
        result = layer(x)
        assert result.dtype == dtype
        assert len(emulated.executed) > launched
        assert_rounded(result, expected(x, linear.weight, linear.bias, precision=precision))


def test_quarks_scale_rule_is_followed(start):
    start()
    linear, x = float_linear(32, 64, bias=False), randn(30, 64)
    layer = load(linear, configured(quark("w4a4", rounding="floor")))
    weight = f4gemm.pack(linear.weight).dequantize()
    assert_rounded(layer(x), expected(x, weight, rounding="floor"))


def test_vllm_rotates_the_input_of_our_layer(start):
    start()
    linear, x, config = float_linear(32, 64), randn(3, 64), configured(quark("w4a16"))
    config.input_rotation_sizes = {"model.proj": 4}
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.int8)
    layer = load(linear, config, input_rotation=(signs := torch.kron(pair, pair)))
    rotated = (x.float().unflatten(1, (-1, 4)) @ signs.float() / 2).flatten(1).bfloat16()
    assert_rounded(layer(x), expected(rotated, linear.weight, linear.bias, precision="w4a16"))


def test_a_shard_that_splits_a_block_is_refused(start):
    start()
    with pytest.raises(f4gemm.ArgumentError, match=r"model\.proj has 48 inputs on each rank"):
        dense(configured(compressed_tensors("w4a4")), k=48)


@pytest.mark.parametrize(("precision", "key"), [("w4a8", "kMxfp8Dynamic"), ("w4a16", None)])
def test_vllm_without_the_plugin_reads_the_precision_that_we_save(tmp_path, precision, key):
    from vllm.model_executor.layers.linear import ReplicatedLinear
    from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
    from vllm.model_executor.layers.quantization.utils import quant_utils

    layer = f4gemm.Linear.from_float(float_linear(32, 64), precision=precision)
    f4gemm.save_checkpoint(torch.nn.Sequential(layer), tmp_path / "m")
    config = json.loads((tmp_path / "m/config.json").read_text())["quantization_config"]
    *keys, _ = QuarkConfig.from_config(config).get_quant_method_target("0", ReplicatedLinear)
    assert keys == [quant_utils.kMxfp4Static, key and getattr(quant_utils, key)]


def test_kernels_are_loaded_with_the_weights(start, hip):
    start()
    config, floats = configured(quark("w4a4")), Layer.random(4, 64, 96)
    layer, experts = load(float_linear(160, 768), config), load_experts(floats, config)
    loaded = list(hip.loads)
    with hip.capture() as launches:
        for m in (1, 17, 200, 1024):
            layer(randn(m, 768))
            experts.forward_modular(floats.tokens(m), *reversed(random_routing(m, 4, 2)))
    assert launches
    assert hip.loads == loaded


def test_vllm_batch_invariant(start, emulated, monkeypatch):
    start()
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    config = configured(quark("w4a4"))
    layer = load(float_linear(48, 2048, dtype=torch.float32), config)
    x = randn(70, 2048, dtype=torch.float32) * torch.exp2(torch.arange(2048) // 32 % 23)
    assert layer.f4gemm_options[x.dtype].batch_invariant
    assert torch.equal(layer(x[:1]), layer(x)[:1])
    assert load_experts(Layer.random(4, 64, 96), config).f4gemm_options.batch_invariant


def test_the_layer_compiles_whole_and_once(start):
    start()
    layer = load(float_linear(24, 96), configured(quark("w4a4")))
    fast = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True), torch.no_grad():
        for m in (8, 33, 300):
            x = randn(m, 96)
            torch._dynamo.mark_dynamic(x, 0)
            assert torch.equal(fast(x), layer(x))
