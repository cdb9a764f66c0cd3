"""Finds two accesses to one byte, at least one of them a write, that nothing puts in order.

Only a barrier orders the waves of a workgroup, and nothing orders the workgroups of a launch. So
memory keeps a list of accesses, LDS since the last barrier and global memory since the launch
began, and any overlap between two owners in that list is a race, whichever happened to run first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from f4gemm.emulator.formats import Array

MAX_WAVES = 16  # of a workgroup. A wave's number in the launch is workgroup * MAX_WAVES + wave.

Verb = Literal["reads", "writes", "updates"]  # an atomic updates, and races only with a write


class Origin(NamedTuple):
    pc: int
    waves: Array  # [n]: the number of the wave that makes each access


@dataclass(frozen=True, eq=False)
class Access:
    """`size` bytes at each of `starts` [n], by one instruction."""

    verb: Verb
    origin: Origin
    starts: Array
    size: int
    values: Array | None = None  # [n, size], of a store to LDS: waves may all store the same

    def by(self, waves: Array) -> "Access":
        """The part that these waves make."""
        theirs = np.isin(self.origin.waves, waves)
        return replace(
            self,
            origin=Origin(self.origin.pc, self.origin.waves[theirs]),
            starts=self.starts[theirs],
            values=None if self.values is None else self.values[theirs],
        )


class Touch(NamedTuple):
    """One lane's share of an access."""

    access: Access
    lane: int

    @property
    def start(self) -> int:
        return int(self.access.starts[self.lane])

    @property
    def wave(self) -> int:
        return int(self.access.origin.waves[self.lane])

    def repeats(self, other: "Touch") -> bool:
        ours, theirs = self.access.values, other.access.values
        if ours is None or theirs is None or self.start != other.start:
            return False
        return bool(ours[self.lane].tobytes() == theirs[other.lane].tobytes())


class Race(NamedTuple):
    write: Touch
    other: Touch

    @property
    def start(self) -> int:
        return max(self.write.start, self.other.start)


def find_race(accesses: Sequence[Access], waves_per_owner: int) -> Race | None:
    """Owners are waves, or with `waves_per_owner=MAX_WAVES`, workgroups."""
    stores = [access for access in accesses if access.verb == "writes" and access.starts.size]
    if not stores:
        return None
    writes = _SortedWrites(stores, waves_per_owner)
    others = (access for access in accesses if access.verb != "writes")
    return writes.race_within() or next(filter(None, map(writes.race_with, others)), None)


class _SortedWrites:
    def __init__(self, stores: list[Access], waves_per_owner: int) -> None:
        self._stores, self._waves_per_owner = stores, waves_per_owner
        counts = [store.starts.size for store in stores]
        self._firsts = np.cumsum([0, *counts])
        starts = np.concatenate([store.starts for store in stores])
        self._order = order = np.argsort(starts, kind="stable")
        self._starts = starts[order]
        self._owners = np.concatenate([store.origin.waves for store in stores])[order]
        self._owners //= waves_per_owner
        sizes = np.repeat([store.size for store in stores], counts)[order]
        self._reach = np.maximum.accumulate(self._starts + sizes)  # the furthest end so far
        self._owner_changes = np.flatnonzero(np.diff(self._owners, append=-1)) + 1

    def race_within(self) -> Race | None:
        later = np.flatnonzero(self._starts[1:] < self._reach[:-1]) + 1
        earlier = np.searchsorted(self._reach, self._starts[later], side="right")
        foreign = self._owners[later] != self._owners[earlier]
        # A write that another owner repeats is no longer its first owner's to change.
        suspect = np.isin(earlier, earlier[foreign])
        for first, second in zip(earlier[suspect], later[suspect], strict=True):
            if not self._touch(first).repeats(self._touch(second)):
                if self._owners[first] == self._owners[second]:
                    first = later[foreign & (earlier == first)][0]
                return Race(self._touch(first), self._touch(second))
        return None

    def race_with(self, access: Access) -> Race | None:
        # Writes `first` to `end` overlap the lane's bytes, and must all be its owner's.
        first = np.searchsorted(self._reach, access.starts, side="right")
        end = np.searchsorted(self._starts, access.starts + access.size)
        lanes = np.flatnonzero(first < end)
        if not lanes.size:
            return None
        first, owners = first[lanes], access.origin.waves[lanes] // self._waves_per_owner
        changed = self._owner_changes[np.searchsorted(self._owner_changes, first, side="right")]
        foreign = np.where(self._owners[first] == owners, changed, first)
        for index in np.flatnonzero(foreign < end[lanes])[:1]:
            return Race(self._touch(foreign[index]), Touch(access, lanes[index]))
        return None

    def _touch(self, index: int) -> Touch:
        position = self._order[index]
        store = int(np.searchsorted(self._firsts, position, side="right")) - 1
        return Touch(self._stores[store], position - self._firsts[store])
