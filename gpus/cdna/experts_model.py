"""Orders the tiles for a stack of experts, with the dense kernels' uncalibrated cost model.

The routing is not known when a kernel is chosen, so it is taken to be uniform.
"""

import math

from f4gemm.gpus.cdna.own_model import gemm_launch, small_launch
from f4gemm.gpus.cdna.own_plan import steps
from f4gemm.gpus.cdna.source.geometry import StackSpec
from f4gemm.plan.experts import ExpertsProblem, GroupedProblem, Stack
from f4gemm.quant.constants import BLOCK, ceil_div


def layer(problem: ExpertsProblem, first: StackSpec, down: StackSpec, compute_units: int) -> float:
    """Modelled µs of all the launches."""
    named = max(problem.experts, problem.expert_map.columns if problem.expert_map else 0)
    rows = problem.m * problem.top_k * problem.experts / named
    chosen = problem.experts * (1 - (1 - min(problem.top_k / named, 1)) ** problem.m)
    if first.role == "slot_gate_up":  # as if each slot had an expert of its own to read
        sorting, chosen = 0.0, rows
    else:
        sorting = small_launch(first.gemm, problem.m * problem.x.row_bytes)
    return (
        sorting
        + _gemm(problem.gate_up, first, rows, chosen, compute_units)
        + _gemm(problem.down, down, rows, chosen, compute_units)
        + small_launch(down.gemm, (2 * rows + problem.m) * problem.out.row_bytes)
    )


def grouped(problem: GroupedProblem, spec: StackSpec, compute_units: int) -> float:
    chosen = problem.experts * (1 - (1 - 1 / problem.experts) ** problem.m)
    gemm = _gemm(problem.b, spec, problem.m, chosen, compute_units)
    return small_launch(spec.gemm, problem.m * problem.a.row_bytes) + gemm


def _gemm(stack: Stack, spec: StackSpec, rows: float, chosen: float, compute_units: int) -> float:
    """For `rows` that are spread over `chosen` experts, whose last tiles are half full."""
    tiles = math.ceil(max(chosen, rows / spec.gemm.rows + chosen / 2))
    workgroups = tiles * ceil_div(stack.n, spec.gemm.columns)
    height, b_blocks = math.ceil(rows / tiles), chosen * stack.n * stack.k / BLOCK
    return gemm_launch(spec.gemm, workgroups, steps(stack.k), height, b_blocks, compute_units)
