"""Moves between lanes, and between a lane and a scalar register."""

import re

import numpy as np

from f4gemm.emulator.counters import Request
from f4gemm.emulator.faults import Fault
from f4gemm.emulator.formats import Array
from f4gemm.emulator.isa.step import Builder, Step
from f4gemm.emulator.syntax import Operand, Statement
from f4gemm.emulator.waves import LANE_IDS, LANES, Waves


def _pick(value: Array, lanes: Array) -> Array:
    return np.take_along_axis(value, (lanes % LANES).astype(np.intp), axis=1)


def _read_first_lane(statement: Statement) -> Step:
    target, source = (operand.register for operand in statement.operands)
    return lambda waves: waves.write(
        target, _pick(waves.read(source), waves.lanes().argmax(axis=1)[:, None])
    )


def _read_lane(statement: Statement) -> Step:
    target, source, lane = statement.operands
    read, read_lane = source.reader(), lane.reader()
    return lambda waves: waves.write(target.register, _pick(read(waves), read_lane(waves)))


def _write_lane(statement: Statement) -> Step:
    target = statement.operands[0].register
    read, read_lane = (operand.reader() for operand in statement.operands[1:])

    def step(waves: Waves) -> None:  # ignores EXEC, so it does not go through `write`
        chosen = read_lane(waves) % LANES == LANE_IDS
        waves.registers[target] = np.where(chosen, read(waves), waves.read(target))

    return step


def _swap_lanes(width: int) -> Builder:
    """Odd runs of `width` lanes in the first register trade with even runs in the second."""
    partner, odd = LANE_IDS[0] ^ width, LANE_IDS & width != 0

    def build(statement: Statement) -> Step:
        first, second = (operand.register for operand in statement.operands)

        def step(waves: Waves) -> None:
            if waves.active is not None:
                raise Fault("runs with some lanes off, which is not modelled")
            x, y = waves.read(first), waves.read(second)
            waves.write(first, np.where(odd, y[:, partner], x))
            waves.write(second, np.where(odd, y, x[:, partner]))

        return step

    return build


def _swap_registers(statement: Statement) -> Step:
    first, second = (operand.register for operand in statement.operands)

    def step(waves: Waves) -> None:
        x, y = waves.read(first), waves.read(second)
        waves.write(first, y)
        waves.write(second, x)

    return step


def _pull(waves: Waves, target: Operand, source: Operand, lanes: Array) -> None:
    """Through the LDS crossbar: inactive lanes give 0, and the result must be waited for."""
    waves.deliver(target.register, _pick(waves.read(source.register) * waves.lanes(), lanes))
    waves.issue("lds", Request(target.registers))


def _backward_permute(statement: Statement) -> Step:
    target, address, source = statement.operands
    offset = statement.number("offset")
    return lambda waves: _pull(waves, target, source, (waves.read(address.register) + offset) // 4)


def _swizzle(statement: Statement) -> Step:
    target, source = statement.operands
    pattern = statement.text("offset", "")
    numbers = [int(number) for number in re.findall(r"\d+", pattern)]
    if pattern.startswith("swizzle(SWAP,"):
        lanes = LANE_IDS ^ numbers[0]
    elif pattern.startswith("swizzle(REVERSE,"):
        lanes = LANE_IDS ^ (numbers[0] - 1)
    elif pattern.startswith("swizzle(BROADCAST,"):
        lanes = LANE_IDS // numbers[0] * numbers[0] + numbers[1]
    elif pattern.startswith("swizzle(QUAD_PERM,"):
        lanes = (LANE_IDS & 60) + np.array(numbers)[LANE_IDS & 3]
    else:
        raise Fault(f"has the unknown modifier offset:{pattern}")
    return lambda waves: _pull(waves, target, source, lanes)


BUILDERS: dict[str, Builder] = {
    "v_readfirstlane_b32": _read_first_lane,
    "v_readlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_permlane16_swap_b32": _swap_lanes(16),
    "v_permlane32_swap_b32": _swap_lanes(32),
    "v_swap_b32": _swap_registers,
    "ds_bpermute_b32": _backward_permute,
    "ds_swizzle_b32": _swizzle,
}
