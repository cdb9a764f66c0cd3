"""One row of the benchmark: f4gemm, the floor and the peers, checked and timed side by side."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from f4gemm.gpus import GPUS
from f4gemm.launcher.backends import driver_for
from f4gemm.launcher.select import Planned
from f4gemm.plan.launches import Plan
from f4gemm.quant.constants import Precision
from f4gemm.tools import plan_calls, timing
from f4gemm.tools.bench import host
from f4gemm.tools.bench.peers import Contender, Peer, read_floor
from f4gemm.tools.bench.report import Result
from f4gemm.tools.bench.workloads import Workload

_FINALISTS = 3


class Method(NamedTuple):
    device: torch.device
    precisions: Sequence[Precision]
    peers: Sequence[str]  # all that are installed, if it is empty
    cold_bytes: int
    try_all: bool = False
    chained: bool = True

    def capture(self, contender: Contender, work: Workload) -> timing.Captured:
        call = timing.chained(contender.call, work.a) if self.chained else contender.call
        return timing.capture(call, contender.copies, work.min_calls)

    def chosen(self, installed: Mapping[str, Peer]) -> dict[str, Peer]:
        return {
            name: peer
            for name, peer in installed.items()
            if name in (self.peers or installed) and set(self.precisions) & set(peer.precisions)
        }


class Rival(NamedTuple):
    """A peer on one workload."""

    peer: Peer
    contenders: Callable[[], Iterable[Contender]]


class _Entry(NamedTuple):
    """A contender that has been checked, and the precisions in whose results it appears."""

    name: str
    precisions: Sequence[Precision]
    graph: timing.Captured
    error: float | None = None
    tolerance: float = math.inf
    setting: str = ""


def plans(work: Workload, method: Method) -> list[Plan]:
    """All of ours that `measure` will launch."""
    found = []
    for precision in method.precisions:
        chosen = preview(work, precision)
        found += [chosen.plan, *(_candidates(chosen) if method.try_all else ())]
    return found


def measure(
    group: str, work: Workload, rivals: Mapping[str, Rival], method: Method
) -> list[Result]:
    """A result for each precision. All share the peers' times."""
    capture = partial(method.capture, work=work)

    def time_of(contender: Contender) -> float:
        return timing.replay_us([capture(contender)], 2)[0]

    entries, choices, failed = [], {}, {}
    for precision in method.precisions:
        chosen = preview(work, precision)
        one_plan = len(work.a) in chosen.plan.batch  # a long input runs in chunks
        best = _fastest_plan(chosen, work, time_of) if method.try_all and one_plan else None
        choices[precision] = chosen, best
        contenders = {"f4gemm": of_public_call(work, precision)}
        if one_plan and chosen.plan.launches[0].starts_early:
            contenders["serial"] = _of_plan(_serial(chosen.plan), chosen, work)
        if best:
            contenders["tuned"] = _of_plan(best, chosen, work)
        for name, contender in contenders.items():
            checked = error_of(contender, work, precision), work.tolerance(precision)
            entries.append(_Entry(name, [precision], capture(contender), *checked))

    for name, (peer, offered) in rivals.items():
        try:
            for contender in offered():
                try:
                    check = error_of(contender, work, "w4a16"), peer.tolerance, contender.setting
                    entries.append(_Entry(name, peer.precisions, capture(contender), *check))
                except Exception as error:
                    failed[f"{name} {contender.setting}".strip()] = _described(error)
        except Exception as error:
            failed[name] = _described(error)
    if (driver := driver_for(work.a.device)) and (floor := GPUS[driver.device.arch].read_floor):
        reader = read_floor(floor, driver, work.weights_read())
        entries.append(_Entry("floor", method.precisions, capture(reader)))

    times = timing.replay_us([entry.graph for entry in entries])
    results = []
    for precision, (chosen, best) in choices.items():
        mine = [(e, us) for e, us in zip(entries, times, strict=True) if precision in e.precisions]
        errors = [(e, e.error) for e, _ in mine if e.error is not None]
        result = Result(
            group,
            work.shape,
            config=chosen.plan.config,
            origin=chosen.selection.origin,
            tuned_config=best.config if best else None,
            us=_by_name(min, mine),
            host_us=_host_us(work.host_calls(precision), method.device),
            error=_by_name(partial(max, key=lambda e: math.inf if math.isnan(e) else e), errors),
            wrong=list({e.name: None for e, error in errors if not error < e.tolerance}),
            precision=precision,
            settings={f"{e.name} {e.setting}": us for e, us in mine if e.setting},
            failed=failed,
        )
        results.append(result)
    return results


def error_of(contender: Contender, work: Workload, precision: Precision) -> float:
    result = contender.call(turn := contender.copies - 1)
    assert result is not None
    return work.error(result, precision, turn)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip()


def preview(work: Workload, precision: Precision) -> Planned[Any]:
    chosen = work.preview(precision)
    assert chosen is not None
    return chosen


def _by_name(
    pick: Callable[[list[float]], float], values: Sequence[tuple[_Entry, float]]
) -> dict[str, float]:
    return {e.name: pick([v for other, v in values if other.name == e.name]) for e, _ in values}


def of_public_call(work: Workload, precision: Precision) -> Contender:
    calls = [work.public_call(precision, turn) for turn in range(work.turns)]
    return Contender(lambda turn: calls[turn](), work.turns)


def _serial(plan: Plan) -> Plan:
    """The same call, but starting only once the previous kernel has ended."""
    first, *others = plan.launches
    return dataclasses.replace(
        plan, launches=(dataclasses.replace(first, starts_early=False), *others)
    )


def _of_plan(plan: Plan, chosen: Planned[Any], work: Workload) -> Contender:
    out = work.a.new_full((len(work.a), chosen.problem.out.columns), torch.nan)
    return Contender(plan_calls.of_plan(plan, work.buffers, out), work.turns)


def _candidates(chosen: Planned[Any]) -> list[Plan]:
    problem, device = chosen.problem, chosen.device
    gpu = GPUS[device.arch]
    return [gpu.build(problem, c, device) for c in gpu.candidates(problem, device)]


def _fastest_plan(
    chosen: Planned[Any], work: Workload, time_of: Callable[[Contender], float]
) -> Plan:
    def time_over(turns: int, plan: Plan) -> float:
        return time_of(_of_plan(plan, chosen, work)._replace(copies=turns))

    few = min(work.turns, max(2, work.turns // 8))  # for a brief screening
    screened = sorted(_candidates(chosen), key=partial(time_over, few))
    return min(screened[:_FINALISTS], key=partial(time_over, work.turns))


def _host_us(calls: Mapping[str, host.Call], device: torch.device) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(7):
        for name, call in calls.items():
            times[name] += host.burst_us([call] * host.BURST, device)
    return {name: statistics.median(us) for name, us in times.items()}
