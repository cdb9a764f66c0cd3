"""One thread's bound calls: by all that describes a call apart from M, then by range of M."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

from f4gemm.plan.launches import Plan

MAX_BOUND_CALLS = 4096  # a weight shape takes about 130 for M up to 8192

Call = Callable[..., Any]


def _never(*_: object) -> None:
    raise AssertionError("no M is this large")


# Each range's last M, in order, and beside it its first M and its call. One entry more ends it.
_Ranges = tuple[list[int], list[tuple[int, Call]]]
_END = sys.maxsize, _never
_NO_RANGES: _Ranges = [], [_END]


class CallCache:
    def __init__(self) -> None:
        self._ranges: dict[Hashable, _Ranges] = {}
        self._count = 0
        self._shared: WeakValueDictionary[Hashable, Call] = WeakValueDictionary()

    def __len__(self) -> int:
        return self._count

    def find(self, key: Hashable, m: int) -> Call | None:
        lasts, calls = self._ranges.get(key, _NO_RANGES)
        first, call = calls[bisect_left(lasts, m)]
        return call if first <= m else None

    def add(self, key: Hashable, batch: range, call: Call) -> None:
        # The oldest key goes first: keeping the order of use would cost every hit.
        if self._count >= MAX_BOUND_CALLS:
            self._count -= len(self._ranges.pop(next(iter(self._ranges)))[0])
        lasts, calls = self._ranges.setdefault(key, ([], [_END]))
        place = bisect_left(lasts, batch[-1])
        lasts.insert(place, batch[-1])
        calls.insert(place, (batch[0], call))
        self._count += 1

    def shared(self, key: Hashable, plan: Plan, bind: Callable[[], Call]) -> Call:
        """The call that another range has bound to this Plan, or else a new one."""
        same = key, plan.config, plan.batch
        return self._shared.get(same) or self._shared.setdefault(same, bind())

    def clear(self) -> None:
        self._shared.clear()
        self._ranges.clear()
        self._count = 0
