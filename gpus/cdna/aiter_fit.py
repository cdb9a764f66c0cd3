"""How one of aiter's objects fits a problem: what it can use in place, and what must be staged.

The objects check nothing, and past their limits they are silently wrong or read out of bounds.
docs/code-objects.md lists those limits; this file has the workaround for each.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from f4gemm.hsaco.catalog import AiterObject, known
from f4gemm.hsaco.families import K_STEP, N_MULTIPLE
from f4gemm.plan.problems import ALIGNMENT, GemmProblem
from f4gemm.quant.constants import BLOCK, SCALE_TILE_ROWS, ceil_div, round_up, shuffled_scale_shape

_OFFSET_LIMIT = 1 << 32
_MAX_GRID_Y = 65535
_PREFILL_M = 512
_TALLEST_TILE, _WIDEST_TILE = 256, 1024


class Fit(NamedTuple):
    """Staged operands are rebuilt in scratch, in whole tiles. A staged output is copied back."""

    n: int  # as the kernel is told
    log2_splits: int
    slices: int
    reads_ahead: bool  # past the end of staged operands, into bytes that it then ignores
    stages_a: bool
    stages_a_scale: bool
    stages_b: bool
    stages_b_scale: bool
    stages_out: bool
    rounds_twice: bool  # the epilogue computes on values already rounded to bf16


def fit(problem: GemmProblem, kernel: AiterObject, splits: int = 1) -> Fit:
    k, family = problem.k, kernel.family
    n = round_up(problem.n, N_MULTIPLE)
    log2_splits, slice_k = _split(k, splits)
    slices = ceil_div(k, slice_k)

    # K is walked in whole steps. Scale padding of 0x00 is what cancels the overhang.
    ragged_k = k % K_STEP != 0
    plain_scales = not problem.b_scale.shuffled
    # These fetch two steps before they look at K. That wraps their bounds, which then stop nothing.
    short_slice = family.prefetches_blindly and k - (slices - 1) * slice_k < 2 * K_STEP
    if family.guards_rows:
        overruns_b = short_slice and (k < K_STEP or n < kernel.tile_n)
    else:
        overruns_b = short_slice or ragged_k or n % kernel.tile_n != 0
    overruns_rows = not family.guards_rows and _ragged(problem, kernel.tile_m)
    reads_ahead = short_slice or overruns_b or overruns_rows
    columns_written = n if family.guards_columns else round_up(n, kernel.tile_n)
    b_rows = round_up(problem.n, 16) if problem.b.shuffled else problem.n
    misaligned = problem.out.stride % ALIGNMENT != 0
    rounds_twice = (
        problem.epilogue.bias is not None
        or problem.out.format != "bf16"
        or (problem.epilogue.alpha != 1 and not family.applies_alpha)
    )
    return Fit(
        n=n,
        log2_splits=log2_splits if slices > 1 else 0,
        slices=slices,
        reads_ahead=reads_ahead,
        # Bounds are rows x stride, so they take in the gap after the last row, which may not exist.
        stages_a=problem.op == "quant_gemm" or reads_ahead or problem.a.stride != k // 2,
        stages_a_scale=problem.op == "quant_gemm" or reads_ahead or ragged_k or plain_scales,
        stages_b=overruns_b or b_rows < n or problem.b.stride != k // 2,
        stages_b_scale=overruns_b or plain_scales or (ragged_k and not problem.b_scale.zero_padded),
        stages_out=rounds_twice or overruns_rows or columns_written > problem.n or misaligned,
        rounds_twice=rounds_twice,
    )


def workarounds(problem: GemmProblem, kernel: AiterObject, splits: int = 1) -> list[str]:
    """What making this kernel safe costs, beyond rewriting scales. The selector avoids these."""
    how = fit(problem, kernel, splits)
    # Where aiter's large tiles win by far, one more rounding to bf16 is worth it. It is
    # also what adding the bias in torch would do. Whoever asks for fp32 wants every bit.
    prefill = problem.m > _PREFILL_M and not problem.batch_invariant
    tolerable = prefill and problem.out.format != "fp32"
    costs = (
        (how.stages_b, "B would be copied on every call"),
        (how.reads_ahead, "it reads past the end of its operands"),
        (how.rounds_twice and not tolerable, "its result would be rounded twice"),
        (how.stages_out and not how.rounds_twice, "it cannot store this output in place"),
    )
    return [text for applies, text in costs if applies]


def unsupported(problem: GemmProblem, kernel: AiterObject, splits: int) -> str | None:
    """Why no amount of staging makes this kernel run the problem."""
    family = kernel.family
    if family.b_shuffled != problem.b.shuffled:
        wanted = "shuffled" if family.b_shuffled else "unshuffled"
        return f"it reads {wanted} B (bpreshuffle={family.b_shuffled})"
    if splits > 1 and not family.splits_k:
        return "of aiter's objects only 128x512 and 256x256 split K"
    if splits > 1 and problem.batch_invariant:
        return "its split of K adds in no fixed order, which is not batch-invariant"
    how = fit(problem, kernel, splits)
    if splits & (splits - 1) and splits != how.slices:
        return f"it splits K by powers of two, not {splits} ways"
    if ceil_div(problem.m, kernel.tile_m) > _MAX_GRID_Y:
        return f"it takes at most {_MAX_GRID_Y * kernel.tile_m:,} rows"
    return _too_large(problem, kernel, how)


def best_fitting(problem: GemmProblem, names: tuple[str, ...]) -> tuple[Sequence[AiterObject], int]:
    """The known objects that run the problem with the fewest workarounds, and how many."""
    m, n = problem.m + _TALLEST_TILE, problem.n + _WIDEST_TILE
    span = max(m * 2 * n, m * problem.out.stride, max(m, n) * problem.k)
    if span < _OFFSET_LIMIT and m < _MAX_GRID_Y * SCALE_TILE_ROWS:
        # Away from the size limits, M matters only as large or not, and as ragged or not.
        alike = 2 * _PREFILL_M if problem.m > _PREFILL_M else _TALLEST_TILE
        alike -= _ragged(problem, _TALLEST_TILE)
        problem = problem.for_batch(range(alike, alike + 1))
    return _best_fitting(problem, names)


@lru_cache(maxsize=256)
def _best_fitting(
    problem: GemmProblem, names: tuple[str, ...]
) -> tuple[Sequence[AiterObject], int]:
    by_count: dict[int, list[AiterObject]] = {}
    for kernel in map(known().__getitem__, names):
        if unsupported(problem, kernel, 1) is None:
            by_count.setdefault(len(workarounds(problem, kernel)), []).append(kernel)
    fewest = min(by_count, default=0)
    return by_count.get(fewest, []), fewest


def _ragged(problem: GemmProblem, tile_m: int) -> bool:
    """Whether any M of the problem leaves a tile partly empty."""
    return len(problem.batch) > 1 or problem.m % tile_m != 0


def _too_large(problem: GemmProblem, kernel: AiterObject, how: Fit) -> str | None:
    m, n = round_up(problem.m, kernel.tile_m), round_up(how.n, kernel.tile_n)
    rows, columns = (kernel.tile_m, kernel.tile_n) if kernel.family.addresses_per_tile else (m, n)
    scale_stride = shuffled_scale_shape(1, problem.k // BLOCK)[1]
    spans = (
        ("A", rows * problem.k // 2),
        ("B", columns * problem.k // 2),
        ("the output", rows * (2 * n if how.stages_out else problem.out.stride)),
        ("the scales", max(m, n) * scale_stride),
    )
    for name, span in spans:
        if span >= _OFFSET_LIMIT:
            return f"its 32-bit offsets cannot span {span:,} bytes of {name}"
    return None


def _split(k: int, splits: int) -> tuple[int, int]:
    """The log2 to pass, and the length of a slice of K as the kernel derives it from that."""
    log2_splits = min((splits - 1).bit_length(), k.bit_length() - 1)
    return log2_splits, round_up(k >> log2_splits, K_STEP)
