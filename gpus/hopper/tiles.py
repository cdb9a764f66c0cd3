"""The shapes that the two Hopper GEMM kernels can be compiled for, and their names."""

import functools
import re
from typing import Literal, NamedTuple

from f4gemm._errors import ArgumentError
from f4gemm.gpus.hopper.headers import Constant
from f4gemm.plan.launches import Dim3, Grid
from f4gemm.quant.constants import ceil_div, round_up

MAX_SHARED_BYTES = 227 * 1024
MAX_SPLITS = 8  # the largest portable cluster

NAME = re.compile(r"(fused|wgmma)_(\d{1,3})x(\d{1,3})_k(\d{1,2})_d(\d{1,2})")

_RING_AT = 1024  # the barriers come first
_MAX_WARPGROUPS = 4  # of consumers; one more produces


class Registers(NamedTuple):
    """Of one thread. A block starts with `launch` each, and its producers hand some over."""

    launch: int
    consumer: int
    producer: int


def _registers(tokens: int, phases: int, warpgroups: int) -> Registers | None:
    """The fewest that hold the sums, a phase's product and its weights; None if there are none."""
    held = tokens // 2 * (phases + 1) + 32
    for spare, producer in ((32, 32), (24, 32), (16, 24)):
        consumer = round_up(held + spare, 8)
        launch = round_up(ceil_div(consumer * warpgroups + producer, warpgroups + 1), 8)
        if consumer < 256 and launch * (warpgroups + 1) <= 512:
            most = (launch * (warpgroups + 1) - producer) // warpgroups // 8 * 8
            return Registers(launch, min(most, 248), producer)
    return None


class Tile(NamedTuple):
    """A block's share of the output: `tokens` of M by `rows` of N.

    Its warps cut K into `slices`. `depth` counts the buffers between memory and the tensor cores:
    units in each warp's registers (fused), or stages in shared memory (wgmma).
    """

    kind: Literal["fused", "wgmma"]
    tokens: int
    rows: int
    slices: int
    depth: int

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.tokens}x{self.rows}_k{self.slices}_d{self.depth}"

    @property
    def k_step(self) -> int:
        return 128 if self.kind == "fused" else 256

    @property
    def phases(self) -> int:
        """wgmma's warpgroups take 64 rows each if there is room for that many, or else twice 64."""
        warpgroups = self.rows // 64 * self.slices
        fit = warpgroups <= _MAX_WARPGROUPS and _registers(self.tokens, 1, warpgroups)
        return 1 if fit else 2

    @property
    def warpgroups(self) -> int:
        return self.rows // (64 * self.phases) * self.slices

    @property
    def threads(self) -> int:
        return self.rows * self.slices if self.kind == "fused" else 128 * (self.warpgroups + 1)

    def cuts_k(self, splits: int) -> bool:
        """Whether sums must be reduced, over a block's warps or a cluster's blocks."""
        return splits > 1 or self.slices > 1

    def grid(self, n: int, splits: int, multiprocessors: int) -> Grid:
        tokens, row_blocks = self.tokens, ceil_div(n, self.rows)
        if self.kind == "fused":
            return lambda m: (ceil_div(m, tokens) * splits, row_blocks, 1)
        if self.cuts_k(splits):
            return lambda m: (ceil_div(m, tokens) * splits * row_blocks, 1, 1)

        def persistent(m: int) -> Dim3:
            # Blocks take several tiles, and equally many: a few stragglers cannot saturate memory.
            blocks = ceil_div(m, tokens) * row_blocks
            return ceil_div(blocks, ceil_div(blocks, multiprocessors)), 1, 1

        return persistent

    def shared_bytes(self, m: int, k: int, splits: int) -> int:
        tokens = min(m, self.tokens)
        if self.kind == "fused":
            units = ceil_div(ceil_div(k, self.k_step), splits)
            return 16 + tokens * (units * 256 + 64) + self._reduction_bytes(tokens, splits)
        ring = self.depth * (self.tokens * 256 + self.rows * 128 + round_up(self.rows * 8, 1024))
        reduction = self._reduction_bytes(tokens, splits) if self.cuts_k(splits) else 0
        return _RING_AT + max(ring, reduction)

    def _reduction_bytes(self, tokens: int, splits: int) -> int:
        inbox = round_up(ceil_div(tokens * self.rows, 128), splits) * 512 if splits > 1 else 0
        return self.slices * tokens * (self.rows + 4) * 4 + inbox

    def constants(self) -> tuple[Constant, ...]:
        shape = (("TOKENS", self.tokens), ("ROWS", self.rows), ("SLICES", self.slices))
        if self.kind == "fused":
            return (*shape, ("DEPTH", self.depth))
        registers = _registers(self.tokens, self.phases, self.warpgroups)
        assert registers is not None
        return (
            *shape,
            ("STAGES", self.depth),
            ("PHASES", self.phases),
            ("LAUNCH_REGISTERS", registers.launch),
            ("CONSUMER_REGISTERS", registers.consumer),
            ("PRODUCER_REGISTERS", registers.producer),
        )

    def flaw(self) -> str | None:
        """Why no kernel of this shape can be built."""
        if self.kind == "fused":
            if self.tokens not in (8, 16, 32) or self.rows % 32 or not 1 <= self.depth <= 4:
                return "it takes 8, 16 or 32 tokens, rows in 32s and a depth of 1 to 4"
            if not 0 < self.threads <= 512 or self.threads % (16 * self.tokens):
                return "rows times slices must be a multiple of 16 times its tokens, up to 512"
            return None
        if self.rows not in (64, 128, 192, 256) or not 64 <= self.rows * self.slices <= 512:
            return "it takes 64 to 256 rows in 64s, and rows times slices up to 512"
        if self.tokens % 8 or not self.tokens:
            return "it takes tokens in 8s"
        if self.rows % 128 and self.rows * self.slices > 64 * _MAX_WARPGROUPS:
            return "with 64 or 192 rows, rows times slices must be at most 256"
        registers = _registers(self.tokens, self.phases, self.warpgroups)
        if self.rows % (64 * self.phases) or not registers:
            return "its sums do not fit in the registers"
        if not 2 <= self.depth <= 32 or self.depth % self.slices:
            return "its depth must be 2 to 32 and a multiple of its slices"
        if self.shared_bytes(self.tokens, 0, 1) > MAX_SHARED_BYTES:
            return "its stages do not fit in shared memory"
        return None


@functools.lru_cache(maxsize=1024)
def parse(name: str) -> Tile:
    """`name` must match NAME."""
    kind, *sizes = re.split(r"_[kd]?|x", name)
    tile = Tile("fused" if kind == "fused" else "wgmma", *map(int, sizes))
    if flaw := tile.flaw():
        raise ArgumentError(f"kernel={name!r} cannot be built: {flaw}")
    return tile
