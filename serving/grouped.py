"""`grouped_linear`: one GEMM for each expert of a stack, on rows that are already sorted."""

from torch import Tensor
from torch.nn.functional import pad

from f4gemm._errors import ArgumentError
from f4gemm.launcher.experts import ops
from f4gemm.launcher.experts.validate import GroupedTensors, StackOptions
from f4gemm.quant.checks import FLOAT_DTYPES, check_tensor
from f4gemm.quant.constants import BLOCK, Precision, check_precision
from f4gemm.serving.weights import PackedWeight


def grouped_linear(
    a: Tensor,
    w: PackedWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    precision: Precision = "w4a4",
    out: Tensor | None = None,
) -> Tensor:
    """`a[M, K]` times a stack `w[E, N, K]`: group e's rows by `w[e].T`, plus `bias[e]`.

    `offsets` is int32 `[E]` on the device, each group's end row. The host never reads it, so an
    offset is taken as at least the one before it and at most M. Rows past the last group give 0.
    """
    check_precision(precision)
    if not isinstance(w, PackedWeight) or len(w._shape) != 3:
        seen = f"has shape {list(w.shape)}" if isinstance(w, PackedWeight) else "is not packed"
        raise ArgumentError(f"w {seen}; pass a PackedWeight of [E, N, K], from pack")
    _, n, k = w._shape
    if check_tensor("a", a, FLOAT_DTYPES).dim() != 2 or a.shape[1] != k:
        raise ArgumentError(f"a has shape {list(a.shape)}; this weight takes [M, {k}]")
    if k % BLOCK:
        a = pad(a, (0, -k % BLOCK))
    tensors = GroupedTensors(a, offsets, w._values, w._scales, bias, out)
    return ops.grouped(tensors, StackOptions(n, precision, uneven=w._uneven))
