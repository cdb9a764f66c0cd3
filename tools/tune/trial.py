"""One trial on the GPU: run a candidate, check it against the reference, and time it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch

from f4gemm._errors import Error, LaunchError
from f4gemm.gpus import gpu_titles
from f4gemm.launcher import calls
from f4gemm.launcher.backends import driver_for, use_driver
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.launcher.options import Options
from f4gemm.plan.config import Config
from f4gemm.quant.constants import ceil_div
from f4gemm.tables.shapes import Shape
from f4gemm.tools.expert_operands import LAYER_TOLERANCE, Rotation, cold_copies, random_weights
from f4gemm.tools.operands import random_inputs
from f4gemm.tools.plan_calls import of_config
from f4gemm.tools.timing import chained, cold_weights, graph_us
from f4gemm.tools.tune.messages import Outcome, Trial

_TOLERANCE = 1e-2  # rtol and atol for each output
_WRONG = 1e-2  # relative L2 error; rounding to bf16 gives 0.0017, and 28 bf16 partial sums 0.0067
_COMPUTE_BOUND_M = 512  # from here the cache hardly matters, and calls are long
_COMPUTE_BOUND_DIVISOR = 5  # so this many times fewer copies and calls will do
_CHUNK_VALUES = 1 << 27  # bounds temporaries
_DETAIL_LENGTH = 1000
_TINY = Shape("gemm", 16, 32, 256)

Timer = Callable[[Callable[[int], object], int, int, int], float]  # as `timing.graph_us`


class Gpu(NamedTuple):
    driver: Driver
    card: str
    time: Timer


def open_gpu(ordinal: int) -> Gpu:
    """A real GPU. Nothing else has a timer, so no other time can be written as measured."""
    count = torch.cuda.device_count()
    if ordinal >= count:
        raise LaunchError(
            f"tuning needs GPU {ordinal}, and torch sees {count or 'none'};"
            " --modelled writes the cost model's choices without one"
        )
    torch.cuda.set_device(ordinal)
    card = torch.cuda.get_device_name(ordinal)
    driver = driver_for(torch.device("cuda", ordinal))
    if driver is None:
        raise LaunchError(
            f"{card} runs on the reference backend, which has nothing to tune; use a"
            f" {gpu_titles(' or ')} GPU with F4GEMM_BACKEND unset, or pass --modelled"
        )
    return Gpu(driver, card, graph_us)


class _Calls(NamedTuple):
    """`call(i)` takes the i-th of `turns` sets of weights, and reads `a`."""

    call: Callable[[int], object]
    turns: int
    a: torch.Tensor


class _Case(ABC):
    """One shape's operands, its output, and the expected result of the last turn."""

    def __init__(self, shape: Shape, expected: torch.Tensor, tolerance: float = _WRONG) -> None:
        self.shape, self.expected, self.tolerance = shape, expected, tolerance
        self.out = torch.empty_like(expected, dtype=torch.bfloat16)

    @abstractmethod
    def calls(self, config: Config, cold_bytes: int) -> _Calls: ...

    def errors(self) -> tuple[float, float]:
        """The relative L2 error of `out`, and the share of its values outside the tolerance."""
        rows = max(1, _CHUNK_VALUES // self.out.shape[1])
        squares = outside = 0.0
        for first in range(0, self.shape.m, rows):
            out, expected = self.out[first : first + rows], self.expected[first : first + rows]
            gap = (out - expected).abs_()
            squares += float(gap.norm()) ** 2
            outside += float((gap > expected.abs().add_(1).mul_(_TOLERANCE)).sum())
        return squares**0.5 / (float(self.expected.norm()) or 1), outside / self.out.numel()


class _Gemm(_Case):
    def __init__(self, shape: Shape, device: torch.device) -> None:
        inputs = random_inputs(shape.m, shape.n, shape.k, device)
        self._inputs = inputs.quantized() if shape.op == "gemm" else inputs
        self._a, self._a_scale, _, _ = self._inputs.shuffled()
        super().__init__(shape, self._inputs.product(shape.precision, dtype=torch.float32))

    def calls(self, config: Config, cold_bytes: int) -> _Calls:
        shape, (kernel, splits) = self.shape, config
        options = Options(kernel=kernel, splits=splits, n=shape.n, precision=shape.precision)
        copies = cold_weights(self._inputs, cold_bytes)

        def call(copy: int) -> None:
            calls.gemm(self._a, self._a_scale, *copies[copy], None, self.out, options)

        return _Calls(call, len(copies), self._a)


class _Stack(_Case):
    """A grouped GEMM or an expert layer, with uniform routing."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self._weights = random_weights(shape, device)
        tolerance = max(_WRONG, LAYER_TOLERANCE[shape.precision] * (shape.op == "experts"))
        expected = Rotation(self._weights, [()], shape.m, shape.top_k).exact(shape.precision, 0)
        super().__init__(shape, expected.float(), tolerance)

    def calls(self, config: Config, cold_bytes: int) -> _Calls:
        copies = cold_copies(self._weights, cold_bytes)
        rotation = Rotation(self._weights, copies, self.shape.m, self.shape.top_k)
        run = of_config(self.shape, config, rotation.buffers, self.out)
        # Backwards, so that the last turn is the one whose result is known.
        return _Calls(lambda turn: run(rotation.turns - 1 - turn), rotation.turns, rotation.a)


class Bench:
    """Runs trials, and keeps the operands of the current shape between them."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._device = gpu, gpu.driver.torch_device.device
        self._case: _Case | None = None
        self._timing = False
        self._case_of(_TINY)  # torch loads its libraries now, and not on a candidate's clock

    def run(self, trial: Trial) -> Outcome:
        try:
            with use_driver(self._gpu.driver):
                outcome = self._measure(trial)
        except Exception as error:
            outcome = _failure(error)
        if outcome.status in ("wrong", "failed"):
            self._case = None  # it may have written over the operands
        return outcome

    def is_healthy(self) -> bool:
        """Whether this process can go on after a failure. A memory fault leaves the GPU broken."""
        if self._timing:  # a capture that was cut short leaves torch's allocator in capture mode
            return False
        try:
            return torch.ones(2, device=self._device).sum().item() == 2
        except Exception:
            return False

    def _case_of(self, shape: Shape) -> _Case:
        if self._case is None or self._case.shape != shape:
            self._case = None  # first, so that the two never need memory together
            torch.cuda.empty_cache()  # nothing else returns the pools of discarded graphs
            self._case = (_Stack if shape.experts else _Gemm)(shape, self._device)
        return self._case

    def _measure(self, trial: Trial) -> Outcome:
        shape, config, effort, max_error = trial
        case = self._case_of(shape)
        # Experts have few rows each, so they stay bound by memory.
        rows = shape.m * shape.top_k // shape.experts if shape.experts else shape.m
        divisor = _COMPUTE_BOUND_DIVISOR if rows >= _COMPUTE_BOUND_M else 1
        call, turns, a = case.calls(config, effort.cold_bytes // divisor)
        case.out.fill_(torch.nan)
        for _ in range(1 + effort.warmup):
            call(turns - 1)
        outcome = _verdict(case, max_error)
        if outcome.status != "timed":
            return outcome
        self._timing = True
        min_calls = ceil_div(effort.iters, divisor)
        us = self._gpu.time(chained(call, a), turns, min_calls, effort.replays)
        self._timing = False
        # Back to back, a kernel can show a race that it does not show alone.
        outcome = _verdict(case, max_error)
        return outcome._replace(us=us) if outcome.status == "timed" else outcome


def _verdict(case: _Case, max_error: float) -> Outcome:
    relative, outside = case.errors()
    if math.isnan(relative):
        return Outcome("wrong", detail="some outputs are NaN, or were never stored")
    if relative > case.tolerance:
        return Outcome("wrong", detail=f"relative error {relative:.3g}")
    if outside > max_error:
        return Outcome("inaccurate", None, outside, f"{outside:.2%} of outputs are off by over 1%")
    return Outcome("timed", None, outside)


def _failure(error: Exception) -> Outcome:
    kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
    return Outcome("failed", detail=f"{kind}{error}".strip()[:_DETAIL_LENGTH])
