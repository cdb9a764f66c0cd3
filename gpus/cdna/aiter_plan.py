"""The launches around one of aiter's objects.

    quantize, or stage A -> stage B and its scales -> zero the output -> GEMM -> epilogue

On a shape that the object takes as it is, only the quantizer and the GEMM remain.
"""

from f4gemm.gpus.cdna import support
from f4gemm.gpus.cdna.aiter_fit import Fit, fit
from f4gemm.gpus.cdna.kernel_args import KERNEL_ARGS
from f4gemm.hsaco.catalog import AiterObject
from f4gemm.hsaco.families import THREADS
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.launches import Args, Launch, M, Pointer, Rows
from f4gemm.plan.problems import GemmProblem, Operand
from f4gemm.quant.constants import (
    BLOCK,
    SCALE_TILE_ROWS,
    WEIGHT_TILE_ROWS,
    ceil_div,
    round_up,
    shuffled_scale_shape,
)

_READ_AHEAD_BYTES = 16 << 10  # eight K steps of a 16-row group of B; the kernels fetch under four


def add_launches(plan: PlanBuilder, problem: GemmProblem, kernel: AiterObject, splits: int) -> None:
    how, alpha = fit(problem, kernel, splits), problem.epilogue.alpha
    # A kernel that ignores its bounds reads whole tiles, so scratch has to hold them.
    a_rows = round_up(problem.m, kernel.tile_m if how.reads_ahead else SCALE_TILE_ROWS)
    b_rows = round_up(how.n, kernel.tile_n) if how.reads_ahead else how.n

    staging = _Staging(plan, problem, how)
    a, a_scale = staging.activations(a_rows)
    b, b_scale = staging.weights(b_rows)
    out = Rows(Pointer("out"), problem.out.stride)
    if how.stages_out:
        out = plan.scratch("staged_out", a_rows, 2 * round_up(how.n, kernel.tile_n))
    if how.log2_splits:
        # The slices add into the output. A memset would leave stale bytes in ROCm 7.0's graphs.
        width = out.stride if how.stages_out else 2 * problem.n
        plan.add(support.zero(out, rows=M, row_bytes=width))

    args: Args = {
        "ptr_D": out.pointer,
        "ptr_A": a.pointer,
        "ptr_B": b.pointer,
        "alpha": alpha if kernel.family.applies_alpha else 1.0,
        "beta": 0.0,
        "stride_C0": out.stride // 2,
        "stride_A0": a.stride * 2,
        "stride_B0": b.stride * 2,
        "M": M,
        "N": how.n,
        "K": problem.k,
        "ptr_ScaleA": a_scale.pointer,
        "ptr_ScaleB": b_scale.pointer,
        "stride_ScaleA0": a_scale.stride,
        "stride_ScaleB0": b_scale.stride,
        "log2_k_split": how.log2_splits,
    }
    x, tile_m, z = ceil_div(how.n, kernel.tile_n), kernel.tile_m, how.slices
    block = THREADS, 1, 1
    plan.add(Launch(kernel, KERNEL_ARGS, args, lambda m: (x, ceil_div(m, tile_m), z), block))

    if how.stages_out:
        alpha = 1.0 if kernel.family.applies_alpha else alpha
        plan.add(support.epilogue(problem, out, "bf16", alpha))


class _Staging:
    """Each operand as the object reads it: in place, or rebuilt in scratch."""

    def __init__(self, plan: PlanBuilder, problem: GemmProblem, how: Fit) -> None:
        self._plan, self._problem, self._how = plan, problem, how

    def activations(self, rows: int) -> tuple[Rows, Rows]:
        problem, how = self._problem, self._how
        a = given = Rows(Pointer("a"), problem.a.stride)
        if how.stages_a:
            a = self._region("a", rows if how.reads_ahead else problem.m, problem.k // 2)
        if problem.a_scale is None:
            scales = self._scale_region("a_scale", rows)
            self._plan.add(support.quantize(problem.a, a, scales, problem.rounding, rows))
            return a, scales
        if how.stages_a:
            self._plan.add(support.copy(given, a, rows=M, row_bytes=a.stride))
        return a, self._scales("a_scale", problem.a_scale, how.stages_a_scale, M, rows)

    def weights(self, rows: int) -> tuple[Rows, Rows]:
        problem, how = self._problem, self._how
        b = given = Rows(Pointer("b"), problem.b.stride)
        if how.stages_b:
            b = self._region("b", rows, problem.k // 2)
            group = WEIGHT_TILE_ROWS if problem.b.shuffled else 1  # rows stored interleaved
            self._plan.add(
                support.copy(
                    Rows(given.pointer, group * given.stride),
                    Rows(b.pointer, group * b.stride),
                    rows=ceil_div(problem.n, group),
                    row_bytes=group * b.stride,
                    padded_rows=rows // group,
                )
            )
        return b, self._scales("b_scale", problem.b_scale, how.stages_b_scale, problem.n, rows)

    def _scales(
        self, name: str, operand: Operand, staged: bool, rows: support.Count, padded: int
    ) -> Rows:
        """If `staged`, a shuffled copy whose padding is 0x00, whatever the caller's holds."""
        given = Rows(Pointer(name), operand.stride)
        if not staged:
            return given
        copy, blocks = self._scale_region(name, padded), operand.columns
        self._plan.add(
            support.pad_scales(
                given, copy, rows=rows, blocks=blocks, padded_rows=padded, shuffled=operand.shuffled
            )
        )
        return copy

    def _scale_region(self, name: str, rows: int) -> Rows:
        return self._region(name, rows, shuffled_scale_shape(rows, self._problem.k // BLOCK)[1])

    def _region(self, name: str, rows: int, stride: int) -> Rows:
        slack = _READ_AHEAD_BYTES if self._how.reads_ahead else 0
        return self._plan.scratch(f"staged_{name}", rows, stride, slack)
