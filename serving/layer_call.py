"""How a layer calls the GEMM on its shuffled weights, eagerly and in a compiled graph."""

from functools import lru_cache

import torch
from torch import Tensor

from f4gemm._errors import ArgumentError
from f4gemm.launcher import calls, ops
from f4gemm.launcher.options import Options
from f4gemm.launcher.tracing import is_traced
from f4gemm.plan.problems import Rounding
from f4gemm.quant.checks import FLOAT_DTYPES, check_rounding


def options_by_dtype(
    n: int, rounding: Rounding, batch_invariant: bool
) -> dict[torch.dtype, Options]:
    """A layer's options for each dtype of its input, which is also that of its output."""
    check_rounding(rounding)
    if not isinstance(batch_invariant, bool):
        raise ArgumentError(f"batch_invariant is {batch_invariant!r}; pass True or False")
    return {dtype: _options(dtype, n, rounding, batch_invariant) for dtype in FLOAT_DTYPES}


def multiply(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, options: Options
) -> Tensor:
    if not is_traced():
        return calls.gemm(x, None, weight, scale, bias, None, options)
    result: Tensor = torch.ops.f4gemm.linear(
        x, weight, scale, bias, options.n, options.rounding, options.batch_invariant
    )
    return result


@lru_cache(maxsize=1024)
def _options(dtype: torch.dtype, n: int, rounding: Rounding, batch_invariant: bool) -> Options:
    return Options(
        rounding,
        out_dtype=dtype,
        n=n,
        batch_invariant=batch_invariant,
        zero_padded=True,
        names=("x", "x", "the layer's weight", "the layer's weight_scale"),
    )


def _linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    n: int,
    rounding: Rounding,
    batch_invariant: bool,
) -> Tensor:
    return calls.gemm(
        x, None, weight, scale, bias, None, _options(x.dtype, n, rounding, batch_invariant)
    )


# f4gemm::gemm could do this, but each of its nine further arguments costs 0.5 µs a call.
ops.register(
    "linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, SymInt n, str rounding, "
    "bool batch_invariant) -> Tensor",
    _linear,
    lambda x, weight, scale, bias, n, *_: x.new_empty((*x.shape[:-1], n)),
)
