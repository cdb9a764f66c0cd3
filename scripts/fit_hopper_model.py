"""Refit the costs in gpus/hopper/model.py and gpus/hopper/experts/model.py. Needs scipy.

python scripts/fit_hopper_model.py measure times.json    # on a Hopper GPU
python scripts/fit_hopper_model.py fit times.json        # anywhere; prints the costs
"""

import itertools
import json
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares

from f4gemm.gpus import HOPPER
from f4gemm.gpus.hopper import model
from f4gemm.gpus.hopper.experts import model as experts_model
from f4gemm.plan.config import Config
from f4gemm.plan.experts import ExpertsProblem
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.constants import Precision
from f4gemm.tools import compiling, plan_calls, timing
from f4gemm.tools.bench.workloads import Experts, Gemm, Workload
from f4gemm.tools.expert_operands import cold_copies, random_layer
from f4gemm.tools.operands import random_inputs

DEVICE = HOPPER.device
CONFIGS = 30  # of each shape, by the present model
COLD_BYTES = 1 << 29
PRECISIONS: tuple[Precision, ...] = ("w4a8", "w4a16")  # W4A4 runs as W4A8 does

# None is in the benchmark, so that tests the models on layers that they have not seen.
LAYERS = [
    *((1280, 8192), (8192, 1024), (5120, 8192), (8192, 3584), (14336, 8192), (8192, 14336)),
    *((2880, 2880), (16384, 768), (2048, 1024), (20480, 2560), (40960, 5120), (3584, 18944)),
    *((3584, 512), (6144, 256), (1536, 384), (24576, 640)),
]
BATCHES = [(1, 16, 48, 128, 512), (6, 28, 80, 200, 900), (2, 32, 64, 320, 2000)]
STACKS = [(2880, 2880, 32, 4), (512, 4096, 256, 10), (512, 1024, 32, 8), (1536, 4096, 64, 6)]
STACK_BATCHES = (4, 32, 96, 256, 768, 3072)


class Case(NamedTuple):
    shape: tuple[int, ...]  # M, N and K; for experts, then their number and top-k
    precision: Precision
    skewed: bool = False

    @property
    def problem(self) -> Any:
        if len(self.shape) > 3:
            return ExpertsProblem.dense(*self.shape, self.precision)
        return GemmProblem.dense("quant_gemm", *self.shape, self.precision)

    def configs(self) -> list[Config]:
        ranked = (config for config, _ in HOPPER.rank(self.problem, DEVICE))
        return [config for config in ranked if not config.kernel.startswith("slots")][:CONFIGS]


class Sample:
    def __init__(self, case: Sequence[Any], config: Sequence[Any], us: float) -> None:
        self.case, self.config, self.us = Case(tuple(case[0]), *case[1:]), Config(*config), us
        self.tile = HOPPER.family(self.config).parse(self.config.kernel)
        self.stacked = len(self.case.shape) > 3

    @cached_property
    def estimate(self) -> Callable[[], float]:
        given = self.case.problem, self.tile
        if self.stacked:
            return partial(experts_model.routed_us, *given, DEVICE, self.case.skewed)
        return partial(model.estimate_us, *given, self.config.splits, DEVICE)


def cases() -> Iterator[Case]:
    for place, layer in enumerate(LAYERS):
        for m, precision in itertools.product(BATCHES[place % 3], PRECISIONS):
            yield Case((m, *layer), precision)
    for stack, m, skewed in itertools.product(STACKS, STACK_BATCHES, (False, True)):
        yield Case((m, *stack), "w4a8", skewed)


def measure(work: dict[Case, list[Config]]) -> Iterator[tuple[Case, Config, float]]:
    """Chained, as `bench` does. The graphs take turns, and each reads its own run of copies."""
    device = torch.device("cuda", 0)
    for (n, k, *stack), group in itertools.groupby(work, lambda case: case.shape[1:]):
        torch.cuda.empty_cache()
        layer = stack and random_layer(stack[0], n, k, device)
        copies = layer and cold_copies(layer, COLD_BYTES)
        for case in group:
            if layer:
                load: Workload = Experts(case.shape, case.skewed, layer, copies)
            else:
                load = Gemm(random_inputs(*case.shape, device), COLD_BYTES)
            out, turns = load.a.new_empty(case.shape[0], k if stack else n), itertools.count()
            graphs = [capture(case, config, load, out, turns) for config in work[case]]
            yield from zip(itertools.repeat(case), work[case], timing.replay_us(graphs, 3))


def capture(
    case: Case, config: Config, load: Workload, out: torch.Tensor, turns: Iterator[int]
) -> timing.Captured:
    call = plan_calls.of_plan(HOPPER.build(case.problem, config, DEVICE), load.buffers, out)
    chained = timing.chained(lambda _: call(next(turns) % load.turns), load.a)
    return timing.capture(chained, 1, 3 if math.prod(case.shape) > 1e10 else 16)


def fit(costs: dict[str, Any], samples: list[Sample]) -> None:
    """Changes `costs`, which the estimates read."""
    by_case = defaultdict(list)
    for sample in samples:
        by_case[sample.case].append(sample)
    best = {case: min(s.us for s in members) for case, members in by_case.items()}
    kinds = sorted({s.tile.kind for s in samples})
    start = np.log(np.maximum([costs[kind] for kind in kinds], 1e-9))  # a cost of 0 stays there

    def misses(logs: np.ndarray) -> list[float]:
        for kind, own in zip(kinds, np.exp(logs).reshape(start.shape).tolist(), strict=True):
            costs[kind] = costs[kind]._make(own)
        # The slower a config, the less its exact time matters.
        return [math.log(s.estimate() / s.us) * (best[s.case] / s.us) ** 2 for s in samples]

    # Only good configs were measured, so a cost that moved far could favour a bad one.
    first = start.flatten()
    misses(least_squares(misses, first, bounds=(first - 2, first + 2), max_nfev=40).x)
    for kind in kinds:
        print(f'"{kind}": Costs{tuple(round(float(f"{x:.3g}"), 4) for x in costs[kind])},')
    losses = [min(own, key=lambda s: s.estimate()).us / best[case] for case, own in by_case.items()]
    print(f"its choice over the best: mean {statistics.geometric_mean(losses):.3f}", end=", ")
    print(f"worst {max(losses):.3f}")


def fit_all(samples: list[Sample]) -> None:
    for precision in PRECISIONS:
        print(precision)
        dense = [s for s in samples if s.case.precision == precision and not s.stacked]
        fit(model.COSTS[precision], dense)
    fit(experts_model.COSTS, [s for s in samples if s.stacked])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", path]:
            work = {case: case.configs() for case in cases()}
            plans = (HOPPER.build(case.problem, c, DEVICE) for case in work for c in work[case])
            compiling.compile_plans(plans)
            Path(path).write_text(json.dumps(list(measure(work))))
        case ["fit", path]:
            fit_all([Sample(*row) for row in json.loads(Path(path).read_text())])
        case _:
            sys.exit(__doc__)
