"""aiter's shuffled layouts, each beside its inverse.

Both put next to each other the bytes that the 64 lanes of a wave feed to one matrix instruction.
Each matrix of a stack, such as an expert's, is shuffled and padded alone.

    weights  [N / 16][K / 32][16 rows][16 bytes]
    scales   [rows / 32][blocks / 8][block % 4][row % 16][block / 4 % 2][row / 16 % 2]
"""

import math

import torch

from f4gemm._errors import ArgumentError
from f4gemm.quant.checks import packed_bytes, scale_bytes
from f4gemm.quant.constants import (
    BLOCK_BYTES,
    SCALE_TILE_BLOCKS,
    SCALE_TILE_ROWS,
    WEIGHT_TILE_ROWS,
    ceil_div,
    round_up,
    shuffled_scale_shape,
)


def shuffle_weight(w: torch.Tensor, layout: tuple[int, int] = (16, 16)) -> torch.Tensor:
    """A shuffled copy of packed `w[..., N, K / 2]`, of the same shape and dtype."""
    if layout not in ((16, 16), [16, 16]):
        raise ArgumentError(f"layout is {layout!r}; the kernels read only (16, 16)")
    data, groups, blocks = _weight_tiles(w)
    rows_first = data.reshape(groups, WEIGHT_TILE_ROWS, blocks, BLOCK_BYTES)
    return _dense_copy(rows_first.transpose(1, 2)).view(w.shape).view(w.dtype)


def unshuffle_weight(w: torch.Tensor) -> torch.Tensor:
    """The inverse of `shuffle_weight`."""
    data, groups, blocks = _weight_tiles(w)
    blocks_first = data.reshape(groups, blocks, WEIGHT_TILE_ROWS, BLOCK_BYTES)
    return _dense_copy(blocks_first.transpose(1, 2)).view(w.shape).view(w.dtype)


def shuffle_scales(s: torch.Tensor) -> torch.Tensor:
    """A shuffled copy of `s[..., rows, K / 32]`, padded with 0x00 to 256 rows and 8 columns."""
    data = _scale_matrices(s)
    rows, cols = shuffled_scale_shape(*data.shape[-2:])
    padded = torch.nn.functional.pad(data, (0, cols - data.shape[-1], 0, rows - data.shape[-2]))
    groups = math.prod(padded.shape[:-1]) // SCALE_TILE_ROWS
    tiles = padded.reshape(groups, 2, 16, cols // SCALE_TILE_BLOCKS, 2, 4)
    return _dense_copy(tiles.permute(0, 3, 5, 2, 4, 1)).view(padded.shape).view(s.dtype)


def unshuffle_scales(s: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """The `[..., rows, cols]` scales that shuffled `s` holds. Padding to 32 rows is enough."""
    data = _scale_matrices(s)
    for name, count in (("rows", rows), ("cols", cols)):
        if not isinstance(count, int | torch.SymInt) or count < 0:
            raise ArgumentError(f"{name} is {count!r}; pass an integer of at least 0")
    height, width = round_up(rows, SCALE_TILE_ROWS), data.shape[-1]
    if data.shape[-2] < height or width < cols or width % SCALE_TILE_BLOCKS:
        raise ArgumentError(
            f"s has shape {tuple(s.shape)}; {rows} x {cols} shuffled scales take at least "
            f"{height} rows of {round_up(cols, SCALE_TILE_BLOCKS)} bytes, in multiples of 8"
        )
    data = data[..., :height, :]
    groups = math.prod(data.shape[:-2]) * ceil_div(rows, SCALE_TILE_ROWS)
    tiles = data.reshape(groups, width // SCALE_TILE_BLOCKS, 4, 16, 2, 2)
    padded = tiles.permute(0, 5, 3, 1, 4, 2).reshape(data.shape)
    return padded[..., :rows, :cols].contiguous().view(s.dtype)


def _weight_tiles(w: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    """The bytes of `w`, and how many tiles they make down and across."""
    data = packed_bytes("w", w)
    if data.dim() < 2 or data.shape[-2] % WEIGHT_TILE_ROWS or data.shape[-1] % BLOCK_BYTES:
        raise ArgumentError(
            f"w has shape {tuple(w.shape)}; pass [N, K / 2] with N a multiple of 16 and K of 32. "
            "Pad it with zeros, or use f4gemm.pack or Linear, which do"
        )
    return data, data.shape[:-1].numel() // WEIGHT_TILE_ROWS, data.shape[-1] // BLOCK_BYTES


def _scale_matrices(s: torch.Tensor) -> torch.Tensor:
    data = scale_bytes("s", s)
    if data.dim() < 2:
        raise ArgumentError(f"s has shape {tuple(s.shape)}; pass [..., rows, K / 32]")
    return data


def _dense_copy(view: torch.Tensor) -> torch.Tensor:
    """Unlike `contiguous`, never an alias of the caller's tensor."""
    return view.clone(memory_format=torch.contiguous_format)
