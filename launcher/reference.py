"""The reference backend: the same calls in plain torch, for devices that have no kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from f4gemm._errors import ArgumentError
from f4gemm._once import warn_once
from f4gemm.launcher import validate
from f4gemm.launcher.options import Options
from f4gemm.launcher.select import planner_for
from f4gemm.plan.problems import Problem, QuantizeProblem
from f4gemm.quant import format, layouts, reference
from f4gemm.quant.constants import BLOCK, round_up


def bound_gemm(problem: Problem, options: Options) -> Callable[..., Tensor]:
    if options.kernel is not None:
        _check_name(options.kernel)
    if options.kernel is not None or options.splits not in (None, 1):
        warn_once(
            "the reference backend runs no kernel, so the choice of kernel and split has no "
            "effect; use_backend('emulator') runs gfx950 kernels on the CPU"
        )

    def call(
        a: Tensor,
        a_scale: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        bias: Tensor | None,
        out: Tensor | None,
    ) -> Tensor:
        operands = validate.Operands(a, a_scale, b, b_scale, bias, out)
        validate.check_memory(operands, options)
        result = _product(problem, operands).view(*a.shape[:-1], problem.n)
        if out is None:
            return result
        out.detach().copy_(result)
        return out

    return call


def quantize(problem: QuantizeProblem, x: Tensor) -> tuple[Tensor, Tensor]:
    packed, scales = format.quantize(x, problem.rounding)
    if problem.shuffle:
        scales = layouts.shuffle_scales(scales.view(problem.m, problem.k // BLOCK))
    return packed, scales


def _product(problem: Problem, operands: validate.Operands) -> Tensor:
    a, a_scale, b, b_scale, bias, _ = operands
    m, n = problem.m, problem.n
    if a_scale is None:
        a, a_scale = format.quantize(a.reshape(m, -1), problem.rounding)
    else:
        a, a_scale = a.view(torch.uint8).reshape(m, -1), _plain_scales(problem, a_scale, m)
    if problem.b_shuffled:
        b = layouts.unshuffle_weight(b.view(torch.uint8)[: round_up(n, 16)])
    return reference.gemm(
        a,
        a_scale,
        b[:n],
        _plain_scales(problem, b_scale, n),
        None if bias is None else bias.reshape(-1, n),
        alpha=problem.alpha,
        beta=problem.beta,
        dtype=validate.TORCH_DTYPES[problem.out_dtype],
        # BLAS orders a float32 sum by the shape; in float64 the order is lost in the rounding.
        accumulate=torch.float64 if problem.batch_invariant else torch.float32,
    )


def _plain_scales(problem: Problem, scales: Tensor, rows: int) -> Tensor:
    scales = scales.view(torch.uint8).reshape(-1, scales.shape[-1])
    if problem.scales_shuffled:
        return layouts.unshuffle_scales(scales, rows, problem.k // BLOCK)
    return scales[:rows]


def _check_name(kernel: str) -> None:
    """A misspelt name should fail here as it would on the GPU."""
    try:
        planner_for("sm90").resolve(kernel)
    except ArgumentError:
        planner_for("gfx950").resolve(kernel)
