"""A layer's weights between the checkpoint's layout and the one that the kernels read."""

import torch
from torch import Tensor

from f4gemm._errors import ArgumentError
from f4gemm.quant import layouts
from f4gemm.quant.checks import packed_bytes, scale_bytes
from f4gemm.quant.constants import (
    BLOCK_BYTES,
    SCALE_TILE_BLOCKS,
    SCALE_TILE_ROWS,
    WEIGHT_TILE_ROWS,
    round_up,
)


def checked(weight: object, weight_scale: object) -> tuple[Tensor, Tensor]:
    """uint8 views of an unshuffled `weight[N, K / 2]` and its `weight_scale[N, K / 32]`."""
    weight, scale = packed_bytes("weight", weight), scale_bytes("weight_scale", weight_scale)
    if weight.dim() != 2 or weight.numel() == 0 or weight.shape[1] % BLOCK_BYTES:
        raise ArgumentError(
            f"weight has shape {list(weight.shape)}; pass [N, K / 2] with K a multiple of 32"
        )
    expected = [weight.shape[0], weight.shape[1] // BLOCK_BYTES]
    if list(scale.shape) != expected:
        raise ArgumentError(
            f"weight_scale has shape {list(scale.shape)}; a weight of {list(weight.shape)} takes "
            f"{expected}, neither shuffled nor padded"
        )
    if scale.device != weight.device:
        raise ArgumentError(
            f"weight is on {weight.device} and weight_scale on {scale.device}; "
            "move them to one device"
        )
    return weight, scale


def shuffled_shapes(n: int, blocks: int) -> tuple[tuple[int, int], tuple[int, int]]:
    return (
        (round_up(n, WEIGHT_TILE_ROWS), blocks * BLOCK_BYTES),
        (round_up(n, SCALE_TILE_ROWS), round_up(blocks, SCALE_TILE_BLOCKS)),
    )


def shuffled(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Copies in the kernels' layout, padded with zeros to whole tiles and no further."""
    n, blocks = scale.shape
    (rows, _), (scale_rows, _) = shuffled_shapes(n, blocks)
    if rows > n:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, rows - n))
    return layouts.shuffle_weight(weight), layouts.shuffle_scales(scale)[:scale_rows].clone()


def unshuffled(weight: Tensor, scale: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The inverse of `shuffled`. Each result owns exactly its bytes, as a saved tensor should."""
    plain = layouts.unshuffle_weight(weight)
    scale = layouts.unshuffle_scales(scale, n, weight.shape[1] // BLOCK_BYTES)
    return plain if n == len(plain) else plain[:n].clone(), scale.clone()
