"""Producers: a norm or an activation, in one launch that writes A as the next GEMM reads it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal

from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Device
from f4gemm.plan.launches import Buffer
from f4gemm.plan.problems import Format, InputLayout, Operand
from f4gemm.quant.constants import Precision

ProducerOp = Literal["rms_norm", "silu_mul"]


@dataclass(frozen=True, slots=True)
class ProducerProblem:
    """One of these for each M in `batch`. Strides are multiples of 16, and K of 32.

        rms_norm   s = x, or the new value of `residual += x`, which has x's format
                   y = s * rsqrt(mean(s * s) + eps) * (weight + weight_offset)
        silu_mul   y = silu(min(x[:, :K], limit)) * clamp(x[:, K:], -limit, limit)

    y is computed in float32 and rounded to x's format. With no `layout`, `out` is y, dense.
    Otherwise `out` and `out_scale` hold y quantized as a GEMM at `precision` would quantize it.
    """

    op: ProducerOp
    x: Operand
    weight: Operand | None
    residual: Operand | None
    batch: range
    precision: Precision  # "w4a16" if there is no layout
    layout: InputLayout | None
    eps: float
    weight_offset: float
    limit: float  # infinity for none

    @property
    def m(self) -> int:
        """The largest."""
        return self.batch[-1]

    @property
    def k(self) -> int:
        return self.x.columns // 2 if self.op == "silu_mul" else self.x.columns

    def for_batch(self, batch: range) -> "ProducerProblem":
        residual = self.residual and self.residual._replace(rows=batch[-1])
        return replace(self, x=self.x._replace(rows=batch[-1]), residual=residual, batch=batch)

    def buffers(self) -> dict[str, Buffer]:
        buffers = {"x": self.x.buffer(per_token=True)}
        if self.weight:
            buffers["weight"] = self.weight.buffer(per_token=False)
        if self.residual:
            buffers["residual"] = self.residual.buffer(per_token=True, writable=True)
        if self.layout:
            return buffers | self.layout.buffers("out", writable=True)
        out = Operand.dense(self.x.format, self.m, self.k)
        return buffers | {"out": out.buffer(per_token=True, writable=True)}


class Producers(ABC):
    """One GPU's producer kernels. What they do not take is computed in plain torch."""

    @abstractmethod
    def takes(self, op: ProducerOp, x: Format, weight: Format | None, k: int) -> bool:
        """For any M, precision and strides."""

    @abstractmethod
    def layout(self, precision: Precision, k: int) -> InputLayout | None:
        """What the GPU's GEMMs read directly, whatever their weight. None if that is floats."""

    @abstractmethod
    def plan(self, plan: PlanBuilder, problem: ProducerProblem, device: Device) -> str:
        """Add the launch. Returns the kernel's name."""
