"""aiter's names for MXFP4 quantizers, shuffles and decoders.

Each quantizer keeps the scale rule that it has in aiter, and they are not all the same.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from f4gemm.launcher import api
from f4gemm.quant import checks, format, layouts
from f4gemm.quant.constants import Rounding
from f4gemm.serving import aiter_producers
from f4gemm.serving.aiter_arguments import QuantType, dtypes, refuse

_Quantizer = Callable[..., tuple[Tensor, Tensor]]
_ROUND_MODES: dict[object, Rounding] = {0: "floor", 1: "up", 2: "even"}


def per_1x32_f4_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = dtypes.fp4x2,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """`x[M, K]` as fp4x2 values and e8m0 scales, by the rule `"up"`."""
    if num_rows is not None:
        refuse("num_rows", num_rows, "None; every row is quantized")
    if num_rows_factor != 1:
        refuse("num_rows_factor", num_rows_factor, "1; every row is quantized")
    return _quantize(x, scale, quant_dtype, shuffle, "up")


def per_1x32_f4_quant(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = dtypes.fp4x2,
    shuffle: bool = False,
    pack_dim: int = -1,
    round_mode: int = 1,
) -> tuple[Tensor, Tensor]:
    """The same, by the rule `round_mode`: 0 `"floor"`, 1 `"up"` or 2 `"even"`.

    With `pack_dim=0`, `x[K, N]` is packed down its columns, to `[K / 2, N]` and `[K / 32, N]`.
    """
    mode = getattr(round_mode, "value", round_mode)
    if not isinstance(mode, int) or mode not in _ROUND_MODES:
        refuse("round_mode", round_mode, "0 (floor), 1 (up) or 2 (even)")
    dimensions = checks.check_tensor("x", x, checks.FLOAT_DTYPES).dim()
    if pack_dim in (-1, dimensions - 1):
        return _quantize(x, scale, quant_dtype, shuffle, _ROUND_MODES[mode])
    if pack_dim != 0 or dimensions != 2:
        refuse("pack_dim", pack_dim, "-1, or 0 for a matrix")
    packed, scales = _quantize(x.T, scale, quant_dtype, shuffle, _ROUND_MODES[mode])
    return _transposed(packed), _transposed(scales)


def per_1x32_f4_quant_triton(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = dtypes.fp4x2,
    shuffle: bool = False,
) -> tuple[Tensor, Tensor]:
    """The same, by the rule `"even"`."""
    return _quantize(x, scale, quant_dtype, shuffle, "even")


def dynamic_mxfp4_quant(
    x: Tensor, scaling_mode: str = "even", shuffle: bool = False
) -> tuple[Tensor, Tensor]:
    """`x[M, K]` by the rule `"even"`: uint8 tensors, or with `shuffle` fp4x2 and e8m0 ones.

    aiter has two functions of this name. Its Triton operator returns uint8 and cannot shuffle; the
    one in `fp4_utils` can, and returns the typed tensors.
    """
    if scaling_mode != "even":
        refuse("scaling_mode", scaling_mode, "'even', or use per_1x32_f4_quant(round_mode=...)")
    return _quantize(x, None, dtypes.fp4x2, True, "even") if shuffle else api.quantize(x)


def get_hip_quant(qType: Any) -> _Quantizer:
    """For `QuantType.per_1x32`, ours or aiter's: the quantizer with the rule `"up"`."""
    return _if_mxfp4(qType, per_1x32_f4_quant_hip)


def get_torch_quant(qType: Any) -> _Quantizer:
    """For `QuantType.per_1x32`, ours or aiter's: the quantizer with the rule `"up"`."""
    return _if_mxfp4(qType, per_1x32_f4_quant)


def get_triton_quant(qType: Any) -> _Quantizer:
    """For `QuantType.per_1x32`, ours or aiter's: the quantizer with the rule `"even"`."""
    return _if_mxfp4(qType, per_1x32_f4_quant_triton)


def shuffle_weight(x: Tensor, layout: tuple[int, int] = (16, 16), use_int4: bool = False) -> Tensor:
    """`f4gemm.shuffle_weight`, for packed MXFP4 only. As in aiter, it sets `is_shuffled`."""
    if use_int4:
        refuse("use_int4", use_int4, "False")
    checks.packed_bytes("x", x)
    shuffled = layouts.shuffle_weight(x, layout)
    shuffled.is_shuffled = True  # type: ignore[attr-defined]
    return shuffled


def e8m0_shuffle(scale: Tensor | None) -> Tensor | None:
    """`f4gemm.shuffle_scales`. As in aiter, None and float32 scales pass through."""
    if scale is None or getattr(scale, "dtype", None) == torch.float32:
        return scale
    checks.scale_bytes("scale", scale)
    return layouts.shuffle_scales(scale)


def mxfp4_to_f32(x: Tensor) -> Tensor:
    """The unscaled values of packed `x[..., K / 2]`, as float32 `[..., K]`."""
    return format.decode_values(checks.packed_bytes("x", x))


def e8m0_to_f32(scale_e8m0_biased: Tensor) -> Tensor:
    """`2 ** (byte - 127)` as float32, and NaN for 255."""
    return format.decode_scales(checks.scale_bytes("scale_e8m0_biased", scale_e8m0_biased))


def padded_mxfp4_quant(
    x: Tensor, scaling_mode: str = "even", shuffle: bool = False
) -> tuple[Tensor, Tensor]:
    """The `dynamic_mxfp4_quant` of `fp4_utils`: typed, with its scales always padded."""
    packed, scales = dynamic_mxfp4_quant(x, scaling_mode, shuffle)
    if not shuffle:
        scales = aiter_producers.padded_scales(scales)
    return packed.view(dtypes.fp4x2), scales.view(dtypes.fp8_e8m0)


def _quantize(
    x: Tensor, scale: Tensor | None, quant_dtype: torch.dtype, shuffle: bool, rounding: Rounding
) -> tuple[Tensor, Tensor]:
    if scale is not None:
        refuse("scale", scale, "None; scales are computed from x")
    if quant_dtype != dtypes.fp4x2:
        refuse("quant_dtype", quant_dtype, "dtypes.fp4x2")
    packed, scales = api.quantize(x, shuffle=shuffle, rounding=rounding)
    if scales.dim() != 2:  # aiter keeps the leading dimensions of the values only
        scales = scales.view(-1, scales.shape[-1])
    return packed.view(dtypes.fp4x2), scales.view(dtypes.fp8_e8m0)


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8).T.contiguous().view(tensor.dtype)


def _if_mxfp4(quant_type: Any, quantizer: _Quantizer) -> _Quantizer:
    if getattr(quant_type, "value", quant_type) != QuantType.per_1x32.value:
        refuse("qType", quant_type, "QuantType.per_1x32, and take other quantizers from aiter")
    return quantizer
