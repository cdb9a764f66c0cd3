"""The values of an A that a producer has prepared for a GEMM, in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from f4gemm.quant import format, layouts
from f4gemm.quant.constants import BLOCK


def _mx(dequantize: Callable[..., Tensor], values: Tensor, scales: Tensor, k: int) -> Tensor:
    return dequantize(values, layouts.unshuffle_scales(scales, len(values), k // BLOCK))


# By the layout's format. Each takes the two uint8 matrices and K, and returns float32 [M, K].
DECODERS: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "fp4": partial(_mx, format.dequantize),
    "fp8": partial(_mx, format.dequantize_mxfp8),
    "bf16": lambda values, _scales, _k: values.view(torch.bfloat16).float(),
}
