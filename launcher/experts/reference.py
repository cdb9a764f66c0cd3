"""The reference backend's experts: a loop in plain torch, which waits for the routing."""

import torch
from torch import Tensor

from f4gemm.launcher.experts.validate import ExpertsTensors, GroupedTensors
from f4gemm.plan.experts import ExpertsProblem, GroupedProblem, Stack
from f4gemm.quant import layouts, reference


def grouped(problem: GroupedProblem, tensors: GroupedTensors, out: Tensor) -> None:
    out.zero_()
    start = 0
    for expert, end in enumerate(tensors.offsets.tolist()):
        if (end := min(end, len(out))) > start:
            a = tensors.a[start:end]
            out[start:end] = _product(problem, problem.b, a, tensors[2:5], expert)
            start = end


def experts(problem: ExpertsProblem, tensors: ExpertsTensors, out: Tensor) -> None:
    x, ids, weights, expert_map = tensors[:4]
    if expert_map is not None:
        mapped = expert_map[ids.clamp(0, len(expert_map) - 1)]
        ids = torch.where((ids >= 0) & (ids < len(expert_map)), mapped, -1)
    shares = x.new_zeros((*ids.shape, out.shape[1]))
    for expert in set(ids.flatten().tolist()).intersection(range(problem.experts)):
        token, slot = torch.where(ids == expert)
        both = _product(problem, problem.gate_up, x[token], tensors[4:7], expert)
        gate, up = both.view(len(token), -1, 2, problem.gate_run).unbind(2)
        hidden = reference.gated(gate.flatten(1), up.flatten(1), problem.gating).to(x.dtype)
        result = _product(problem, problem.down, hidden, tensors[7:10], expert)
        shares[token, slot] = (result * weights[token, slot, None].detach()).to(x.dtype)
    out.copy_(sum(shares.float().unbind(1), torch.zeros_like(out, dtype=torch.float32)))


def _product(
    problem: GroupedProblem | ExpertsProblem,
    stack: Stack,
    a: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    expert: int,
) -> Tensor:
    # BLAS and vectorized functions round by the shape; float64 loses that in the last rounding.
    exact = torch.float64 if problem.batch_invariant else torch.float32
    values, scales, bias = weights
    return reference.matmul(
        reference.activations(a, problem.precision, problem.rounding, exact),
        layouts.unshuffle_weight(values[expert])[: stack.n],
        layouts.unshuffle_scales(scales[expert], stack.n, stack.scales.columns),
        None if bias is None else bias[expert],
        beta=1.0,
        dtype=exact,
    )
