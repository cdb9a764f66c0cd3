"""Argument checks for MXFP4 operands."""

import torch

from f4gemm._errors import ArgumentError
from f4gemm.quant.constants import BLOCK, ROUNDING_CARRY

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
PACKED_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
    """`value`, if it is a dense tensor of one of `dtypes` with at least one dimension."""
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(f"{name} is a {type(value).__name__}; pass a torch.Tensor")
    if value.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise ArgumentError(f"{name} has dtype {value.dtype}; pass {allowed}")
    if value.layout != torch.strided:
        raise ArgumentError(f"{name} has layout {value.layout}; pass a dense tensor")
    if value.is_nested:
        raise ArgumentError(f"{name} is a nested tensor; pass a dense tensor")
    if value.dim() == 0:
        raise ArgumentError(f"{name} has no dimensions; pass a tensor of rows")
    return value


def check_floats(name: str, value: object) -> torch.Tensor:
    """`value`, if it can be quantized along its last dimension."""
    floats = check_tensor(name, value, FLOAT_DTYPES)
    if floats.shape[-1] % BLOCK:
        raise ArgumentError(
            f"{name} has shape {tuple(floats.shape)}; its last dimension must be a multiple of "
            f"{BLOCK}, so pad it with {-floats.shape[-1] % BLOCK} zeros"
        )
    return floats


def check_result_dtype(dtype: object) -> None:
    if dtype not in (*FLOAT_DTYPES, torch.float64):
        raise ArgumentError(f"dtype is {dtype}; pass torch.bfloat16, float16, float32 or float64")


def check_rounding(rounding: object) -> None:
    if not isinstance(rounding, str) or rounding not in ROUNDING_CARRY:
        allowed = ", ".join(map(repr, ROUNDING_CARRY))
        raise ArgumentError(f"rounding is {rounding!r}; pass one of {allowed}")


def check_flag(name: str, value: object) -> None:
    """Truthiness would turn None or "False" into another layout, and a wrong result."""
    if not isinstance(value, int) or value not in (0, 1):
        raise ArgumentError(f"{name} is {value!r}; pass True or False")


def packed_bytes(name: str, value: object) -> torch.Tensor:
    """A uint8 view of packed fp4 values."""
    return check_tensor(name, value, PACKED_DTYPES).view(torch.uint8)


def scale_bytes(name: str, value: object) -> torch.Tensor:
    """A uint8 view of e8m0 scales."""
    return check_tensor(name, value, SCALE_DTYPES).view(torch.uint8)
