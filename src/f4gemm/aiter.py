"""aiter's MXFP4 names on f4gemm: `from f4gemm import aiter`. The real aiter is never touched.

Each quantizer keeps the scale rule that it has in aiter, and they are not all the same.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from f4gemm.launcher import api, calls
from f4gemm.launcher import ops as _ops
from f4gemm.launcher.api import gemm_a4w4_asm
from f4gemm.launcher.options import Options
from f4gemm.launcher.tracing import is_traced
from f4gemm.quant import checks, format, layouts
from f4gemm.quant.constants import (
    BLOCK_BYTES,
    SCALE_TILE_ROWS,
    WEIGHT_TILE_ROWS,
    Rounding,
)
from f4gemm.serving import aiter_moe, aiter_producers
from f4gemm.serving.aiter_arguments import ActivationType, QuantType, refuse
from f4gemm.serving.aiter_producers import (
    act_mul_and_mxfp4_quant,
    add_rmsnorm_quant,
    fused_rms_mxfp4_quant,
    fused_rms_mxfp8_quant,
    rmsnorm_quant,
    silu_and_mul_quant,
)

__all__ = [
    "ActivationType",
    "QuantType",
    "act_mul_and_mxfp4_quant",
    "add_rmsnorm_quant",
    "dtypes",
    "dynamic_mxfp4_quant",
    "e8m0_shuffle",
    "e8m0_to_f32",
    "fused_moe",
    "fused_rms_mxfp4_quant",
    "fused_rms_mxfp8_quant",
    "gemm_a4w4",
    "gemm_a4w4_asm",
    "gemm_afp4wfp4",
    "gemm_afp4wfp4_preshuffle",
    "get_hip_quant",
    "get_torch_quant",
    "get_triton_quant",
    "mxfp4_to_f32",
    "per_1x32_f4_quant",
    "per_1x32_f4_quant_hip",
    "per_1x32_f4_quant_triton",
    "rmsnorm_quant",
    "shuffle_weight",
    "silu_and_mul_quant",
]

_Quantizer = Callable[..., tuple[Tensor, Tensor]]
_ROUND_MODES: dict[object, Rounding] = {0: "floor", 1: "up", 2: "even"}


class dtypes:
    """aiter's names for torch's types."""

    fp4x2 = torch.float4_e2m1fn_x2
    fp8_e8m0 = torch.float8_e8m0fnu
    bf16 = torch.bfloat16
    fp16 = torch.float16
    fp32 = torch.float32


def gemm_a4w4(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    alpha: float = 1.0,
    beta: float = 0.0,
    bpreshuffle: bool = True,
    apreshuffle: bool = False,
    global_A_scale: Tensor | None = None,
    global_B_scale: Tensor | None = None,
) -> Tensor:
    """`f4gemm.gemm_a4w4`. The last three arguments belong to gfx1250, and must be left alone."""
    if apreshuffle:
        refuse("apreshuffle", apreshuffle, "False, with A as the quantizers return it")
    if global_A_scale is not None:
        refuse("global_A_scale", global_A_scale, "None, and a constant factor as alpha")
    if global_B_scale is not None:
        refuse("global_B_scale", global_B_scale, "None, and a constant factor as alpha")
    return api.gemm_a4w4(A, B, A_scale, B_scale, bias, dtype, alpha, beta, bpreshuffle)


def gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: dict[str, Any] | None = None,
    skip_reduce: bool = False,
) -> Tensor:
    """`x @ w.T` with nothing shuffled. Into `y` if it is given, and then in its dtype."""
    _check_triton_arguments(x_scales, config, skip_reduce)
    options = Options(
        out_dtype=dtype if y is None else None,
        b_shuffled=False,
        scales_shuffled=False,
        names=("x", "x_scales", "w", "w_scales"),
    )
    return (_ops.gemm if is_traced() else calls.gemm)(x, x_scales, w, w_scales, None, y, options)


def gemm_afp4wfp4_preshuffle(
    x_fp4: Tensor,
    w_preshuf: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: dict[str, Any] | None = None,
    skip_reduce: bool = False,
) -> Tensor:
    """The same for shuffled weights and scales, each viewed with one row for each row of tiles.

    Below M = 32, `x_scales` is unshuffled.
    """
    _check_triton_arguments(x_scales, config, skip_reduce)
    x, x_scales = checks.packed_bytes("x_fp4", x_fp4), checks.scale_bytes("x_scales", x_scales)
    w = _rows("w_preshuf", checks.packed_bytes("w_preshuf", w_preshuf), WEIGHT_TILE_ROWS)
    w_scales = _rows("w_scales", checks.scale_bytes("w_scales", w_scales), SCALE_TILE_ROWS)
    if x.shape[:-1].numel() >= SCALE_TILE_ROWS:
        x_scales = _rows("x_scales", x_scales, SCALE_TILE_ROWS)
    elif x_scales.shape[-1] * BLOCK_BYTES == x.shape[-1]:
        x_scales = layouts.shuffle_scales(x_scales)
    else:
        refuse("x_scales", x_scales, "[M, K / 32], unshuffled, when M is below 32")
    names = "x_fp4", "x_scales", "w_preshuf", "w_scales"
    options = Options(out_dtype=dtype if y is None else None, names=names)
    return (_ops.gemm if is_traced() else calls.gemm)(x, x_scales, w, w_scales, None, y, options)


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


def _padded_mxfp4_quant(
    x: Tensor, scaling_mode: str = "even", shuffle: bool = False
) -> tuple[Tensor, Tensor]:
    """The `dynamic_mxfp4_quant` of `fp4_utils`: typed, with its scales always padded."""
    packed, scales = dynamic_mxfp4_quant(x, scaling_mode, shuffle)
    if not shuffle:
        scales = aiter_producers.padded_scales(scales)
    return packed.view(dtypes.fp4x2), scales.view(dtypes.fp8_e8m0)


def _check_triton_arguments(x_scales: Tensor, config: object, skip_reduce: bool) -> None:
    if config is not None:
        refuse("config", config, "None; F4GEMM_BATCH_INVARIANT=1 replaces NUM_KSPLIT=1")
    if skip_reduce:
        refuse("skip_reduce", skip_reduce, "False")
    if x_scales is None:
        refuse("x_scales", x_scales, "the scales from dynamic_mxfp4_quant")


def _rows(name: str, tiles: Tensor, tile_rows: int) -> Tensor:
    if tiles.dim() != 2 or tiles.shape[1] % tile_rows:
        refuse(name, tiles, f"the shuffled matrix as .view(rows // {tile_rows}, -1)")
    return tiles.reshape(len(tiles) * tile_rows, tiles.shape[1] // tile_rows)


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


def _absent(path: str, name: str) -> NoReturn:
    raise AttributeError(
        f"{path} has no {name!r}. It has only aiter's MXFP4 GEMMs, fused_moe, quantizers and "
        "shuffles; keep `import aiter` for the rest"
    )


def _submodule(path: str, *functions: Callable[..., Any], **others: object) -> ModuleType:
    """Makes `f4gemm.aiter.<path>` importable, as `os` does for `os.path`."""
    parent = sys.modules[__name__]
    for part in path.split("."):
        name = f"{parent.__name__}.{part}"
        if name not in sys.modules:
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(__path__=[], __getattr__=partial(_absent, name))
            setattr(parent, part, sys.modules[name])
        parent = sys.modules[name]
    vars(parent).update({function.__name__: function for function in functions}, **others)
    return parent


# Where aiter's releases keep these names, so that an import needs only its prefix changed.
_submodule("ops.activation", silu_and_mul_quant)
_submodule("ops.enum", ActivationType, QuantType)
_submodule("ops.gemm_op_a4w4", gemm_a4w4, gemm_a4w4_asm)
_submodule("ops.quant", get_hip_quant, get_torch_quant, get_triton_quant)
_submodule("ops.quant", per_1x32_f4_quant, per_1x32_f4_quant_hip, per_1x32_f4_quant_triton)
_submodule("ops.rmsnorm", add_rmsnorm_quant, rmsnorm_quant)
_submodule("ops.shuffle", shuffle_weight)
_submodule("ops.triton.activation", act_mul_and_mxfp4_quant)
_submodule("ops.triton.fused_mxfp4_quant", fused_rms_mxfp4_quant)
_submodule("ops.triton.gemm_afp4wfp4", gemm_afp4wfp4, gemm_afp4wfp4_preshuffle)
_submodule("ops.triton.gemm.basic.gemm_afp4wfp4", gemm_afp4wfp4, gemm_afp4wfp4_preshuffle)
_submodule("ops.triton.quant", dynamic_mxfp4_quant)
_submodule("ops.triton.quant.fused_mxfp4_quant", fused_rms_mxfp4_quant)
_submodule("ops.triton.quant.fused_mxfp8_quant", fused_rms_mxfp8_quant)
_submodule("ops.triton.quant.quant", dynamic_mxfp4_quant)
_submodule(
    "utility.dtypes", **{name: getattr(dtypes, name) for name in dir(dtypes) if name[0] != "_"}
)
fp4_utils = _submodule(
    "utility.fp4_utils",
    e8m0_shuffle,
    e8m0_to_f32,
    mxfp4_to_f32,
    dynamic_mxfp4_quant=_padded_mxfp4_quant,
)
# aiter's `fused_moe` is a module that holds a function of that name. Ours serves as either.
_submodule("fused_moe", aiter_moe.fused_moe)
fused_moe = vars(aiter_moe.fused_moe)["fused_moe"] = aiter_moe.fused_moe
__path__: list[str] = []

if not TYPE_CHECKING:  # a type checker should still reject names that do not exist
    __getattr__ = partial(_absent, __name__)
