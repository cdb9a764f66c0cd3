"""The dense tiles, as they run on a stack of experts."""

from f4gemm.gpus.hopper.fused import FusedTile
from f4gemm.gpus.hopper.headers import Constants
from f4gemm.gpus.hopper.tiles import MAX_SHARED_BYTES
from f4gemm.gpus.hopper.wgmma import Margins, RingTile, StagedTile, WideTile
from f4gemm.plan.problems import GemmProblem

_NARROW_TOKENS = 32  # up to here, decoding hides the tensor cores' time
_WIDTHS = 3  # with a fourth, ptxas runs short of registers and waits for each wgmma
_GATHERING = 56  # a producer's registers, if it can have them
_MAX_DEPTH = 12


class SortedTile(RingTile):
    """Up to `tokens` rows of one expert, from slots that source/group.cu has sorted."""

    @property
    def widths(self) -> int:
        return 1 if self.tokens <= _NARROW_TOKENS else _WIDTHS

    @property
    def ring_bytes(self) -> int:
        """With the room of source/hidden.cuh."""
        rows = 64 * self.phases
        passed = min(self.tokens, 32 // self.phases) * (rows + 4) * 4
        return super().ring_bytes + self.rows // rows * passed

    def flaw(self) -> str | None:
        if self.slices != 1 or self.depth > _MAX_DEPTH:
            return f"it does not cut K, and takes a depth of up to {_MAX_DEPTH}"
        if self.widths > 1 and self.tokens % 32:
            return f"it takes tokens in 8s up to {_NARROW_TOKENS}, and beyond that in 32s"
        return super().flaw()

    def constants(self, problem: GemmProblem) -> Constants:
        return {**super().constants(problem), "WIDTHS": self.widths}


class Sorted16Tile(SortedTile, WideTile):
    """16-bit tensor cores, which hold the values of every precision exactly."""

    kind = "sorted16"

    @property
    def margins(self) -> Margins:
        if self.widths == 1:
            return (64, 32), (56, 48)
        return tuple((spare, _GATHERING) for spare in (96, 80, 72, 64))

    @property
    def k_step(self) -> int:
        return 256 if self.widths == 1 else 128

    def is_invariant(self, problem: GemmProblem) -> bool:
        """Blocks that fp16 cannot hold are added after each step, so its length then matters."""
        return self.token_type(problem) == "bf16" or self.k_step == 128


class Sorted8Tile(SortedTile, StagedTile):
    """fp8 tensor cores for the gate_up GEMM, or for a grouped one."""

    kind = "sorted8"

    @property
    def margins(self) -> Margins:
        if self.widths == 1:
            return (56, 48), (48, 48), (40, 48)
        return (64, _GATHERING), (48, _GATHERING), (40, 48), (32, 40), (32, 32)

    def is_invariant(self, problem: GemmProblem) -> bool:
        return False


class SlotTile(FusedTile):
    """One slot, or in the down GEMM the slots of one token. Nothing is sorted."""

    kind = "slots"

    @property
    def resident(self) -> int:
        """As far as the registers allow."""
        return max(1, {1: 1024, 2: 768}.get(self.depth, 512) // self.threads)

    def flaw(self) -> str | None:
        if self.tokens != 8 or self.rows % 32 or not 1 <= self.depth <= 4:
            return "it takes 8 tokens, rows in 32s and a depth of 1 to 4"
        return None if 0 < self.threads <= 512 else "rows times slices must be at most 512"

    def constants(self, problem: GemmProblem) -> Constants:
        return {**super().constants(problem), "RESIDENT": self.resident}

    def fits(self, problem: GemmProblem, splits: int, rows_of_a: int) -> bool:
        shared = self.bytes_for(problem, splits, rows_of_a, 1)
        return shared <= MAX_SHARED_BYTES and self.fits_grid(problem, splits)
