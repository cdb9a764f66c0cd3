"""Number formats that numpy lacks: bf16, e4m3, e2m1 and e8m0."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _magnitudes(count: int, mantissa_bits: int, bias: int) -> Array:
    exponent, mantissa = np.divmod(np.arange(count), 1 << mantissa_bits)
    significand = (exponent > 0) + mantissa / (1 << mantissa_bits)
    values: Array = np.ldexp(significand, np.maximum(exponent, 1) - bias)
    return values


_FP4, _FP8 = _magnitudes(8, 1, bias=1), _magnitudes(128, 3, bias=7)
FP4_VALUES: Array = np.concatenate([_FP4, -_FP4])
FP8_VALUES: Array = np.concatenate([_FP8[:-1], [np.nan], -_FP8[:-1], [np.nan]])
E8M0_VALUES: Array = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)


def _nearest(magnitudes: Array, values: Array) -> Array:
    """The nearest code, with its sign. NaN and all that is too large get the last one."""
    # A tie goes to the even code, so the midpoints below even codes are moved down by one ulp.
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    midpoints[1::2] = np.nextafter(midpoints[1::2], 0)
    codes: Array = np.searchsorted(midpoints, np.abs(values)) | np.signbit(values) * len(magnitudes)
    return codes.astype(np.uint32)


def to_fp4(values: Array) -> Array:
    """e2m1 codes, which saturate."""
    return _nearest(_FP4, values)


def to_fp8(values: Array) -> Array:
    """e4m3 codes. What rounds past 448 becomes NaN, as it does while MODE.FP16_OVFL is clear."""
    return _nearest(_FP8, values)


def to_bf16(values: Array) -> Array:
    """bf16 bits of float32 values, in the low half of a uint32: nearest, ties to even."""
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(values), (bits >> 16) | 0x40, rounded)


def from_bf16(bits: Array) -> Array:
    """The float32 value of the low half of each uint32."""
    return (bits << 16).view(np.float32)


def flush_subnormals(values: Array) -> Array:
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, values * 0, values)
