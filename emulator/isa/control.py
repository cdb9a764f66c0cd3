"""Branches, barriers, waits and modes."""

import numpy as np

from f4gemm.emulator.counters import MAX_LGKMCNT, MAX_VMCNT
from f4gemm.emulator.faults import Fault
from f4gemm.emulator.isa.step import Branch, Builder, Step, Stop
from f4gemm.emulator.syntax import Reader, Statement
from f4gemm.emulator.waves import EXEC, M0, SCC, VCC, Waves


def _branch(condition: Reader) -> Builder:
    def build(statement: Statement) -> Step:
        dwords = (statement.operands[0].integer + 0x8000) % 0x10000 - 0x8000

        def step(waves: Waves) -> Branch | None:
            taken = condition(waves)[:, 0]
            return Branch(4 * dwords, taken) if taken.any() else None

        return step

    return build


def _always(event: Stop | None) -> Builder:
    return lambda statement: lambda waves: event


def _waitcnt(statement: Statement) -> Step:
    vector = statement.number("vmcnt", MAX_VMCNT)
    local = statement.number("lgkmcnt", MAX_LGKMCNT)
    statement.flag("expcnt")  # counts graphics exports only

    def step(waves: Waves) -> None:
        waves.counters.wait("vector", vector, waves.lds)
        waves.counters.wait("lds", local, waves.lds)
        if local == 0:  # scalar loads return in any order, so no other count proves anything
            waves.counters.wait("scalar", 0, waves.lds)

    return step


def _index_on(statement: Statement) -> Step:
    read = statement.operands[0].reader()
    if statement.text("gpr_idx", "") != "SRC0":
        raise Fault("indexes an operand other than SRC0, which is not modelled")

    def step(waves: Waves) -> None:
        index = read(waves) & 0xFF
        if (index != index[0]).any():
            raise Fault("gives waves different register indices, which is not modelled")
        waves.write(M0, waves.read(M0) & 0xFFFF0F00 | 0x1000 | index)
        waves.source_index = int(index[0, 0])

    return step


def _index_off(statement: Statement) -> Step:
    def step(waves: Waves) -> None:
        waves.source_index = 0

    return step


BUILDERS: dict[str, Builder] = {
    "s_branch": _branch(lambda waves: np.ones((len(waves), 1), bool)),
    "s_cbranch_scc0": _branch(lambda waves: waves.read(SCC) == 0),
    "s_cbranch_scc1": _branch(lambda waves: waves.read(SCC) != 0),
    "s_cbranch_vccz": _branch(lambda waves: waves.read_pair(VCC) == 0),
    "s_cbranch_vccnz": _branch(lambda waves: waves.read_pair(VCC) != 0),
    "s_cbranch_execz": _branch(lambda waves: waves.read_pair(EXEC) == 0),
    "s_cbranch_execnz": _branch(lambda waves: waves.read_pair(EXEC) != 0),
    "s_barrier": _always(Stop.BARRIER),
    "s_endpgm": _always(Stop.END),
    "s_nop": _always(None),
    "s_setprio": _always(None),
    "v_nop": _always(None),
    "s_waitcnt": _waitcnt,
    "s_set_gpr_idx_on": _index_on,
    "s_set_gpr_idx_off": _index_off,
}
