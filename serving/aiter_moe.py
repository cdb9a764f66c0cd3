"""`fused_moe` with aiter's signature, on weights in either of aiter's layouts."""

from typing import Any

import torch
from torch import Tensor

from f4gemm._errors import ArgumentError
from f4gemm.launcher.experts import ops
from f4gemm.launcher.experts.validate import ExpertsTensors, StackOptions
from f4gemm.launcher.validate import bad_shape
from f4gemm.quant import checks
from f4gemm.quant.activations import Activation, Gating, gating
from f4gemm.quant.constants import BLOCK, SCALE_TILE_BLOCKS, WEIGHT_TILE_ROWS, Precision, round_up
from f4gemm.serving.aiter_arguments import ActivationType, QuantType, refuse

_ACTIVATIONS = {"Silu": "silu", "Swiglu": "swiglu_oai", "Situv2": "situ"}
_MASK_DTYPES = torch.int32, torch.int64, torch.bool


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: Any = ActivationType.Silu,
    quant_type: Any = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: str = "separated",
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_w1_scale: Tensor | None = None,
    shared_w2_scale: Tensor | None = None,
    shared_expert_id: int = -1,
    stage2_scatter: object = None,
    *,
    precision: Precision | None = None,
) -> Tensor:
    """A mixture-of-experts layer on shuffled `w1[E, 2I, H / 2]` and `w2[E, H, I / 2]`.

    `precision` is ours. By default it is what aiter uses for a few tokens: `"w4a4"` for `Silu` with
    the `"separated"` layout, and otherwise `"w4a16"`.
    """
    automatic, shared = "f4gemm chooses its own kernels", "run a shared expert as expert E"
    for name, value, default, why in (
        ("doweight_stage1", doweight_stage1, False, "weights apply to an expert's result"),
        ("a1_scale", a1_scale, None, "scales are computed from the activations"),
        ("a2_scale", a2_scale, None, "scales are computed from the activations"),
        ("block_size_M", block_size_M, None, automatic),
        ("num_local_tokens", num_local_tokens, None, "give unused rows the id -1"),
        ("moe_sorting_dispatch_policy", moe_sorting_dispatch_policy, 0, automatic),
        ("hidden_pad", hidden_pad, 0, "padding that holds zeros needs no mention"),
        ("intermediate_pad", intermediate_pad, 0, "padding that holds zeros needs no mention"),
        ("splitk", splitk, 0, automatic),
        ("shared_w1", shared_w1, None, shared),
        ("shared_w2", shared_w2, None, shared),
        ("shared_w1_scale", shared_w1_scale, None, shared),
        ("shared_w2_scale", shared_w2_scale, None, shared),
        ("shared_expert_id", shared_expert_id, -1, shared),
        ("stage2_scatter", stage2_scatter, None, "send the result to other ranks yourself"),
    ):
        if isinstance(value, Tensor) or value != default:
            refuse(name, value, f"{default}; {why}")
    if getattr(quant_type, "value", quant_type) != QuantType.per_1x32.value:
        refuse("quant_type", quant_type, "QuantType.per_1x32")
    x = checks.check_tensor("hidden_states", hidden_states, checks.FLOAT_DTYPES)
    if x.dim() != 2 or x.shape[1] % BLOCK:
        bad_shape("hidden_states", x, f"it must be [tokens, H], with H a multiple of {BLOCK}")
    if dtype not in (None, x.dtype):
        refuse("dtype", dtype, "None; the result has the dtype of hidden_states")
    if gate_mode not in ("separated", "interleave"):
        refuse("gate_mode", gate_mode, "'separated' or 'interleave'")
    separated, gate = gate_mode == "separated", _gating(activation, swiglu_limit, beta, linear_beta)
    first, second = _stack("w1", w1, w1_scale, separated), _stack("w2", w2, w2_scale, separated)
    experts, rows, _ = w1.shape
    if w1.shape[2] * 2 != x.shape[1]:
        bad_shape("w1", w1, f"for this hidden_states it must be [E, 2I, {x.shape[1] // 2}]")
    if rows % (2 * BLOCK) or w2.shape != (experts, x.shape[1], rows // 4):
        bad_shape("w2", w2, f"w1 is {list(w1.shape)}; they must be [E, H, I / 2], [E, 2I, H / 2]")
    for name, bias, shape in (("bias1", bias1, w1.shape[:2]), ("bias2", bias2, w2.shape[:2])):
        if bias is not None and checks.check_tensor(name, bias, checks.FLOAT_DTYPES).shape != shape:
            bad_shape(name, bias, f"it must be {list(shape)}")
    if bias1 is not None and not separated:  # aiter interleaves the weights, but not their bias
        bias1 = bias1.reshape(experts, 2, -1, WEIGHT_TILE_ROWS).transpose(1, 2).flatten(1)
    expert_map = None
    if expert_mask is not None:
        local = checks.check_tensor("expert_mask", expert_mask, _MASK_DTYPES) != 0
        expert_map = local.cumsum(-1, dtype=torch.int32) * local - 1
    if precision is None:
        precision = "w4a4" if separated and gate.name == "silu" else "w4a16"
    return ops.experts(
        ExpertsTensors(x, topk_ids, topk_weight, expert_map, *first, bias1, *second, bias2),
        StackOptions(x.shape[1], precision, zero_padded=False, gate_first=separated, gating=gate),
    )


def _gating(
    activation: Any, limit: float | None, beta: float | None, linear_beta: float | None
) -> Gating:
    name = _ACTIVATIONS.get(getattr(activation, "name", ""))
    if name is None:
        refuse("activation", activation, "ActivationType.Silu, Swiglu or Situv2")
    if name == "situ":
        if limit:
            refuse("swiglu_limit", limit, "None with Situv2, which has no clamp")
        return gating(Activation(name, beta=beta, linear_beta=linear_beta))
    for constant, value in (("beta", beta), ("linear_beta", linear_beta)):
        if value is not None:
            refuse(constant, value, "None unless the activation is Situv2")
    return gating(name, limit or (7.0 if name == "swiglu_oai" else None))


def _stack(name: str, weight: Tensor, scale: object, needs_mark: bool) -> tuple[Tensor, Tensor]:
    """aiter shuffles all the experts' scales as one matrix; we take them an expert at a time."""
    values, scales = checks.packed_bytes(name, weight), checks.scale_bytes(f"{name}_scale", scale)
    if values.dim() != 3 or not values.numel():
        bad_shape(name, values, "it must be [E, N, K / 2]")
    # Without this mark aiter reads the "separated" layout as unshuffled.
    if not getattr(weight, "is_shuffled", not needs_mark):
        raise ArgumentError(
            f"{name} is not marked as shuffled; pass it through aiter.shuffle_weight, or if it was "
            f"moved or copied since, set {name}.is_shuffled = True"
        )
    experts, n, width = values.shape
    columns = round_up(width * 2 // BLOCK, SCALE_TILE_BLOCKS)
    if scales.dim() == 2 and scales.shape[0] >= experts * n:
        scales = scales[: experts * n].reshape(experts, n, scales.shape[1])
    if scales.dim() != 3 or scales.shape[::2] != (experts, columns) or scales.shape[1] < n:
        bad_shape(f"{name}_scale", scales, f"shuffled, it is [{experts * n} or more, {columns}]")
    return values, scales
