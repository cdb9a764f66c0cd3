"""Finds instructions that hardware may run wrongly, on any path through a kernel."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from f4gemm.emulator.analysis.flow import Flow
from f4gemm.emulator.analysis.operations import Unit
from f4gemm.emulator.analysis.wait_states import Rule, has_rules, rules
from f4gemm.emulator.waves import register_name

_PACKED_F32 = re.compile(r"v_pk_(add|mul|fma)_f32")


class Hazard(NamedTuple):
    address: int
    instruction: str
    reason: str

    def __str__(self) -> str:
        return f"`{self.instruction}` at {self.address:#x} {self.reason}"


def find_hazards(flow: Flow) -> list[Hazard]:
    """In address order. An instruction that no rule covers is reported too."""
    found = (*_missing_wait_states(flow), *_unsafe_clauses(flow), *_unsafe_instructions(flow))
    return [Hazard(address, flow.operations[address].text, why) for address, why in sorted(found)]


def _missing_wait_states(flow: Flow) -> Iterator[tuple[int, str]]:
    for rule in rules(flow.architecture):
        for start, first in flow.operations.items():
            if not rule.first(first):
                continue
            for address, (distance, register) in _too_close(flow, rule, start).items():
                reason = (
                    f"has {distance} of the {rule.required(first)} wait states needed after"
                    f" `{first.text}` at {start:#x} ({rule.name}: {register_name(register)})"
                )
                yield address, reason


def _too_close(flow: Flow, rule: Rule, start: int) -> dict[int, tuple[int, int]]:
    """By address: the wait states on the shortest path from `start`, and a register at stake."""
    first = flow.operations[start]
    paths = {(address, rule.first(first)) for address in flow.successors[start]}
    by_distance = defaultdict(set, {0: paths})
    found: dict[int, tuple[int, int]] = {}
    for distance in range(rule.required(first)):
        for address, registers in by_distance[distance]:
            second = flow.operations[address]
            if (shared := registers & rule.second(second)) and not rule.unless(first, second):
                found.setdefault(address, (distance, min(shared)))
            if registers := registers - rule.first(second):  # those have a later start of their own
                ahead = by_distance[distance + second.wait_states]
                ahead.update((following, registers) for following in flow.successors[address])
    return found


def _unsafe_clauses(flow: Flow) -> Iterator[tuple[int, str]]:
    """With XNACK on, a page fault repeats a run of memory instructions, so its inputs must last."""
    unit, reads, writes = None, set[int](), set[int]()
    for address, operation in sorted(flow.operations.items()):
        if operation.unit is not unit or not writes:
            unit, reads, writes = operation.unit, set(operation.reads), set(operation.writes)
        elif unit in (Unit.VMEM, Unit.SMEM):
            reads |= operation.reads
            writes |= operation.writes
            if shared := reads & writes:
                name = register_name(min(shared))
                yield address, f"is in a memory clause that overwrites its own input, {name}"


def _unsafe_instructions(flow: Flow) -> Iterator[tuple[int, str]]:
    for address, operation in flow.operations.items():
        if not has_rules(operation):
            yield address, "has hazards of its own, which are not modelled"
        # While MFMAs run on the CU, gfx950 may read this form's second source as zero. AMD's
        # rocMLIR avoids it (ROCm/rocMLIR#2459); swapping the first two sources is enough.
        crossed = _PACKED_F32.match(operation.opcode) and operation.op_sel[:2] == [0, 1]
        if crossed and flow.architecture.packed_f32_erratum:
            yield address, "takes its low half from a low and a high source, which can go wrong"
