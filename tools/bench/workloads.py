"""What a benchmark's row computes: its tensors, f4gemm's call on them, and the right result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from f4gemm.launcher.experts import calls
from f4gemm.launcher.select import Planned
from f4gemm.quant.constants import Precision
from f4gemm.quant.evenness import is_uneven
from f4gemm.quant.format import dequantize
from f4gemm.tools import timing
from f4gemm.tools.bench import host
from f4gemm.tools.bench.shapes import Shape
from f4gemm.tools.expert_operands import LAYER_TOLERANCE, Layer, Rotation
from f4gemm.tools.operands import Inputs, relative_error

_LONG_CALL_FLOPS = 1e11  # calls this large fill a graph with fewer of them
_LONG_CALL_BYTES = 1 << 27
_FEW_CALLS = 8
_SMALL_OUTPUT = 4096  # the error of fewer values than this scatters, up to bf16's 2^-8
_CHECKED_TOKENS = 8


class Workload(ABC):
    """Each of `turns` turns reads other weights than the turns around it."""

    shape: Shape
    a: Tensor
    turns: int
    min_calls: int

    @abstractmethod
    def public_call(self, precision: Precision, turn: int) -> Callable[[], Tensor]: ...

    @abstractmethod
    def preview(self, precision: Precision) -> Planned[Any] | None:
        """What `public_call` launches."""

    @abstractmethod
    def buffers(self, turn: int) -> dict[str, Tensor]:
        """A Plan's inputs, by name."""

    @abstractmethod
    def error(self, result: Tensor, precision: Precision, turn: int) -> float:
        """Relative, against float64."""

    @abstractmethod
    def tolerance(self, precision: Precision) -> float: ...

    @abstractmethod
    def weights_read(self) -> timing.Weights:
        """Copies of as many bytes as a call must read."""

    def host_calls(self, precision: Precision) -> dict[str, host.Call]:
        return {"f4gemm": self.public_call(precision, 0)}


class Gemm(Workload):
    def __init__(self, inputs: Inputs, cold_bytes: int) -> None:
        (m, k), n = inputs.a.shape, len(inputs.b)
        self.shape, self.inputs = (m, n, k), inputs
        self._weights = timing.cold_weights(self.inputs, cold_bytes)
        self._uneven = is_uneven(inputs.b_scale)  # as `pack` finds
        self._exact = cache(self.inputs.product)
        self.a, self.turns = self.inputs.a, len(self._weights)
        self.min_calls = _FEW_CALLS if 2 * m * n * k > _LONG_CALL_FLOPS else timing.MIN_CALLS

    def public_call(self, precision: Precision, turn: int) -> Callable[[], Tensor]:
        return host.public_call(self.a, *self._weights[turn], precision, self._uneven)

    def preview(self, precision: Precision) -> Planned[Any] | None:
        return host.public_plan(self.a, *self._weights[0], precision, self._uneven)

    def buffers(self, turn: int) -> dict[str, Tensor]:
        return dict(zip(("a", "b", "b_scale"), (self.a, *self._weights[turn]), strict=True))

    def error(self, result: Tensor, precision: Precision, turn: int) -> float:
        exact = self._exact(precision)
        return _error_by_row(result[:, : exact.shape[1]], exact)

    def tolerance(self, precision: Precision) -> float:
        """Rounding the output to bf16 alone costs 1.7e-3."""
        return 2e-3 if self.shape[0] * self.shape[1] >= _SMALL_OUTPUT else 2**-8

    def weights_read(self) -> timing.Weights:
        return self._weights

    def host_calls(self, precision: Precision) -> dict[str, host.Call]:
        weight = dequantize(self.inputs.b, self.inputs.b_scale, torch.bfloat16)
        bf16 = partial(torch.nn.functional.linear, self.a, weight)
        return super().host_calls(precision) | {"bf16": bf16}


class Experts(Rotation, Workload):
    def __init__(
        self, shape: Shape, skewed: bool, layer: Layer, copies: Sequence[Sequence[Tensor]]
    ) -> None:
        m, *_, top_k = self.shape = shape
        super().__init__(layer, copies, m, top_k, skewed)
        self._sample = torch.linspace(0, m - 1, min(m, _CHECKED_TOKENS)).long().to(self.a.device)
        self._exact: dict[tuple[Precision, int], Tensor] = {}
        self.min_calls = _FEW_CALLS if self.bytes_read > _LONG_CALL_BYTES else timing.MIN_CALLS

    def public_call(self, precision: Precision, turn: int) -> Callable[[], Tensor]:
        return partial(calls.multiply, *self.arguments(precision, turn))

    def preview(self, precision: Precision) -> Planned[Any] | None:
        return calls.preview(*self.arguments(precision, 0))

    def error(self, result: Tensor, precision: Precision, turn: int) -> float:
        if not result.isfinite().all():
            return math.nan
        if (precision, turn) not in self._exact:
            self._exact[precision, turn] = self.exact(precision, turn, self._sample)
        return _error_by_row(result[self._sample], self._exact[precision, turn])

    def tolerance(self, precision: Precision) -> float:
        return LAYER_TOLERANCE[precision]

    def weights_read(self) -> timing.Weights:
        codes = self.bytes_read // 17 * 16
        pool = self.a.new_empty((self.turns, self.bytes_read), dtype=torch.uint8)
        return [(row[:codes], row[codes:]) for row in pool]


def _error_by_row(result: Tensor, exact: Tensor) -> float:
    """Each row counts alike, so that one of huge values cannot hide the others."""
    norms = exact.norm(dim=1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return relative_error(result / norms, exact / norms)
