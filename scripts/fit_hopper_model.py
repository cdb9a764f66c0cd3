"""Refit the costs in gpus/hopper/model.py. Needs scipy.

python scripts/fit_hopper_model.py measure times.json    # on a Hopper GPU, under a minute
python scripts/fit_hopper_model.py fit times.json        # anywhere; prints COSTS
"""

import json
import math
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from f4gemm.gpus import HOPPER
from f4gemm.gpus.hopper import model, tiles
from f4gemm.launcher import calls
from f4gemm.launcher.options import Options
from f4gemm.plan.config import Config
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant.layouts import shuffle_scales, shuffle_weight
from f4gemm.tools import timing

DEVICE = HOPPER.device
CONFIGS = 48  # of each shape, by the present model

# None is in the benchmark, so its untuned set tests the model on layers that it has not seen.
LAYERS = [
    *((1280, 8192), (8192, 1024), (5120, 8192), (8192, 3584), (14336, 8192), (8192, 14336)),
    *((2880, 2880), (16384, 768), (2048, 1024), (20480, 2560), (40960, 5120), (3584, 18944)),
    *((3584, 512), (6144, 256), (1536, 384), (24576, 640)),
]
BATCHES = [(1, 16, 48, 128, 512), (6, 28, 80, 200, 900)]

Sample = tuple[tuple[int, int, int], Config, float]


def measure() -> list[Sample]:
    shapes = [(m, *layer) for i, layer in enumerate(LAYERS) for m in BATCHES[i % 2]]
    problems = [GemmProblem.dense("quant_gemm", *shape) for shape in shapes]
    work = {p: [config for config, _ in HOPPER.rank(p, DEVICE)[:CONFIGS]] for p in problems}
    plans = (HOPPER.build(p, config, DEVICE) for p, configs in work.items() for config in configs)
    kernels = {launch.kernel for plan in plans for launch in plan.launches}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: kernel.image(), kernels))
    return [sample for problem, configs in work.items() for sample in time_all(problem, configs)]


def time_all(problem: GemmProblem, configs: list[Config]) -> list[Sample]:
    m, n, k = shape = problem.m, problem.n, problem.k
    torch.cuda.empty_cache()
    a, weight = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
    codes, scales = calls.quantize(weight, False, "even")
    count = timing.copy_count(codes.nbytes, 300 << 20, most=128)
    b = timing.copies_of(shuffle_weight(codes), count)
    b_scale = timing.copies_of(shuffle_scales(scales), count)
    out = a.new_empty(m, n)

    def time(config: Config) -> float:
        options = Options(kernel=config.kernel, splits=config.splits)
        return timing.graph_us(
            lambda i: calls.gemm(a, None, b[i], b_scale[i], None, out, options), count, 10, 2
        )

    return [(shape, config, time(config)) for config in configs]


def estimate(sample: Sample, costs: model.Costs | None = None) -> float:
    shape, (kernel, splits), _ = sample
    problem = GemmProblem.dense("quant_gemm", *shape)
    return model.estimate_us(problem, tiles.parse(kernel), splits, DEVICE, costs)


def fit(samples: list[Sample]) -> None:
    by_shape = defaultdict(list)
    for sample in samples:
        by_shape[sample[0]].append(sample)
    best = {shape: min(us for *_, us in members) for shape, members in by_shape.items()}
    for kind, guess in model.COSTS.items():
        own = [sample for sample in samples if sample[1].kernel.startswith(kind)]

        def misses(logs: np.ndarray, own: list[Sample] = own) -> list[float]:
            costs = model.Costs(*map(math.exp, logs))
            # The slower a config, the less its exact time matters.
            return [math.log(estimate(s, costs) / s[2]) * (best[s[0]] / s[2]) ** 2 for s in own]

        start = np.log(np.maximum(guess, 1e-9))  # a cost of 0 stays there
        fitted = least_squares(misses, start, bounds=(start - 4, start + 4), max_nfev=25).x
        model.COSTS[kind] = model.Costs(*(round(float(f"{math.exp(x):.3g}"), 4) for x in fitted))
    losses = [min(members, key=estimate)[2] / best[shape] for shape, members in by_shape.items()]
    print("COSTS =", model.COSTS)
    print(f"its choice over the best: mean {statistics.geometric_mean(losses):.3f}", end=", ")
    print(f"worst {max(losses):.3f}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", path]:
            Path(path).write_text(json.dumps(measure()))
        case ["fit", path]:
            rows = json.loads(Path(path).read_text())
            fit([(tuple(shape), Config(*config), us) for shape, config, us in rows])
        case _:
            sys.exit(__doc__)
