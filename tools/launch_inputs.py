"""The operands of `f4gemm launch`: from files where given, and random otherwise."""

from typing import NamedTuple

import torch
from torch import Tensor

from f4gemm._errors import ArgumentError
from f4gemm.launcher.explanation import dense_problem
from f4gemm.plan.config import Op
from f4gemm.quant.checks import FLOAT_DTYPES, packed_bytes, scale_bytes
from f4gemm.quant.constants import BLOCK, Rounding
from f4gemm.quant.format import quantize
from f4gemm.tools.checked_gemm import Inputs, random_matrix
from f4gemm.tools.targets import Target
from f4gemm.tools.tensor_files import load_tensor

# Peak bytes for each element of A, B and C, the float64 check included.
_BYTES_A, _BYTES_B, _BYTES_C = 24, 16, 56


class Request(NamedTuple):
    m: int | None
    n: int | None
    k: int | None
    a: str | None
    b: str | None
    b_scale: str | None
    op: Op
    rounding: Rounding
    seed: int


def make_inputs(request: Request, target: Target) -> Inputs:
    a = None if request.a is None else _floats("--a", load_tensor("--a", request.a))
    b, b_scale = _weights(request)
    b_k = None if b is None else b.shape[1] * (1 if b_scale is None else 2)
    m = _agreed("-m", {"-m": request.m, "--a": None if a is None else len(a)})
    n = _agreed("-n", {"-n": request.n, "--b": None if b is None else len(b)})
    k = _agreed("-k", {"-k": request.k, "--a": None if a is None else a.shape[1], "--b": b_k})
    dense_problem(m, n, k, request.op)  # refuses sizes past the limits
    _check_memory(m, n, k, target)

    device = target.device
    a = random_matrix(m, k, 2 * request.seed, device) if a is None else a.to(device)
    b = random_matrix(n, k, 2 * request.seed + 1, device) if b is None else b.to(device)
    weights = quantize(b, request.rounding) if b_scale is None else (b, b_scale.to(device))
    if request.op == "gemm":
        return Inputs(*quantize(a, request.rounding), *weights)
    return Inputs(a, None, *weights)


def _weights(request: Request) -> tuple[Tensor | None, Tensor | None]:
    if request.b is None:
        if request.b_scale is not None:
            raise ArgumentError("--b-scale is given without --b; pass the packed weights too")
        return None, None
    b = load_tensor("--b", request.b)
    if request.b_scale is None:
        return _floats("--b", b, " (or add --b-scale, if it is packed MXFP4)"), None
    b = packed_bytes("--b", b)
    scales = scale_bytes("--b-scale", load_tensor("--b-scale", request.b_scale))
    if b.dim() != 2 or scales.shape != (len(b), 2 * b.shape[1] // BLOCK):
        raise ArgumentError(
            f"--b has shape {tuple(b.shape)} and --b-scale {tuple(scales.shape)}; pass [N, K / 2]"
            f" and [N, K / {BLOCK}], unshuffled, as a checkpoint holds them"
        )
    return b, scales


def _floats(option: str, tensor: Tensor, alternative: str = "") -> Tensor:
    if tensor.dtype not in (*FLOAT_DTYPES, torch.float64) or tensor.dim() != 2:
        raise ArgumentError(
            f"{option} is {tensor.dtype} with shape {tuple(tensor.shape)}; pass a matrix of"
            f" bfloat16, float16, float32 or float64{alternative}"
        )
    return tensor.float() if tensor.dtype == torch.float64 else tensor  # numpy's default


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
