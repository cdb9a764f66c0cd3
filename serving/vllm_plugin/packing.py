"""Turns the tensors that vLLM has loaded into those that the kernels read, and warms the kernels.

The results go back into vLLM's own parameters and are read from there on each call, since vLLM
moves and refills those when it offloads, sleeps or reloads weights.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from f4gemm.launcher.backends import driver_for
from f4gemm.launcher.experts import ops
from f4gemm.launcher.experts.validate import ExpertsTensors
from f4gemm.serving import weights
from f4gemm.serving.experts import Experts
from f4gemm.serving.layer_call import multiply
from f4gemm.serving.linear import Linear
from f4gemm.serving.schemes import Activations
from f4gemm.serving.warmup import warmup

# vLLM's name for each field of ExpertsTensors that holds weights.
_STACKS = {
    "gate_up": "w13_weight",
    "gate_up_scale": "w13_weight_scale",
    "gate_up_bias": "w13_bias",
    "down": "w2_weight",
    "down_scale": "w2_weight_scale",
    "down_bias": "w2_bias",
}
_warmed: set[object] = set()


class Calls(NamedTuple):
    """How the engine will call a layer."""

    activations: Activations
    dtype: torch.dtype
    max_tokens: int
    batch_invariant: bool

    def settings(self) -> dict[str, Any]:
        return self.activations._asdict() | {"batch_invariant": self.batch_invariant}


def pack_linear(layer: Any, calls: Calls) -> dict[str, Tensor]:
    """Readies `layer` for `run_linear`, and returns the new values of its parameters."""
    weight = weights.shuffled(layer.weight.data, layer.weight_scale.data)
    # A layer may hold a bias that it adds elsewhere, or on one rank only.
    for bias in (getattr(layer, "bias", None), None):
        packed = Linear.from_packed(weight, bias=bias, **calls.settings())
        _warm(packed, calls)
    layer.f4gemm_options = packed._options
    return {"weight": weight._values, "weight_scale": weight._scales}


def run_linear(layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    return multiply(x, layer.weight, layer.weight_scale, bias, layer.f4gemm_options[x.dtype])


def pack_experts(layer: Any, calls: Calls, gate: dict[str, Any], top_k: int) -> dict[str, Tensor]:
    """Readies `layer` for `run_experts`, and returns the new values of its parameters."""
    packed = Experts.from_packed(
        *(layer.w13_weight, layer.w13_weight_scale, layer.w2_weight, layer.w2_weight_scale),
        gate_up_bias=layer.w13_bias,
        down_bias=layer.w2_bias,
        expert_map=layer.expert_map,
        **gate | calls.settings(),
    )
    _warm(packed, calls, top_k)
    layer.f4gemm_options = packed._options
    unused = torch.empty(0, packed.hidden_size, device="meta")
    held = packed._tensors(unused, unused, unused)._asdict()
    return {name: held[field] for field, name in _STACKS.items() if held[field] is not None}


def run_experts(layer: Any, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    stacks = {field: getattr(layer, name) for field, name in _STACKS.items()}
    tensors = ExpertsTensors(x, topk_ids, topk_weights, layer.expert_map, **stacks)
    return ops.experts(tensors, layer.f4gemm_options)


def _warm(layer: Linear | Experts, calls: Calls, top_k: int | None = None) -> None:
    """Once for each kind of layer: a model repeats a few kinds hundreds of times."""
    held = tuple((name, t.shape, t.dtype) for name, t in layer.named_buffers())
    kind = repr(layer._options), held, calls, top_k, driver_for(layer._device)
    if kind not in _warmed:
        warmup(layer, range(1, calls.max_tokens + 1), dtype=calls.dtype, top_k=top_k)
        _warmed.add(kind)
