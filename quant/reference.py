"""The GEMM in plain torch: dequantize, multiply."""

import torch

from f4gemm._errors import ArgumentError
from f4gemm.quant.activations import Gating
from f4gemm.quant.checks import check_floats, packed_bytes, scale_bytes
from f4gemm.quant.constants import Precision, Rounding, check_precision
from f4gemm.quant.format import dequantize, dequantize_mxfp8, quantize, quantize_mxfp8

_CHUNK_BYTES = 1 << 21  # of packed B at a time, so its float copy stays within 32 MiB


def activations(
    a: torch.Tensor,
    precision: Precision = "w4a4",
    rounding: Rounding = "even",
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """The values that a GEMM at `precision` multiplies for float `a[..., K]`, as `dtype`.

    `rounding` is MXFP4's rule for scales, so only "w4a4" reads it.
    """
    check_precision(precision)
    if precision == "w4a4":
        return dequantize(*quantize(a, rounding), dtype)
    if precision == "w4a8":
        return dequantize_mxfp8(*quantize_mxfp8(a), dtype)
    a = check_floats("a", a).detach()
    return (a.bfloat16() if a.dtype == torch.float32 else a).to(dtype)


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`alpha * a @ B.T + beta * bias` for dequantized `a[..., K]` and unshuffled `b[N, K / 2]`.

    The sum is taken in `a`'s dtype, float32 or float64. With `beta == 0`, `bias` is never read.
    """
    b, b_scale = packed_bytes("b", b), scale_bytes("b_scale", b_scale)
    if b.dim() != 2 or b.shape[1] * 2 != a.shape[-1] or b.device != a.device:
        raise ArgumentError(
            f"b has shape {tuple(b.shape)} on {b.device}; "
            f"pass [N, {a.shape[-1] // 2}] on {a.device}"
        )
    if b_scale.shape[0] != b.shape[0]:
        raise ArgumentError(f"b_scale has {b_scale.shape[0]} rows; pass {b.shape[0]}, unshuffled")
    rows = max(1, _CHUNK_BYTES // max(1, b.shape[1]))
    chunks = zip(torch.split(b, rows), torch.split(b_scale, rows), strict=True)
    with torch.autocast(a.device.type, enabled=False):
        result = torch.cat([a @ dequantize(*chunk, a.dtype).T for chunk in chunks], -1)
    result *= alpha
    if bias is not None and beta != 0:
        result.add_(bias.detach(), alpha=beta)
    return result.to(dtype)


def gated(gate: torch.Tensor, up: torch.Tensor, gating: Gating) -> torch.Tensor:
    """An expert's activation, in the dtype of its inputs."""
    name, first, second, limit = gating
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if name == "gelu_tanh":
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    if name == "swiglu_oai":
        return gate * torch.sigmoid(first * gate) * (up + second)
    if name == "situ":
        bounded_gate, bounded_up = first * (gate / first).tanh(), second * (up / second).tanh()
        return bounded_gate * torch.sigmoid(gate) * bounded_up
    return torch.nn.functional.silu(gate) * up


def rms_norm(x: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
    """In float32."""
    x = x.float()
    # torch orders a sum by the shape; in float64 the order is lost in the rounding.
    mean_square = x.square().mean(-1, keepdim=True, dtype=torch.float64).float()
    return x * (mean_square + eps).rsqrt() * gain


def gemm(
    a: torch.Tensor,
    a_scale: torch.Tensor,
    b: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    dtype: torch.dtype = torch.bfloat16,
    accumulate: torch.dtype = torch.float32,
) -> torch.Tensor:
    """`matmul` for unshuffled MXFP4 `a[..., K / 2]`, summed in `accumulate` or a wider `dtype`."""
    values = dequantize(packed_bytes("a", a), a_scale, torch.promote_types(accumulate, dtype))
    return matmul(values, b, b_scale, bias, alpha=alpha, beta=beta, dtype=dtype)


def quant_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    precision: Precision = "w4a4",
    rounding: Rounding = "even",
    dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`activations(a) @ B.T + bias` for float `a[..., K]` and unshuffled `b[N, K / 2]`."""
    values = activations(a, precision, rounding, torch.promote_types(torch.float32, dtype))
    return matmul(values, b, b_scale, bias, beta=1.0, dtype=dtype)
