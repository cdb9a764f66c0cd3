"""The counters behind `s_waitcnt`. A load counts as late as the program allows it to be."""

from collections import deque
from collections.abc import Iterable
from typing import Literal, NamedTuple

from f4gemm.emulator.formats import Array
from f4gemm.emulator.memory import LocalMemory
from f4gemm.emulator.races import Access

Queue = Literal["vector", "lds", "scalar"]
_QUEUES: tuple[Queue, ...] = ("vector", "lds", "scalar")

# The widest counts; a counter that `s_waitcnt` leaves out has this value.
MAX_VMCNT, MAX_LGKMCNT = 63, 15


class Transfer(NamedTuple):
    """Bytes on their way from global memory into LDS, by wave."""

    positions: Array
    rows: Array


class Request(NamedTuple):
    registers: range = range(0)
    transfer: Transfer | None = None
    lds_accesses: tuple[Access, ...] = ()


class Counters:
    """Memory requests that no `s_waitcnt` has covered yet, oldest first."""

    def __init__(self) -> None:
        self._queues: dict[Queue, deque[Request]] = {name: deque() for name in _QUEUES}
        self.in_flight: dict[int, int] = {}  # register -> loads that will write it

    def issue(self, queue: Queue, request: Request) -> None:
        self._queues[queue].append(request)
        for register in request.registers:
            self.in_flight[register] = self.in_flight.get(register, 0) + 1

    def wait(self, queue: Queue, allowed: int, lds: LocalMemory) -> None:
        """Completes all but the newest `allowed` requests."""
        requests = self._queues[queue]
        while len(requests) > allowed:
            registers, transfer, _ = requests.popleft()
            for register in registers:
                self.in_flight[register] -= 1
                if not self.in_flight[register]:
                    del self.in_flight[register]
            if transfer is not None:
                lds.store(*transfer)

    def lds_accesses(self) -> list[Access]:
        """Those not yet complete. They may include lanes of waves that have left the group."""
        requests = (*self._queues["vector"], *self._queues["lds"])
        return [access for request in requests for access in request.lds_accesses]

    def select(self, waves: Array | slice) -> "Counters":
        chosen = Counters()
        for queue, requests in self._queues.items():
            for registers, transfer, accesses in requests:
                if transfer is not None:
                    transfer = Transfer(transfer.positions[waves], transfer.rows[waves])
                chosen.issue(queue, Request(registers, transfer, accesses))
        return chosen

    def matches(self, other: "Counters") -> bool:
        """Whether one set of counters can stand for both."""
        requests: Iterable[Request] = (*self._queues["vector"], *other._queues["vector"])
        no_transfers = all(request.transfer is None for request in requests)
        return no_transfers and self._queues == other._queues
