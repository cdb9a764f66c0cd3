"""aiter's names for MXFP4 GEMMs."""

from typing import Any

import torch
from torch import Tensor

from f4gemm.launcher import api, calls, ops
from f4gemm.launcher.options import Options
from f4gemm.launcher.tracing import is_traced
from f4gemm.quant import checks, layouts
from f4gemm.quant.constants import BLOCK_BYTES, SCALE_TILE_ROWS, WEIGHT_TILE_ROWS
from f4gemm.serving.aiter_arguments import refuse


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
    return (ops.gemm if is_traced() else calls.gemm)(x, x_scales, w, w_scales, None, y, options)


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
    return (ops.gemm if is_traced() else calls.gemm)(x, x_scales, w, w_scales, None, y, options)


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
