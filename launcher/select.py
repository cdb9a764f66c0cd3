"""The one selector: the caller's choice, else a table's, else the cost model's."""

from collections.abc import Sequence
from os import PathLike
from typing import Generic, Literal, cast

from typing_extensions import NamedTuple  # Python 3.10's cannot be generic

from f4gemm._errors import ArgumentError
from f4gemm._once import warn_once
from f4gemm.gpus import GPUS
from f4gemm.launcher import quarantine
from f4gemm.launcher.shapes import problem_of
from f4gemm.plan.batches import batch_range, sharing_range
from f4gemm.plan.config import Config, Device
from f4gemm.plan.family import P, Problem
from f4gemm.plan.launches import Plan
from f4gemm.tables.lookup import lookup, tuned_sizes

Origin = Literal["forced", "table", "nearby", "model"]
Tables = Sequence[str | PathLike[str]] | None  # None: the search path


class Selection(NamedTuple):
    config: Config
    origin: Origin
    reason: str
    measured: bool = False  # by a row for exactly this shape


class Planned(NamedTuple, Generic[P]):
    """A call's Plan. `problem.batch` holds each M that gets it; `plan.batch` may be wider."""

    problem: P
    device: Device
    selection: Selection
    plan: Plan

    @property
    def is_miss(self) -> bool:
        """Whether tuning this shape could change the choice."""
        _, origin, _, measured = self.selection
        return not (measured or origin == "forced" or self.problem.batch_invariant)


def plan_call(
    problem: P,
    device: Device,
    kernel: str | None = None,
    splits: int | None = None,
    tables: Tables = None,
) -> Planned[P]:
    reads_tables = kernel is None and splits is None and not problem.batch_invariant
    stack = problem.experts, problem.top_k
    tuned = tuned_sizes(*device, problem.n, problem.k, tables, *stack) if reads_tables else ()
    ranged = cast(P, problem.for_batch(batch_range(problem.m, tuned)))
    try:
        selection = select(ranged, device, kernel, splits, tables)
    except ArgumentError:  # a kernel's limit may lie within the range
        ranged, selection = problem, select(problem, device, kernel, splits, tables)
    return Planned(ranged, device, selection, _widest_plan(ranged, selection.config, device))


def _widest_plan(problem: Problem, config: Config, device: Device) -> Plan:
    """The Plan for a whole octave of M, if that launches the same kernels.

    Ranges can then share a bound call. With hundreds of them, each call would find its own out of
    the CPU's caches, which doubles the host time.
    """
    gpu = GPUS[device.arch]
    plan, wide = gpu.build(problem, config, device), problem.for_batch(sharing_range(problem.batch))
    if wide.batch == problem.batch or gpu.unsupported(wide, config, device):
        return plan
    shared = gpu.build(wide, config, device)
    return shared if shared.outline() == plan.outline() else plan


def select(
    problem: Problem,
    device: Device,
    kernel: str | None = None,
    splits: int | None = None,
    tables: Tables = None,
) -> Selection:
    if kernel is not None:
        return Selection(_forced(problem, device, kernel, splits), "forced", "named by the caller")
    if splits is not None:
        return Selection(_with_splits(problem, device, splits), "forced", "split by the caller")
    # A table gives each M its own kernel, and with it its own order of additions.
    if not problem.batch_invariant and (selection := _from_tables(problem, device, tables)):
        return selection
    cause = "batch-invariant mode ignores tables" if problem.batch_invariant else "no row applies"
    first = quarantine.first_allowed(problem, _ranked(problem, device), device)
    return Selection(first, "model", f"{cause}; first in the model's ranking")


def unsuitable(problem: Problem, config: Config, device: Device) -> str | None:
    """Why a table may not choose this config: it is unknown, cannot run, or needs a workaround."""
    gpu = GPUS[device.arch]
    try:
        family = gpu.family(config)
    except ArgumentError as unknown:
        return str(unknown)
    return gpu.unsupported(problem, config, device) or family.workaround(problem, config)


def _from_tables(problem: Problem, device: Device, tables: Tables) -> Selection | None:
    key = *device, problem.op, problem.m, problem.n, problem.k
    for row, origin in lookup(*key, tables, problem.precision, problem.experts, problem.top_k):
        if unsuitable(problem, row.config, device) is None:
            follows = GPUS[device.arch].family(row.config).follows_row(problem, row.config, row.op)
            if follows and quarantine.allows(problem, row.config, device):
                reason = f"{row.origin} for {row.op} at M={row.m} by {row.by} ({row.where})"
                measured = (origin, row.origin) == ("table", "measured")
                return Selection(row.config, origin, reason, measured)
            continue
        # A valid row may still not suit this call, with its bias, say. That needs no warning.
        if fault := unsuitable(problem_of(row.shape), row.config, device):
            warn_once(f"{row.where}: the row for {row.config.kernel!r} is skipped: {fault}")
    return None


def _ranked(problem: Problem, device: Device) -> list[Config]:
    ranking = GPUS[device.arch].rank(problem, device)
    if not ranking:
        raise ArgumentError(
            f"no {device.arch} kernel can address {_shape(problem)} at {problem.precision}; "
            "split the call along M or N"
        )
    return [config for config, _ in ranking]


def _forced(problem: Problem, device: Device, kernel: str, splits: int | None) -> Config:
    gpu = GPUS[device.arch]
    _, name = gpu.resolve(kernel)
    if splits is None:
        ranking = gpu.rank(problem, device)
        splits = next((config.splits for config, _ in ranking if config.kernel == name), 1)
    config = Config(name, splits)
    if cause := gpu.unsupported(problem, config, device):
        raise ArgumentError(
            f"kernel {name!r} cannot run {_shape(problem)}: {cause}; name another kernel, or "
            "leave the choice to f4gemm"
        )
    return config


def _with_splits(problem: Problem, device: Device, splits: int) -> Config:
    gpu = GPUS[device.arch]
    configs = dict.fromkeys(Config(config.kernel, splits) for config in _ranked(problem, device))
    for config in sorted(configs, key=lambda config: gpu.family(config).bf16_splits):
        if not (cause := gpu.unsupported(problem, config, device)):
            return config
    raise ArgumentError(
        f"no kernel can split {_shape(problem)} {splits} ways ({cause}); ask for fewer splits"
    )


def _shape(problem: Problem) -> str:
    stack = f", top {problem.top_k} of {problem.experts} experts" if problem.experts else ""
    return f"M={problem.m}, N={problem.n}, K={problem.k}{stack}"
