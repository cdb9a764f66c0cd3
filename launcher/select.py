"""The one selector: the caller's choice, else a table's, else the cost model's."""

import importlib
from collections.abc import Sequence
from functools import cache
from os import PathLike
from typing import Literal, NamedTuple, Protocol, cast

from f4gemm._errors import ArgumentError
from f4gemm._once import warn_once
from f4gemm.gpus.cdna import planner as gfx950
from f4gemm.hsaco import catalog
from f4gemm.plan.config import Config
from f4gemm.plan.launches import Arch, Device, Plan
from f4gemm.plan.problems import Problem, QuantizeProblem
from f4gemm.tables.lookup import lookup

_FOLDERS = {"gfx950": "cdna", "sm90": "hopper"}
Origin = Literal["forced", "table", "nearby", "model"]
Tables = Sequence[str | PathLike[str]] | None  # None: the search path


class Planner(Protocol):
    """An architecture: the module `launcher/<arch>/planner.py`. Pure, and needs no GPU."""

    def resolve(self, name: str) -> str:
        """The kernel's short name."""

    def candidates(self, problem: Problem, device: Device) -> list[Config]:
        """All that a tuner should try."""

    def refusal(self, problem: Problem, config: Config, device: Device) -> str | None:
        """Why the config cannot run the problem."""

    def rank(self, problem: Problem, device: Device) -> list[tuple[Config, float]]:
        """Configs with their modelled µs, best first."""

    def build(self, problem: Problem, config: Config, device: Device) -> Plan: ...

    def build_quantize(self, problem: QuantizeProblem, device: Device) -> Plan: ...


class Selection(NamedTuple):
    config: Config
    origin: Origin
    reason: str


@cache
def planner_for(arch: Arch) -> Planner:
    return cast(Planner, importlib.import_module(f"f4gemm.gpus.{_FOLDERS[arch]}.planner"))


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
    return Selection(_ranked(problem, device)[0], "model", f"{cause}; first in the model's ranking")


def _from_tables(problem: Problem, device: Device, tables: Tables) -> Selection | None:
    shape = problem.op, problem.m, problem.n, problem.k
    for row, origin in lookup(device.arch, device.compute_units, *shape, tables):
        if device.arch == "gfx950" and not gfx950.heeds(problem, row):
            continue
        if objection(problem, row.config, device) is None:
            reason = f"{row.origin} for {row.op} at M={row.m} by {row.by} ({row.where})"
            return Selection(row.config, origin, reason)
        # A sound row may still not suit this call, with its bias, say. That needs no warning.
        if fault := objection(Problem.dense(row.op, row.m, row.n, row.k), row.config, device):
            warn_once(f"{row.where}: the row for {row.config.kernel!r} is skipped: {fault}")
    return None


def objection(problem: Problem, config: Config, device: Device) -> str | None:
    """Why a table may not choose this config: it is unknown, cannot run, or needs making safe."""
    planner = planner_for(device.arch)
    try:
        planner.resolve(config.kernel)
    except ArgumentError as unknown:
        return str(unknown)
    refusal = planner.refusal(problem, config, device)
    return refusal or (gfx950.drawback(problem, config) if device.arch == "gfx950" else None)


def _ranked(problem: Problem, device: Device) -> list[Config]:
    ranking = planner_for(device.arch).rank(problem, device)
    if not ranking:
        raise ArgumentError(
            f"no {device.arch} kernel can address {_shape(problem)}; split the call along M or N"
        )
    return [config for config, _ in ranking]


def _forced(problem: Problem, device: Device, kernel: str, splits: int | None) -> Config:
    planner = planner_for(device.arch)
    name = planner.resolve(kernel)
    if splits is None:
        ranking = planner.rank(problem, device)
        splits = next((config.splits for config, _ in ranking if config.kernel == name), 1)
    config = Config(name, splits)
    if refusal := planner.refusal(problem, config, device):
        raise ArgumentError(
            f"kernel {name!r} cannot run {_shape(problem)}: {refusal}; name another or none"
        )
    return config


def _with_splits(problem: Problem, device: Device, splits: int) -> Config:
    planner = planner_for(device.arch)
    kernels = dict.fromkeys(config.kernel for config in _ranked(problem, device))
    # aiter's objects come last, since they add their slices in bf16.
    for kernel in sorted(kernels, key=catalog.known().__contains__):
        if not (refusal := planner.refusal(problem, Config(kernel, splits), device)):
            return Config(kernel, splits)
    raise ArgumentError(
        f"no kernel can split {_shape(problem)} {splits} ways ({refusal}); ask for fewer or none"
    )


def _shape(problem: Problem) -> str:
    return f"M={problem.m}, N={problem.n}, K={problem.k}"
