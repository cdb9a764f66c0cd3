"""`doctor`'s timings: the fastest kernel from each source, beside the selector's choice."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from f4gemm._errors import LaunchError
from f4gemm.gpus import GPUS
from f4gemm.launcher.select import select
from f4gemm.launcher.shapes import checked_problem
from f4gemm.plan.config import Config, Device
from f4gemm.plan.family import Problem
from f4gemm.tables.shapes import Shape
from f4gemm.tools.bench.shapes import SETS
from f4gemm.tools.tune.messages import Trial
from f4gemm.tools.tune.search import Settings
from f4gemm.tools.tune.trial import Bench, Gpu

SHAPES = (*SETS["task"], SETS["decode"][1], SETS["prefill"][1])
_KERNELS_A_SOURCE = 10
_AS_TUNE = Settings()


class Timing(NamedTuple):
    m: int
    n: int
    k: int
    source: str
    kernel: str
    splits: int
    selected: bool
    us: float | None  # None if it failed
    fault: str


def timings(gpu: Gpu) -> Iterator[Timing]:
    """Of `quant_gemm` at W4A4, which every source runs. Each kernel that fails is listed too."""
    bench, device = Bench(gpu), gpu.driver.device
    for m, n, k in SHAPES:
        shape = Shape("quant_gemm", m, n, k)
        selected = select(problem := checked_problem(shape), device).config
        for source, configs in _contenders(problem, device, selected).items():
            tried = []
            for config in configs:
                trial = Trial(shape, config, _AS_TUNE.effort, _AS_TUNE.max_error)
                _, us, _, fault = bench.run(trial)
                if us is None and not bench.is_healthy():
                    raise LaunchError(f"{config} left the GPU unusable at {shape}: {fault}")
                tried.append(Timing(m, n, k, source, *config, config == selected, us, fault))
            fastest = min((each.us for each in tried if each.us is not None), default=None)
            yield from (each for each in tried if each.selected or each.us in (fastest, None))


def _contenders(problem: Problem, device: Device, selected: Config) -> dict[str, list[Config]]:
    """By source: its first kernels in the model's ranking, each with one split of K."""
    gpu = GPUS[device.arch]
    first: dict[str, dict[str, Config]] = defaultdict(dict)
    for config in (selected, *gpu.candidates(problem, device)):
        first[gpu.family(config).source].setdefault(config.kernel, config)
    return {source: [*first[source].values()][:_KERNELS_A_SOURCE] for source in sorted(first)}
