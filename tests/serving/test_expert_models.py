"""Mixture-of-experts models of transformers: converted, and from each format of checkpoint."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import f4gemm
from f4gemm import Activation, ArgumentError, Experts, Linear, load_checkpoint, quantize_model
from support.checkpoints import FP4, FP8, QUARK, changed
from support.experts import BACKENDS, random_routing
from support.models import KINDS, build
from support.serving import TOKENS, randn

from .expert_models import (
    DENSE,
    FIRST,
    LAYOUTS,
    assert_near,
    experts_of,
    peak_bytes,
    write,
)

transformers = pytest.importorskip("transformers", "5")


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt_oss", {}),
        ("gpt_oss", {"swiglu_alpha": 0.5, "hidden_size": 96}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}),
    ],
)
def test_converted_experts_match_transformers_own_loop(backend, kind, changes):
    model = build(kind, **changes)
    model.set_experts_implementation("eager")
    theirs = experts_of(model)[0]
    ours = experts_of(quantize_model(model, precision="w4a16"))[0].to(backend.device)
    x, (ids, weights) = randn(9, ours.hidden_size).float(), random_routing(9, 4, 2)
    given = x, ids.long(), weights
    assert_near(ours(*(each.to(backend.device) for each in given)), theirs(*given))


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_converts_saves_reloads_and_generates(kind, tmp_path):
    model = build(kind)
    exact = model(TOKENS).logits
    assert_near(quantize_model(model, DENSE, precision="w4a16")(TOKENS).logits, exact)
    quantize_model(model, precision="w4a8")
    experts_of(model)[1].precision = "w4a4"
    assert f4gemm.warmup(model) == 0
    f4gemm.save_checkpoint(model, tmp_path)
    loaded = load_checkpoint(tmp_path)
    assert [layer.precision for layer in experts_of(loaded)] == ["w4a16", "w4a4"]
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    generated = (each.generate(TOKENS[:1, 3:], max_new_tokens=2) for each in (loaded, model))
    assert torch.equal(*generated)
    held = experts_of(loaded)[1].shuffled_down.zero_()
    assert torch.equal(load_checkpoint(tmp_path, loaded)(TOKENS).logits, model(TOKENS).logits)
    assert experts_of(loaded)[1].shuffled_down is held


def test_routers_stay_in_floating_point_and_patterns_name_experts():
    model = build("qwen2_moe", **KINDS["qwen3_moe"], shared_expert_intermediate_size=32)
    block = model.model.layers[0].mlp
    block.gate = nn.Sequential(nn.Linear(64, 4))
    for _ in range(2):
        quantize_model(model, ["1.mlp.experts"])
    assert type(block.gate[0]) is type(block.shared_expert_gate) is nn.Linear
    assert (type(block.experts), type(block.shared_expert.gate_proj)) == (Experts, Linear)
    assert not isinstance(experts_of(model)[1], Experts)


def test_an_activation_is_recognized_by_its_values():
    model = build("qwen3_moe", activation_situ_beta=3.0)

    def situ(both):
        gate, up = both[..., ::2], both[..., 1::2]
        return 3 * (gate / 3).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()

    experts_of(model)[0]._apply_gate = situ
    first, second = experts_of(quantize_model(model))
    assert (first.activation, first.interleaved) == (Activation("situ", beta=3.0), True)
    assert (second.activation, second.interleaved) == (Activation("silu"), False)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"has_gate": False}, "has no gate"),
        ({"has_post_expert_norm": True}, "normalizes"),
        ({"act_fn": nn.GELU()}, "has an activation other than silu, gelu_tanh"),
        (
            # Step and Ling clamp after SiLU.
            {
                "limit": 7.0,
                "_apply_gate": lambda x: (
                    nn.functional.silu(x[:, :2]).clamp(max=7) * x[:, 2:].clamp(-7, 7)
                ),
            },
            "has an activation other",
        ),
    ],
)
def test_other_kinds_of_experts_are_refused_before_anything_changes(attributes, message):
    model = build("qwen3_moe")
    for name, value in attributes.items():
        setattr(experts_of(model)[1], name, value)
    with pytest.raises(ArgumentError, match=f"1.mlp.experts is a Qwen3MoeExperts, which {message}"):
        quantize_model(model)
    assert not any(isinstance(module, Linear | Experts) for module in model.modules())


def test_llama_4_converts_only_without_its_experts():
    model = build("llama4_text", num_local_experts=2, intermediate_size_mlp=32, head_dim=32)
    with pytest.raises(ArgumentError, match=r"Llama4TextExperts.*exclude=\['lm_head', 'experts'\]"):
        quantize_model(model)
    assert quantize_model(model, ["lm_head", "experts"])(TOKENS).logits.isfinite().all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_at_its_declared_precision(tmp_path, layout):
    floats, loaded = write(tmp_path, layout), load_checkpoint(tmp_path)
    assert [layer.precision for layer in experts_of(loaded)] == ["w4a16"] * 2
    assert_near(loaded(TOKENS).logits, floats(TOKENS).logits)
    converted = quantize_model(floats, DENSE, precision="w4a16")
    torch.testing.assert_close(loaded.state_dict(), converted.state_dict(), rtol=0, atol=0)


def test_transformers_reads_our_gpt_oss_test_file_as_we_do(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    floats, name = write(tmp_path, "gpt-oss"), "model.layers.0.mlp.experts.gate_up_proj"
    tensors = load_file(tmp_path / "model.safetensors")
    theirs = convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"])
    assert torch.equal(theirs.float(), floats.get_parameter(name))


@pytest.mark.parametrize("layout", ["quark", "quark-fused"])
def test_we_save_experts_as_quark_lays_them_out(tmp_path, layout):
    f4gemm.save_checkpoint(quantize_model(write(tmp_path, layout), DENSE), tmp_path / "ours")
    files = (load_file(folder / "model.safetensors") for folder in (tmp_path / "ours", tmp_path))
    torch.testing.assert_close(*files, rtol=0, atol=0)
    config = json.loads((tmp_path / "ours/config.json").read_text())["quantization_config"]
    assert sum(bool(re.search(r"mlp\.(gate|router)$", name)) for name in config["exclude"]) == 2


def test_each_layer_of_experts_has_its_own_precision(tmp_path):
    fp8 = {"*.0.mlp.experts.*": {"weight": FP4, "input_tensors": FP8}}
    scale = {f"{FIRST}.3.up_proj.input_scale": torch.ones(1)}
    write(tmp_path, "quark", changed(QUARK, "layer_quant_config", fp8), scale)
    assert [layer.precision for layer in experts_of(load_checkpoint(tmp_path))] == ["w4a8", "w4a4"]
    loaded = load_checkpoint(tmp_path, precision={"layers.1": "w4a16"})
    assert [layer.precision for layer in experts_of(loaded)] == ["w4a8", "w4a16"]


def test_a_packed_draft_layer_that_the_model_ignores(tmp_path):
    model = write(tmp_path, "quark", change={"mtp.0.proj.weight_scale": torch.ones(1)})
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\."]
    assert isinstance(experts_of(load_checkpoint(tmp_path, model))[0], Experts)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ("quark", {"change": {f"{FIRST}.3.up_proj.weight": None}}, "needs .*3.up_proj.weight"),
        ("quark", {"change": {f"{FIRST}.4.up_proj.weight": torch.ones(1)}}, "no use for 1"),
        ("quark-fused", {"change": {f"{FIRST}.1.down_proj.bias": None}}, "needs .*down_proj.bias"),
        (
            "gpt-oss",
            {"change": {f"{FIRST}.down_proj_scales": torch.ones(4, 64, 2).byte()}},
            r"takes U8 \[4, 64, 3\]",
        ),
        (
            "quark",
            {"config": changed(QUARK, "layer_quant_config", {"*.down_proj": {"weight": FP4}})},
            "declare different activations",
        ),
    ],
)
def test_experts_that_do_not_fit_leave_the_model_as_it_was(tmp_path, layout, options, message):
    model = write(tmp_path, layout, **options)
    with pytest.raises(ArgumentError, match=message):
        load_checkpoint(tmp_path, model)
    assert not any(isinstance(module, Experts) for module in model.modules())


def test_a_shard_is_not_saved_as_if_it_were_the_model(tmp_path):
    with pytest.raises(ArgumentError, match="0 has an expert_map"):
        f4gemm.save_checkpoint(nn.Sequential(Experts(4, 32, 32).expert_shard(0, 2)), tmp_path)


@pytest.mark.parametrize("layout", ["gpt-oss", "quark"])
def test_loading_holds_at_most_one_layer_beyond_the_model(tmp_path, layout):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    model = write(tmp_path, layout, **sizes, num_hidden_layers=3)
    file = (tmp_path / "model.safetensors").stat().st_size  # the profiler counts its mapping
    peak = peak_bytes(lambda: load_checkpoint(tmp_path, model)) - file
    layer = sum(buffer.nbytes for buffer in experts_of(model)[0].buffers())
    assert 3 * layer <= peak <= 4 * layer
