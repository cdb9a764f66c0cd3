"""Single layers of the real vLLM: which ones the plugin takes, and what they compute.

Only the GPU is made up: vLLM's platform reports one, and our kernels run on the emulator.
"""

import copy
import importlib
import json
import pickle
from types import SimpleNamespace

import pytest
import torch
from vllm_plugin.checkpoints import compressed_tensors, quark

import f4gemm
from f4gemm.launcher import backends
from support.experts import Layer, random_routing
from support.serving import assert_rounded, expected, float_linear, randn

GPUS = {"gfx950": ("ROCM", "gfx950"), "hopper": ("CUDA", "sm90")}
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module", autouse=True)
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
def settings():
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


def configured(described, name=None):
    """What vLLM makes of a checkpoint's quantization_config, as a worker receives it."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers import quantization

    name = name or described["quant_method"]
    kind = quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG[name]
    config = pickle.loads(pickle.dumps(kind.from_config(copy.deepcopy(described))))
    assert config.get_name() == name
    get_current_vllm_config().quant_config = config
    return config


def mxfp4_kernel():
    from vllm.model_executor.kernels.linear import init_mxfp4_linear_kernel
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Dynamic

    return init_mxfp4_linear_kernel(kMxfp4Dynamic)


def is_ours(kernel):
    return kernel.__module__.startswith("f4gemm.")


def dense(config, n=32, k=64, bias=False, dtype=torch.bfloat16):
    from vllm.model_executor.layers.linear import ReplicatedLinear

    options = {"params_dtype": dtype, "quant_config": config, "return_bias": False}
    return ReplicatedLinear(k, n, bias, prefix="model.proj", **options)


def load(linear, config, **more):
    """vLLM's layer for a float one, loaded as vLLM's model loader does."""
    layer = dense(config, *linear.weight.shape, linear.bias is not None, linear.weight.dtype)
    packed, scales = f4gemm.pack(linear.weight).unpack()
    stored = {"weight_scale": scales, "bias": linear.bias} | more
    for name, tensor in layer.named_parameters():
        tensor.weight_loader(tensor, stored.get(name, packed).detach())
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def routed(config, experts=4, **options):
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    options = {"top_k": 2, "hidden_size": 64, "intermediate_size": 96} | options
    options |= {"params_dtype": torch.bfloat16, "quant_config": config, "prefix": EXPERTS}
    return FusedMoEFactory(experts, **options).routed_experts


def load_experts(floats, config, **options):
    """With the dtypes of DeepSeek-V4's tensors."""
    layer = routed(config, has_bias=floats.down_bias is not None, **options)
    weights = dict(zip(("w1", "w3", "w2"), (*floats.gate_up.chunk(2, 1), floats.down), strict=True))
    for name, parameter in layer.named_parameters():
        for shard in ("w2",) if name.startswith("w2") else ("w1", "w3"):
            values, scales = f4gemm.quantize(weights[shard].contiguous())
            stack = values.view(torch.int8)
            if "scale" in name:
                stack = scales.view(torch.float8_e8m0fnu)
            elif "bias" in name:
                gate, up = floats.gate_up_bias.chunk(2, 1)
                stack = {"w1": gate, "w3": up, "w2": floats.down_bias}[shard]
            for expert, tensor in enumerate(stack):
                parameter.weight_loader(parameter, tensor, name, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def check_experts(layer, floats):
    x, (ids, weights) = floats.tokens(9) * 4, random_routing(9, 4, 2)
    ids[-1] = -1  # vLLM's mark for a padding token
    floats.check(layer.forward_modular(x, weights, ids), x, ids, weights)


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


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def test_deepseek_v4s_experts(start, settings, emulated):
    start()
    config = configured(FP8, "deepseek_v4_fp8")
    floats = Layer.random(4, 64, 96, precision="w4a8", limit=2.0)
    check_experts(load_experts(floats, config, swiglu_limit=2.0), floats)


@pytest.mark.parametrize(
    "model", [{"expert_dtype": "fp8"}, {"quantization_config": {"moe_quant_algo": "NVFP4"}}]
)
def test_its_experts_in_other_formats_are_not_taken(start, settings, model):
    start()
    config = configured(FP8, "deepseek_v4_fp8")
    settings.model_config = SimpleNamespace(hf_config=SimpleNamespace(**model))
    assert config._declared(None, EXPERTS) is None


def test_kimi_k3s_experts(start):
    """vLLM renames its method, and loads its `weight_packed` tensors as `weight`."""
    start()
    config = configured(compressed_tensors("w4a16") | {"quant_method": "mxfp4"})
    floats = Layer.random(4, 64, 96, activation="situ")
    constants = {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    layer = load_experts(floats, config, activation="situ", **constants)
    check_experts(layer, floats)
    assert not hasattr(layer, "w13_weight_packed")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"activation": "gelu_tanh"}, {"activation": "gelu_pytorch_tanh"}),
        (
            {"activation": "swiglu_oai", "limit": 7.0},
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 7.0}
            | {"swiglu_alpha": 1.702, "swiglu_beta": 1.0},
        ),
    ],
)
def test_the_other_activations_with_biases(start, ours, theirs):
    start()
    floats = Layer.random(4, 64, 96, bias=True, **ours)
    check_experts(load_experts(floats, configured(quark("w4a16")), **theirs), floats)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "swiglustep"}, "f4gemm does not compute the activation 'swiglustep'"),
        ({"apply_router_weight_on_input": True}, "the routing weights multiply"),
        ({"experts": 32, "top_k": 17}, "a token has over 16 experts"),
        ({"experts": 1025}, "a rank has 1025 experts"),
    ],
)
def test_experts_that_we_do_not_compute_stay_with_vllm(start, warnings, options, reason):
    start()
    assert not is_ours(routed(configured(compressed_tensors("w4a4")), **options).quant_method)
    assert len(warnings) == 1
    assert reason in warnings[0]


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [("moe_backend", "marlin", "--moe-backend is marlin"), ("monokernel", True, "--monokernel")],
)
def test_so_do_those_for_which_the_user_names_a_backend(
    start, warnings, settings, setting, value, reason
):
    start()
    setattr(settings.kernel_config, setting, value)
    assert not is_ours(routed(configured(compressed_tensors("w4a4"))).quant_method)
    assert reason in warnings[0]
