"""One shape of the benchmark: f4gemm, the floor and the peers, checked and timed side by side."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from f4gemm.gpus import GPUS
from f4gemm.launcher.backends import driver_for
from f4gemm.launcher.bind import bind
from f4gemm.launcher.select import Planned
from f4gemm.plan.launches import Plan
from f4gemm.quant.constants import Precision
from f4gemm.quant.format import dequantize
from f4gemm.tools import compiling, timing
from f4gemm.tools.bench import host
from f4gemm.tools.bench.peers import Contender, Peer, read_floor
from f4gemm.tools.bench.report import Result
from f4gemm.tools.bench.shapes import Shape
from f4gemm.tools.operands import random_inputs
from f4gemm.tools.timing import Weights

TOLERANCE = 2e-3  # rounding the output to bf16 alone costs 1.7e-3
_SMALL_OUTPUT = 4096  # the error of fewer values than this scatters, up to bf16's 2^-8
_LONG_CALL_FLOPS = 1e11  # calls this large fill a graph with fewer of them
_FINALISTS = 3


class Method(NamedTuple):
    device: torch.device
    precisions: Sequence[Precision]
    peers: Mapping[str, Peer]
    cold_bytes: int
    try_all: bool = False
    chained: bool = True


class _Entry(NamedTuple):
    """A contender that has been checked, and the precisions in whose results it appears."""

    name: str
    precisions: Sequence[Precision]
    contender: Contender
    error: float | None = None
    tolerance: float = math.inf


def compile_ahead(shapes: Sequence[Shape], method: Method) -> None:
    """Every kernel that `measure` will need, side by side."""
    plans = []
    with ThreadPoolExecutor(compiling.THREADS) as pool:
        for shape in shapes:
            a, _, codes, scales = inputs = random_inputs(*shape, method.device)
            weights = timing.cold_weights(inputs, 0)
            for precision in method.precisions:
                chosen = _preview(a, weights, precision)
                plans += [chosen.plan, *(_candidates(chosen) if method.try_all else ())]
            for peer in _peers(method).values():
                for contender in peer.prepare(a, codes, scales, 0) if peer.compiles else ():
                    pool.submit(contender.call, 0)  # a failure shows again when it is measured
        compiling.compile_plans(plans)


def measure(group: str, shape: Shape, method: Method) -> list[Result]:
    """A result for each precision. All share the peers' times."""
    m, n, k = shape
    a, _, codes, scales = inputs = random_inputs(m, n, k, method.device)
    weights = timing.cold_weights(inputs, method.cold_bytes)
    min_calls = 8 if 2 * m * n * k > _LONG_CALL_FLOPS else timing.MIN_CALLS

    def capture(contender: Contender) -> timing.Captured:
        call = timing.chained(contender.call, a) if method.chained else contender.call
        return timing.capture(call, contender.copies, min_calls)

    def time_of(contender: Contender) -> float:
        return timing.replay_us([capture(contender)], 2)[0]

    entries, choices = [], {}
    tolerance = TOLERANCE if m * n >= _SMALL_OUTPUT else 2**-8
    for precision in method.precisions:
        chosen = _preview(a, weights, precision)
        best = _fastest_plan(chosen, a, weights, time_of) if method.try_all else None
        choices[precision] = chosen, best
        contenders = {"f4gemm": _of_public_call(a, weights, precision)}
        if chosen.plan.launches[0].starts_early:
            contenders["serial"] = _of_plan(_serial(chosen.plan), chosen, a, weights)
        if best:
            contenders["tuned"] = _of_plan(best, chosen, a, weights)
        exact = inputs.product(precision)
        for name, contender in contenders.items():
            entries.append(
                _Entry(name, [precision], contender, _error(contender, exact), tolerance)
            )

    exact = inputs.product("w4a16")
    for name, peer in _peers(method).items():
        for contender in peer.prepare(a, codes, scales, method.cold_bytes):
            error = _error(contender, exact)
            entries.append(_Entry(name, peer.precisions, contender, error, peer.tolerance))
    if (driver := driver_for(a.device)) and (floor := GPUS[driver.device.arch].read_floor):
        entries.append(_Entry("floor", method.precisions, read_floor(floor, driver, weights)))

    times = timing.replay_us([capture(entry.contender) for entry in entries])
    bf16 = partial(torch.nn.functional.linear, a, dequantize(codes, scales, torch.bfloat16))
    results = []
    for precision, (chosen, best) in choices.items():
        mine = [(e, us) for e, us in zip(entries, times, strict=True) if precision in e.precisions]
        errors = [(e, e.error) for e, _ in mine if e.error is not None]
        ours = host.public_call(a, *weights[0], precision)
        result = Result(
            group,
            shape,
            config=chosen.plan.config,
            origin=chosen.selection.origin,
            tuned_config=best.config if best else None,
            us=_by_name(min, mine),
            host_us=_host_us({"f4gemm": ours, "bf16": bf16}, method.device),
            error=_by_name(partial(max, key=lambda e: math.inf if math.isnan(e) else e), errors),
            wrong=list({e.name: None for e, error in errors if not error < e.tolerance}),
            precision=precision,
        )
        results.append(result)
    return results


def _peers(method: Method) -> dict[str, Peer]:
    wanted = set(method.precisions)
    return {name: peer for name, peer in method.peers.items() if wanted & set(peer.precisions)}


def _preview(a: Tensor, weights: Weights, precision: Precision) -> Planned:
    chosen = host.public_plan(a, *weights[0], precision)
    assert chosen is not None
    return chosen


def _by_name(
    pick: Callable[[list[float]], float], values: Sequence[tuple[_Entry, float]]
) -> dict[str, float]:
    return {e.name: pick([v for other, v in values if other.name == e.name]) for e, _ in values}


def _of_public_call(a: Tensor, weights: Weights, precision: Precision) -> Contender:
    calls = [host.public_call(a, *weight, precision) for weight in weights]
    return Contender(lambda index: calls[index](), len(calls))


def _serial(plan: Plan) -> Plan:
    """The same call, but starting only once the previous kernel has ended."""
    first, *others = plan.launches
    return dataclasses.replace(
        plan, launches=(dataclasses.replace(first, starts_early=False), *others)
    )


def _of_plan(plan: Plan, chosen: Planned, a: Tensor, weights: Weights) -> Contender:
    driver = driver_for(a.device)
    assert driver
    run = bind(plan, driver)
    out = a.new_full((len(a), chosen.problem.n), torch.nan)

    def call(index: int) -> Tensor:
        codes, scales = weights[index]
        run(len(a), (a.data_ptr(), codes.data_ptr(), scales.data_ptr(), out.data_ptr()))
        return out

    return Contender(call, len(weights))


def _candidates(chosen: Planned) -> list[Plan]:
    problem, device = chosen.problem, chosen.device
    gpu = GPUS[device.arch]
    return [gpu.build(problem, c, device) for c in gpu.candidates(problem, device)]


def _fastest_plan(
    chosen: Planned, a: Tensor, weights: Weights, time_of: Callable[[Contender], float]
) -> Plan:
    few = weights[: max(2, len(weights) // 8)]  # for a brief screening
    plans = sorted(_candidates(chosen), key=lambda plan: time_of(_of_plan(plan, chosen, a, few)))
    return min(plans[:_FINALISTS], key=lambda plan: time_of(_of_plan(plan, chosen, a, weights)))


def _error(contender: Contender, exact: Tensor) -> float:
    result = contender.call(contender.copies - 1)
    assert result is not None
    return float((result[:, : exact.shape[1]].double() - exact).norm() / exact.norm())


def _host_us(calls: Mapping[str, host.Call], device: torch.device) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(7):
        for name, call in calls.items():
            times[name] += host.burst_us([call] * host.BURST, device)
    return {name: statistics.median(us) for name, us in times.items()}
