"""`explain`: the selection and the Plan of a shape, as plain data. Needs no GPU and no torch."""

from typing import Any

from f4gemm._errors import ArgumentError
from f4gemm.gpus import DEFAULT_ARCH, GPUS
from f4gemm.launcher.select import Planned, Tables, plan_call
from f4gemm.launcher.shapes import checked_problem
from f4gemm.plan.config import Config, Op
from f4gemm.plan.family import Ranking
from f4gemm.plan.launches import Launch, Plan, Pointer
from f4gemm.quant.constants import Precision
from f4gemm.tables.shapes import Shape


def explain(
    m: int,
    n: int,
    k: int,
    *,
    op: Op = "quant_gemm",
    arch: str = DEFAULT_ARCH,
    tables: Tables = None,
    precision: Precision = "w4a4",
    experts: int = 0,
    top_k: int = 0,
) -> dict[str, Any]:
    """Which kernel a contiguous bfloat16 call of this shape gets, why, and what it launches.

    `op` is `"quant_gemm"`, `"gemm"` for an A that is already quantized, `"grouped"` with `experts`,
    or `"experts"` with `experts` and `top_k`: a layer whose intermediate size is `n` and hidden
    size is `k`. `tables` is a list of CSV files in place of the usual search path; `[]` leaves the
    cost model alone.
    """
    if arch not in tuple(GPUS):
        raise ArgumentError(f"arch is {arch!r}; pass {' or '.join(map(repr, GPUS))}")
    if tables is not None and not isinstance(tables, list | tuple):
        raise ArgumentError(f"tables is {tables!r}; pass a list of CSV paths, or None")
    problem = checked_problem(Shape(op, m, n, k, precision, experts, top_k))
    return describe(plan_call(problem, GPUS[arch].device, tables=tables), problem.m)


def describe(planned: Planned[Any], m: int) -> dict[str, Any]:
    """Only lists, dicts, strings and numbers, so that it can be written as JSON."""
    problem, device, selection, plan = planned
    ranking = GPUS[device.arch].rank(problem, device)
    return {
        "m": m,
        "n": problem.n,
        "k": problem.k,
        **({"experts": problem.experts, "top_k": problem.top_k} if problem.experts else {}),
        "op": problem.op,
        "precision": problem.precision,
        "arch": device.arch,
        "m_range": [problem.batch[0], problem.batch[-1]],
        "kernel": plan.config.kernel,
        "split_k": plan.config.log2_splits,
        "splits": plan.config.splits,
        "origin": selection.origin,
        "reason": selection.reason + _passed_over(planned, ranking),
        "ranking": list(dict.fromkeys(config.kernel for config, _ in ranking)),
        "modelled": [_describe_estimate(planned, *entry) for entry in ranking],
        "scratch_bytes": plan.scratch_bytes,
        "scratch": {name: region._asdict() for name, region in plan.scratch.items()},
        "launches": [_describe_launch(plan, launch, m) for launch in plan.launches_at(m)],
    }


def _passed_over(planned: Planned[Any], ranking: Ranking) -> str:
    """Why the ranking does not start with the lowest modelled time."""
    if planned.selection.origin != "model":
        return ""
    fastest, us = min(ranking, key=lambda entry: entry[1])
    if us == ranking[0][1]:
        return ""
    why = GPUS[planned.device.arch].family(fastest).why_later
    return f". {fastest} is modelled at only {us:.2f} µs, but {why}"


def _describe_estimate(planned: Planned[Any], config: Config, us: float) -> dict[str, Any]:
    problem, device, *_ = planned
    why = GPUS[device.arch].family(config).cost_terms(problem, config, device)
    return {**config._asdict(), "us": us, **({"why": why} if why else {})}


def _describe_launch(plan: Plan, launch: Launch, m: int) -> dict[str, Any]:
    return {
        "symbol": launch.kernel.symbol,
        "grid": list(launch.grid(m)),
        "block": list(launch.block),
        "cluster": launch.cluster,
        "lds_bytes": launch.lds_bytes,
        "args": {name: _describe_value(plan, value) for name, value in launch.args_at(m).items()},
    }


def _describe_value(plan: Plan, value: int | float | Pointer) -> int | float | str:
    if not isinstance(value, Pointer):
        return value
    name, offset = value
    if name in plan.scratch:
        name, offset = "scratch", plan.scratch[name].offset + offset
    return f"{name}+{offset}" if offset else name
