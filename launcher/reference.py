"""The reference backend: the same calls in plain torch, for devices that have no kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from f4gemm._once import warn_once
from f4gemm.gpus import find_kernel
from f4gemm.launcher import validate
from f4gemm.launcher.options import Options
from f4gemm.plan.problems import GemmProblem, InputLayout, Operand, QuantizeProblem
from f4gemm.quant import format, layouts, reference
from f4gemm.quant.constants import round_up
from f4gemm.quant.prepared import DECODERS


def bound_gemm(problem: GemmProblem, options: Options) -> Callable[[validate.Tensors], Tensor]:
    """The result takes any M."""
    note_ignored_choice(options.kernel, options.splits)

    def call(tensors: validate.Tensors) -> Tensor:
        validate.check_memory(tensors.named(options))
        result = _product(problem, tensors).view(*tensors.a.shape[:-1], problem.n)
        if tensors.out is None:
            return result
        tensors.out.detach().copy_(result)
        return tensors.out

    return call


def note_ignored_choice(kernel: str | None, splits: int | None = None) -> None:
    if kernel is not None:
        find_kernel(kernel)  # a misspelt name should fail here as it would on a GPU
    if kernel is not None or splits not in (None, 1):
        warn_once(
            "the reference backend runs no kernel, so the choice of kernel and split has no "
            "effect; use_backend('emulator') runs gfx950 kernels on the CPU"
        )


def quantize(problem: QuantizeProblem, x: Tensor) -> tuple[Tensor, Tensor]:
    packed, scales = format.quantize(x, problem.rounding)
    if problem.shuffle:
        scales = layouts.shuffle_scales(scales.view(-1, scales.shape[-1]))
    return packed, scales


def decode(layout: InputLayout, values: Tensor, scales: Tensor, k: int) -> Tensor:
    """A prepared A as float32 `[M, K]`."""
    return DECODERS[layout.format](values.reshape(-1, layout.row_bytes), scales, k)


def _product(problem: GemmProblem, tensors: validate.Tensors) -> Tensor:
    a, a_scale, b, b_scale, bias, _ = tensors
    n, width = problem.n, a.shape[-1]
    # BLAS orders a float32 sum by the shape; in float64 the order is lost in the rounding.
    exact = torch.float64 if problem.batch_invariant else torch.float32
    if a_scale is None:
        a = reference.activations(a.reshape(-1, width), problem.precision, problem.rounding, exact)
    elif problem.prepared:
        a = decode(problem.prepared, a, a_scale, problem.k).to(exact)
    else:
        a = a.view(torch.uint8).reshape(-1, width)
        a = format.dequantize(a, _plain_scales(problem.b_scale, a_scale, len(a)), exact)
    if problem.b.shuffled:
        b = layouts.unshuffle_weight(b.view(torch.uint8)[: round_up(n, 16)])
    return reference.matmul(
        a,
        b[:n],
        _plain_scales(problem.b_scale, b_scale, n),
        None if bias is None else bias.reshape(-1, n),
        alpha=problem.epilogue.alpha,
        beta=problem.epilogue.beta,
        dtype=validate.TORCH_DTYPES[problem.out.format],
    )


def _plain_scales(like: Operand, scales: Tensor, rows: int) -> Tensor:
    scales = scales.view(torch.uint8).reshape(-1, scales.shape[-1])
    return layouts.unshuffle_scales(scales, rows, like.columns) if like.shuffled else scales[:rows]
