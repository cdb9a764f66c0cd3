"""Single layers of experts in the real vLLM: which the plugin takes, and what they compute."""

from types import SimpleNamespace

import pytest
from vllm_plugin.checkpoints import compressed_tensors, quark
from vllm_plugin.layers import EXPERTS, configured, is_ours, load_experts, routed

from support.experts import Layer, random_routing

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def check_experts(layer, floats):
    x, (ids, weights) = floats.tokens(9) * 4, random_routing(9, 4, 2)
    ids[-1] = -1  # vLLM's mark for a padding token
    floats.check(layer.forward_modular(x, weights, ids), x, ids, weights)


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
