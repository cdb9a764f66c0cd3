"""Kernels see a tensor as rows a fixed stride apart. Which tensors qualify, and how to copy one."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from f4gemm.plan.problems import ALIGNMENT
from f4gemm.quant.constants import round_up

# Gaps between rows must never be what takes a tensor past a kernel's 32-bit offsets.
_MAX_GAPPED_STRIDE = 1 << 22
_MAX_GAPPED_EXTENT = 1 << 30


class Spacing(NamedTuple):
    """What kernels require of one operand's rows."""

    stride_multiple: int = 1
    dense: bool = False


ANY = Spacing()  # out and unshuffled scales
ALIGNED = Spacing(stride_multiple=ALIGNMENT)  # values, which are loaded 16 bytes at a time
DENSE = Spacing(dense=True)  # a shuffled tile spans several rows, so a gap would cut it


def usable_stride(tensor: torch.Tensor, spacing: Spacing) -> int | None:
    """Bytes between rows, or None if kernels cannot read the tensor where it lies."""
    if tensor.is_neg():  # its memory holds the values with the other sign
        return None
    dense = copied_stride(tensor, spacing)
    if tensor.is_contiguous() and dense == tensor.shape[-1] * tensor.itemsize:
        return dense
    *outer, (width, inner) = zip(tensor.shape, tensor.stride(), strict=True)
    if width > 1 and inner != 1:
        return None
    outer = [(size, stride) for size, stride in outer if size > 1]
    if not outer:
        return dense
    step, count = outer[-1][1], 1
    for size, stride in reversed(outer):
        if stride != step * count:
            return None
        count *= size
    step *= tensor.element_size()
    if step == dense:
        return step
    if spacing.dense or step < dense or step % spacing.stride_multiple:
        return None
    return step if step < _MAX_GAPPED_STRIDE and step * count < _MAX_GAPPED_EXTENT else None


def copied_stride(tensor: torch.Tensor, spacing: Spacing) -> int:
    return round_up(tensor.shape[-1] * tensor.element_size(), spacing.stride_multiple)


def is_usable(tensor: torch.Tensor, spacing: Spacing) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0 and usable_stride(tensor, spacing) is not None


def usable_like(tensor: torch.Tensor, spacing: Spacing) -> torch.Tensor:
    """An uninitialised tensor of the same shape, laid out as kernels require."""
    padded = copied_stride(tensor, spacing) // tensor.element_size()
    return tensor.new_empty((*tensor.shape[:-1], padded))[..., : tensor.shape[-1]]


def made_usable(tensor: torch.Tensor, spacing: Spacing) -> torch.Tensor:
    """The tensor itself if kernels can read it, else a copy."""
    if is_usable(tensor, spacing):
        return tensor
    if tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)  # torch cannot copy its fp4 and e8m0 types everywhere
    return usable_like(tensor, spacing).copy_(tensor.detach())


def writing_to(
    out: torch.Tensor | None, call: Callable[[torch.Tensor | None], torch.Tensor]
) -> torch.Tensor:
    """`call(out)`, by way of a copy if kernels cannot write `out` where it lies."""
    if out is None or is_usable(out, ANY):
        return call(out)
    out.detach().copy_(call(usable_like(out, ANY)))
    return out


def span(tensor: torch.Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
