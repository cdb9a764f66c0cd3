"""The problems that multiply by a stack of experts' weights. Routing stays on the device."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

from f4gemm.plan.launches import Buffer
from f4gemm.plan.problems import Operand
from f4gemm.quant.activations import Gating
from f4gemm.quant.constants import BLOCK, WEIGHT_TILE_ROWS, Precision, Rounding

MAX_EXPERTS = 1024
MAX_TOP_K = 16
# A slot is one token's use of one expert. Longer inputs run in chunks, which bounds the scratch.
MAX_SLOTS = 1 << 16


class Stack(NamedTuple):
    """One shuffled weight for each expert. The operands describe the first expert's."""

    experts: int
    values: Operand
    scales: Operand
    values_step: int  # bytes from one expert to the next, so offsets need 64 bits
    scales_step: int
    bias: Operand | None = None  # a row for each expert, with any stride

    @staticmethod
    def dense(experts: int, n: int, k: int) -> "Stack":
        """As a `PackedWeight` holds it."""
        values = Operand.dense("fp4", n, k, shuffled=True)
        scales = Operand.dense("e8m0", n, k // BLOCK, shuffled=True)._replace(zero_padded=True)
        return Stack(experts, values, scales, values.nbytes, scales.nbytes)

    @property
    def n(self) -> int:
        return self.values.rows

    @property
    def k(self) -> int:
        return self.values.columns

    def buffers(self, name: str) -> dict[str, Buffer]:
        def whole(first: Operand, step: int) -> Buffer:
            size = (self.experts - 1) * step + first.nbytes
            return Buffer(lambda _: size)

        return {
            name: whole(self.values, self.values_step),
            f"{name}_scale": whole(self.scales, self.scales_step),
            **({f"{name}_bias": self.bias.buffer(per_token=False)} if self.bias else {}),
        }


@dataclass(frozen=True, slots=True)
class GroupedProblem:
    """`out[rows of group e] = A[rows of group e] @ B[e].T + bias[e]`, for each M in `batch`.

    The buffer "offsets" holds each group's end row, as int32. An offset is taken as at least the
    one before it, at least 0 and at most M. Rows past the last group are written as zeros.
    """

    op: ClassVar[Literal["grouped"]] = "grouped"
    top_k: ClassVar[int] = 1

    a: Operand  # float, with a stride that is a multiple of 16
    b: Stack
    out: Operand
    batch: range
    precision: Precision = "w4a4"
    rounding: Rounding = "even"
    batch_invariant: bool = False

    @staticmethod
    def dense(
        m: int, n: int, k: int, experts: int, precision: Precision = "w4a4"
    ) -> "GroupedProblem":
        """Contiguous, bf16, with no bias."""
        a, out = Operand.dense("bf16", m, k), Operand.dense("bf16", m, n)
        return GroupedProblem(a, Stack.dense(experts, n, k), out, range(m, m + 1), precision)

    @property
    def m(self) -> int:
        """The largest."""
        return self.a.rows

    @property
    def n(self) -> int:
        return self.b.n

    @property
    def k(self) -> int:
        return self.b.k

    @property
    def experts(self) -> int:
        return self.b.experts

    def for_batch(self, batch: range) -> "GroupedProblem":
        a, out = self.a._replace(rows=batch[-1]), self.out._replace(rows=batch[-1])
        return replace(self, a=a, out=out, batch=batch)

    def buffers(self) -> dict[str, Buffer]:
        return {
            "a": self.a.buffer(per_token=True),
            "offsets": Operand.dense("i32", 1, self.experts).buffer(per_token=False),
            **self.b.buffers("b"),
            "out": self.out.buffer(per_token=True, writable=True),
        }


@dataclass(frozen=True, slots=True)
class ExpertsProblem:
    """A whole mixture-of-experts layer, for each number of tokens M in `batch`.

    For each slot whose id names an expert e, in float32:

        hidden = gating(x @ gate_up[e].T + gate_up_bias[e])     rounded to x's format
        share = weight * (hidden @ down[e].T + down_bias[e])    rounded to x's format

    A kernel may round a share before its weight instead, or not at all.
    `x` and `hidden` are quantized as `precision` says. A token's shares are added in float32, in
    a fixed order. It may name an expert twice. With a map, an id below the map's length
    is looked up first. Any other id, before or after the map, adds nothing whatever its weight.
    """

    op: ClassVar[Literal["experts"]] = "experts"

    x: Operand  # float, with a stride that is a multiple of 16
    topk_ids: Operand  # int32 or int64
    topk_weights: Operand  # any float format
    expert_map: Operand | None  # one row of int32
    gate_up: Stack
    down: Stack  # its N is the width of `out`, which is less than x's if that was padded
    out: Operand  # in x's format
    batch: range
    gating: Gating = Gating()  # noqa: RUF009
    # The rows of gate_up alternate between this many of the gate and as many of the up
    # projection: 16, or the intermediate size if all the gate's come first.
    gate_run: int = WEIGHT_TILE_ROWS
    precision: Precision = "w4a4"
    rounding: Rounding = "even"
    batch_invariant: bool = False  # a token's bits must not depend on the other tokens

    @staticmethod
    def dense(
        m: int, n: int, k: int, experts: int, top_k: int, precision: Precision = "w4a4"
    ) -> "ExpertsProblem":
        """Contiguous, bf16, SiLU, with no bias. `n` is the intermediate size, `k` the hidden."""
        return ExpertsProblem(
            x=Operand.dense("bf16", m, k),
            topk_ids=Operand.dense("i32", m, top_k),
            topk_weights=Operand.dense("fp32", m, top_k),
            expert_map=None,
            gate_up=Stack.dense(experts, 2 * n, k),
            down=Stack.dense(experts, k, n),
            out=Operand.dense("bf16", m, k),
            batch=range(m, m + 1),
            precision=precision,
        )

    @property
    def m(self) -> int:
        """The largest."""
        return self.x.rows

    @property
    def n(self) -> int:
        """The intermediate size, a multiple of 32."""
        return self.down.k

    @property
    def k(self) -> int:
        """The hidden size, padded to a multiple of 32."""
        return self.gate_up.k

    @property
    def experts(self) -> int:
        return self.gate_up.experts

    @property
    def top_k(self) -> int:
        return self.topk_ids.columns

    @property
    def max_tokens(self) -> int:
        """Of one Plan. A power of two, so that it ends a range of M and chunks stay aligned."""
        return MAX_SLOTS >> (self.top_k - 1).bit_length()

    def first_chunk(self) -> "ExpertsProblem":
        most = self.max_tokens
        return self if self.m <= most else self.for_batch(range(most, most + 1))

    def for_batch(self, batch: range) -> "ExpertsProblem":
        return replace(
            self,
            x=self.x._replace(rows=batch[-1]),
            topk_ids=self.topk_ids._replace(rows=batch[-1]),
            topk_weights=self.topk_weights._replace(rows=batch[-1]),
            out=self.out._replace(rows=batch[-1]),
            batch=batch,
        )

    def buffers(self) -> dict[str, Buffer]:
        return {
            "x": self.x.buffer(per_token=True),
            "topk_ids": self.topk_ids.buffer(per_token=True),
            "topk_weights": self.topk_weights.buffer(per_token=True),
            **({"expert_map": self.expert_map.buffer(per_token=False)} if self.expert_map else {}),
            **self.gate_up.buffers("gate_up"),
            **self.down.buffers("down"),
            "out": self.out.buffer(per_token=True, writable=True),
        }


StackProblem = ExpertsProblem | GroupedProblem
