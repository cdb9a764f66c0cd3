"""`linear`, and how layers call the GEMM on a packed weight, eagerly and in a compiled graph."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from f4gemm._errors import ArgumentError
from f4gemm.launcher import calls, ops
from f4gemm.launcher.options import Options
from f4gemm.launcher.tracing import is_traced
from f4gemm.launcher.validate import check_kernel_name
from f4gemm.quant.checks import FLOAT_DTYPES, check_rounding, check_tensor
from f4gemm.quant.constants import BLOCK, Precision, Rounding, check_precision
from f4gemm.serving.quantized_input import QuantizedInput, gemm_operands
from f4gemm.serving.weights import PackedWeight


def linear(
    a: Tensor | QuantizedInput,
    w: PackedWeight,
    bias: Tensor | None = None,
    *,
    precision: Precision = "w4a4",
    out: Tensor | None = None,
    rounding: Rounding = "even",
    kernel: str | None = None,
) -> Tensor:
    """`a @ W.T + bias` for float `a[..., K]` and a packed `w[N, K]`, in `a`'s dtype or into `out`.

    `"w4a4"` quantizes `a` to MXFP4, with `rounding` as the rule for its scales. `"w4a8"` quantizes
    it to MXFP8, and `"w4a16"` uses it as it is; these two take no other `rounding`. A
    `QuantizedInput` must have been made for the same `precision`.
    """
    try:
        n, k = w._shape
        dtype = a.dtype if out is None else None
        make_options = _options if is_dynamo_compiling() else _cached
        options = make_options(dtype, n, rounding, False, precision, w._uneven, kernel)
        fits = a.shape[-1] == k
    except (AttributeError, IndexError, TypeError, ValueError):
        _options(None, 0, rounding, False, precision, False, kernel)  # raises if one is at fault
        fits = False
    if not fits:
        raise mismatch("a", a, w)
    return multiply(a, w._values, w._scales, bias, options, -k % BLOCK, out)


def multiply(
    a: Tensor | QuantizedInput,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    options: Options,
    padding: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """By a packed weight's two tensors, which a layer holds where torch can move them."""
    a_scale = None
    if isinstance(a, QuantizedInput):
        a, a_scale, options = gemm_operands(a, options)
    if padding:
        a = torch.nn.functional.pad(check_tensor("a", a, FLOAT_DTYPES), (0, padding))
    return (_record if is_traced() else calls.gemm)(a, a_scale, weight, scale, bias, out, options)


def options_by_dtype(
    n: int, rounding: Rounding, batch_invariant: bool, precision: Precision, uneven: bool = False
) -> dict[torch.dtype, Options]:
    """A layer's options for each dtype of its input, which is also that of its output."""
    settings = n, rounding, batch_invariant, precision, uneven
    return {each: _options(each, *settings) for each in FLOAT_DTYPES}


def mismatch(name: str, a: object, w: object) -> ArgumentError:
    """Why `a` cannot be multiplied by `w`."""
    if not isinstance(w, PackedWeight):
        return ArgumentError(
            f"w is a {type(w).__name__}; make a PackedWeight with pack or its from_quantized"
        )
    if len(w.shape) != 2:
        return ArgumentError(f"w is a stack of {w.shape[0]} experts' weights; linear takes one")
    shape = (a if isinstance(a, QuantizedInput) else check_tensor(name, a, FLOAT_DTYPES)).shape
    return ArgumentError(f"{name} has shape {list(shape)}; this weight takes [..., {w.shape[1]}]")


def check_settings(precision: Precision, rounding: Rounding, batch_invariant: bool) -> None:
    check_rounding(rounding)
    check_precision(precision)
    if rounding != "even" and precision != "w4a4":
        raise ArgumentError(
            f"rounding is {rounding!r}, a rule for MXFP4 activations, but precision {precision!r} "
            "has none; leave rounding at 'even'"
        )
    if not isinstance(batch_invariant, bool):
        raise ArgumentError(f"batch_invariant is {batch_invariant!r}; pass True or False")


def _options(
    dtype: torch.dtype | None,
    n: int,
    rounding: Rounding,
    batch_invariant: bool,
    precision: Precision = "w4a4",
    uneven: bool = False,
    kernel: str | None = None,
) -> Options:
    check_settings(precision, rounding, batch_invariant)
    check_kernel_name(kernel)
    return Options(
        rounding,
        kernel,
        out_dtype=dtype if dtype in FLOAT_DTYPES else None,  # so that the error names the input
        n=n,
        batch_invariant=batch_invariant,
        zero_padded=True,
        names=("a", "a", "the weight", "the weight's scale"),
        precision=precision,
        uneven=uneven,
    )


_cached = lru_cache(maxsize=1024)(_options)


def _record(
    a: Tensor,
    a_scale: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    options: Options,
) -> Tensor:
    if out is not None or a_scale is not None or options.kernel is not None:
        return ops.gemm(a, a_scale, weight, scale, bias, out, options)
    settings = options.n, options.rounding, options.batch_invariant, options.precision
    result: Tensor = torch.ops.f4gemm.linear(a, weight, scale, bias, *settings, options.uneven)
    return result


# f4gemm::gemm could do this, but each of its further arguments costs 0.5 µs a call.
ops.register(
    "linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, SymInt n, str rounding, "
    'bool batch_invariant, str precision="w4a4", bool uneven=False) -> Tensor',
    lambda x, weight, scale, bias, *settings: calls.gemm(
        x, None, weight, scale, bias, None, _cached(x.dtype, *settings)
    ),
    lambda x, weight, scale, bias, n, *_: x.new_empty((*x.shape[:-1], n)),
)
