"""Reads and writes of the workgroup's local memory."""

import numpy as np

from f4gemm.emulator.counters import Request
from f4gemm.emulator.formats import Array
from f4gemm.emulator.isa.step import Builder, Step
from f4gemm.emulator.isa.transfer import Element, chosen_lanes, from_rows, spread_lanes, to_rows
from f4gemm.emulator.races import Access
from f4gemm.emulator.syntax import Statement
from f4gemm.emulator.waves import Waves


def _offsets(statement: Statement, pair_stride: int) -> list[int]:
    if pair_stride:
        return [statement.number(name) * pair_stride for name in ("offset0", "offset1")]
    return [statement.number("offset")]


def _positions(waves: Waves, addresses: Array, size: int) -> Array:
    """Where the active lanes' bytes lie."""
    if waves.active is None:
        return waves.lds.locate(waves.workgroups, addresses, size).ravel()
    workgroups = np.broadcast_to(waves.workgroups, addresses.shape)
    return waves.lds.locate(workgroups[waves.active], addresses[waves.active], size)


def _read(element: Element, pair_stride: int = 0) -> Builder:
    def build(statement: Statement) -> Step:
        target, address = statement.operands
        offsets = _offsets(statement, pair_stride)
        words = len(target.registers) // len(offsets)

        def step(waves: Waves) -> None:
            base, origin, accesses = waves.read(address.register), waves.origin(waves.active), []
            for index, offset in enumerate(offsets):
                positions = _positions(waves, base + offset, element.size)
                rows = waves.lds.load(positions, element.size)
                accesses.append(Access("reads", origin, positions, element.size))
                registers = target.registers[index * words : (index + 1) * words]
                from_rows(waves, registers, element, spread_lanes(rows, waves.active))
            waves.issue("lds", Request(target.registers, lds_accesses=tuple(accesses)))

        return step

    return build


def _write(element: Element, pair_stride: int = 0) -> Builder:
    def build(statement: Statement) -> Step:
        address, *values = statement.operands
        offsets = _offsets(statement, pair_stride)

        def step(waves: Waves) -> None:
            origin, accesses = waves.origin(waves.active), []
            for value, offset in zip(values, offsets, strict=True):
                positions = _positions(waves, waves.read(address.register) + offset, element.size)
                rows = chosen_lanes(to_rows(waves, value.registers, element), waves.active)
                waves.lds.store(positions, rows)
                accesses.append(Access("writes", origin, positions, element.size, rows))
            waves.issue("lds", Request(lds_accesses=tuple(accesses)))

        return step

    return build


BUILDERS: dict[str, Builder] = {
    **{f"ds_read_u{8 * size}": _read(Element(size)) for size in (1, 2)},
    **{f"ds_read_i{8 * size}": _read(Element(size, signed=True)) for size in (1, 2)},
    **{f"ds_read_b{8 * size}": _read(Element(size)) for size in (4, 8, 12, 16)},
    **{f"ds_write_b{8 * size}": _write(Element(size)) for size in (1, 2, 4, 8, 12, 16)},
    **{f"ds_write_b{8 * size}_d16_hi": _write(Element(size, high_half=True)) for size in (1, 2)},
    **{
        f"ds_{name}2{suffix}_b{8 * size}": builder(Element(size), pair_stride=size * stride)
        for name, builder in (("read", _read), ("write", _write))
        for suffix, stride in (("", 1), ("st64", 64))
        for size in (4, 8)
    },
}
