"""MXFP4 and MXFP8 in plain torch, on any device. Quantizer kernels equal this byte for byte."""

from collections.abc import Callable

import torch

from f4gemm._errors import ArgumentError
from f4gemm.quant.checks import (
    check_floats,
    check_result_dtype,
    check_rounding,
    packed_bytes,
    scale_bytes,
)
from f4gemm.quant.constants import (
    BLOCK,
    BLOCK_BYTES,
    MXFP8_CARRY,
    NAN_SCALE,
    ROUNDING_CARRY,
    Rounding,
)

_INFINITY_BITS = 0x7F80_0000
_CHUNK_BLOCKS = 1 << 17  # bounds the float32 temporaries to 16 MiB each


def quantize(x: torch.Tensor, rounding: Rounding = "even") -> tuple[torch.Tensor, torch.Tensor]:
    """Float `x[..., K]` as uint8 `packed[..., K / 2]` and `scales[..., K / 32]`, unshuffled.

    A block that holds NaN or infinity gets scale 255 and codes 0; an all-zero block gets scale 0.
    """
    check_rounding(rounding)
    return _quantize(x, _encode_e2m1, ROUNDING_CARRY[rounding], largest_exponent=2)


def quantize_mxfp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Float `x[..., K]` as uint8 e4m3 `codes[..., K]` and `scales[..., K / 32]`, unshuffled.

    A scale is the smallest power of two that brings its block within 448, so nothing saturates.
    Blocks of zeros, or with NaN or infinity, are treated as by `quantize`.
    """
    return _quantize(x, _encode_e4m3, MXFP8_CARRY, largest_exponent=8)


def dequantize(
    packed: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Unshuffled `packed[..., K / 2]` and `scales[..., K / 32]` as `dtype[..., K]`."""
    packed, scales = packed_bytes("packed", packed), scale_bytes("scales", scales)
    check_result_dtype(dtype)
    *leading, blocks = scales.shape
    if packed.shape != (*leading, blocks * BLOCK_BYTES):
        raise ArgumentError(
            f"packed has shape {tuple(packed.shape)} and scales {tuple(scales.shape)}; pass "
            "[..., K / 2] and [..., K / 32], and undo a shuffle first with unshuffle_scales"
        )
    if packed.device != scales.device:
        raise ArgumentError(
            f"packed is on {packed.device} and scales on {scales.device}; move them to one device"
        )
    values = decode_values(packed, torch.promote_types(dtype, torch.float32))
    return _scaled(values, scales).to(dtype)


def dequantize_mxfp8(
    codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """What `quantize_mxfp8` returned, as `dtype[..., K]`."""
    values = codes.view(torch.float8_e4m3fn).to(torch.promote_types(dtype, torch.float32))
    return _scaled(values, scales).to(dtype)


def decode_values(packed: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The unscaled e2m1 values of uint8 `packed[..., K / 2]`, as `dtype[..., K]`."""
    # Computed on the device: copying a table from the host would break graph capture.
    byte = torch.arange(256, device=packed.device)
    code = torch.stack((byte & 15, byte >> 4), dim=-1)
    index = (code & 7).to(dtype)
    magnitude = (index / 2).maximum(index - 2).maximum(index * 2 - 8)  # 0 .5 1 1.5 2 3 4 6
    pairs = torch.where(code < 8, magnitude, -magnitude)
    values = pairs.index_select(0, packed.flatten().int())
    return values.view(*packed.shape[:-1], packed.shape[-1] * 2)


def decode_scales(scales: torch.Tensor) -> torch.Tensor:
    """uint8 e8m0 `scales` as float32: 2 ** (byte - 127), and NaN for 255."""
    bits = (scales.int() << 23).clamp_(min=1 << 22)  # 2**-127 is subnormal
    return bits.view(torch.float32).masked_fill_(scales == NAN_SCALE, torch.nan)


def _scaled(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    blocks = values.reshape(*scales.shape, BLOCK)
    return blocks.mul_(decode_scales(scales).unsqueeze(-1)).flatten(-2)


def _quantize(
    x: torch.Tensor,
    encode: Callable[[torch.Tensor], torch.Tensor],
    carry: int,
    largest_exponent: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales each block's largest value into the element format's top binade, then encodes it."""
    *leading, k = check_floats("x", x).shape
    codes, scales = [], []
    for chunk in torch.split(x.detach().reshape(-1, BLOCK), _CHUNK_BLOCKS):
        blocks = chunk.float()
        largest = blocks.abs().view(torch.int32).amax(-1, keepdim=True)  # NaN sorts above infinity
        invalid = largest >= _INFINITY_BITS
        exponent = (largest.clamp(max=_INFINITY_BITS) + carry) >> 23
        scale = (exponent - largest_exponent).clamp(min=0)
        reciprocal = ((254 - scale) << 23).view(torch.float32)
        codes.append(encode((blocks * reciprocal).masked_fill_(invalid, 0)))
        scales.append(scale.masked_fill(invalid, NAN_SCALE).to(torch.uint8))
    row_bytes = k // BLOCK * codes[0].shape[1]
    return torch.cat(codes).view(*leading, row_bytes), torch.cat(scales).view(*leading, k // BLOCK)


def _encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Codes are 0.5 apart up to 2, 1 apart up to 4, then 2 apart; `round` takes ties to even."""
    magnitudes = values.abs()
    nearest = (magnitudes * 2).round_()
    nearest.clamp_(max=magnitudes.round().add_(2)).clamp_(max=(magnitudes / 2).round_().add_(4))
    # -0, and negative values that round to 0, keep their sign.
    codes = nearest.clamp_(max=7).to(torch.uint8) | values.signbit().to(torch.uint8) << 3
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _encode_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.float8_e4m3fn).view(torch.uint8)
