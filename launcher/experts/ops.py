"""The calls on experts, eagerly or as the torch operators that a compiled graph records."""

from typing import Any

import torch
from torch import Tensor

from f4gemm.launcher.experts.calls import multiply
from f4gemm.launcher.experts.validate import ExpertsTensors, GroupedTensors, StackOptions
from f4gemm.launcher.ops import register
from f4gemm.launcher.tracing import is_traced
from f4gemm.quant.activations import Gating

_GROUPED = "Tensor a, Tensor offsets, Tensor b, Tensor b_scale, Tensor? b_bias"
_EXPERTS = (
    "Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor? expert_map, Tensor gate_up, "
    "Tensor gate_up_scale, Tensor? gate_up_bias, Tensor down, Tensor down_scale, Tensor? down_bias"
)
# The fields of StackOptions and then of its Gating, in order.
_OPTIONS = (
    "SymInt n, str precision, str rounding, bool batch_invariant, bool zero_padded, str? kernel, "
    "bool uneven"
)
_GATING = "bool gate_first, str activation, float first, float second, float? limit"


def grouped(tensors: GroupedTensors, options: StackOptions) -> Tensor:
    if not is_traced():
        return multiply(tensors, options)
    *inputs, out = tensors  # older Dynamo cannot slice a NamedTuple
    *fields, _gate_first, _gating = options
    if out is None:
        result: Tensor = torch.ops.f4gemm.grouped(*inputs, *fields)
        return result
    torch.ops.f4gemm.grouped_into(*inputs, out, *fields)
    return out


def experts(tensors: ExpertsTensors, options: StackOptions) -> Tensor:
    """`tensors.out` must be None."""
    if not is_traced():
        return multiply(tensors, options)
    *inputs, _out = tensors
    *fields, (*activation, limit) = options
    # Inductor would print infinity as a name that its generated code does not define.
    clamp = None if limit == float("inf") else limit
    result: Tensor = torch.ops.f4gemm.experts(*inputs, *fields, *activation, clamp)
    return result


def _grouped(*arguments: Any) -> Tensor:
    return multiply(GroupedTensors(*arguments[:5]), StackOptions(*arguments[5:]))


def _grouped_into(*arguments: Any) -> None:
    multiply(GroupedTensors(*arguments[:6]), StackOptions(*arguments[6:]))


def _experts(*arguments: Any) -> Tensor:
    *activation, limit = arguments[18:]
    gating = Gating(*activation) if limit is None else Gating._make(arguments[18:])
    return multiply(
        ExpertsTensors(*arguments[:10]), StackOptions._make((*arguments[10:18], gating))
    )


register(
    f"grouped({_GROUPED}, {_OPTIONS}) -> Tensor",
    _grouped,
    lambda a, *rest: a.new_empty((a.shape[0], rest[4])),
)
register(
    f"grouped_into({_GROUPED}, Tensor(a!) out, {_OPTIONS}) -> ()", _grouped_into, lambda *_: None
)
register(
    f"experts({_EXPERTS}, {_OPTIONS}, {_GATING}) -> Tensor",
    _experts,
    lambda x, *rest: x.new_empty((x.shape[0], rest[9])),
)
