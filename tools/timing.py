"""GPU time of a call with cold weights, as `bench` and `tune` both take it.

A graph holds many calls, each on its own copy of the weights, so that no call finds its weights in
a cache and no host time is counted. The figure is the median replay, divided by the calls. Calls
are chained: a kernel writes A before each, as a norm does in a model.
"""

import functools
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from f4gemm.quant.constants import ceil_div, round_up
from f4gemm.tools.operands import Inputs

REPLAYS = 11
MIN_CALLS = 40

Weights = list[tuple[torch.Tensor, torch.Tensor]]  # copies of shuffled values and scales


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: int
    call: object  # keeps alive the tensors that the graph reads


def copy_count(weight_bytes: int, cold_bytes: int, most: int = 4096, least: int = 2) -> int:
    return min(most, max(least, ceil_div(cold_bytes, weight_bytes)))


def copies_of(tensor: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """Contiguous copies in one allocation, each aligned as a fresh tensor would be."""
    size = tensor.numel()
    pool = tensor.new_empty(count, round_up(size, 512))
    pool[:, :size] = tensor.reshape(-1)
    return tuple(row[:size].view(tensor.shape) for row in pool)


def cold_weights(inputs: Inputs, cold_bytes: int) -> Weights:
    _, _, b, b_scale = inputs.shuffled()
    count = copy_count(inputs.b.nbytes + inputs.b_scale.nbytes, cold_bytes)
    return list(zip(copies_of(b, count), copies_of(b_scale, count), strict=True))


def chained(call: Callable[[int], object], a: torch.Tensor) -> Callable[[int], object]:
    """`call` behind a kernel that writes `a`, with the values that it has now.

    Back to back, dependent launch would hide each call's start behind the one before.
    """
    source = torch.neg(a)

    def write_then_call(copy: int) -> object:
        torch.neg(source, out=a)
        return call(copy)

    return write_then_call


def graph_us(
    call: Callable[[int], object], copies: int, min_calls: int, replays: int = REPLAYS
) -> float:
    """Microseconds for one `call(copy)`, on the current device."""
    return replay_us([capture(call, copies, min_calls)], replays)[0]


def capture(call: Callable[[int], object], copies: int, min_calls: int) -> Captured:
    """A graph of whole rounds over the copies."""
    calls = round_up(min_calls, copies)
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    # Not torch.cuda.graph, which collects garbage and empties the allocator's cache each time.
    with torch.cuda.stream(stream):
        call(0)  # loads and compiles
        stream.synchronize()
        graph.capture_begin()
        try:
            for index in range(calls):
                call(index % copies)
        finally:
            graph.capture_end()
    return Captured(graph, calls, call)


def replay_us(graphs: Sequence[Captured], replays: int = REPLAYS) -> list[float]:
    """Each graph's time for a call.

    They take turns, so a drifting clock treats all alike, and in a changing order, so that none
    always inherits a hot GPU.
    """
    times: list[list[float]] = [[] for _ in graphs]
    turns, order = list(zip(graphs, times, strict=True)), random.Random(0)
    for _ in range(1 + replays):
        for (graph, calls, _), taken in order.sample(turns, len(turns)):
            start, end = _event(), _event()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            taken.append(start.elapsed_time(end) * 1000 / calls)
    return [statistics.median(taken[1:]) for taken in times]  # the first replay uploads the graph


def _event() -> Any:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


@functools.cache
def _capture_stream(ordinal: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(ordinal)  # type: ignore[no-untyped-call]
