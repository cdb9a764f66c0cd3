"""The public calls that launch kernels."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from f4gemm._errors import ArgumentError
from f4gemm._once import warn_once
from f4gemm.launcher import calls, ops
from f4gemm.launcher.options import Options
from f4gemm.launcher.tracing import is_traced
from f4gemm.quant.checks import check_flag
from f4gemm.quant.constants import Rounding

_DEFAULTS = Options()
_AITER_DEFAULTS = Options(
    out_dtype=torch.bfloat16, beta=0.0, names=("A", "A_scale", "B", "B_scale")
)
_ROW_PADDING = 256
_MAX_LOG2_SPLITS = 12  # 256 values a slice at the largest K


def quantize(
    x: Tensor, *, shuffle: bool = False, rounding: Rounding = "even"
) -> tuple[Tensor, Tensor]:
    """Quantize float `x[..., K]` to MXFP4: uint8 `packed[..., K / 2]` and uint8 scales.

    The scales are `[..., K / 32]`, or with `shuffle` a zero-padded matrix in the layout that the
    GEMMs read. `rounding` picks a block's scale: `"even"`, `"up"` or `"floor"`.
    """
    return (ops.quantize if is_traced() else calls.quantize)(x, shuffle, rounding)


def quant_gemm(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    rounding: Rounding = "even",
    kernel: str | None = None,
) -> Tensor:
    """`quantize(a) @ B.T + bias`: float `a[..., K]` and MXFP4 weights to bfloat16 `[..., N]`.

    `b[N, K / 2]` comes from `shuffle_weight` and `b_scale` from `shuffle_scales`. `out` may also
    be float16 or float32, and up to 15 columns narrower than `b` has rows.
    """
    options = _DEFAULTS if kernel is None and rounding == "even" else Options(rounding, kernel)
    return (ops.gemm if is_traced() else calls.gemm)(a, None, b, b_scale, bias, out, options)


def gemm_a4w4(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    alpha: float = 1.0,
    beta: float = 0.0,
    bpreshuffle: bool = True,
) -> Tensor:
    """`alpha * A @ B.T + beta * bias` for packed `A[..., K / 2]`, with aiter's signature.

    Both scales are shuffled, and `B` is if `bpreshuffle`. With `beta == 0`, `bias` is never read.
    """
    options = _AITER_DEFAULTS
    numbers = isinstance(alpha, float) and isinstance(beta, float)  # a tensor's == would wait
    if not numbers or (dtype, alpha, beta, bpreshuffle) != (torch.bfloat16, 1.0, 0.0, True):
        check_flag("bpreshuffle", bpreshuffle)
        options = Options(
            out_dtype=dtype, b_shuffled=bpreshuffle, alpha=alpha, beta=beta, names=options.names
        )
    if A_scale is None:
        raise _missing("A_scale")
    if bias is not None:
        bias = _bias_to_read(bias, beta)
    return (ops.gemm if is_traced() else calls.gemm)(A, A_scale, B, B_scale, bias, None, options)


def gemm_a4w4_asm(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    out: Tensor,
    kernelName: str = "",
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    bpreshuffle: bool = True,
    log2_k_split: int | None = None,
) -> Tensor:
    """`gemm_a4w4` into `out`, with a choice of kernel and of split. Returns `out`.

    As in aiter, `out` may have up to 255 more rows than `A`; they are left as they are.
    """
    if A_scale is None or out is None:
        raise _missing("out" if out is None else "A_scale")
    check_flag("bpreshuffle", bpreshuffle)
    options = Options(
        kernel=kernelName or None,
        splits=None if log2_k_split is None else _splits(log2_k_split),
        b_shuffled=bpreshuffle,
        alpha=alpha,
        beta=beta,
        names=_AITER_DEFAULTS.names,
    )
    if bias is not None:
        bias = _bias_to_read(bias, beta)
    (ops.gemm if is_traced() else calls.gemm)(
        A, A_scale, B, B_scale, _rows_of(A, bias), _rows_of(A, out), options
    )
    return out


def _bias_to_read(bias: Tensor, beta: float) -> Tensor | None:
    if not isinstance(beta, Real) or beta != 0:
        return bias
    if isinstance(bias, Tensor) and math.prod(bias.shape[:-1]) == 1:
        warn_once("bias is ignored because beta is 0; pass beta=1.0 to add it")
    else:
        warn_once(
            "bias is a matrix and beta is 0, so it is neither read nor written. If it is meant as "
            "the output, as gemm_a4w4's fifth argument was in older aiter releases, drop it and "
            "use the returned tensor, or call gemm_a4w4_asm; to add it, pass beta=1.0"
        )
    return None


def _rows_of(a: Tensor, padded: Tensor | None) -> Tensor | None:
    """Without the rows that aiter's callers add to reach a multiple of 32 or 256."""
    matrices = isinstance(a, Tensor) and isinstance(padded, Tensor) and a.dim() == padded.dim() == 2
    if matrices and padded is not None and 0 < padded.shape[0] - a.shape[0] < _ROW_PADDING:
        return padded[: a.shape[0]]
    return padded


def _splits(log2_k_split: int) -> int:
    if not isinstance(log2_k_split, Integral) or not 0 <= log2_k_split <= _MAX_LOG2_SPLITS:
        raise ArgumentError(
            f"log2_k_split is {log2_k_split!r}; pass None or 0 to {_MAX_LOG2_SPLITS}"
        )
    return 1 << int(log2_k_split)


def _missing(name: str) -> ArgumentError:
    return ArgumentError(f"{name} is None; pass a torch.Tensor")
