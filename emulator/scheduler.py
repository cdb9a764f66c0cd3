"""Runs a batch of workgroups to their end, from barrier to barrier, and reports their races.

`Scheduler` keeps waves together for as long as possible. A branch that waves disagree on splits
their group. The group with the lowest program counter runs first, so the others wait where the
paths meet, and are joined there. `RandomScheduler` lets them drift apart instead.
"""

import sys

import numpy as np

from f4gemm.emulator.faults import EmulationError, Fault
from f4gemm.emulator.isa.step import Branch, Stop
from f4gemm.emulator.memory import GlobalMemory, LocalMemory, Stats
from f4gemm.emulator.program import Program
from f4gemm.emulator.races import MAX_WAVES, Race, Touch
from f4gemm.emulator.waves import Waves

_RANDOM_GROUPS = 8
_LONGEST_TURN_BITS = 14  # a random turn covers up to 2**14 bytes of code


class Scheduler:
    def __init__(self, program: Program, symbol: str, stats: Stats, max_loops: int) -> None:
        self._program = program
        self._symbol = symbol
        self._stats = stats
        self._max_loops = max_loops
        self._ready: list[Waves] = []
        self._at_barrier: list[Waves] = []

    def run(self, waves: Waves) -> None:
        self._ready = self._first_groups(waves)
        while self._ready:
            waves, limit = self._next_turn()
            try:
                self._advance(waves, limit)
            except Fault as fault:
                where = self._program.describe(waves.pc)
                raise EmulationError(f"{self._symbol}: {where} {fault}") from None
            if not self._ready:
                # Every wave has arrived or ended, so every workgroup's barrier is complete.
                self._ready, self._at_barrier = self._at_barrier, []
                self._pass_barrier(waves.lds)

    def check_global_races(self, memory: GlobalMemory) -> None:
        """Once all batches have run."""
        for name, race in memory.races():
            raise self._error(race, f"offset {race.start} of {name!r}", "in the same launch")

    def _pass_barrier(self, lds: LocalMemory) -> None:
        if race := lds.race():
            place = f"offset {race.start % lds.size} of LDS"
            raise self._error(race, place, "with no s_waitcnt and s_barrier between them")
        lds.pass_barrier([access for waves in self._ready for access in waves.incomplete_in_lds()])

    def _error(self, race: Race, place: str, cause: str) -> EmulationError:
        def describe(touch: Touch) -> str:
            workgroup, wave = divmod(touch.wave, MAX_WAVES)
            where = self._program.describe(touch.access.origin.pc)
            return f"wave {wave} of workgroup {workgroup} {touch.access.verb} it ({where})"

        both = " and ".join(map(describe, sorted(race, key=lambda touch: touch.wave)))
        return EmulationError(f"{self._symbol}: a race on {place}: {both}, {cause}")

    def _first_groups(self, waves: Waves) -> list[Waves]:
        return [waves]

    def _next_turn(self) -> tuple[Waves, int]:
        """Who runs, and the address at which to stop."""
        first = min(self._ready, key=lambda waves: waves.pc)
        together = [waves for waves in self._ready if waves is first or first.can_join(waves)]
        self._ready = [waves for waves in self._ready if waves not in together]
        limit = min((other.pc for other in self._ready if other.pc > first.pc), default=sys.maxsize)
        return first if len(together) == 1 else Waves.join(together), limit

    def _advance(self, waves: Waves, limit: int) -> None:
        """Runs up to `limit`, a branch, a barrier or the end, and queues what is left to run."""
        fetch, count, event = self._program.fetch, 0, None
        while event is None and waves.pc < limit:
            step, next_pc = fetch(waves.pc)
            event = step(waves)
            if isinstance(event, Branch):
                self._count_loop(waves, event)
            waves.pc = next_pc
            count += 1
        self._stats.instructions += count * len(waves)
        if event is None:
            self._ready.append(waves)
        elif isinstance(event, Branch):
            self._branch(waves, event)
        elif event is Stop.BARRIER:
            self._at_barrier.append(waves)

    def _count_loop(self, waves: Waves, branch: Branch) -> None:
        waves.loops += branch.distance < 0
        if waves.loops > self._max_loops:
            raise Fault(f"is a runaway loop: a wave branched back over {self._max_loops} times")

    def _branch(self, waves: Waves, branch: Branch) -> None:
        if not branch.taken.all():
            self._ready.append(waves.select(~branch.taken))
            waves = waves.select(branch.taken)
        waves.pc += branch.distance
        self._ready.append(waves)


class RandomScheduler(Scheduler):
    """Deals the waves into groups, which take turns of random length in a random order."""

    def __init__(
        self, program: Program, symbol: str, stats: Stats, max_loops: int, rng: np.random.Generator
    ) -> None:
        super().__init__(program, symbol, stats, max_loops)
        self._rng = rng

    def _first_groups(self, waves: Waves) -> list[Waves]:
        dealt = self._rng.permutation(len(waves)) % _RANDOM_GROUPS
        return [waves.select(dealt == group) for group in np.unique(dealt)]

    def _next_turn(self) -> tuple[Waves, int]:
        waves = self._ready.pop(self._rng.integers(len(self._ready)))
        return waves, waves.pc + (2 << int(self._rng.integers(_LONGEST_TURN_BITS)))
