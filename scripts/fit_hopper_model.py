"""Refit the costs in gpus/hopper/model.py. Needs scipy.

python scripts/fit_hopper_model.py measure times.json w4a8 w4a16    # on a Hopper GPU
python scripts/fit_hopper_model.py fit times.json                   # anywhere; prints the costs
"""

import itertools
import json
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares

from f4gemm.gpus import HOPPER
from f4gemm.gpus.hopper import model
from f4gemm.gpus.hopper.family import parse
from f4gemm.launcher import calls
from f4gemm.launcher.options import Options
from f4gemm.plan.config import Config
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.constants import PRECISIONS, Precision
from f4gemm.quant.layouts import shuffle_scales, shuffle_weight
from f4gemm.tools import compiling, timing

DEVICE = HOPPER.device
CONFIGS = 40  # of each shape, by the present model
CALLS = 16  # in a graph

# None is in the benchmark, so its untuned set tests the model on layers that it has not seen.
LAYERS = [
    *((1280, 8192), (8192, 1024), (5120, 8192), (8192, 3584), (14336, 8192), (8192, 14336)),
    *((2880, 2880), (16384, 768), (2048, 1024), (20480, 2560), (40960, 5120), (3584, 18944)),
    *((3584, 512), (6144, 256), (1536, 384), (24576, 640)),
]
BATCHES = [(1, 16, 48, 128, 512), (6, 28, 80, 200, 900)]


class Sample(NamedTuple):
    m: int
    n: int
    k: int
    precision: Precision
    kernel: str
    splits: int
    us: float

    @property
    def problem(self) -> GemmProblem:
        return GemmProblem.dense("quant_gemm", self.m, self.n, self.k, self.precision)

    def estimate(self, costs: model.Costs | None = None) -> float:
        return model.estimate_us(self.problem, parse(self.kernel), self.splits, DEVICE, costs)


def measure(precisions: Sequence[Precision]) -> list[Sample]:
    shapes = [(m, *layer) for i, layer in enumerate(LAYERS) for m in BATCHES[i % 2]]
    problems = [GemmProblem.dense("quant_gemm", *s, each) for s in shapes for each in precisions]
    work = {p: [config for config, _ in HOPPER.rank(p, DEVICE)[:CONFIGS]] for p in problems}
    compiling.compile_plans(HOPPER.build(p, c, DEVICE) for p in work for c in work[p])
    return [sample for problem, configs in work.items() for sample in time_all(problem, configs)]


def time_all(problem: GemmProblem, configs: list[Config]) -> list[Sample]:
    """Chained, as `bench` does. The graphs take turns, and each reads its own run of copies."""
    m, n, k, precision = problem.m, problem.n, problem.k, problem.precision
    torch.cuda.empty_cache()
    a, weight = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
    codes, scales = calls.quantize(weight, False, "even")
    count = timing.copy_count(codes.nbytes, 1 << 30, most=CALLS * len(configs))
    b = timing.copies_of(shuffle_weight(codes), count)
    b_scale = timing.copies_of(shuffle_scales(scales), count)
    out, turns = a.new_empty(m, n), itertools.cycle(range(count))
    write_a = timing.chained(lambda _: None, a)
    length = CALLS if m * n * k < 1e10 else CALLS // 4

    def capture(config: Config) -> timing.Captured:
        options = Options(kernel=config.kernel, splits=config.splits, precision=precision)

        def call(_: int) -> None:
            copy = next(turns)
            write_a(copy)
            calls.gemm(a, None, b[copy], b_scale[copy], None, out, options)

        return timing.capture(call, 1, length)

    times = timing.replay_us([capture(config) for config in configs], 3)
    return [Sample(m, n, k, precision, *c, us) for c, us in zip(configs, times, strict=True)]


def fit(samples: list[Sample]) -> None:
    by_problem = defaultdict(list)
    for sample in samples:
        by_problem[sample[:4]].append(sample)
    best = {key: min(s.us for s in members) for key, members in by_problem.items()}
    by_kind = defaultdict(list)
    for sample in samples:
        by_kind[sample.precision, parse(sample.kernel).kind].append(sample)
    for (precision, kind), own in sorted(by_kind.items()):
        guess = model.COSTS[precision][kind]

        def misses(logs: np.ndarray, own: list[Sample] = own) -> list[float]:
            costs = model.Costs(*map(math.exp, logs))
            # The slower a config, the less its exact time matters.
            return [math.log(s.estimate(costs) / s.us) * (best[s[:4]] / s.us) ** 2 for s in own]

        start = np.log(np.maximum(guess, 1e-9))  # a cost of 0 stays there
        fitted = least_squares(misses, start, bounds=(start - 4, start + 4), max_nfev=25).x
        rounded = model.Costs(*(round(float(f"{math.exp(x):.3g}"), 4) for x in fitted))
        model.COSTS[precision][kind] = rounded
        print(f'{precision} "{kind}": Costs{tuple(rounded)},')
    losses = [min(own, key=Sample.estimate).us / best[key] for key, own in by_problem.items()]
    print(f"its choice over the best: mean {statistics.geometric_mean(losses):.3f}", end=", ")
    print(f"worst {max(losses):.3f}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", path, *names] if names and set(names) <= set(PRECISIONS):
            Path(path).write_text(json.dumps(measure([p for p in PRECISIONS if p in names])))
        case ["fit", path]:
            fit([Sample(*row) for row in json.loads(Path(path).read_text())])
        case _:
            sys.exit(__doc__)
