"""The tiles of source/wgmma.cu, which has one ring of stages and three ways of taking A."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple

from f4gemm.gpus.hopper import launches
from f4gemm.gpus.hopper.headers import Constants
from f4gemm.gpus.hopper.tiles import MAX_SHARED_BYTES, MIN_RING_K, Tile
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Device
from f4gemm.plan.launches import Args, Dim3, Grid
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.constants import ceil_div, round_up

_RING_AT = 1024  # the barriers come first
_RESERVED = 1024  # shared memory that CUDA keeps beside each block
_REGISTERS = 1 << 16  # of a multiprocessor
_MAX_WARPGROUPS = 4  # of consumers; one more produces
_MAX_PASSES = 8  # over the weights, for a tile of few tokens

Margins = tuple[tuple[int, int], ...]  # a consumer's spare registers and the producer's, best first


class Registers(NamedTuple):
    """Of one thread. A block starts with `launch` each, and its producers hand some over."""

    launch: int
    consumer: int
    producer: int


class RingTile(Tile):
    """`depth` counts the stages in shared memory."""

    source = "wgmma"
    staged: ClassVar[bool]  # whether a launch of its own prepares A

    @property
    @abstractmethod
    def margins(self) -> Margins: ...

    @abstractmethod
    def held_registers(self, phases: int) -> int:
        """Those that a consumer's sums and operands take."""

    @abstractmethod
    def token_type(self, problem: GemmProblem) -> str:
        """In which the tensor cores take A."""

    @cached_property
    def phases(self) -> int:
        """Warpgroups take 64 rows each if there is room for that many, or else twice 64."""
        return 1 if self.rows // 64 * self.slices <= _MAX_WARPGROUPS and self._registers(1) else 2

    @property
    def threads(self) -> int:
        return 128 * (self.rows // (64 * self.phases) * self.slices + 1)

    @property
    def ring_bytes(self) -> int:
        step = (self.tokens * self.token_bytes * 2 + self.rows) * self.k_step // 2
        return self.depth * (step + round_up(self.rows * 8, 1024))

    @cached_property
    def resident(self) -> int:
        registers = self._registers(self.phases)
        assert registers is not None
        by_memory = (MAX_SHARED_BYTES + _RESERVED) // (_RING_AT + self.ring_bytes + _RESERVED)
        return min(by_memory, _REGISTERS // (registers.launch * self.threads))

    def flaw(self) -> str | None:
        if self.rows not in (64, 128, 192, 256) or not 64 <= self.rows * self.slices <= 512:
            return "it takes 64 to 256 rows in 64s, and rows times slices up to 512"
        if self.tokens % 8 or not 0 < self.tokens <= 256:
            return "it takes tokens in 8s, up to 256"
        if self.rows % 128 and self.rows * self.slices > 64 * _MAX_WARPGROUPS:
            return "with 64 or 192 rows, rows times slices must be at most 256"
        if self.rows % (64 * self.phases) or not self._registers(self.phases):
            return "its sums do not fit in the registers"
        if not 2 <= self.depth <= 32 or self.depth % self.slices:
            return "its depth must be 2 to 32 and a multiple of its slices"
        reduction = self.reduction_bytes(self.tokens, 1) if self.cuts_k(1) else 0
        if _RING_AT + max(self.ring_bytes, reduction) > MAX_SHARED_BYTES:
            return "its stages do not fit in shared memory"
        return None

    def is_invariant(self, problem: GemmProblem) -> bool:
        return self.is_preferred(problem) and problem.k >= MIN_RING_K and self.slices == 1

    def suits(self, problem: GemmProblem) -> bool:
        few_passes = self.tokens >= 64 or problem.m <= _MAX_PASSES * self.tokens
        return self.is_preferred(problem) and problem.k >= MIN_RING_K and few_passes

    def grid(self, n: int, splits: int, multiprocessors: int) -> Grid:
        tokens, row_blocks = self.tokens, ceil_div(n, self.rows)
        at_once = multiprocessors * self.resident
        if self.cuts_k(splits):
            return lambda m: (ceil_div(m, tokens) * splits * row_blocks, 1, 1)

        def persistent(m: int) -> Dim3:
            # Blocks take several tiles, and equally many: a few stragglers cannot saturate memory.
            blocks = ceil_div(m, tokens) * row_blocks
            return ceil_div(blocks, ceil_div(blocks, at_once)), 1, 1

        return persistent

    def shared_bytes(self, problem: GemmProblem, splits: int) -> int:
        tokens = min(problem.m, self.tokens)
        reduction = self.reduction_bytes(tokens, splits) if self.cuts_k(splits) else 0
        return _RING_AT + max(self.ring_bytes, reduction)

    def constants(self, problem: GemmProblem) -> Constants:
        registers = self._registers(self.phases)
        assert registers is not None
        return {
            **super().constants(problem),
            "STAGED": int(self.staged),
            "TOKEN_TYPE": self.token_type(problem),
            "TOKEN_BITS": 8 * self.token_bytes,
            "STAGES": self.depth,
            "STEP_BLOCKS": self.k_step // 32,
            "PHASES": self.phases,
            "LAUNCH_REGISTERS": registers.launch,
            "CONSUMER_REGISTERS": registers.consumer,
            "PRODUCER_REGISTERS": registers.producer,
        }

    def prepare_a(
        self, plan: PlanBuilder, problem: GemmProblem, args: Args, device: Device
    ) -> Args:
        if not self.staged:
            return args
        return launches.plan_stage(plan, problem, args, self.token_bytes, device)

    def _registers(self, phases: int) -> Registers | None:
        """The fewest that will do; None if there are not enough."""
        warpgroups = self.rows // (64 * phases) * self.slices
        for spare, producer in self.margins:
            consumer = round_up(self.held_registers(phases) + spare, 8)
            launch = round_up(ceil_div(consumer * warpgroups + producer, warpgroups + 1), 8)
            if warpgroups and consumer < 256 and launch * (warpgroups + 1) * 128 <= _REGISTERS:
                most = (launch * (warpgroups + 1) - producer) // warpgroups // 8 * 8
                return Registers(launch, min(most, 248), producer)
        return None


class StagedTile(RingTile):
    """fp8 tensor cores, on A that a launch of source/stage.cu has quantized."""

    kind = "wgmma"
    precisions = ("w4a4", "w4a8")
    staged, k_step, token_bytes = True, 256, 1

    @property
    def margins(self) -> Margins:
        return (32, 32), (24, 32), (16, 24)

    def held_registers(self, phases: int) -> int:
        return self.tokens // 2 * (phases + 1) + 32  # a phase's product stands beside the sums

    def token_type(self, problem: GemmProblem) -> str:
        return "e4m3" if problem.precision == "w4a8" else "e5m2"

    def is_preferred(self, problem: GemmProblem) -> bool:
        return not problem.b_scale.uneven


class WideTile(RingTile):
    """16-bit tensor cores, on A that a launch of source/stage.cu has rearranged."""

    kind = "wide"
    staged, token_bytes = True, 2

    @property
    def k_step(self) -> int:
        """Long steps of many tokens would leave room for too few stages."""
        return 256 if self.tokens <= 64 else 128

    @property
    def margins(self) -> Margins:
        return (72, 40), (56, 40), (56, 32), (48, 40), (40, 32), (32, 32)

    def held_registers(self, phases: int) -> int:
        return self.tokens // 2 * phases + 32

    def token_type(self, problem: GemmProblem) -> str:
        return "fp16" if (problem.precision, problem.a.format) == ("w4a16", "fp16") else "bf16"

    def is_preferred(self, problem: GemmProblem) -> bool:
        return problem.precision == "w4a16" or problem.b_scale.uneven

    def is_invariant(self, problem: GemmProblem) -> bool:
        """The two kinds order K differently, and this one serves what the other cannot read."""
        needs_staging = problem.a.format == "fp32" or problem.precision != "w4a16"
        return super().is_invariant(problem) and self.staged == needs_staging


class DirectTile(WideTile):
    """16-bit tensor cores, on A as it is."""

    kind = "direct"
    precisions = ("w4a16",)
    staged, k_step = False, 128

    def unsupported(self, problem: GemmProblem, splits: int) -> str | None:
        if problem.a.format == "fp32":
            return "it reads only bfloat16 and float16"
        return super().unsupported(problem, splits)
