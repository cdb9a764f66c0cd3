"""One shape of the benchmark: f4gemm, the floor and the peers, checked and timed side by side."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from f4gemm.launcher.api import quant_gemm
from f4gemm.launcher.bind import bind
from f4gemm.launcher.options import Options
from f4gemm.launcher.preview import Preview, preview
from f4gemm.launcher.select import planner_for
from f4gemm.plan.launches import Plan
from f4gemm.quant import reference
from f4gemm.quant.format import dequantize, quantize
from f4gemm.quant.layouts import shuffle_scales, shuffle_weight
from f4gemm.tools import timing
from f4gemm.tools.bench.peers import Contender, Peer, read_floor
from f4gemm.tools.bench.report import Result
from f4gemm.tools.bench.shapes import Shape

TOLERANCE = 2e-3  # rounding the output to bf16 alone costs 1.7e-3
_SMALL_OUTPUT = 4096  # the error of fewer values than this scatters, up to bf16's 2^-8
_LONG_CALL_FLOPS = 1e11  # calls this large fill a graph with fewer of them
_FINALISTS = 3

Weights = list[tuple[Tensor, Tensor]]


def measure(
    group: str, shape: Shape, peers: Mapping[str, Peer], cold_bytes: int, try_all: bool
) -> Result:
    m, n, k = shape
    generator = torch.Generator("cuda").manual_seed(0)
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16, generator=generator)
    a, (codes, scales) = normal(m, k), quantize(normal(n, k), "even")
    count = timing.copy_count(codes.nbytes + scales.nbytes, cold_bytes)
    copies = (timing.copies_of(x, count) for x in (shuffle_weight(codes), shuffle_scales(scales)))
    weights: Weights = list(zip(*copies, strict=True))
    chosen = preview(a, None, *weights[0], None, None, Options())
    assert chosen is not None

    exact = reference.quant_gemm(a, codes, scales, dtype=torch.float64)
    ours = TOLERANCE if m * n >= _SMALL_OUTPUT else 2**-8
    contenders = {"f4gemm": Contender(lambda index: quant_gemm(a, *weights[index]), count)}
    if chosen.plan.arch == "sm90":
        contenders["serial"] = _of_plan(_serial(chosen.plan), chosen, a, weights)
    min_calls = 8 if 2 * m * n * k > _LONG_CALL_FLOPS else timing.MIN_CALLS
    best = None
    if try_all:
        best = _fastest_plan(chosen, a, weights, min_calls)
        contenders["tuned"] = _of_plan(best, chosen, a, weights)
    checks = {name: (_error(c, exact), ours) for name, c in contenders.items()}

    exact = a.double() @ dequantize(codes, scales).double().T
    for name, peer in peers.items():
        contenders[name] = peer.prepare(a, codes, scales, cold_bytes)
        checks[name] = _error(contenders[name], exact), peer.tolerance
    if chosen.plan.arch == "sm90":
        contenders["floor"] = read_floor(chosen.driver, weights)

    graphs = [timing.capture(*contender, min_calls) for contender in contenders.values()]
    dense = dequantize(codes, scales, torch.bfloat16)
    host = _host_us(
        partial(quant_gemm, a, *weights[0]), partial(torch.nn.functional.linear, a, dense)
    )
    return Result(
        group,
        shape,
        config=chosen.plan.config,
        origin=chosen.selection.origin,
        tuned_config=best.config if best else None,
        us=dict(zip(contenders, timing.replay_us(graphs), strict=True)),
        host_us=dict(zip(("f4gemm", "bf16"), host, strict=True)),
        error={name: error for name, (error, _) in checks.items()},
        wrong=[name for name, (error, limit) in checks.items() if not error < limit],
    )


def _serial(plan: Plan) -> Plan:
    """The same call, but starting only once the previous kernel has ended."""
    first, *others = plan.launches
    return dataclasses.replace(
        plan, launches=(dataclasses.replace(first, starts_early=False), *others)
    )


def _of_plan(plan: Plan, chosen: Preview, a: Tensor, weights: Weights) -> Contender:
    run = bind(plan, chosen.driver, chosen.problem.extents())
    out = a.new_full((chosen.problem.m, chosen.problem.n), torch.nan)

    def call(index: int) -> Tensor:
        codes, scales = weights[index]
        run(a.data_ptr(), 0, codes.data_ptr(), scales.data_ptr(), 0, out.data_ptr(), 0)
        return out

    return Contender(call, len(weights))


def _fastest_plan(chosen: Preview, a: Tensor, weights: Weights, min_calls: int) -> Plan:
    problem, device = chosen.problem, chosen.driver.device
    planner = planner_for(device.arch)
    plans = [planner.build(problem, c, device) for c in planner.candidates(problem, device)]

    def time_of(plan: Plan, copies: int) -> float:
        return timing.graph_us(*_of_plan(plan, chosen, a, weights[:copies]), min_calls, 2)

    plans.sort(key=partial(time_of, copies=max(2, len(weights) // 8)))  # a brief screening
    return min(plans[:_FINALISTS], key=partial(time_of, copies=len(weights)))


def _error(contender: Contender, exact: Tensor) -> float:
    result = contender.call(contender.copies - 1)
    assert result is not None
    return float((result[:, : exact.shape[1]].double() - exact).norm() / exact.norm())


def _host_us(*calls: Callable[[], object]) -> list[float]:
    """Eager calls, in bursts short enough that the launch queue never pushes back."""
    burst = 20
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(7):
        for call, taken in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            call()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            taken.append((time.perf_counter() - start) * 1e6 / burst)
    return [statistics.median(taken) for taken in times]
