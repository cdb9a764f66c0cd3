"""A config's kernels on a small known input, beside the reference backend's result.

A probe keeps what decides which objects a problem launches: its formats, its options, and
whether its sizes are ragged. It cuts them to a few tiles and a few steps of the main loop.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from f4gemm._errors import LaunchError
from f4gemm.gpus import GPUS
from f4gemm.launcher import calls, validate
from f4gemm.launcher.backends import use_backend
from f4gemm.launcher.bind import bind
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.launcher.experts import validate as stacks
from f4gemm.launcher.experts.calls import multiply
from f4gemm.launcher.options import Options
from f4gemm.plan.config import Config, Device
from f4gemm.plan.experts import ExpertsProblem, Stack
from f4gemm.plan.launches import Plan
from f4gemm.plan.problems import GemmProblem, Operand
from f4gemm.quant import layouts
from f4gemm.quant.constants import BLOCK, WEIGHT_TILE_ROWS, ceil_div, round_up

LayerProblem = GemmProblem | ExpertsProblem  # float A, shuffled weights, at most one row of bias

_FEWEST_ROWS, _MOST_ROWS = 17, 131
_COLUMNS = 256
_MOST_SPLITS = 8
_SLICE_DEPTH, _PERIOD = 1536, 256
_EXPERTS = 2
_INTEGERS = {"i32": torch.int32, "i64": torch.int64}


class _Tolerance(NamedTuple):
    each: float  # of a value's own size plus its row's
    whole: float  # relative L2 error


_GEMM = _Tolerance(2.0**-6, 2.0**-6)  # two steps of bf16
# An expert's intermediate values are quantized, so a last bit can move one by a whole step.
_LAYER = _Tolerance(2.0**-2, 2.0**-4)


class Probe(NamedTuple):
    problem: LayerProblem
    config: Config
    inputs: dict[str, Tensor]  # on the CPU, by the names that a Plan uses
    expected: Tensor

    def plan(self, device: Device) -> Plan:
        return GPUS[device.arch].build(self.problem, self.config, device)

    def run(self, driver: Driver) -> Tensor:
        device, ordinal, *_, activate = driver.torch_device
        tensors = {name: tensor.to(device) for name, tensor in self.inputs.items()}
        tensors["out"] = torch.full_like(self.expected, math.nan, device=device)
        launch = bind(self.plan(driver.device), driver, list(tensors))
        with activate(ordinal):
            launch(self.problem.m, tuple(tensor.data_ptr() for tensor in tensors.values()))
        return tensors["out"].cpu()

    def check(self, driver: Driver) -> str:
        """Returns a summary, or raises LaunchError."""
        expected = self.expected.double()
        error = (self.run(driver) - expected).abs()
        typical = expected.square().mean(dim=1, keepdim=True).sqrt()
        each, whole = _LAYER if isinstance(self.problem, ExpertsProblem) else _GEMM
        wrong = int((~(error <= each * (expected.abs() + typical))).sum())
        relative = float(error.norm() / expected.norm())
        summary = f"relative L2 error {relative:.2e}"
        if wrong or relative > whole:
            raise LaunchError(summary + f"; {wrong:,} values are wrong" * bool(wrong))
        return summary


def probe_for(problem: LayerProblem, config: Config) -> Probe:
    draw = _Draw()
    with torch.device("cpu"), use_backend("reference"):
        if isinstance(problem, GemmProblem):
            fewer = config._replace(splits=min(config.splits, _MOST_SPLITS))
            return _dense(problem, fewer, draw)
        return _layer(problem, config, draw)


def reach(problem: LayerProblem) -> tuple[int, ...]:
    """A probe stands for any problem with its kernels and its reach. Short sums skip some code."""
    sums = (problem.k,) if isinstance(problem, GemmProblem) else (problem.k, problem.n)
    return tuple(map(_depth, sums))


class _Draw:
    """Random operands, whose products have a variance near 1."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def floats(self, like: Operand, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32)
        return values.to(validate.TORCH_DTYPES[like.format])

    def integers(self, low: int, end: int, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.randint(low, end, shape, generator=self._generator, dtype=dtype)

    def weight(self, *shape: int) -> tuple[Tensor, Tensor]:
        *experts, n, k = shape
        scale = 127 - round(math.log2(4 * math.sqrt(k)))
        scales = self.integers(scale - 1, scale + 2, *experts, n, k // BLOCK)
        values = self.integers(0, 256, *experts, round_up(n, WEIGHT_TILE_ROWS), k // 2)
        return values, layouts.shuffle_scales(scales)

    def stack(self, like: Stack, n: int, k: int) -> tuple[Tensor, Tensor, Tensor | None]:
        return *self.weight(_EXPERTS, n, k), like.bias and self.floats(like.bias, _EXPERTS, n)


def _rows(count: int) -> int:
    return min(max(count, _FEWEST_ROWS), _MOST_ROWS)


def _depth(size: int, slices: int = 1) -> int:
    """Enough for the first slice of K to enter the main loop, and both steps that drain it."""
    return min(size, slices * _SLICE_DEPTH + _PERIOD - BLOCK * bool(size % _PERIOD))


def _dense(problem: GemmProblem, config: Config, draw: _Draw) -> Probe:
    m = _rows(problem.m)
    n, k = min(problem.n, _COLUMNS + problem.n % _PERIOD), _depth(problem.k, config.splits)
    a, weight, bias = draw.floats(problem.a, m, k), draw.weight(n, k), problem.epilogue.bias
    tensors = validate.Tensors(a, None, *weight, bias and draw.floats(bias, n), None)
    options = Options(
        problem.rounding,
        out_dtype=validate.TORCH_DTYPES[problem.out.format],
        n=n,
        zero_padded=problem.b_scale.zero_padded,
        precision=problem.precision,
    )
    small = validate.gemm_problem(tensors, options)
    return Probe(small, config, _present(tensors), calls.gemm(*tensors, options))


def _layer(problem: ExpertsProblem, config: Config, draw: _Draw) -> Probe:
    n, k = _depth(problem.n), _depth(problem.k)
    top_k, id_dtype = problem.top_k, _INTEGERS[problem.topk_ids.format]
    m = ceil_div(_EXPERTS * _rows(problem.m * top_k), top_k)
    # Some slots are skipped, and most go to one expert, so that it fills a tile.
    ids = draw.integers(-1, 6, m, top_k, dtype=id_dtype).clamp(max=_EXPERTS - 1)
    tensors = stacks.ExpertsTensors(
        draw.floats(problem.x, m, k),
        ids,
        draw.floats(problem.topk_weights, m, top_k).sigmoid(),
        problem.expert_map and torch.arange(_EXPERTS, dtype=torch.int32).roll(1),
        *draw.stack(problem.gate_up, 2 * n, k),
        *draw.stack(problem.down, k, n),
    )
    options = stacks.StackOptions(
        k,
        problem.precision,
        problem.rounding,
        gate_first=problem.gate_run == problem.n,
        gating=problem.gating,
    )
    small = stacks.experts_problem(tensors, options)
    return Probe(small, config, _present(tensors), multiply(tensors, options))


def _present(tensors: validate.Tensors | stacks.ExpertsTensors) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors._asdict().items() if tensor is not None}
