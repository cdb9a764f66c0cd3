"""One trial on the GPU: run a candidate, check it against the reference, and time it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from f4gemm._errors import Error, LaunchError
from f4gemm.launcher import calls
from f4gemm.launcher.backends import driver_for, use_driver
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.launcher.options import Options
from f4gemm.quant import reference
from f4gemm.quant.constants import WEIGHT_TILE_ROWS, ceil_div, round_up
from f4gemm.quant.format import quantize
from f4gemm.quant.layouts import shuffle_scales, shuffle_weight
from f4gemm.tables.shapes import Shape
from f4gemm.tools.timing import chained, copies_of, copy_count, graph_us
from f4gemm.tools.tune.messages import Outcome, Trial

_TOLERANCE = 1e-2  # rtol and atol for each output
_WRONG = 1e-2  # relative L2 error; rounding to bf16 gives 0.0017, and 28 bf16 partial sums 0.0067
_COMPUTE_BOUND_M = 512  # from here the cache hardly matters, and calls are long
_COMPUTE_BOUND_THRIFT = 5  # so this many times fewer copies and calls will do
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
            " `--modelled gfx950` writes the cost model's choices without one"
        )
    torch.cuda.set_device(ordinal)
    card = torch.cuda.get_device_name(ordinal)
    driver = driver_for(torch.device("cuda", ordinal))
    if driver is None:
        raise LaunchError(
            f"{card} runs on the reference backend, which has nothing to tune; use a gfx950 or"
            " Hopper GPU with F4GEMM_BACKEND unset, or pass --modelled"
        )
    return Gpu(driver, card, graph_us)


class _Weights:
    """Normal data of one (N, K), with as many shuffled copies as have been asked for."""

    def __init__(self, n: int, k: int, device: torch.device) -> None:
        self.size = n, k
        packed, scales = _normal_mxfp4(round_up(n, WEIGHT_TILE_ROWS), k, device)
        self.plain = packed[:n], scales[:n]
        self._copies = [(shuffle_weight(packed), shuffle_scales(scales))]

    def copies(self, total_bytes: int) -> list[tuple[Tensor, Tensor]]:
        b, b_scale = self._copies[0]
        count = copy_count(b.nbytes + b_scale.nbytes, total_bytes)
        if (missing := count - len(self._copies)) > 0:
            self._copies += zip(copies_of(b, missing), copies_of(b_scale, missing), strict=True)
        return self._copies[:count]


class _Case:
    """One shape's activations, output and expected result."""

    def __init__(self, shape: Shape, weights: _Weights, device: torch.device) -> None:
        self.shape = shape
        generator = torch.Generator(device).manual_seed(1)
        a = torch.randn(shape.m, shape.k, generator=generator, device=device, dtype=torch.bfloat16)
        packed, scales = quantize(a)
        self.a = packed if shape.op == "gemm" else a
        self.a_scale = shuffle_scales(scales) if shape.op == "gemm" else None
        self.expected = reference.gemm(packed, scales, *weights.plain, dtype=torch.float32)
        self.out = torch.empty_like(self.expected, dtype=torch.bfloat16)

    def errors(self) -> tuple[float, float]:
        """The relative L2 error of `out`, and the share of its values outside the tolerance."""
        rows = max(1, _CHUNK_VALUES // self.shape.n)
        squares = outside = 0.0
        for first in range(0, self.shape.m, rows):
            out, expected = self.out[first : first + rows], self.expected[first : first + rows]
            gap = (out - expected).abs_()
            squares += float(gap.norm()) ** 2
            outside += float((gap > expected.abs().add_(1).mul_(_TOLERANCE)).sum())
        return squares**0.5 / (float(self.expected.norm()) or 1), outside / self.out.numel()


class Bench:
    """Runs trials, and keeps the operands of the current shape between them."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._device = gpu, gpu.driver.torch_device.device
        self._weights: _Weights | None = None
        self._case: _Case | None = None
        self._timing = False
        self._operands(_TINY)  # torch loads its libraries now, and not on a candidate's clock

    def run(self, trial: Trial) -> Outcome:
        try:
            with use_driver(self._gpu.driver):
                outcome = self._measure(trial)
        except Exception as error:
            outcome = _failure(error)
        if outcome.status in ("wrong", "failed"):
            self._weights = self._case = None  # it may have written over them
        return outcome

    def is_healthy(self) -> bool:
        """Whether this process can go on after a failure. A memory fault leaves the GPU broken."""
        if self._timing:  # a capture that was cut short leaves torch's allocator in capture mode
            return False
        try:
            return torch.ones(2, device=self._device).sum().item() == 2
        except Exception:
            return False

    def _operands(self, shape: Shape) -> tuple[_Weights, _Case]:
        # The old ones go first, so that the two never need memory together.
        if self._case is None or self._case.shape != shape:
            self._case = None
            if self._weights is None or self._weights.size != (shape.n, shape.k):
                self._weights = None
            torch.cuda.empty_cache()  # nothing else returns the pools of discarded graphs
            self._weights = self._weights or _Weights(shape.n, shape.k, self._device)
            self._case = _Case(shape, self._weights, self._device)
        assert self._weights
        return self._weights, self._case

    def _measure(self, trial: Trial) -> Outcome:
        shape, config, effort, max_error = trial
        weights, case = self._operands(shape)
        options = Options(kernel=config.kernel, splits=config.splits, n=shape.n)
        thrift = _COMPUTE_BOUND_THRIFT if shape.m >= _COMPUTE_BOUND_M else 1
        copies = weights.copies(effort.cold_bytes // thrift)

        def call(copy: int) -> None:
            calls.gemm(case.a, case.a_scale, *copies[copy], None, case.out, options)

        case.out.fill_(torch.nan)
        for _ in range(1 + effort.warmup):
            call(0)
        outcome = _verdict(case, max_error)
        if outcome.status != "timed":
            return outcome
        self._timing = True
        min_calls = ceil_div(effort.iters, thrift)
        us = self._gpu.time(chained(call, case.a), len(copies), min_calls, effort.replays)
        self._timing = False
        # Back to back, a kernel can show a race that it does not show alone.
        outcome = _verdict(case, max_error)
        return outcome._replace(us=us) if outcome.status == "timed" else outcome


def _verdict(case: _Case, max_error: float) -> Outcome:
    relative, outside = case.errors()
    if math.isnan(relative):
        return Outcome("wrong", detail="some outputs are NaN, or were never stored")
    if relative > _WRONG:
        return Outcome("wrong", detail=f"relative error {relative:.3g}")
    if outside > max_error:
        return Outcome("inaccurate", None, outside, f"{outside:.2%} of outputs are off by over 1%")
    return Outcome("timed", None, outside)


def _failure(error: Exception) -> Outcome:
    kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
    return Outcome("failed", detail=f"{kind}{error}".strip()[:_DETAIL_LENGTH])


def _normal_mxfp4(rows: int, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    step = max(1, _CHUNK_VALUES // k)
    pieces = [
        quantize(torch.randn(min(step, rows - first), k, generator=generator, device=device))
        for first in range(0, rows, step)
    ]
    packed, scales = zip(*pieces, strict=True)
    return torch.cat(packed), torch.cat(scales)
