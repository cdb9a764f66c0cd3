"""The steps of an expert layer that the peers' GEMMs leave out: grouping, SiLU and combining.

A slot is one token's use of one expert. A row is a slot's place once they are sorted by expert.
On NVIDIA every kernel here uses dependent launch, so that it adds little to a peer's time.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from f4gemm.quant.constants import ceil_div

_COUNTED = 1024  # slots for each program that counts; so few need no launch for it
_SCANNED = 16384
_COLUMNS = 1024


class Tiles(NamedTuple):
    """Each expert's rows, cut into tiles of one height."""

    experts: Tensor  # each tile's
    codes: Tensor  # its index within the expert << 16 | the expert; -1 past the last tile
    slots: Tensor  # each tile's, filled up with the number of slots
    padded: Tensor  # one value: the tiles times their height


class Groups(NamedTuple):
    counts: Tensor
    offsets: Tensor  # each expert's first row, and then the number of rows
    rows: Tensor  # each slot's
    slots: Tensor  # each row's
    tiles: tuple[Tiles, Tiles]  # for the two GEMMs


def group(ids: Tensor, experts: int, heights: tuple[int, int] = (128, 128)) -> Groups:
    slots, bins = ids.numel(), max(32, triton.next_power_of_2(experts))
    chunks, partial = ceil_div(slots, _COUNTED), None
    if chunks > 1:
        partial = ids.new_empty((chunks, bins))
        _count[chunks,](ids, partial, slots, _COUNTED, bins, **_launch(ids, 8))
    most = slots // min(heights) + 2 * experts
    tile_experts, codes = ids.new_empty((2, most)), ids.new_empty((2, most))
    tile_slots = ids.new_empty((2, slots + experts * max(heights)))
    tiles = tile_experts, codes, tile_slots, ids.new_empty((2, 1))
    lists = [ids.new_empty(length) for length in (experts, experts + 1, slots, slots)]
    block = min(_SCANNED, max(32, triton.next_power_of_2(slots)))
    _group[experts, len(set(heights))](
        *(ids, partial, *lists, *tiles, slots, chunks, *heights, most, tile_slots.stride(0)),
        *(block, bins),
        **_launch(ids, min(16, block // 32)),
    )
    first, second = (Tiles(*(each[i] for each in tiles)) for i in (0, len(set(heights)) - 1))
    return Groups._make((*lists, (first, second)))


def gather(x: Tensor, groups: Groups) -> Tensor:
    """A copy of its token for each row."""
    (tokens, width), slots = x.shape, len(groups.slots)
    out, grid = x.new_empty((slots, width)), (tokens, ceil_div(width, _COLUMNS))
    _gather[grid](x, groups.rows, out, width, slots // tokens, _COLUMNS, **_launch(x, 4))
    return out


def silu_mul(both: Tensor) -> Tensor:
    """The gate is the first half of each row."""
    out = both.new_empty((len(both), both.shape[1] // 2))
    grid = (ceil_div(out.numel(), _COLUMNS),)
    _silu_mul[grid](both, out, out.numel(), out.shape[1], _COLUMNS, **_launch(both, 4))
    return out


def combine(shares: Tensor, weights: Tensor, rows: Tensor | None) -> Tensor:
    """Each token's weighted sum. Without `rows`, `shares` is in the order of the slots."""
    (tokens, top_k), width = weights.shape, shares.shape[1]
    out, grid = shares.new_empty((tokens, width)), (tokens, ceil_div(width, _COLUMNS))
    _combine[grid](shares, weights, rows, out, width, top_k, _COLUMNS, **_launch(shares, 4))
    return out


@triton.jit
def silu_mul_pairs(both):
    """For a GEMM's epilogue, where gate and up alternate."""
    gate, up = tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))
    return gate / (1 + tl.exp(-gate)) * up


def _launch(tensor: Tensor, warps: int) -> dict[str, Any]:
    early = tensor.is_cuda and not torch.version.hip
    return {"EARLY": early, "num_warps": warps} | ({"launch_pdl": True} if early else {})


@triton.jit
def _start(EARLY: tl.constexpr):
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit(do_not_specialize=["slots"])
def _count(ids, partial, slots, BLOCK: tl.constexpr, BINS: tl.constexpr, EARLY: tl.constexpr):
    _start(EARLY)
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    counts = _histogram(tl.load(ids + slot, slot < slots, other=0), slot < slots, BINS)
    tl.store(partial + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def _histogram(chosen, live, BINS: tl.constexpr):
    """`chosen` is 0 where it is not `live`."""
    dead = tl.sum(tl.where(live, 0, 1))
    return tl.histogram(chosen, BINS) - tl.where(tl.arange(0, BINS) == 0, dead, 0)


@triton.jit(do_not_specialize=["chunks", "first_height", "second_height", "most", "stride"])
def _group(
    ids,
    partial,
    counts,
    offsets,
    rows,
    row_slots,
    tile_experts,
    tile_codes,
    tile_slots,
    padded,
    slots,
    chunks,
    first_height,
    second_height,
    most,
    stride,
    BLOCK: tl.constexpr,
    BINS: tl.constexpr,
    EARLY: tl.constexpr,
):
    """A program for each expert and height. Each finds its place from all experts' counts."""
    _start(EARLY)
    expert, which = tl.program_id(0), tl.program_id(1)
    height = tl.where(which == 0, first_height, second_height)
    lane, bins = tl.arange(0, BLOCK), tl.arange(0, BINS)
    chosen = tl.load(ids + lane, lane < slots, other=0)
    if partial is None:
        every = _histogram(chosen, lane < slots, BINS)
    else:
        every = tl.zeros((BINS,), tl.int32)
        for start in range(0, chunks, 16):
            chunk = start + tl.arange(0, 16)[:, None]
            every += tl.sum(tl.load(partial + chunk * BINS + bins, chunk < chunks, other=0), 0)
    tiles = tl.cdiv(every, height)
    # Both fit one word, which saves a reduction.
    both = every.to(tl.int64) | (tiles.to(tl.int64) << 32)
    before = tl.sum(tl.where(bins < expert, both, 0))
    first_row, first_tile = before.to(tl.int32), (before >> 32).to(tl.int32)
    count, all_tiles = tl.sum(tl.where(bins == expert, every, 0)), tl.sum(tiles)
    tile_slots += which * stride + first_tile * height

    if count > 0:
        seen = 0
        for start in range(0, slots, BLOCK):
            slot = start + lane
            if start > 0:
                chosen = tl.load(ids + slot, slot < slots, other=0)
            mine = (chosen == expert) & (slot < slots)
            place = seen + tl.cumsum(mine.to(tl.int32)) - 1
            tl.store(tile_slots + place, slot, mine)
            tl.store(rows + slot, first_row + place, mine & (which == 0))
            tl.store(row_slots + first_row + place, slot, mine & (which == 0))
            seen += tl.sum(mine.to(tl.int32))
        own_tiles, few = tl.cdiv(count, height), tl.arange(0, 128)
        for start in range(count, own_tiles * height, 128):
            tl.store(tile_slots + start + few, slots, start + few < own_tiles * height)
        for start in range(0, own_tiles, 128):
            tile = start + few
            at = which * most + first_tile + tile
            tl.store(tile_experts + at, expert, tile < own_tiles)
            tl.store(tile_codes + at, tile << 16 | expert, tile < own_tiles)
    tl.store(tile_codes + which * most + all_tiles + expert, -1)
    tl.store(counts + expert, count, which == 0)
    tl.store(offsets + expert + 1, first_row + count, which == 0)
    tl.store(offsets, 0, (which == 0) & (expert == 0))
    tl.store(padded + which, all_tiles * height, expert == 0)


@triton.jit
def _gather(
    x, rows, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    _start(EARLY)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * WIDTH + column, column < WIDTH)
    for choice in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + choice).to(tl.int64)
        tl.store(out + row * WIDTH + column, values, column < WIDTH)


@triton.jit
def _silu_mul(both, out, size, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    _start(EARLY)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gates = both + at // WIDTH * (2 * WIDTH) + at % WIDTH
    gate = tl.load(gates, at < size, other=0).to(tl.float32)
    up = tl.load(gates + WIDTH, at < size, other=0).to(tl.float32)
    tl.store(out + at, gate / (1 + tl.exp(-gate)) * up, at < size)


@triton.jit
def _combine(
    shares,
    weights,
    rows,
    out,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    _start(EARLY)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        row = slot if rows is None else tl.load(rows + slot).to(tl.int64)
        share = tl.load(shares + row * WIDTH + column, column < WIDTH, other=0)
        total += share.to(tl.float32) * tl.load(weights + slot)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
