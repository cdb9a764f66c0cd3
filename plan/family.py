"""A kernel family: kernels that share their source, their limits and a cost model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Generic, NamedTuple

from typing_extensions import TypeVar

from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config, Device, Op
from f4gemm.plan.experts import ExpertsProblem, GroupedProblem
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.constants import Precision

Problem = GemmProblem | GroupedProblem | ExpertsProblem
P = TypeVar("P", bound=Problem, default=GemmProblem)
Ranking = list[tuple[Config, float]]  # with modelled µs


class SelfTest(NamedTuple):
    """A call that `f4gemm doctor` checks against float64."""

    config: Config
    shape: tuple[int, ...]  # M, N and K; for a stack of experts, then their number and top-k
    precision: Precision = "w4a4"


class Family(ABC, Generic[P]):
    """Pure, and needs no GPU. What it says of a problem holds for every M in `problem.batch`."""

    source = "f4gemm"
    ops: tuple[str, ...] = ("quant_gemm", "gemm")  # those of the problems that it takes
    precisions: tuple[Precision, ...] = ("w4a4",)
    bf16_splits = False  # split-K adds its slices in bf16
    why_later = "its family is in a later tier"  # than another, whatever their modelled times

    @abstractmethod
    def listing(self) -> Iterable[Mapping[str, object]]:
        """For `f4gemm list`: each kernel's "name", "status" and "notes", and any further facts."""

    @abstractmethod
    def resolve(self, name: str) -> str | None:
        """The short name. None if it is another family's; raises if it is a faulty one of ours."""

    @abstractmethod
    def unsupported(self, problem: P, config: Config, device: Device) -> str | None:
        """Why the config cannot run the problem."""

    @abstractmethod
    def rank(self, problem: P, device: Device) -> Ranking:
        """The configs that may be used by default, in any order."""

    @abstractmethod
    def plan(self, plan: PlanBuilder, problem: P, config: Config, device: Device) -> int:
        """Add the launches. Returns the split count, less any that would have no work."""

    def precisions_of(self, kernel: str) -> tuple[Precision, ...]:
        """For a name from `resolve` or `listing`."""
        return self.precisions

    def tier(self, problem: P) -> int:
        """Lower tiers rank first. Modelled times are compared only within a tier."""
        return 0

    def candidates(self, problem: P, device: Device) -> list[Config]:
        """What a tuner should try."""
        return [config for config, _ in self.rank(problem, device)]

    def workaround(self, problem: P, config: Config) -> str | None:
        """The cost that leaves a supported config to callers who name it."""
        return None

    def follows_row(self, problem: P, config: Config, timed: Op) -> bool:
        """Whether a table row with this config, which timed that operation, applies."""
        return True

    def slices(self, problem: P, config: Config) -> int:
        """The slices of K that a Plan with this config runs."""
        return config.splits

    def reads_shuffled_b(self, kernel: str) -> bool:
        return True

    def cost_terms(self, problem: P, config: Config, device: Device) -> str | None:
        """What lies behind a modelled time, for `explain`."""
        return None

    def self_tests(self, every_kernel: bool) -> Iterable[SelfTest]:
        return ()
