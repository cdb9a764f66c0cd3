"""The operands that commands multiply: as a checkpoint holds them, and as the kernels read them."""

from typing import NamedTuple

import torch
from torch import Tensor

from f4gemm.quant import reference
from f4gemm.quant.constants import WEIGHT_TILE_ROWS, Precision, Rounding
from f4gemm.quant.format import quantize
from f4gemm.quant.layouts import shuffle_scales, shuffle_weight


class Inputs(NamedTuple):
    """Float `a` has no `a_scale`."""

    a: Tensor
    a_scale: Tensor | None
    b: Tensor
    b_scale: Tensor

    def quantized(self, rounding: Rounding = "even") -> "Inputs":
        """With A as MXFP4, for the operation "gemm"."""
        return Inputs(*quantize(self.a, rounding), self.b, self.b_scale)

    def shuffled(self) -> "Inputs":
        a, a_scale, b, b_scale = self
        b = shuffle_weight(torch.nn.functional.pad(b, (0, 0, 0, -len(b) % WEIGHT_TILE_ROWS)))
        a_scale = None if a_scale is None else shuffle_scales(a_scale)
        return Inputs(a, a_scale, b, shuffle_scales(b_scale))

    def product(
        self, precision: Precision, rounding: Rounding = "even", dtype: torch.dtype = torch.float64
    ) -> Tensor:
        """Of unshuffled operands, in plain torch."""
        a, a_scale, b, scales = self
        if a_scale is not None:
            return reference.gemm(a, a_scale, b, scales, dtype=dtype)
        return reference.quant_gemm(
            a, b, scales, precision=precision, rounding=rounding, dtype=dtype
        )


def random_matrix(rows: int, k: int, seed: int, device: torch.device) -> Tensor:
    """Standard normal bf16."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(rows, k, generator=generator, device=device, dtype=torch.bfloat16)


def random_inputs(m: int, n: int, k: int, device: torch.device) -> Inputs:
    return Inputs(random_matrix(m, k, 0, device), None, *quantize(random_matrix(n, k, 1, device)))


def relative_error(result: Tensor, exact: Tensor) -> float:
    return float((result.double() - exact).norm() / exact.norm())
