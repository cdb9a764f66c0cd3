"""The launches around one of aiter's objects.

    quantize, or stage A -> stage B and its scales -> zero the output -> GEMM -> epilogue

On a shape that the object takes as it is, only the quantizer and the GEMM remain.
"""

from f4gemm.gpus.cdna import support
from f4gemm.gpus.cdna.aiter_fit import Fit, fit
from f4gemm.gpus.cdna.kernel_args import KERNEL_ARGS
from f4gemm.gpus.cdna.support import Draft, Rows
from f4gemm.hsaco.catalog import AiterObject
from f4gemm.hsaco.families import THREADS
from f4gemm.plan.config import Config
from f4gemm.plan.launches import Launch, Plan, Pointer
from f4gemm.plan.problems import Problem
from f4gemm.quant.constants import (
    BLOCK,
    SCALE_TILE_ROWS,
    WEIGHT_TILE_ROWS,
    ceil_div,
    round_up,
    shuffled_scale_shape,
)

_READ_AHEAD_BYTES = 16 << 10  # eight K steps of a 16-row group of B; the kernels fetch under four


def build(problem: Problem, kernel: AiterObject, config: Config) -> Plan:
    how, draft = fit(problem, kernel, config.splits), Draft()
    # A kernel that ignores its bounds reads whole tiles, so scratch has to hold them.
    a_rows = round_up(problem.m, kernel.tile_m if how.reads_ahead else SCALE_TILE_ROWS)
    b_rows = round_up(how.n, kernel.tile_n) if how.reads_ahead else how.n

    a, a_scale = _activations(draft, problem, how, a_rows)
    b, b_scale = _weights(draft, problem, how, b_rows)
    out = Rows(Pointer("out"), problem.out_stride)
    if how.stages_out:
        out = draft.reserve(a_rows, 2 * round_up(how.n, kernel.tile_n))
    if how.log2_splits:
        # The slices add into the output. A memset would leave stale bytes in ROCm 7.0's graphs.
        width = out.stride if how.stages_out else 2 * problem.n
        draft.launches.append(support.zero(out, rows=problem.m, row_bytes=width))

    kernel_alpha = problem.alpha if kernel.family.applies_alpha else 1.0
    args: dict[str, int | float | Pointer] = {
        "ptr_D": out.pointer,
        "ptr_A": a.pointer,
        "ptr_B": b.pointer,
        "alpha": kernel_alpha,
        "beta": 0.0,
        "stride_C0": out.stride // 2,
        "stride_A0": a.stride * 2,
        "stride_B0": b.stride * 2,
        "M": problem.m,
        "N": how.n,
        "K": problem.k,
        "ptr_ScaleA": a_scale.pointer,
        "ptr_ScaleB": b_scale.pointer,
        "stride_ScaleA0": a_scale.stride,
        "stride_ScaleB0": b_scale.stride,
        "log2_k_split": how.log2_splits,
    }
    grid = ceil_div(how.n, kernel.tile_n), ceil_div(problem.m, kernel.tile_m), how.slices
    draft.launches.append(Launch(kernel, KERNEL_ARGS, args, grid, (THREADS, 1, 1)))

    if how.stages_out:
        alpha = 1.0 if kernel.family.applies_alpha else problem.alpha
        draft.launches.append(support.epilogue(problem, out, "bf16", alpha=alpha))
    scratch_bytes = draft.scratch_bytes + (_READ_AHEAD_BYTES if how.reads_ahead else 0)
    return Plan("gfx950", config, tuple(draft.launches), scratch_bytes)


def _activations(draft: Draft, problem: Problem, how: Fit, rows: int) -> tuple[Rows, Rows]:
    m, k = problem.m, problem.k
    given = Rows(Pointer("a"), problem.a_stride)
    a = draft.reserve(rows if how.reads_ahead else m, k // 2) if how.stages_a else given
    if problem.a_dtype != "fp4":
        scales = _reserve_scales(draft, rows, k)
        draft.launches.append(
            support.quantize(
                given,
                a,
                scales.pointer,
                m=m,
                k=k,
                dtype=problem.a_dtype,
                rounding=problem.rounding,
                shuffle=True,
                scale_rows=rows,
            )
        )
        return a, scales
    if how.stages_a:
        draft.launches.append(support.copy(given, a, rows=m, row_bytes=k // 2))
    scales = Rows(Pointer("a_scale"), problem.a_scale_stride)
    return a, _staged_scales(draft, problem, scales, m, rows) if how.stages_a_scale else scales


def _weights(draft: Draft, problem: Problem, how: Fit, rows: int) -> tuple[Rows, Rows]:
    b = Rows(Pointer("b"), problem.b_stride)
    if how.stages_b:
        given, b = b, draft.reserve(rows, problem.k // 2)
        group = WEIGHT_TILE_ROWS if problem.b_shuffled else 1  # rows that are stored interleaved
        draft.launches.append(
            support.copy(
                Rows(given.pointer, group * given.stride),
                Rows(b.pointer, group * b.stride),
                rows=ceil_div(problem.n, group),
                row_bytes=group * b.stride,
                padded_rows=rows // group,
            )
        )
    scales = Rows(Pointer("b_scale"), problem.b_scale_stride)
    if how.stages_b_scale:
        scales = _staged_scales(draft, problem, scales, problem.n, rows)
    return b, scales


def _staged_scales(draft: Draft, problem: Problem, given: Rows, rows: int, padded: int) -> Rows:
    """A shuffled copy whose padding is 0x00, whatever the caller's holds."""
    scales = _reserve_scales(draft, padded, problem.k)
    draft.launches.append(
        support.pad_scales(
            given,
            scales.pointer,
            rows=rows,
            blocks=problem.k // BLOCK,
            padded_rows=padded,
            shuffled=problem.scales_shuffled,
        )
    )
    return scales


def _reserve_scales(draft: Draft, rows: int, k: int) -> Rows:
    return draft.reserve(rows, shuffled_scale_shape(rows, k // BLOCK)[1])
