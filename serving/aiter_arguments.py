"""aiter's enums and dtypes, and the error for one of its arguments that f4gemm does not support."""

from enum import IntEnum
from typing import NoReturn

import torch
from torch import Tensor

from f4gemm._errors import ArgumentError


class QuantType(IntEnum):
    """aiter's values. Only `per_1x32` is MXFP4."""

    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5


class ActivationType(IntEnum):
    """aiter's names. `Gelu` is the exact one, which f4gemm does not compute."""

    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3


class dtypes:
    """aiter's names for torch's types."""

    fp4x2 = torch.float4_e2m1fn_x2
    fp8_e8m0 = torch.float8_e8m0fnu
    bf16 = torch.bfloat16
    fp16 = torch.float16
    fp32 = torch.float32


def refuse(name: str, value: object, advice: str) -> NoReturn:
    seen = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
    raise ArgumentError(f"{name} is {seen}, which f4gemm does not support; pass {advice}")
