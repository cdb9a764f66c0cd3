"""Global memory and LDS. Every access is checked, and global ones are counted."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from f4gemm.emulator.faults import Fault
from f4gemm.emulator.formats import Array
from f4gemm.emulator.races import MAX_WAVES, Access, Origin, Race, Verb, find_race

POISON_BYTE = 0xFF  # NaN as float32, fp16, bf16 and e8m0


class Buffer(NamedTuple):
    """Bytes that the kernel may touch, at the address it knows them by."""

    name: str
    address: int
    data: Array  # uint8, one dimension, contiguous; stores go straight into it


@dataclass
class Stats:
    """What a launch did. Bytes are summed over lanes: no cache is modelled."""

    workgroups: int = 0
    instructions: int = 0  # summed over waves
    misaligned_accesses: int = 0
    bytes_read: dict[str, int] = field(default_factory=dict)
    bytes_written: dict[str, int] = field(default_factory=dict)


def _windows(data: Array, size: int) -> Array:
    """A view whose element i is the `size` bytes from offset i, so one index moves them all."""
    return np.ndarray((data.size - size + 1,), f"V{size}", data, strides=(1,))


def _as_items(rows: Array) -> Array:
    return np.ascontiguousarray(rows).view(f"V{rows.shape[-1]}")[..., 0]


class GlobalMemory:
    def __init__(self, buffers: Sequence[Buffer], stats: Stats) -> None:
        self._buffers = buffers
        self._stats = stats
        self._accesses: dict[str, list[Access]] = defaultdict(list)  # to each writable buffer
        for buffer in buffers:
            stats.bytes_read[buffer.name] = stats.bytes_written[buffer.name] = 0

    def load(self, addresses: Array, size: int, origin: Origin) -> Array:
        """Bytes [n, size] from int64 addresses [n]."""
        items = np.empty(addresses.size, f"V{size}")
        for data, chosen, offsets in self._access("reads", addresses, size, origin):
            items[chosen] = data[offsets]
        return items.view(np.uint8).reshape(-1, size)

    def store(self, addresses: Array, rows: Array, origin: Origin) -> None:
        """Bytes [n, size] to int64 addresses [n]. Of two stores to one address, the later wins."""
        items = _as_items(rows)
        for data, chosen, offsets in self._access("writes", addresses, rows.shape[1], origin):
            data[offsets] = items[chosen]

    def update(
        self, addresses: Array, words: Array, combine: Callable[..., Array], origin: Origin
    ) -> None:
        """Atomically combines uint32 `words` [n] into memory. Those for one address take turns."""
        for data, chosen, offsets in self._access("updates", addresses, 4, origin):
            left = words[chosen]
            while offsets.size:
                distinct, first = np.unique(offsets, return_index=True)
                data[distinct] = combine(data[distinct].view(np.uint32), left[first]).view("V4")
                offsets, left = np.delete(offsets, first), np.delete(left, first)

    def races(self) -> Iterator[tuple[str, Race]]:
        """Between workgroups: the first in each buffer that has one, by the buffer's name."""
        for name, accesses in self._accesses.items():
            if race := find_race(accesses, waves_per_owner=MAX_WAVES):
                yield name, race

    def _access(
        self, verb: Verb, addresses: Array, size: int, origin: Origin
    ) -> Iterator[tuple[Array, slice | Array, Array]]:
        """`_locate`, with each buffer as `_windows`, and the access counted and recorded."""
        for (name, _, data), chosen, offsets in self._locate(addresses, size, verb):
            if data.flags.writeable:
                inside = Origin(origin.pc, origin.waves[chosen])
                self._accesses[name].append(Access(verb, inside, offsets, size))
            elif verb != "reads":
                raise Fault(f"writes to buffer {name!r}, which is read-only")
            if verb != "writes":
                self._stats.bytes_read[name] += offsets.size * size
            if verb != "reads":
                self._stats.bytes_written[name] += offsets.size * size
            yield _windows(data, size), chosen, offsets

    def _locate(
        self, addresses: Array, size: int, verb: str
    ) -> Iterator[tuple[Buffer, slice | Array, Array]]:
        """Each buffer touched, with the accesses that fall in it and their offsets."""
        if not addresses.size:
            return
        self._stats.misaligned_accesses += int(np.count_nonzero(addresses & (min(size, 4) - 1)))
        low, high = int(addresses.min()), int(addresses.max()) + size
        for buffer in self._buffers:
            if buffer.address <= low and high <= buffer.address + buffer.data.size:
                yield buffer, slice(None), addresses - buffer.address
                return
        homeless = np.ones(addresses.size, bool)
        found = []
        for buffer in self._buffers:
            offsets = addresses - buffer.address
            inside = homeless & (offsets >= 0) & (offsets <= buffer.data.size - size)
            if inside.any():
                found.append((buffer, inside, offsets[inside]))
                homeless &= ~inside
        if homeless.any():
            raise Fault(f"{verb} {size} bytes {self._describe(int(addresses[homeless][0]))}")
        yield from found

    def _describe(self, address: int) -> str:
        def distance(buffer: Buffer) -> int:
            return max(buffer.address - address, address - buffer.address - buffer.data.size + 1)

        nearest = min(self._buffers, key=distance)
        return (
            f"at {address:#x}, outside every buffer: offset {address - nearest.address} "
            f"of the nearest, {nearest.name!r}, which holds {nearest.data.size} bytes"
        )


class LocalMemory:
    """The LDS of a batch of workgroups, back to back in one array."""

    def __init__(self, workgroups: int, size: int) -> None:
        self.size = size
        self._data = np.full(workgroups * size, POISON_BYTE, np.uint8)
        self.accesses: list[Access] = []  # that no barrier has ordered yet
        self._late_reads: list[Access] = []

    def race(self) -> Race | None:
        """Between waves, since the last barrier."""
        # A read from before the barrier is taken to beat a direct load from after it, which must
        # first go to global memory. Three of aiter's objects rely on that.
        stores = [access for access in self.accesses if access.values is not None]
        late = find_race(stores + self._late_reads, waves_per_owner=1) if self._late_reads else None
        return late or find_race(self.accesses, waves_per_owner=1)

    def pass_barrier(self, incomplete: list[Access]) -> None:
        """A barrier orders only what `s_waitcnt` has completed before it."""
        self.accesses = [access for access in incomplete if access.verb == "writes"]
        self._late_reads = [access for access in incomplete if access.verb == "reads"]

    def locate(self, workgroups: Array, addresses: Array, size: int) -> Array:
        """Positions for `load` and `store` of each workgroup's own addresses."""
        if addresses.size and (highest := int(addresses.max())) + size > self.size:
            raise Fault(
                f"touches {size} bytes at offset {highest} of LDS, which holds {self.size} bytes"
            )
        return np.asarray(workgroups * self.size + addresses)

    def load(self, positions: Array, size: int) -> Array:
        if not positions.size:
            return np.empty((0, size), np.uint8)
        items: Array = _windows(self._data, size)[positions]
        return items.view(np.uint8).reshape(-1, size)

    def store(self, positions: Array, rows: Array) -> None:
        if positions.size:
            _windows(self._data, rows.shape[-1])[positions] = _as_items(rows)
