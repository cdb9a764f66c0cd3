"""`explain`: the selection and the Plan of a shape, as plain data. Needs no GPU and no torch."""

import operator
from dataclasses import replace
from typing import Any, get_args

from f4gemm._errors import ArgumentError
from f4gemm.gpus.cdna import planner as gfx950
from f4gemm.launcher import settings
from f4gemm.launcher.select import Selection, Tables, planner_for, select
from f4gemm.plan.config import Config, Op
from f4gemm.plan.launches import DEVICES, Arch, Device, Launch, Plan, Pointer
from f4gemm.plan.problems import MAX_K, MAX_M, MAX_N, Problem
from f4gemm.quant.constants import BLOCK


def explain(
    m: int, n: int, k: int, *, op: Op = "quant_gemm", arch: Arch = "gfx950", tables: Tables = None
) -> dict[str, Any]:
    """Which kernel a dense bfloat16 call of this shape gets, why, and what it launches.

    `op` is `"quant_gemm"`, or `"gemm"` for an A that is already quantized. `tables` is a list of
    CSV files in place of the usual search path; `[]` leaves the cost model alone.
    """
    if arch not in get_args(Arch):
        raise ArgumentError(f"arch is {arch!r}; pass 'gfx950' or 'sm90'")
    if tables is not None and not isinstance(tables, list | tuple):
        raise ArgumentError(f"tables is {tables!r}; pass a list of CSV paths, or None")
    problem, device = dense_problem(m, n, k, op), DEVICES[arch]
    selection = select(problem, device, tables=tables)
    plan = planner_for(arch).build(problem, selection.config, device)
    return describe(problem, device, selection, plan)


def dense_problem(m: int, n: int, k: int, op: Op) -> Problem:
    """`Problem.dense` for sizes that a user gave, under the settings in force."""
    if op not in get_args(Op):
        raise ArgumentError(f"op is {op!r}; pass 'quant_gemm' or 'gemm'")
    m, n, k = _size("m", m, MAX_M), _size("n", n, MAX_N), _size("k", k, MAX_K)
    if k % BLOCK:
        raise ArgumentError(f"k is {k}; pass a multiple of {BLOCK}")
    problem = Problem.dense(op, m, n, k)
    return replace(
        problem, batch_invariant=settings.batch_invariant(), aiter_only=settings.aiter_only()
    )


def describe(problem: Problem, device: Device, selection: Selection, plan: Plan) -> dict[str, Any]:
    """Only lists, dicts, strings and numbers, so that it can be written as JSON."""
    ranking = planner_for(device.arch).rank(problem, device)
    return {
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "op": problem.op,
        "arch": device.arch,
        "kernel": plan.config.kernel,
        "split_k": plan.config.log2_splits,
        "splits": plan.config.splits,
        "origin": selection.origin,
        "reason": selection.reason,
        "ranking": list(dict.fromkeys(config.kernel for config, _ in ranking)),
        "modelled": [_describe_estimate(problem, device, *entry) for entry in ranking],
        "scratch_bytes": plan.scratch_bytes,
        "launches": [_describe_launch(launch) for launch in plan.launches],
    }


def _describe_estimate(
    problem: Problem, device: Device, config: Config, us: float
) -> dict[str, Any]:
    terms = {"why": gfx950.why(problem, config, device)} if device.arch == "gfx950" else {}
    return {"kernel": config.kernel, "splits": config.splits, "us": us, **terms}


def _describe_launch(launch: Launch) -> dict[str, Any]:
    return {
        "symbol": launch.kernel.symbol,
        "grid": list(launch.grid),
        "block": list(launch.block),
        "cluster": launch.cluster,
        "lds_bytes": launch.lds_bytes,
        "args": {name: _describe_value(value) for name, value in launch.args.items()},
    }


def _describe_value(value: int | float | Pointer) -> int | float | str:
    if isinstance(value, Pointer):
        return f"{value.buffer}+{value.offset}" if value.offset else value.buffer
    return value


def _size(name: str, value: int, limit: int) -> int:
    if not hasattr(value, "__index__") or not 1 <= operator.index(value) <= limit:
        raise ArgumentError(f"{name} is {value!r}; pass an integer from 1 to {limit:,}")
    return operator.index(value)
