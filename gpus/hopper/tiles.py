"""What the tiles of all Hopper GEMM kernels have in common."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from typing_extensions import Self

from f4gemm.gpus.hopper.headers import Constants
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Device
from f4gemm.plan.launches import Args, Grid
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.constants import PRECISIONS, Precision, ceil_div, round_up

MAX_SHARED_BYTES = 227 * 1024
MAX_SPLITS = 8  # the largest portable cluster
MIN_RING_K = 128  # below this the steps of a ring are mostly padding, and staged A outgrows A
NOT_INVARIANT = "it adds in another order than the kernels of batch-invariant mode"

_MAX_BLOCKS = 1 << 30
_MAX_SPLIT_BLOCKS = (1 << 28) - 1  # as far as the kernels divide exactly


@dataclass(frozen=True)
class Tile(ABC):
    """A block's share of the output: `tokens` of M by `rows` of N. Each kernel has a subclass.

    Its warps cut K into `slices`. `depth` counts the buffers between memory and the tensor cores.
    """

    tokens: int
    rows: int
    slices: int
    depth: int

    kind: ClassVar[str]  # how its names begin
    source: ClassVar[str]
    token_bytes: ClassVar[int]  # of one value of A, in shared memory
    precisions: ClassVar[tuple[Precision, ...]] = PRECISIONS

    @classmethod
    def of(cls, shape: str) -> Self:
        """From the end of a name, such as "32x128_k2_d8"."""
        return cls(*map(int, re.findall(r"\d+", shape)))

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.tokens}x{self.rows}_k{self.slices}_d{self.depth}"

    @property
    @abstractmethod
    def k_step(self) -> int: ...

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    def resident(self) -> int:
        """Blocks that a multiprocessor can be counted on to run at once."""
        return 1

    @abstractmethod
    def flaw(self) -> str | None:
        """Why no kernel of this shape can be built."""

    @abstractmethod
    def is_invariant(self, problem: GemmProblem) -> bool:
        """For one K and precision, all tiles that say so add a row's products in one order."""

    @abstractmethod
    def suits(self, problem: GemmProblem) -> bool:
        """Whether it is worth ranking."""

    @abstractmethod
    def grid(self, n: int, splits: int, multiprocessors: int) -> Grid: ...

    @abstractmethod
    def shared_bytes(self, problem: GemmProblem, splits: int) -> int: ...

    def is_preferred(self, problem: GemmProblem) -> bool:
        """fp8 is faster than 16 bits, unless the weight's scales are too uneven for it."""
        return True

    def constants(self, problem: GemmProblem) -> Constants:
        return {"TOKENS": self.tokens, "ROWS": self.rows, "SLICES": self.slices}

    def prepare_a(
        self, plan: PlanBuilder, problem: GemmProblem, args: Args, device: Device
    ) -> Args:
        """Add any launch that must come first. Returns the GEMM's arguments."""
        return args

    def cuts_k(self, splits: int) -> bool:
        """Whether sums must be reduced, over a block's warps or a cluster's blocks."""
        return splits > 1 or self.slices > 1

    def count(self, problem: GemmProblem) -> int:
        return ceil_div(problem.m, self.tokens) * ceil_div(problem.n, self.rows)

    def unsupported(self, problem: GemmProblem, splits: int) -> str | None:
        if problem.batch_invariant and not (self.is_invariant(problem) and splits == 1):
            return NOT_INVARIANT
        if splits > MAX_SPLITS:
            return f"a cluster holds at most {MAX_SPLITS} splits, not {splits}"
        if self.shared_bytes(problem, splits) > MAX_SHARED_BYTES:
            return f"it does not fit in shared memory with {splits} split(s)"
        if not self.fits_grid(problem, splits):
            return "its tiles are too small for a grid to hold them all"
        return None

    def fits_grid(self, problem: GemmProblem, splits: int) -> bool:
        return self.count(problem) * splits <= (_MAX_BLOCKS if splits == 1 else _MAX_SPLIT_BLOCKS)

    def reduction_bytes(self, tokens: int, splits: int) -> int:
        inbox = round_up(ceil_div(tokens * self.rows, 128), splits) * 512 if splits > 1 else 0
        return self.slices * tokens * (self.rows + 4) * 4 + inbox
