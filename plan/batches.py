"""Ranges of M. A server's batch size changes on every step, so one Plan serves a whole range."""

from bisect import bisect_left
from collections.abc import Sequence

from f4gemm.quant.constants import round_up

_RANGES_PER_OCTAVE = 8
_WHOLE_TILES = 256  # some kernels are fast only for a multiple of this
_SHARED_M = 256  # beyond this, ranges with the same choice of kernel share a Plan
_FINE_M = 8192  # up to here, each such multiple ends a range


def batch_range(m: int, tuned: Sequence[int] = ()) -> range:
    """The batch sizes that share a choice of kernel with `m`, all within 1/8 of each other.

    Each M up to 16 stands alone. So does each in the sorted `tuned`, which has a table row of its
    own, and a multiple of 256 that would end a range.
    """
    width = max(1, (1 << (m - 1).bit_length()) // (2 * _RANGES_PER_OCTAVE))
    if m <= _FINE_M:
        width = min(width, _WHOLE_TILES)
    last = round_up(m, width)
    first = last - width + 1
    above = bisect_left(tuned, m)
    alone = [*tuned[max(above - 1, 0) : above + 1], round_up(last, _WHOLE_TILES)]
    if m in alone:
        return range(m, m + 1)
    return range(
        max([first, *(size + 1 for size in alone if size < m)]),
        min([last + 1, *(size for size in alone if size > m)]),
    )


def sharing_range(batch: range) -> range:
    """The batch sizes whose Plan `batch` may use: those up to the next power of two, if large."""
    last = 1 << (batch[-1] - 1).bit_length()
    return batch if last <= _SHARED_M else range(last // 2 + 1, last + 1)
