"""The operands of `f4gemm launch`: from files where given, and random otherwise."""

from typing import NamedTuple

import torch
from torch import Tensor

from f4gemm._errors import ArgumentError
from f4gemm.launcher.shapes import checked_problem
from f4gemm.plan.config import DenseOp
from f4gemm.quant.checks import FLOAT_DTYPES, packed_bytes, scale_bytes
from f4gemm.quant.constants import (
    BLOCK,
    BLOCK_BYTES,
    SCALE_TILE_ROWS,
    WEIGHT_TILE_ROWS,
    Precision,
    Rounding,
    round_up,
    shuffled_scale_shape,
)
from f4gemm.quant.format import quantize
from f4gemm.quant.layouts import unshuffle_scales, unshuffle_weight
from f4gemm.tables.shapes import Shape
from f4gemm.tools.operands import Inputs, random_matrix
from f4gemm.tools.targets import Target
from f4gemm.tools.tensor_files import load_tensor

# Peak bytes for each element of A, B and C, the float64 check included.
_BYTES_A, _BYTES_B, _BYTES_C = 24, 16, 56


class Request(NamedTuple):
    m: int | None
    n: int | None
    k: int | None
    a: str | None
    a_scale: str | None
    b: str | None
    b_scale: str | None
    shuffled: bool
    op: DenseOp
    precision: Precision
    rounding: Rounding
    seed: int


def make_inputs(request: Request, target: Target) -> Inputs:
    a, a_scale = _operand("--a", request.a, request.a_scale, request.shuffled)
    b, b_scale = _operand("--b", request.b, request.b_scale, request.shuffled)
    if request.shuffled and b is not None and b_scale is not None:
        b = unshuffle_weight(b)
    m = _agreed("-m", {"-m": request.m, "--a": None if a is None else len(a)})
    n = _agreed("-n", {"-n": request.n, "--b": None if b is None else len(b)})
    k = _agreed("-k", {"-k": request.k, "--a": _k_of(a, a_scale), "--b": _k_of(b, b_scale)})
    checked_problem(Shape(request.op, m, n, k, request.precision))  # refuses sizes past the limits
    _check_memory(m, n, k, target)

    device = target.device
    a = random_matrix(m, k, 2 * request.seed, device) if a is None else a.to(device)
    b = random_matrix(n, k, 2 * request.seed + 1, device) if b is None else b.to(device)
    weights = quantize(b, request.rounding) if b_scale is None else (b, b_scale.to(device))
    if a_scale is not None:
        return Inputs(a, a_scale.to(device), *weights)
    inputs = Inputs(a, None, *weights)
    return inputs.quantized(request.rounding) if request.op == "gemm" else inputs


def _operand(
    option: str, values_file: str | None, scales_file: str | None, shuffled: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Floats, or packed values and their unshuffled scales."""
    scale_option = f"{option}-scale"
    if values_file is None:
        if scales_file is not None:
            raise ArgumentError(f"{scale_option} is given without {option}; pass the values too")
        return None, None
    values = load_tensor(option, values_file)
    if scales_file is None:
        return _floats(option, values), None
    values = packed_bytes(option, values)
    scales = scale_bytes(scale_option, load_tensor(scale_option, scales_file))
    if values.dim() == scales.dim() == 2 and values.shape[1] % BLOCK_BYTES == 0:
        plain = len(values), values.shape[1] // BLOCK_BYTES
        rows, columns = round_up(plain[0], SCALE_TILE_ROWS), shuffled_scale_shape(*plain)[1]
        if not shuffled and scales.shape == plain:
            return values, scales
        whole_tiles = option == "--a" or len(values) % WEIGHT_TILE_ROWS == 0
        if shuffled and whole_tiles and len(scales) >= rows and scales.shape[1] == columns:
            return values, unshuffle_scales(scales, *plain)
    expected = (
        "as shuffle_weight and shuffle_scales pad them"
        if shuffled
        else "unshuffled, as a checkpoint holds them, or add --shuffled"
    )
    raise ArgumentError(
        f"{option} has shape {tuple(values.shape)} and {scale_option} {tuple(scales.shape)}; pass"
        f" [rows, K / 2] and [rows, K / {BLOCK}], {expected}"
    )


def _floats(option: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in (*FLOAT_DTYPES, torch.float64) or tensor.dim() != 2:
        raise ArgumentError(
            f"{option} is {tensor.dtype} with shape {tuple(tensor.shape)}; pass a matrix of"
            f" bfloat16, float16, float32 or float64 (or add {option}-scale, if it is packed MXFP4)"
        )
    return tensor.float() if tensor.dtype == torch.float64 else tensor  # numpy's default


def _k_of(values: Tensor | None, scales: Tensor | None) -> int | None:
    return None if values is None else values.shape[1] * (1 if scales is None else 2)


def _agreed(option: str, claims: dict[str, int | None]) -> int:
    sizes = {source: size for source, size in claims.items() if size is not None}
    if not sizes:
        raise ArgumentError(f"{option} is missing; pass -m, -n and -k, or files with --a and --b")
    if len(set(sizes.values())) > 1:
        seen = " but ".join(f"{size} from {source}" for source, size in sizes.items())
        raise ArgumentError(f"{option[1].upper()} is {seen}; A is [M, K] and B is [N, K]")
    return next(iter(sizes.values()))


def _check_memory(m: int, n: int, k: int, target: Target) -> None:
    needed, free = _BYTES_A * m * k + _BYTES_B * n * k + _BYTES_C * m * n, target.free_bytes()
    if needed > free:
        raise ArgumentError(
            f"M={m}, N={n}, K={k} needs about {needed / 2**30:,.0f} GiB with its float64 check,"
            f" and {target.device} has {free / 2**30:,.0f} GiB; pass a smaller shape"
        )
