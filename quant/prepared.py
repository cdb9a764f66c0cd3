"""The values of an A that a producer has prepared for a GEMM, in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from f4gemm.quant import format, layouts
from f4gemm.quant.constants import BLOCK


def _mx(dequantize: Callable[..., Tensor], values: Tensor, scales: Tensor, k: int) -> Tensor:
    return dequantize(values, layouts.unshuffle_scales(scales, len(values), k // BLOCK))


def _staged4(values: Tensor, scales: Tensor, k: int) -> Tensor:
    """Hopper's W4A4, which keeps plain MXFP4 after each token's scale."""
    plain = scales[:, 4:]
    return format.dequantize(plain[:, : k // 2], plain[:, k // 2 :][:, : k // BLOCK])


def _staged8(values: Tensor, scales: Tensor, k: int) -> Tensor:
    """Hopper's W4A8: see gpus/hopper/source/staging.cuh."""
    m, lines = len(values), values.shape[1] // 128
    rows = torch.arange(m, device=values.device)[:, None]
    chunks = values.view(lines, m, 8, 16)[:, rows, torch.arange(8).to(rows) ^ rows % 8]
    # From [line, token, w / 2, half, w % 2, block, byte].
    in_order = chunks.view(lines, m, 2, 2, 2, 4, 4).permute(1, 0, 5, 2, 4, 3, 6).flatten(1)
    factors = scales.view(torch.float32)[:, :1] * 2.0**13
    return in_order[:, :k].view(torch.float8_e4m3fn).float() * factors


# By the layout's format. Each takes the two uint8 matrices and K, and returns float32 [M, K].
DECODERS: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "fp4": partial(_mx, format.dequantize),
    "fp8": partial(_mx, format.dequantize_mxfp8),
    "bf16": lambda values, _scales, _k: values.view(torch.bfloat16).float(),
    "staged4": _staged4,
    "staged8": _staged8,
}
