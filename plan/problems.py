"""A validated call, reduced to what decides its launches. One problem type for each operation."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

from f4gemm.plan.config import DenseOp
from f4gemm.plan.launches import Buffer
from f4gemm.quant.constants import (
    BLOCK,
    SCALE_TILE_ROWS,
    WEIGHT_TILE_ROWS,
    Precision,
    Rounding,
    round_up,
    shuffled_scale_shape,
)

Format = Literal["bf16", "fp16", "fp32", "fp4", "fp8", "staged4", "staged8", "e8m0", "i32", "i64"]

BITS: dict[Format, int] = {"bf16": 16, "fp16": 16, "fp32": 32, "fp4": 4, "e8m0": 8}
BITS |= {"fp8": 8, "staged4": 8, "staged8": 8, "i32": 32, "i64": 64}

ALIGNMENT = 16

# The largest sizes that any call takes. A kernel may have lower limits of its own.
MAX_M = 1 << 24
MAX_N = 1 << 22
MAX_K = 1 << 20


class Operand(NamedTuple):
    """A matrix in memory. Its first byte is aligned to 16, and its inner stride is 1.

    A shuffled one is dense, and holds whole tiles of rows.
    """

    format: Format
    rows: int
    columns: int
    stride: int  # bytes between rows; 0 repeats one row
    shuffled: bool = False
    zero_padded: bool = False  # otherwise the content of padding is unknown
    uneven: bool = False  # scales that lie far apart, which slow some kernels down

    @staticmethod
    def dense(format: Format, rows: int, columns: int, shuffled: bool = False) -> "Operand":
        held = shuffled_scale_shape(rows, columns)[1] if shuffled and format == "e8m0" else columns
        return Operand(format, rows, columns, held * BITS[format] // 8, shuffled)

    @property
    def row_bytes(self) -> int:
        return self.columns * BITS[self.format] // 8

    @property
    def nbytes(self) -> int:
        """From its first byte to its last."""
        return self.buffer(per_token=True).size(self.rows)

    def buffer(self, *, per_token: bool, writable: bool = False) -> Buffer:
        """With `per_token` it has as many rows as a call's M."""
        stride, row_bytes = self.stride, self.stride if self.shuffled else self.row_bytes
        tile = WEIGHT_TILE_ROWS if self.format == "fp4" else SCALE_TILE_ROWS
        rows, multiple = None if per_token else self.rows, tile if self.shuffled else 1
        return Buffer(lambda m: (round_up(rows or m, multiple) - 1) * stride + row_bytes, writable)


class InputLayout(NamedTuple):
    """An A that a producer has prepared for one GPU: two dense byte matrices, values and scales.

    Only their sizes are fixed here. What they hold, and in which order, is up to that GPU.
    """

    format: Format  # names its decoder in `quant/prepared.py`
    row_bytes: int  # of the values, which have M rows
    scale_row_bytes: int
    scale_row_multiple: int  # to which M is padded for the scales

    def scale_shape(self, m: int) -> tuple[int, int]:
        return round_up(m, self.scale_row_multiple), self.scale_row_bytes

    def buffers(self, name: str, writable: bool = False) -> dict[str, Buffer]:
        return {
            name: Buffer(lambda m: m * self.row_bytes, writable),
            f"{name}_scale": Buffer(lambda m: math.prod(self.scale_shape(m)), writable),
        }


class Epilogue(NamedTuple):
    """`alpha * sums + beta * bias`."""

    alpha: float = 1.0
    beta: float = 0.0
    bias: Operand | None = None


@dataclass(frozen=True, slots=True)
class GemmProblem:
    """`out = epilogue(A @ B.T)` for each M in `batch`. M, N >= 1, and K is a multiple of 32.

    Float A has no `a_scale`, and is quantized as `precision` says. The strides of A, B and the bias
    are multiples of 16; those of `out` and of unshuffled scales need not be. Both scales have the
    same layout. Operands have the rows of the largest M.
    """

    experts: ClassVar[int] = 0
    top_k: ClassVar[int] = 0

    a: Operand
    a_scale: Operand | None
    b: Operand
    b_scale: Operand
    out: Operand
    batch: range
    precision: Precision = "w4a4"
    rounding: Rounding = "even"
    epilogue: Epilogue = Epilogue()  # noqa: RUF009
    batch_invariant: bool = False  # a row's bits must not depend on M
    aiter_only: bool = False  # where aiter has kernels, ours run only when named
    prepared: InputLayout | None = None  # a producer wrote `a` and `a_scale`, at `precision`

    @staticmethod
    def dense(op: DenseOp, m: int, n: int, k: int, precision: Precision = "w4a4") -> "GemmProblem":
        """The call that a table row stands for: contiguous, shuffled, bf16, with no bias."""
        packed = op == "gemm"
        return GemmProblem(
            a=Operand.dense("fp4" if packed else "bf16", m, k),
            a_scale=Operand.dense("e8m0", m, k // BLOCK, shuffled=True) if packed else None,
            b=Operand.dense("fp4", n, k, shuffled=True),
            b_scale=Operand.dense("e8m0", n, k // BLOCK, shuffled=True),
            out=Operand.dense("bf16", m, n),
            batch=range(m, m + 1),
            precision=precision,
        )

    @property
    def op(self) -> DenseOp:
        return "quant_gemm" if self.a_scale is None else "gemm"

    @property
    def m(self) -> int:
        """The largest."""
        return self.a.rows

    @property
    def n(self) -> int:
        return self.b.rows

    @property
    def k(self) -> int:
        return self.b.columns

    def for_batch(self, batch: range) -> "GemmProblem":
        m, bias = batch[-1], self.epilogue.bias
        return replace(
            self,
            a=self.a._replace(rows=m),
            a_scale=self.a_scale and self.a_scale._replace(rows=m),
            out=self.out._replace(rows=m),
            epilogue=self.epilogue._replace(bias=bias and bias._replace(rows=m)),
            batch=batch,
        )

    def operands(self) -> dict[str, Operand]:
        """By the names that a Plan's pointers use."""
        named = {"a": self.a, "a_scale": self.a_scale, "b": self.b, "b_scale": self.b_scale}
        named |= {"bias": self.epilogue.bias, "out": self.out}
        return {name: operand for name, operand in named.items() if operand}

    def buffers(self) -> dict[str, Buffer]:
        buffers = {
            name: operand.buffer(per_token=name not in ("b", "b_scale"), writable=name == "out")
            for name, operand in self.operands().items()
        }
        return buffers | self.prepared.buffers("a") if self.prepared else buffers


@dataclass(frozen=True, slots=True)
class QuantizeProblem:
    """Float `a` to dense `out[M, K / 2]` and `out_scale`, padding included, for each M."""

    a: Operand
    batch: range
    shuffle: bool
    rounding: Rounding

    def for_batch(self, batch: range) -> "QuantizeProblem":
        return replace(self, a=self.a._replace(rows=batch[-1]), batch=batch)

    def scale_shape(self, m: int) -> tuple[int, int]:
        plain = m, self.a.columns // BLOCK
        return shuffled_scale_shape(*plain) if self.shuffle else plain

    def buffers(self) -> dict[str, Buffer]:
        _, scale_columns = self.scale_shape(1)
        return {
            "a": self.a.buffer(per_token=True),
            "out": Buffer(lambda m: m * self.a.columns // 2, writable=True),
            "out_scale": Buffer(lambda m: self.scale_shape(m)[0] * scale_columns, writable=True),
        }
