"""The parts of the vLLM plugin that need no vLLM. tests/vllm_plugin has it inside the real one."""

import sys
from types import SimpleNamespace

import pytest
import torch
from vllm_plugin.checkpoints import compressed_tensors, gpt_oss, quark

import f4gemm
from f4gemm import Activation, ArgumentError
from f4gemm.serving import vllm_plugin
from f4gemm.serving.schemes import Activations
from f4gemm.serving.vllm_plugin import declared, packing, report
from support.experts import Layer, random_routing
from support.serving import assert_rounded, expected, float_linear, randn

EXPERTS = "model.layers.1.mlp.experts"
PROJECTIONS = [f"{EXPERTS}.0.{name}_proj" for name in ("gate", "up", "down")]


@pytest.fixture
def installed(monkeypatch):
    """Switches the plugin on beside a vLLM that has nothing but its version."""

    def install(version):
        module = version and SimpleNamespace(__version__=version)
        monkeypatch.setitem(sys.modules, "vllm", module)
        monkeypatch.setenv("F4GEMM_VLLM", "1")

    return install


def test_it_does_nothing_until_it_is_switched_on(installed, monkeypatch):
    installed(None)
    with pytest.raises(f4gemm.MissingDependencyError, match="pip install vllm"):
        vllm_plugin.register()
    monkeypatch.delenv("F4GEMM_VLLM")
    vllm_plugin.register()


def test_a_misspelt_switch_is_not_taken_for_off(monkeypatch):
    monkeypatch.setenv("F4GEMM_VLLM", "on")
    with pytest.raises(ArgumentError, match="F4GEMM_VLLM is 'on'"):
        vllm_plugin.register()


@pytest.mark.parametrize("version", ["0.34.2", "0.36.0", "0.350.0", "0.35.1.dev9+g1234", "dev"])
def test_an_unknown_version_is_named_and_left_working(installed, caplog, version):
    installed(version)
    vllm_plugin.register()
    assert f"stays off: it knows the releases of vLLM 0.35, and this is {version}." in caplog.text


@pytest.mark.parametrize("version", ["0.35.0", "0.35.2+rocm721", "0.35.0.post1"])
def test_so_is_a_known_version_that_lacks_what_we_import(installed, caplog, version):
    installed(version)
    vllm_plugin.register()
    assert f"stays off: this build of vLLM {version} differs" in caplog.text


@pytest.mark.parametrize("precision", ["w4a4", "w4a8", "w4a16"])
def test_the_precision_is_the_checkpoints(precision):
    config = compressed_tensors(precision)
    group = config["config_groups"]["0"] | {"format": config["format"]}
    assert declared.compressed_tensors(group, "proj") == ((precision, "even"), "_packed", False)
    assert declared.quark(quark(precision), "proj", ["proj"]) == ((precision, "even"), "", False)
    kimi = declared.mxfp4(config | {"quant_method": "mxfp4"}, EXPERTS, PROJECTIONS)
    assert kimi == ((precision, "even"), "", False)


@pytest.mark.parametrize("method", ["mxfp4", "gpt_oss_mxfp4"])  # vLLM renames it
def test_gpt_oss_is_weight_only(method):
    found = declared.mxfp4(gpt_oss() | {"quant_method": method}, EXPERTS, PROJECTIONS)
    assert found.activations.precision == "w4a16"


def test_stored_input_scales_get_a_place():
    assert declared.quark(quark("w4a8", static=True), "proj", ["proj"]).input_scales


def weight_only(*patterns):
    spec = quark("w4a16")["global_quant_config"]
    return quark("w4a4") | {"layer_quant_config": dict.fromkeys(patterns, spec)}


@pytest.mark.parametrize(
    "pattern", [EXPERTS, "*.1.mlp.experts.*", "*experts*", f"{EXPERTS}.0.gate_up_proj"]
)
def test_quark_names_experts_in_several_ways(pattern):
    found = declared.quark(weight_only(pattern), EXPERTS, PROJECTIONS)
    assert found.activations.precision == "w4a16"


def test_the_parts_of_a_fused_layer_must_agree():
    layer = "model.attn.qkv_proj"
    parts = declared.unfused(layer, {"qkv_proj": ["q_proj", "k_proj", "v_proj"]})
    assert declared.quark(weight_only("*.?_proj"), layer, parts).activations.precision == "w4a16"
    with pytest.raises(ArgumentError, match="declare different activations"):
        declared.quark(weight_only("model.attn.k_proj"), layer, parts)


def test_a_reason_is_the_same_for_every_layer():
    config = quark("w4a4")
    config["global_quant_config"]["weight"]["dtype"] = "fp8_e4m3"
    with pytest.raises(ArgumentError, match=r": the layer's weight\.dtype is 'fp8_e4m3'"):
        declared.quark(config, EXPERTS, PROJECTIONS)


def gate(name, model=None, **constants):
    unset = "swiglu_limit swiglu_alpha swiglu_beta activation_situ_beta activation_situ_linear_beta"
    constants = dict.fromkeys(unset.split()) | constants
    return declared.gate(
        SimpleNamespace(activation=SimpleNamespace(value=name), **constants), model
    )


def test_gpt_oss_gets_the_clamp_that_vllm_does_not_pass():
    activation = Activation("swiglu_oai", alpha=1.702, beta=1.0)
    assert gate("swigluoai") == {"activation": activation, "limit": 7.0, "interleaved": True}
    assert gate("swigluoai", SimpleNamespace(swiglu_limit=1.5))["limit"] == 1.5
    assert gate("silu", swiglu_limit=10.0)["limit"] == 10.0


@pytest.mark.parametrize(
    ("name", "constants"),
    [
        ("swiglustep", {}),  # clamps after the SiLU
        ("relu2_no_mul", {}),
        ("gelu", {}),
        ("situ", {"activation_situ_beta": 4.0}),
        ("gelu_tanh", {"swiglu_limit": 7.0}),
    ],
)
def test_other_activations_are_named(name, constants):
    with pytest.raises(ArgumentError, match=f"the activation '{name}'"):
        gate(name, **constants)


def calls(precision):
    return packing.Calls(Activations(precision), torch.bfloat16, 3, batch_invariant=False)


def test_a_dense_layer_is_warmed_once_and_runs(emulated):
    linear, x = float_linear(24, 96).requires_grad_(False), randn(3, 96)
    (weight, scales), launches = f4gemm.quantize(linear.weight), [len(emulated.executed)]
    for _ in range(2):
        layer = SimpleNamespace(weight=weight, weight_scale=scales, bias=linear.bias)
        vars(layer).update(packing.pack_linear(layer, calls("w4a8")))
        launches.append(len(emulated.executed))
    assert launches[0] < launches[1] == launches[2]  # those of warmup's check
    result = packing.run_linear(layer, x, layer.bias)
    assert_rounded(result, expected(x, linear.weight, linear.bias, precision="w4a8"))


def test_a_layer_with_uneven_scales_is_warmed_too(monkeypatch):
    """It has the shape of the others, and on Hopper other kernels."""
    warmed = []
    monkeypatch.setattr(packing, "_warmed", set())
    monkeypatch.setattr(packing, "warmup", lambda layer, *_, **__: warmed.append(layer._uneven))
    for factor in (1, 1, 1e-9):
        weight, scales = f4gemm.quantize(torch.cat((randn(64, 96), randn(64, 32) * factor), 1))
        packing.pack_linear(SimpleNamespace(weight=weight, weight_scale=scales), calls("w4a4"))
    assert warmed == [False, True]


@pytest.mark.parametrize("bias", [False, True])
def test_a_ranks_experts_run(bias):
    local = torch.tensor([-1, 0, -1, 1], dtype=torch.int32)
    floats = Layer.random(2, 64, 96, bias=bias, precision="w4a4", expert_map=local)
    layer = SimpleNamespace(
        expert_map=local, w13_bias=floats.gate_up_bias, w2_bias=floats.down_bias
    )
    layer.w13_weight, layer.w13_weight_scale = f4gemm.quantize(floats.gate_up)
    layer.w2_weight, layer.w2_weight_scale = f4gemm.quantize(floats.down)
    vars(layer).update(packing.pack_experts(layer, calls("w4a4"), gate("silu"), 2))
    x, routing = floats.tokens(9), random_routing(9, 4, 2)
    floats.check(packing.run_experts(layer, x, *routing), x, *routing)


def test_the_log_folds_layer_numbers():
    outcomes = {f"model.layers.{number}.w2": "runs" for number in (10, 0, 1, 2, 4, 9)}
    outcomes |= {"model.layers.3.w2": "leaves", "fc1": "leaves", "blocks.0.0.fc": "runs"}
    assert report.summary(outcomes).splitlines() == [
        "  runs:",
        "    model.layers.{0-2,4,9-10}.w2",
        "    blocks.0.0.fc",
        "  leaves:",
        "    model.layers.3.w2",
        "    fc1",
    ]
