"""The tiles of source/fused.cu: `mma.sync`, for few tokens and a short K."""

from f4gemm.gpus.hopper.headers import Constants
from f4gemm.gpus.hopper.tiles import MIN_RING_K, Tile
from f4gemm.plan.launches import Grid
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.constants import ceil_div

_MAX_GRID_Y = (1 << 16) - 1
_MAX_UNBUFFERED_K = 2048  # for a tile that loads nothing ahead
_MAX_PASSES = 8  # over the weights


class FusedTile(Tile):
    """`depth` counts the steps of weights that each warp holds in registers."""

    kind = source = "fused"
    k_step, token_bytes = 128, 2

    @property
    def threads(self) -> int:
        return self.rows * self.slices

    def flaw(self) -> str | None:
        if self.tokens not in (8, 16, 32) or self.rows % 32 or not 1 <= self.depth <= 4:
            return "it takes 8, 16 or 32 tokens, rows in 32s and a depth of 1 to 4"
        if not 0 < self.threads <= 512 or self.threads % (16 * self.tokens):
            return "rows times slices must be a multiple of 16 times its tokens, up to 512"
        return None

    def is_invariant(self, problem: GemmProblem) -> bool:
        return problem.k < MIN_RING_K

    def suits(self, problem: GemmProblem) -> bool:
        if problem.k < MIN_RING_K:
            return True
        buffered = self.depth > 1 or problem.k <= _MAX_UNBUFFERED_K
        return buffered and problem.m <= _MAX_PASSES * self.tokens

    def grid(self, n: int, splits: int, multiprocessors: int) -> Grid:
        tokens, row_blocks = self.tokens, ceil_div(n, self.rows)
        return lambda m: (ceil_div(m, tokens) * splits, row_blocks, 1)

    def fits_grid(self, problem: GemmProblem, splits: int) -> bool:
        return super().fits_grid(problem, splits) and problem.n <= _MAX_GRID_Y * self.rows

    def shared_bytes(self, problem: GemmProblem, splits: int) -> int:
        tokens = min(problem.m, self.tokens)
        return self.bytes_for(problem, splits, tokens, tokens)

    def bytes_for(self, problem: GemmProblem, splits: int, rows_of_a: int, rows_out: int) -> int:
        steps = ceil_div(problem.k, self.k_step * splits)
        terms = 2 if (problem.precision, problem.a.format) == ("w4a16", "fp16") else 1
        return 16 + rows_of_a * (steps * terms * 256 + 64) + self.reduction_bytes(rows_out, splits)

    def constants(self, problem: GemmProblem) -> Constants:
        resident = 1 if self.threads > 256 else 2
        return {**super().constants(problem), "DEPTH": self.depth, "RESIDENT": resident}
