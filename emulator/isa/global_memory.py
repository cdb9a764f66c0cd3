"""Loads, stores and atomics on global memory: scalar, `buffer_*` and `global_*`."""

import numpy as np

from f4gemm.emulator.counters import Request, Transfer
from f4gemm.emulator.faults import Fault
from f4gemm.emulator.formats import Array, from_bf16, to_bf16
from f4gemm.emulator.isa.addressing import Addressing, buffer_addressing, global_addressing
from f4gemm.emulator.isa.bits import wide
from f4gemm.emulator.isa.step import Builder, Formula, Step
from f4gemm.emulator.isa.transfer import Element, chosen_lanes, from_rows, spread_lanes, to_rows
from f4gemm.emulator.memory import POISON_BYTE
from f4gemm.emulator.races import Access, Origin
from f4gemm.emulator.syntax import Operand, Statement
from f4gemm.emulator.waves import M0, Waves


def _scalar_load(statement: Statement) -> Step:
    target, base, offset = statement.operands
    read_offset, immediate = offset.reader(), statement.number("offset")
    statement.ignore_cache_policy()

    def step(waves: Waves) -> None:
        addresses = wide(waves.read_pair(base.register)) + read_offset(waves).view("i4") + immediate
        size, origin = 4 * len(target.registers), Origin(waves.pc, waves.numbers)
        words = waves.memory.load(addresses[:, 0] & ~3, size, origin).view(np.uint32)
        for index, register in enumerate(target.registers):
            waves.deliver(register, words[:, index : index + 1].copy())
        waves.issue("scalar", Request(target.registers))

    return step


def _data_and_addressing(statement: Statement, size: int) -> tuple[Operand, Addressing]:
    statement.ignore_cache_policy()
    if statement.opcode.startswith("buffer"):
        data, *operands = statement.operands
        return data, buffer_addressing(statement, operands, size)
    data, vector, base = statement.operands
    if "_load_" not in statement.opcode:
        data, vector = vector, data
    return data, global_addressing(statement, vector, base, size)


def _fetch(waves: Waves, locate: Addressing) -> Array:
    """uint8 [waves, 64, size]."""
    parts = []
    for _, size, addresses, lanes in locate(waves):
        rows = waves.memory.load(chosen_lanes(addresses, lanes), size, waves.origin(lanes))
        parts.append(spread_lanes(rows, lanes))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def _load(element: Element) -> Builder:
    def build(statement: Statement) -> Step:
        if statement.flag("lds"):
            return _load_to_lds(statement, element.size)
        target, locate = _data_and_addressing(statement, element.size)

        def step(waves: Waves) -> None:
            from_rows(waves, target.registers, element, _fetch(waves, locate))
            waves.issue("vector", Request(target.registers))

        return step

    return build


def _load_to_lds(statement: Statement, size: int) -> Step:
    """Lanes land back to back from M0. Those bytes are poison until `s_waitcnt` covers the load."""
    if size not in (4, 16):
        raise Fault(f"loads {size} bytes a lane into LDS, which is not modelled")
    immediate = int(statement.modifiers.get("offset", "0"), 0)
    statement.ignore_cache_policy()
    locate = buffer_addressing(statement, statement.operands, size)

    def step(waves: Waves) -> None:
        if waves.active is not None:
            raise Fault("runs with some lanes off, which is not modelled")
        rows = _fetch(waves, locate).reshape(len(waves), -1)
        starts = waves.read(M0) + immediate
        positions = waves.lds.locate(waves.workgroups, starts, rows.shape[1])[:, 0]
        waves.lds.store(positions, np.full_like(rows[:1], POISON_BYTE))
        access = Access("writes", Origin(waves.pc, waves.numbers), positions, rows.shape[1])
        request = Request(transfer=Transfer(positions, rows), lds_accesses=(access,))
        waves.issue("vector", request)

    return step


def _store(element: Element) -> Builder:
    def build(statement: Statement) -> Step:
        source, locate = _data_and_addressing(statement, element.size)

        def step(waves: Waves) -> None:
            rows = to_rows(waves, source.registers, element)
            for start, size, addresses, lanes in locate(waves):
                part = chosen_lanes(rows[..., start : start + size], lanes)
                waves.memory.store(chosen_lanes(addresses, lanes), part, waves.origin(lanes))
            waves.issue("vector", Request())

        return step

    return build


def _atomic(combine: Formula) -> Builder:
    """One dword a lane, with no value returned."""

    def build(statement: Statement) -> Step:
        if "sc0" in statement.modifiers:
            raise Fault("returns the old value, which is not modelled")
        source, locate = _data_and_addressing(statement, 4)

        def step(waves: Waves) -> None:
            (piece,) = locate(waves)
            addresses = chosen_lanes(piece.addresses, piece.lanes)
            values = chosen_lanes(waves.read(source.register), piece.lanes)
            waves.memory.update(addresses, values, combine, waves.origin(piece.lanes))
            waves.issue("vector", Request())

        return step

    return build


def _add_bf16_pairs(a: Array, b: Array) -> Array:
    low, high = (to_bf16(from_bf16(a >> shift) + from_bf16(b >> shift)) for shift in (0, 16))
    both: Array = low | high << 16
    return both


_DWORDS = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_VECTOR_OPERATIONS: dict[str, Builder] = {
    **{f"load_{name}": _load(Element(size)) for name, size in _DWORDS.items()},
    **{f"store_{name}": _store(Element(size)) for name, size in _DWORDS.items()},
    "load_ubyte": _load(Element(1)),
    "load_sbyte": _load(Element(1, signed=True)),
    "load_ushort": _load(Element(2)),
    "load_sshort": _load(Element(2, signed=True)),
    "store_byte": _store(Element(1)),
    "store_short": _store(Element(2)),
    "store_byte_d16_hi": _store(Element(1, high_half=True)),
    "store_short_d16_hi": _store(Element(2, high_half=True)),
    "atomic_add_f32": _atomic(lambda a, b: a.view(np.float32) + b.view(np.float32)),
    "atomic_pk_add_bf16": _atomic(_add_bf16_pairs),
}

BUILDERS: dict[str, Builder] = {
    **{f"s_load_dword{count}": _scalar_load for count in ("", "x2", "x4", "x8", "x16")},
    **{
        f"{space}_{name}": builder
        for space in ("buffer", "global")
        for name, builder in _VECTOR_OPERATIONS.items()
    },
}
