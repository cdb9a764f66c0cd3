"""The calls as torch operators, which is how `torch.compile` and `torch.export` see them.

`gemm` and `quantize` here stand in for those of `calls` while a graph is traced. An operator is
opaque, so the kernel is still chosen when it runs and no graph is specialised on M.
"""

import math
from typing import Any

import torch
from torch import Tensor

from f4gemm.launcher import calls
from f4gemm.launcher.options import Options
from f4gemm.launcher.tracing import warn_of_gradient
from f4gemm.quant.constants import BLOCK, Rounding, shuffled_scale_shape

_OPERANDS = "Tensor a, Tensor? a_scale, Tensor b, Tensor b_scale, Tensor? bias"
# The fields of Options, in order, without the names that only error messages use.
_OPTIONS = (
    'str rounding="even", str? kernel=None, SymInt? splits=None, ScalarType? out_dtype=None, '
    "SymInt? n=None, bool b_shuffled=True, bool scales_shuffled=True, float alpha=1.0, "
    "float beta=1.0, bool batch_invariant=False, bool zero_padded=False, "
    'str precision="w4a4", str? prepared_for=None, bool uneven=False'
)
_BEFORE_NAMES = Options._fields.index("names")
_NAMES = Options().names


def gemm(
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    options: Options,
) -> Tensor:
    *before, _names, precision, prepared_for, uneven = options  # older Dynamo cannot slice it
    fields = *before, precision, prepared_for, uneven
    if out is None:
        result: Tensor = torch.ops.f4gemm.gemm(a, a_scale, b, b_scale, bias, *fields)
        return result
    torch.ops.f4gemm.gemm_into(a, a_scale, b, b_scale, bias, out, *fields)
    return out


def quantize(x: Tensor, shuffle: bool, rounding: Rounding) -> tuple[Tensor, Tensor]:
    packed, scales = torch.ops.f4gemm.quantize(x, shuffle, rounding)
    return packed, scales


def _options(fields: tuple[Any, ...]) -> Options:
    """torch leaves out the last arguments if they have their defaults."""
    if len(fields) <= _BEFORE_NAMES:
        return Options(*fields)
    with_names: tuple[Any, ...] = *fields[:_BEFORE_NAMES], _NAMES, *fields[_BEFORE_NAMES:]
    return Options(*with_names)


def _gemm(
    a: Tensor, a_scale: Tensor | None, b: Tensor, b_scale: Tensor, bias: Tensor | None, *fields: Any
) -> Tensor:
    return calls.gemm(a, a_scale, b, b_scale, bias, None, _options(fields))


def _gemm_fake(
    a: Tensor, a_scale: Tensor | None, b: Tensor, b_scale: Tensor, bias: Tensor | None, *fields: Any
) -> Tensor:
    options = _options(fields)
    n = b.shape[0] if options.n is None else options.n
    return a.new_empty((*a.shape[:-1], n), dtype=options.out_dtype or torch.bfloat16)


def _gemm_into(
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out: Tensor,
    *fields: Any,
) -> None:
    calls.gemm(a, a_scale, b, b_scale, bias, out, _options(fields))


def _quantize_fake(x: Tensor, shuffle: bool, rounding: Rounding) -> tuple[Tensor, Tensor]:
    *leading, k = x.shape
    scale_shape = (*leading, k // BLOCK)
    if shuffle:
        scale_shape = shuffled_scale_shape(math.prod(leading), k // BLOCK)
    packed = x.new_empty((*leading, k // 2), dtype=torch.uint8)
    return packed, x.new_empty(scale_shape, dtype=torch.uint8)


# torch.library.custom_op would add about 10 µs to every call.
_library = torch.library.Library("f4gemm", "DEF")  # type: ignore[no-untyped-call]


def register(schema: str, real: Any, fake: Any) -> None:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    _library.impl(name, real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    # As in eager mode, results carry no gradient.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # type: ignore[no-untyped-call]

    def traced(*arguments: Any) -> Any:
        # Compiled code runs with gradients off, so only tracing can tell.
        if any(isinstance(each, Tensor) and each.requires_grad for each in arguments):
            warn_of_gradient()
        return fake(*arguments)

    torch.library.register_fake(f"f4gemm::{name}", traced, lib=_library)


register(f"gemm({_OPERANDS}, {_OPTIONS}) -> Tensor", _gemm, _gemm_fake)
register(f"gemm_into({_OPERANDS}, Tensor(a!) out, {_OPTIONS}) -> ()", _gemm_into, lambda *_: None)
register(
    "quantize(Tensor x, bool shuffle, str rounding) -> (Tensor, Tensor)",
    calls.quantize,
    _quantize_fake,
)
