"""A model of what bounds a kernel's speed: its occupancy and its main loop. Nothing is timed."""

import re
from collections import Counter, deque
from typing import NamedTuple

from f4gemm.emulator.analysis.flow import Flow
from f4gemm.emulator.analysis.operations import Operation, Unit
from f4gemm.emulator.architectures import architecture
from f4gemm.emulator.counters import MAX_VMCNT
from f4gemm.emulator.waves import LANES
from f4gemm.hsaco.reader import KernelInfo
from f4gemm.quant.constants import ceil_div

_SIMDS = 4  # of a compute unit; each holds:
_WAVES, _VECTOR_REGISTERS, _SCALAR_REGISTERS = 8, 512, 800
_ELEMENT_BYTES = {"byte": 1, "short": 2, "dword": 4}


class Occupancy(NamedTuple):
    workgroups_per_cu: int
    limited_by: str


class MainLoop(NamedTuple):
    """Counts for one trip of one wave."""

    address: int
    instructions: dict[str, int]  # by unit; s_nop, s_waitcnt and s_barrier by name
    loads: dict[int, int]  # from global memory, by bytes a lane
    loads_in_flight: int  # the fewest that any wait leaves outstanding
    bytes_in_flight: int  # the same, in bytes of the whole wave


def occupancy(target: str, kernel: KernelInfo, dynamic_lds_bytes: int) -> Occupancy:
    """For workgroups of the kernel's largest size."""
    chip, waves = architecture(target), ceil_div(kernel.max_block_size, LANES)
    waves_per_simd = {
        "wave slots": _WAVES,
        "vector registers": _VECTOR_REGISTERS // kernel.descriptor.vector_registers,
        "scalar registers": _SCALAR_REGISTERS // kernel.descriptor.scalar_registers,
    }
    limits = {name: _SIMDS * count // max(waves, 1) for name, count in waves_per_simd.items()}
    if granules := ceil_div(kernel.descriptor.lds_bytes + dynamic_lds_bytes, chip.lds_granule):
        limits["LDS"] = chip.lds_bytes // (granules * chip.lds_granule)
    tightest = min(limits, key=limits.__getitem__)
    return Occupancy(limits[tightest], tightest)


def main_loop(flow: Flow) -> MainLoop | None:
    """The innermost loop with the most MFMAs, or in a kernel with none, the most loads."""
    for unit in (Unit.MFMA, Unit.VMEM):
        work = {address for address, op in flow.operations.items() if op.unit is unit}
        loops = [loop for loop in flow.loops() if loop & work]
        if innermost := [loop for loop in loops if not any(other < loop for other in loops)]:
            chosen = max(innermost, key=lambda loop: len(loop & work))
            return _summary(min(chosen), [flow.operations[address] for address in sorted(chosen)])
    return None


def _summary(address: int, body: list[Operation]) -> MainLoop:
    named = ("s_nop", "s_waitcnt", "s_barrier")
    mix = Counter(op.opcode if op.opcode in named else op.unit.value for op in body)
    loads = Counter(filter(None, map(_loaded_bytes, body)))
    outstanding = _left_by_waits(body)
    return MainLoop(
        address,
        dict(mix.most_common()),
        dict(sorted(loads.items(), reverse=True)),
        min(map(len, outstanding), default=0),
        min(map(sum, outstanding), default=0) * LANES,
    )


def _left_by_waits(body: list[Operation]) -> list[list[int]]:
    """The sizes of the loads that each wait leaves outstanding, once the loop is under way."""
    accesses = [_loaded_bytes(op) for op in body if op.unit is Unit.VMEM]
    queue = deque(accesses * MAX_VMCNT, maxlen=MAX_VMCNT)
    left = []
    for op in body * 2:  # the first trip finds the steady state
        if op.unit is Unit.VMEM:
            queue.append(_loaded_bytes(op))
        elif "vmcnt" in op.statement.modifiers:
            while len(queue) > op.number("vmcnt"):
                queue.popleft()
            left.append([size for size in queue if size])
    return left[len(left) // 2 :]


def _loaded_bytes(op: Operation) -> int:
    found = re.search(r"_load_\w*?(byte|short|dword)(?:x(\d))?", op.opcode)
    return _ELEMENT_BYTES[found[1]] * int(found[2] or 1) if found and op.unit is Unit.VMEM else 0
