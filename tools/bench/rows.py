"""The benchmark's rows, one after another. All that they launch is first compiled side by side."""

import importlib.util
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from f4gemm.tools import compiling, output
from f4gemm.tools.bench import peers
from f4gemm.tools.bench.measure import Method, Rival, plans
from f4gemm.tools.bench.shapes import Row
from f4gemm.tools.bench.workloads import Experts, Gemm, Workload
from f4gemm.tools.expert_operands import cold_copies, random_layer
from f4gemm.tools.operands import random_inputs


class Ready(NamedTuple):
    row: Row
    work: Workload
    rivals: dict[str, Rival]


def gemms(rows: Sequence[Row], method: Method) -> Iterator[Ready]:
    chosen = method.chosen(peers.installed_peers())

    def ready(row: Row, cold_bytes: int) -> Ready:
        m, n, k = row.shape
        work = Gemm(random_inputs(m, n, k, method.device), cold_bytes)
        a, _, codes, scales = work.inputs
        rivals = {
            name: Rival(peer, partial(peer.prepare, a, codes, scales, cold_bytes))
            for name, peer in chosen.items()
        }
        return Ready(row, work, rivals)

    _compile((ready(row, 0) for row in rows), method)
    for row in rows:
        yield ready(row, method.cold_bytes)


def layer(rows: Sequence[Row], method: Method) -> Iterator[Ready]:
    """Rows that differ only in their tokens and routing, and so share the weights."""
    _, n, k, experts, _ = rows[0].shape
    weights = random_layer(experts, n, k, method.device)
    copies = cold_copies(weights, method.cold_bytes)
    works = [Experts(row.shape, row.skewed, weights, copies) for row in rows]
    plans(works[0], method)  # an error of ours need not wait for the peers
    chosen = method.chosen(_layer_peers())
    with ThreadPoolExecutor() as pool:
        prepared = {
            name: pool.submit(p.prepare, weights, len(copies)) for name, p in chosen.items()
        }
    ready = [
        Ready(
            row,
            work,
            {name: Rival(p, partial(_on, prepared[name], work)) for name, p in chosen.items()},
        )
        for row, work in zip(rows, works, strict=True)
    ]
    _compile(iter({each.row.shape: each for each in ready}.values()), method)
    yield from ready


def _layer_peers() -> dict[str, peers.Peer]:
    if not importlib.util.find_spec("triton"):
        return {}
    from f4gemm.tools.bench import expert_peers

    return expert_peers.installed_peers()


def _on(prepared: Future[Any], work: Experts) -> Iterator[peers.Contender]:
    yield from prepared.result()(work)


def _compile(rows: Iterator[Ready], method: Method) -> None:
    """A peer's failure shows again when it is measured."""
    output.note("compiling")
    ours = []
    with ThreadPoolExecutor(compiling.THREADS) as pool:
        for _, work, rivals in rows:
            ours += plans(work, method)
            for peer, contenders in rivals.values():
                with suppress(Exception):
                    for contender in contenders() if peer.compiles else ():
                        pool.submit(contender.call, 0)
        compiling.compile_plans(ours)
