"""`aiter.fused_moe` on weights that aiter's own shuffles laid out."""

import inspect
import runpy

import pytest
import torch

import f4gemm
from f4gemm import ArgumentError, aiter
from support.aiter_files import aiter_file
from support.experts import BACKENDS, Layer, random_routing

backends = pytest.mark.parametrize("backend", BACKENDS, indirect=True)
Kind = aiter.ActivationType


def separated(layer, device="cpu", shuffle=aiter.shuffle_weight):
    """The scales are one matrix, whose padding aiter leaves uninitialized."""
    given = {"quant_type": aiter.QuantType.per_1x32}
    for name, stack in (("w1", layer.gate_up), ("w2", layer.down)):
        values, scales = f4gemm.quantize(stack.to(device))
        padded = torch.nn.functional.pad(scales, (0, -scales.shape[2] % 8), value=0xFF)
        given[name] = shuffle(values.view(aiter.dtypes.fp4x2))
        given[f"{name}_scale"] = aiter.e8m0_shuffle(padded.flatten(0, 1))
    return given


def check(layer, device="cpu", experts=None, call=aiter.fused_moe, **arguments):
    x, (ids, weights) = layer.tokens(5) * 4, random_routing(5, experts or len(layer.down), 2)
    if layer.gate_up_bias is not None:
        arguments |= {"bias1": layer.gate_up_bias.float(), "bias2": layer.down_bias.float()}
    arguments |= {"hidden_states": x, "topk_weight": weights, "topk_ids": ids}
    moved = {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}
    layer.check(call(**moved), x, ids, weights)


@backends
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"precision": "w4a4"}),
        ({"swiglu_limit": 2.0, "precision": "w4a8"}, {"precision": "w4a8", "limit": 2.0}),
        ({"activation": Kind.Swiglu}, {"activation": "swiglu_oai", "limit": 7.0}),
        ({"activation": Kind.Situv2, "beta": 4.0}, {"activation": "situ"}),
    ],
)
def test_the_separated_layout(backend, theirs, ours):
    layer = Layer.random(3, 160, 96, bias=True, **ours)
    check(layer, backend.device, **separated(layer, backend.device), **theirs)


@backends
def test_aiters_own_shuffles(backend):
    theirs = runpy.run_path(str(aiter_file("aiter/ops/shuffle.py")))
    layer = Layer.random(3, 256, 256, bias=True, activation="swiglu_oai", limit=7.0)
    given = separated(layer, backend.device, theirs["shuffle_weight"]) | {"activation": Kind.Swiglu}
    check(layer, backend.device, **given)
    for name, stack in (("w1", layer.gate_up), ("w2", layer.down)):
        values, scales = f4gemm.quantize(stack)
        given[name] = theirs["shuffle_weight_a16w4"](values, 16, name == "w1")
        given[f"{name}_scale"] = theirs["shuffle_scale_a16w4"](
            scales.flatten(0, 1), 3, name == "w1"
        )
    check(layer, backend.device, **given, gate_mode="interleave")


@backends
def test_expert_mask_marks_the_local_experts(backend):
    layer = Layer.random(2, 64, 32, precision="w4a4", expert_map=torch.tensor([-1, 0, -1, 1]))
    mask = torch.tensor([0, 1, 0, 1, 0], dtype=torch.int32)
    check(layer, backend.device, 5, expert_mask=mask, **separated(layer, backend.device))


def test_aiters_import_path():
    from f4gemm.aiter.fused_moe import fused_moe

    assert fused_moe is aiter.fused_moe is aiter.fused_moe.fused_moe


def test_it_compiles_whole():
    layer = Layer.random(2, 64, 32, activation="situ")
    compiled = torch.compile(aiter.fused_moe, fullgraph=True, backend="aot_eager")
    check(layer, call=compiled, activation=Kind.Situv2, **separated(layer))


LAYER = Layer.random(2, 64, 32)
GIVEN = separated(LAYER)
UNSUPPORTED = {
    **dict.fromkeys(["a1_scale", "a2_scale", "num_local_tokens"], torch.ones(2)),
    **{f"shared_w{end}": torch.ones(2) for end in ("1", "2", "1_scale", "2_scale")},
    **dict.fromkeys(["block_size_M", "hidden_pad", "intermediate_pad", "splitk"], 32),
    **dict.fromkeys(["moe_sorting_dispatch_policy", "shared_expert_id", "beta", "linear_beta"], 1),
    "doweight_stage1": True,
    "stage2_scatter": object(),
    "activation": Kind.Gelu,
    "quant_type": aiter.QuantType.No,
    "dtype": torch.float16,
    "gate_mode": "gate_only",
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_option_is_refused_by_name(name):
    with pytest.raises(ArgumentError, match=f"^{name} is .* does not support"):
        check(LAYER, **GIVEN | {name: UNSUPPORTED[name]})


def test_the_positional_order_is_aiters():
    order = """hidden_states w1 w2 topk_weight topk_ids expert_mask activation quant_type
        doweight_stage1 w1_scale w2_scale a1_scale a2_scale block_size_M num_local_tokens
        moe_sorting_dispatch_policy dtype hidden_pad intermediate_pad bias1 bias2 splitk
        swiglu_limit beta linear_beta gate_mode shared_w1 shared_w2 shared_w1_scale
        shared_w2_scale shared_expert_id stage2_scatter precision"""
    assert list(inspect.signature(aiter.fused_moe).parameters) == order.split()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w1": f4gemm.quantize(LAYER.gate_up)[0]}, "w1 is not marked as shuffled"),
        ({"w2": LAYER.down}, "w2 has dtype torch.float32"),
        ({"w2": GIVEN["w1"]}, r"w2 has shape \[2, 64, 32\]"),
        ({"w1_scale": None}, "w1_scale is a NoneType"),
        ({"w2_scale": f4gemm.quantize(LAYER.down)[1]}, r"w2_scale has shape \[2, 64, 1\]"),
        ({"bias1": torch.ones(2, 32)}, r"bias1 has shape \[2, 32\]"),
        ({"activation": Kind.Situv2, "swiglu_limit": 7.0}, "swiglu_limit is 7.0"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ArgumentError, match=message):
        check(LAYER, **GIVEN | change)
