"""A validated call, reduced to the numbers that decide its launches.

Strides are in bytes between rows. Inner strides are 1, and every pointer and row stride of a float
or fp4 input is a multiple of 16 bytes: validation copies what is not.
"""

from dataclasses import dataclass
from typing import Literal

from f4gemm.plan.config import Op
from f4gemm.plan.launches import Buffer
from f4gemm.quant.constants import BLOCK, round_up, shuffled_scale_shape
from f4gemm.quant.constants import Rounding as Rounding

Float = Literal["bf16", "fp16", "fp32"]

FLOAT_BYTES: dict[Float, int] = {"bf16": 2, "fp16": 2, "fp32": 4}

ALIGNMENT = 16

# The largest sizes that any call takes. A kernel may have lower limits of its own.
MAX_M = 1 << 24
MAX_N = 1 << 22
MAX_K = 1 << 20


@dataclass(frozen=True, slots=True)
class Problem:
    """`out[m, n] = alpha * A @ B.T + beta * bias`, with m, n >= 1 and k a multiple of 32.

    Shuffled B holds pad16(n) rows; shuffled scales hold at least pad32(rows) rows; both are dense.
    The content of padding is unknown. Every pointer is aligned to 16 bytes, but the rows of `out`
    only if `out_aligned`, and the rows of unshuffled scales not at all.
    """

    op: Op
    m: int
    n: int
    k: int
    a_dtype: Float | Literal["fp4"]
    a_stride: int
    a_scale_stride: int  # 0 for quant_gemm
    b_stride: int
    b_scale_stride: int
    out_stride: int
    out_dtype: Float = "bf16"
    out_aligned: bool = True  # the row stride is a multiple of 16 bytes
    b_shuffled: bool = True
    scales_shuffled: bool = True
    rounding: Rounding = "even"
    alpha: float = 1.0
    beta: float = 0.0
    bias_dtype: Float | None = None  # None: no bias is read
    bias_stride: int = 0  # 0: one row for all
    batch_invariant: bool = False  # a row's bits must not depend on m
    aiter_only: bool = False  # gfx950: none of our own GEMM kernels may be chosen
    zero_padded: bool = False  # the padding of B's shuffled scales is known to be 0x00

    @staticmethod
    def dense(op: Op, m: int, n: int, k: int) -> "Problem":
        """The call that a table row stands for: contiguous, shuffled, bf16, with no bias."""
        scale_stride = shuffled_scale_shape(n, k // BLOCK)[1]
        packed = op == "gemm"
        return Problem(
            op=op,
            m=m,
            n=n,
            k=k,
            a_dtype="fp4" if packed else "bf16",
            a_stride=k // 2 if packed else k * 2,
            a_scale_stride=scale_stride if packed else 0,
            b_stride=k // 2,
            b_scale_stride=scale_stride,
            out_stride=n * 2,
            out_aligned=n % 8 == 0,
        )

    def extents(self) -> dict[Buffer, int]:
        """The bytes of each buffer, first to last, that validation vouches for."""
        m, n, k = self.m, self.n, self.k
        a_row = k // 2 if self.a_dtype == "fp4" else k * FLOAT_BYTES[self.a_dtype]
        b_rows = round_up(n, 16) if self.b_shuffled else n
        extents: dict[Buffer, int] = {
            "a": (m - 1) * self.a_stride + a_row,
            "b": (b_rows - 1) * self.b_stride + k // 2,
            "b_scale": self._scale_extent(n, self.b_scale_stride),
            "out": (m - 1) * self.out_stride + n * FLOAT_BYTES[self.out_dtype],
        }
        if self.a_dtype == "fp4":
            extents["a_scale"] = self._scale_extent(m, self.a_scale_stride)
        if self.bias_dtype is not None:
            extents["bias"] = (m - 1) * self.bias_stride + n * FLOAT_BYTES[self.bias_dtype]
        return extents

    def _scale_extent(self, rows: int, stride: int) -> int:
        if self.scales_shuffled:
            return round_up(rows, 32) * stride
        return (rows - 1) * stride + self.k // BLOCK


@dataclass(frozen=True, slots=True)
class QuantizeProblem:
    """Float `a[m, k]` to dense `out[m, k / 2]` and `out_scale`, padding included."""

    m: int
    k: int
    a_dtype: Float
    a_stride: int
    shuffle: bool
    rounding: Rounding

    @property
    def scale_shape(self) -> tuple[int, int]:
        plain = self.m, self.k // BLOCK
        return shuffled_scale_shape(*plain) if self.shuffle else plain

    def extents(self) -> dict[Buffer, int]:
        """The bytes of each buffer, first to last, that validation vouches for."""
        rows, columns = self.scale_shape
        return {
            "a": (self.m - 1) * self.a_stride + self.k * FLOAT_BYTES[self.a_dtype],
            "out": self.m * self.k // 2,
            "out_scale": rows * columns,
        }
