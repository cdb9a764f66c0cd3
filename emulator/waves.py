"""The registers of waves that share a program counter, along one numpy axis.

A scalar register is uint32 [waves, 1] and a vector register uint32 [waves, 64], so the two mix by
broadcasting. An array is never changed once it is in a register: a write replaces it. That makes
a move free, and lets the matrix unit recognise an operand that it has already decoded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from f4gemm.emulator.counters import Counters, Queue, Request
from f4gemm.emulator.faults import Fault
from f4gemm.emulator.formats import Array
from f4gemm.emulator.memory import GlobalMemory, LocalMemory
from f4gemm.emulator.races import Access, Origin

LANES = 64
LANE_IDS: Array = np.arange(LANES, dtype=np.uint32)[None]
POISON = 0xFFFFFFFF

# One numbering for every register, as in the instruction encoding.
VCC, M0, EXEC, SCC, VGPR0, AGPR0 = 106, 124, 126, 253, 256, 512


def register_name(register: int) -> str:
    if register >= AGPR0:
        return f"a{register - AGPR0}"
    return f"v{register - VGPR0}" if register >= VGPR0 else f"s{register}"


def unpack_lanes(mask: Array) -> Array:
    """uint64 [waves, 1] to bool [waves, 64]."""
    return np.unpackbits(mask.view(np.uint8), axis=1, bitorder="little").view(bool)


def pack_lanes(flags: Array) -> Array:
    """bool [waves, 64] to uint64 [waves, 1]."""
    return np.ascontiguousarray(np.packbits(flags, axis=1, bitorder="little")).view(np.uint64)


@dataclass(eq=False)
class Waves:
    memory: GlobalMemory
    lds: LocalMemory
    workgroups: Array  # int64 [waves, 1]: which of the batch's workgroups each wave is in
    numbers: Array  # int64 [waves]: each wave's number in the launch
    flushes_f32: bool
    pc: int
    registers: dict[int, Array] = field(default_factory=dict)  # absent: still poison
    counters: Counters = field(default_factory=Counters)
    active: Array | None = None  # EXEC as bool [waves, 64]; None when every lane is on
    source_index: int = 0  # added to a vector first source, between s_set_gpr_idx_on and _off
    loops: int = 0  # backward branches taken
    decoded: dict[tuple[int, ...], tuple[list[Array], Array]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.workgroups)

    def read(self, register: int) -> Array:
        if register in self.counters.in_flight:
            raise Fault(f"reads {register_name(register)} before s_waitcnt covers the load into it")
        value = self.registers.get(register)
        return self._held(register) if value is None else value

    def write(self, register: int, value: Array) -> None:
        """Sets a scalar register, or the active lanes of a vector one."""
        if register in self.counters.in_flight:
            raise Fault(f"writes {register_name(register)} while a load into it is in flight")
        self.deliver(register, value)

    def deliver(self, register: int, value: Array) -> None:
        """`write` for loads, which may follow one another into a register."""
        shape = (len(self.workgroups), LANES if register >= VGPR0 else 1)
        if register >= VGPR0 and self.active is not None:
            value = np.where(self.active, value, self._held(register))
        elif value.shape != shape:
            value = np.full(shape, value, np.uint32)
        self.registers[register] = value
        if register in (EXEC, EXEC + 1):
            self._refresh_active()

    def read_pair(self, register: int) -> Array:
        pair: Array = self.read(register) | (self.read(register + 1).astype(np.uint64) << 32)
        return pair

    def write_pair(self, register: int, value: Array) -> None:
        self.write(register, value.astype(np.uint32))
        self.write(register + 1, (value >> 32).astype(np.uint32))

    def write_flags(self, register: int, flags: Array) -> None:
        """Sets a scalar pair to one bit per lane; inactive lanes give 0."""
        self.write_pair(register, pack_lanes(flags & self.lanes()))

    def lanes(self) -> Array:
        """EXEC as bool [waves, 64]."""
        return np.ones((len(self), LANES), bool) if self.active is None else self.active

    def origin(self, lanes: Array | None) -> Origin:
        """Of an access by this instruction in bool `lanes` [waves, 64]; None means all."""
        return Origin(self.pc, self.numbers.repeat(LANES if lanes is None else lanes.sum(axis=1)))

    def issue(self, queue: Queue, request: Request) -> None:
        self.counters.issue(queue, request)
        self.lds.accesses += request.lds_accesses

    def incomplete_in_lds(self) -> list[Access]:
        return [access.by(self.numbers) for access in self.counters.lds_accesses()]

    def select(self, chosen: Array) -> "Waves":
        """The waves where bool `chosen` [waves] holds, as a group of their own."""
        return self._regrouped(
            self.workgroups[chosen],
            self.numbers[chosen],
            {register: value[chosen] for register, value in self.registers.items()},
            self.counters.select(chosen),
        )

    def can_join(self, other: "Waves") -> bool:
        same_place = self.pc == other.pc and self.source_index == other.source_index
        return same_place and self.counters.matches(other.counters)

    @staticmethod
    def join(groups: Sequence["Waves"]) -> "Waves":
        written = set().union(*(group.registers for group in groups))
        joined = groups[0]._regrouped(
            np.concatenate([group.workgroups for group in groups]),
            np.concatenate([group.numbers for group in groups]),
            {r: np.concatenate([group._held(r) for group in groups]) for r in written},
            groups[0].counters,
        )
        joined.loops = max(group.loops for group in groups)
        return joined

    def _regrouped(
        self, workgroups: Array, numbers: Array, registers: dict[int, Array], counters: Counters
    ) -> "Waves":
        group = replace(
            self,
            workgroups=workgroups,
            numbers=numbers,
            registers=registers,
            counters=counters,
            decoded={},
        )
        group._refresh_active()
        return group

    def _held(self, register: int) -> Array:
        if register in self.registers:
            return self.registers[register]
        return np.full((len(self), LANES if register >= VGPR0 else 1), POISON, np.uint32)

    def _refresh_active(self) -> None:
        lanes = unpack_lanes(np.hstack([self._held(EXEC), self._held(EXEC + 1)]))
        self.active = None if lanes.all() else lanes
