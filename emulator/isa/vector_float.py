"""Lane-wise floating point, rounding to nearest even, with the IEEE mode bit set."""

import operator
from functools import reduce

import numpy as np

from f4gemm.emulator.formats import Array
from f4gemm.emulator.isa import bits
from f4gemm.emulator.isa.step import Builder, Formula, Step
from f4gemm.emulator.isa.vector import lanewise
from f4gemm.emulator.syntax import Statement


def _raw(a: Array) -> Array:
    return a.view(f"u{a.itemsize}")


def _is_signalling(a: Array) -> Array:
    quiet_bit = 1 << (np.finfo(a.dtype).nmant - 1)
    flags: Array = np.isnan(a) & (_raw(a) & quiet_bit == 0)
    return flags


def _extreme(a: Array, b: Array, largest: bool, skips_quiet_nan: bool) -> Array:
    """The larger or smaller value, with -0 below +0."""
    first = ((a > b) if largest else (a < b)) | (a == b) & (np.signbit(a) != largest)
    a_nan, b_nan = np.isnan(a), np.isnan(b)
    if not (a_nan.any() or b_nan.any()):
        return np.where(first, a, b)
    gives_nan = _is_signalling(a) | _is_signalling(b) if skips_quiet_nan else a_nan | b_nan
    return np.where(gives_nan, a.dtype.type("nan"), np.where(first | b_nan, a, b))


def extreme(*, largest: bool, skips_quiet_nan: bool = True) -> Formula:
    return lambda *values: reduce(lambda a, b: _extreme(a, b, largest, skips_quiet_nan), values)


_MAX, _MIN = extreme(largest=True), extreme(largest=False)


def _median(a: Array, b: Array, c: Array) -> Array:
    any_nan = np.isnan(a) | np.isnan(b) | np.isnan(c)
    return np.where(any_nan, _MIN(a, b, c), _MAX(_MIN(a, b), _MIN(_MAX(a, b), c)))


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """In float64, rounded to odd, so that the caller's narrowing is the only rounding to show."""
    product = a.astype(np.float64) * b
    total = product + c
    c_part = total - product
    lost = (product - (total - c_part)) + (c - c_part)
    nudge = np.isfinite(total) & (lost != 0) & (_raw(total) & 1 == 0)
    return np.where(nudge, np.nextafter(total, lost * np.inf), total)


def _accumulating(builder: Builder) -> Builder:
    """`v_fmac`: the destination is also the last source."""

    def build(statement: Statement) -> Step:
        statement.operands.append(statement.operands[0])
        return builder(statement)

    return build


def _in_class(raw: Array, classes: Array) -> Array:
    """Bits 0 and 1 are the NaNs; 2 to 9 run from -inf up to +inf."""
    a = raw.view(np.float32)
    magnitude = np.abs(a)
    rank = bits.wide(magnitude > 0) + (magnitude >= np.finfo(np.float32).tiny) + np.isinf(a)
    bit = np.where(np.isnan(a), ~_is_signalling(a), np.where(np.signbit(a), 5 - rank, 6 + rank))
    flags: Array = (classes >> bit) & 1 == 1
    return flags


def _exp2(a: Array) -> Array:
    """The instruction never gives a subnormal."""
    power = np.exp2(a.astype(np.float64)).astype(np.float32)
    return np.where(power < np.finfo(np.float32).tiny, np.float32(0), power)


def _negated(formula: Formula) -> Formula:
    return lambda a, b: ~formula(a, b)


_ORDERINGS: dict[str, Formula] = {**bits.ORDERINGS, "lg": lambda a, b: (a < b) | (a > b)}
_COMPARISONS: dict[str, Formula] = {
    **_ORDERINGS,
    **{f"n{name}": _negated(formula) for name, formula in _ORDERINGS.items()},
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}
_BINARY: dict[str, Formula] = {
    "add": operator.add,
    "sub": operator.sub,
    "subrev": lambda a, b: b - a,
    "mul": operator.mul,
    "max": _MAX,
    "min": _MIN,
}
_TERNARY: dict[str, Formula] = {
    "fma": fused_multiply_add,
    "max3": _MAX,
    "min3": _MIN,
    "med3": _median,
}
_UNARY: dict[str, Formula] = {
    "exp": _exp2,
    "rcp": np.reciprocal,
    "rcp_iflag": np.reciprocal,
    "rsq": lambda a: 1 / np.sqrt(a.astype(np.float64)),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rndne": np.rint,
}
_TYPES = {"f32": "f4", "f16": "f2"}
_FMA = lanewise("f4 f4 f4 f4", fused_multiply_add)

BUILDERS: dict[str, Builder] = {
    **{f"v_{name}_f32": lanewise("f4 f4", formula) for name, formula in _UNARY.items()},
    **{
        f"v_{name}_{suffix}": lanewise(f"{dtype} " * 3, formula)
        for name, formula in _BINARY.items()
        for suffix, dtype in _TYPES.items()
    },
    **{
        f"v_{name}_{suffix}": lanewise(f"{dtype} " * 4, formula, keeps_half=dtype == "f2")
        for name, formula in _TERNARY.items()
        for suffix, dtype in _TYPES.items()
    },
    **{
        f"v_cmp_{name}_{suffix}": lanewise(f"mask {dtype} {dtype}", formula)
        for name, formula in _COMPARISONS.items()
        for suffix, dtype in _TYPES.items()
    },
    "v_cmp_class_f32": lanewise("mask u4 u4", _in_class),
    "v_fmac_f32": _accumulating(_FMA),
    "v_fmaak_f32": _FMA,
    "v_fmamk_f32": _FMA,
    "v_maximum3_f32": lanewise("f4 f4 f4 f4", extreme(largest=True, skips_quiet_nan=False)),
    "v_minimum3_f32": lanewise("f4 f4 f4 f4", extreme(largest=False, skips_quiet_nan=False)),
    "v_ldexp_f32": lanewise("f4 f4 i4", np.ldexp),
}
