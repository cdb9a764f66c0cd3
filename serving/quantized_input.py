"""`rms_norm_quantize` and `silu_mul_quantize`, and the `QuantizedInput` that they return."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import register_dataclass

from f4gemm._errors import ArgumentError
from f4gemm.launcher import ops, producers, validate
from f4gemm.launcher.options import Options
from f4gemm.launcher.producers import ProducerOptions
from f4gemm.launcher.reference import decode
from f4gemm.launcher.tracing import is_traced
from f4gemm.quant import reference
from f4gemm.quant.checks import check_result_dtype
from f4gemm.quant.constants import BLOCK, Precision


@dataclass(eq=False, repr=False)
class QuantizedInput:
    """Activations `[..., K]` at one precision, in the form that their device's GEMMs read.

    `linear` and `Linear` take one in place of a tensor, with any weight of that K.
    """

    __module__ = "f4gemm"

    _values: Tensor  # floats if there are no scales: then the GEMM quantizes them itself
    _scales: Tensor | None
    _arch: str  # the GPU whose InputLayout the two tensors have
    _k: int
    dtype: torch.dtype  # of the tensor that it was made from, and of a GEMM's result
    precision: Precision

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._values.shape[:-1], self._k))

    @property
    def device(self) -> torch.device:
        return self._values.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values that a GEMM multiplies, as a float tensor of this shape."""
        check_result_dtype(dtype)
        if self._scales is not None:
            layout = validate.input_layout(self._arch, self.precision, self._k)
            return decode(layout, self._values, self._scales, self._k).to(dtype).view(self.shape)
        blocks = pad(self._values, (0, -self._k % BLOCK))
        return reference.activations(blocks, self.precision, dtype=dtype)[..., : self._k]

    def __repr__(self) -> str:
        facts = f"precision={self.precision!r}, dtype={self.dtype}, device='{self.device}'"
        return f"QuantizedInput(shape={list(self.shape)}, {facts})"


register_dataclass(QuantizedInput, serialized_type_name="f4gemm.QuantizedInput")  # for torch.export


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    precision: Precision = "w4a4",
) -> QuantizedInput:
    """The RMS norm of `x[..., K]` times `weight + weight_offset`, ready for a GEMM at `precision`.

    With `residual`, `x` is first added to it in place, and the sum is normalized. The norm is
    computed in float32 and rounded to the dtype of `x` before it is quantized.
    """
    return _produce(x, weight, residual, ProducerOptions("rms_norm", precision, eps, weight_offset))


def silu_mul_quantize(
    gate_up: Tensor, *, limit: float | None = None, precision: Precision = "w4a4"
) -> QuantizedInput:
    """`silu(gate) * up` for the two halves of `gate_up[..., 2 * K]`, ready for a GEMM.

    With `limit`, gate is first clamped from above and up on both sides. The product is computed in
    float32 and rounded to the dtype of `gate_up` before it is quantized.
    """
    return _produce(gate_up, None, None, ProducerOptions("silu_mul", precision, 0.0, 0.0, limit))


_PREPARED_FOR = Options._fields.index("prepared_for")


def gemm_operands(a: QuantizedInput, options: Options) -> tuple[Tensor, Tensor | None, Options]:
    """A GEMM's `a`, `a_scale` and options."""
    if a.precision != options.precision:
        raise ArgumentError(
            f"the input was quantized for {a.precision!r}, but the GEMM's precision is "
            f"{options.precision!r}; pass the same precision to both"
        )
    if options.rounding != "even":
        raise ArgumentError(
            f"rounding is {options.rounding!r}, but a QuantizedInput is already rounded by 'even'"
        )
    if a._scales is None:
        return a._values, None, options
    fields: list[Any] = [*options]  # older Dynamo cannot slice a NamedTuple
    fields[_PREPARED_FOR] = a._arch
    return a._values, a._scales, Options(*fields)


def _produce(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, options: ProducerOptions
) -> QuantizedInput:
    op, precision, eps, weight_offset, limit, _ = options
    if not is_traced():
        values, scales, arch = producers.produce(x, weight, residual, options)
    else:
        # Inductor would print infinity as a name that its generated code does not define.
        numbers = eps, weight_offset, None if limit == math.inf else limit
        arch = producers.arch_of(x.device)
        if residual is None:
            values, scales = torch.ops.f4gemm.produce(x, weight, op, precision, *numbers, arch)
        else:
            operator = torch.ops.f4gemm.add_and_produce
            values, scales = operator(x, weight, residual, op, precision, *numbers, arch)
        if values.is_floating_point():
            scales, arch = None, ""
    return QuantizedInput(values, scales, arch, producers.width_of(x, op), x.dtype, precision)


def _real(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, *fields: Any
) -> tuple[Tensor, Tensor]:
    values, scales, _ = producers.produce(x, weight, residual, ProducerOptions(*fields))
    return values, x.new_empty(0, dtype=torch.uint8) if scales is None else scales


def _fake(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, *fields: Any
) -> tuple[Tensor, Tensor]:
    options, leading, uint8 = ProducerOptions(*fields), x.shape[:-1], torch.uint8
    producers.check(x, weight, None, options)
    _, layout = producers.kernels_for(fields[-1], x, weight, options)
    if layout is None:
        floats = x.new_empty((*leading, producers.width_of(x, options.op)))
        return floats, x.new_empty(0, dtype=uint8)
    values = x.new_empty((*leading, layout.row_bytes), dtype=uint8)
    return values, x.new_empty(layout.scale_shape(math.prod(leading)), dtype=uint8)


# The fields of ProducerOptions, in order.
_OPTIONS = "str op, str precision, float eps, float weight_offset, float? limit, str arch"
ops.register(
    f"produce(Tensor x, Tensor? weight, {_OPTIONS}) -> (Tensor, Tensor)",
    lambda x, weight, *fields: _real(x, weight, None, *fields),
    lambda x, weight, *fields: _fake(x, weight, None, *fields),
)
ops.register(
    f"add_and_produce(Tensor x, Tensor weight, Tensor(a!) residual, {_OPTIONS})"
    " -> (Tensor, Tensor)",
    _real,
    _fake,
)
