"""`bench untidy`: dead channels, padding rows and wild scales, timed beside Gaussian data."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from f4gemm.quant.constants import BLOCK, BLOCK_BYTES, Precision
from f4gemm.tools import compiling, timing
from f4gemm.tools.bench import measure
from f4gemm.tools.bench.report import Result
from f4gemm.tools.bench.shapes import Row
from f4gemm.tools.bench.workloads import Experts, Gemm, Workload
from f4gemm.tools.expert_operands import Layer, cold_copies, random_layer
from f4gemm.tools.operands import random_inputs

_BILLIONTH = 30  # binades
_COLUMNS = 128
_UNIT_SCALE = 127
# The binades above 1 that a scale can take while results stay finite. A layer multiplies thrice.
_GEMM_HEADROOM, _LAYER_HEADROOM = 108, 24


class Operands(NamedTuple):
    """Changed in place. Each weight is unshuffled codes and scales, of a matrix or of a stack."""

    a: Tensor
    weights: Sequence[Sequence[Tensor]]
    headroom: int
    draw: torch.Generator

    def integers(self, like: Tensor, end: int) -> Tensor:
        return torch.randint(end, like.shape, generator=self.draw, device=like.device)

    def spread_rows(self, rows: Tensor, top: int) -> None:
        blocks = rows.unflatten(-1, (-1, BLOCK))  # type: ignore[no-untyped-call]
        exponents = self.integers(blocks[..., :1], _UNIT_SCALE + top) - _UNIT_SCALE
        blocks.copy_(blocks * torch.exp2(exponents))

    def spread_weights(self, top: int) -> None:
        for _, scales in self.weights:
            scales.copy_(self.integers(scales, _UNIT_SCALE + top))


def _tiny_block(operands: Operands) -> None:
    for _, scales in operands.weights:
        scales[..., 0, 0] -= _BILLIONTH


def _tiny_weight_columns(operands: Operands) -> None:
    for _, scales in operands.weights:
        scales[..., : _COLUMNS // BLOCK] -= _BILLIONTH


def _zero_blocks(operands: Operands) -> None:
    for codes, scales in operands.weights:
        kept = operands.integers(scales, 10) >= 3
        scales.mul_(kept)
        codes.view(*scales.shape, BLOCK_BYTES).mul_(kept.unsqueeze(-1))


def _all_scales_random(operands: Operands) -> None:
    operands.spread_weights(operands.headroom // 2)
    operands.spread_rows(operands.a, operands.headroom // 2)


CASES: dict[str, Callable[[Operands], object]] = {
    "gaussian": lambda _: None,
    "tiny weight block": _tiny_block,
    "tiny weight columns": _tiny_weight_columns,
    "tiny activation columns": lambda it: it.a[:, :_COLUMNS].mul_(2e-9),
    "stale padding token": lambda it: it.spread_rows(it.a[-1], it.headroom),
    "30% zero weight blocks": _zero_blocks,
    "random weight scales": lambda it: it.spread_weights(it.headroom),
    "random scales in both": _all_scales_random,
}


def results(row: Row, method: measure.Method) -> list[Result]:
    """One for each precision and case. The cases' graphs take turns."""
    works = {case: _workload(row, case, method) for case in CASES}
    compiling.compile_plans(measure.plans(works["gaussian"], method))
    found = []
    for precision in method.precisions:
        calls = {case: measure.of_public_call(work, precision) for case, work in works.items()}
        graphs = [method.capture(calls[case], work) for case, work in works.items()]
        times = dict(zip(CASES, timing.replay_us(graphs), strict=True))
        chosen = measure.preview(works["gaussian"], precision)
        for case, work in works.items():
            error = measure.error_of(calls[case], work, precision)
            result = Result(
                case,
                row.shape,
                chosen.plan.config,
                chosen.selection.origin,
                tuned_config=None,
                us={"f4gemm": times[case], "gaussian": times["gaussian"]},
                host_us={},
                error={"f4gemm": error},
                wrong=[] if error < _tolerance(case, work, precision) else ["f4gemm"],
                precision=precision,
            )
            found.append(result)
    return found


def _workload(row: Row, case: str, method: measure.Method) -> Workload:
    m, n, k, *stack = row.shape
    draw = torch.Generator(method.device).manual_seed(0)
    inputs = random_inputs(m, 1 if stack else n, k, method.device)
    if not stack:
        CASES[case](Operands(inputs.a, [(inputs.b, inputs.b_scale)], _GEMM_HEADROOM, draw))
        return Gemm(inputs, method.cold_bytes)
    layer: Layer = random_layer(stack[0], n, k, method.device)
    CASES[case](Operands(inputs.a, layer, _LAYER_HEADROOM, draw))
    work = Experts(row.shape, row.skewed, layer, cold_copies(layer, method.cold_bytes))
    work.a.copy_(inputs.a)
    return work


def _tolerance(case: str, work: Workload, precision: Precision) -> float:
    """Under random scales a few values make up each sum, so their roundings do not average out.

    Where the rounding of such an A may differ from the reference's, only finiteness is required:
    in a layer's intermediate, and at W4A8 far below a row's largest value.
    """
    if not case.startswith("random"):
        return work.tolerance(precision)
    may_differ = isinstance(work, Experts) or (case, precision) == ("random scales in both", "w4a8")
    return math.inf if may_differ else 2**-8
