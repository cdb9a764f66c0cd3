"""The unit that runs an instruction, and the registers that it reads and writes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

from f4gemm.emulator.syntax import Operand, Statement, parse
from f4gemm.emulator.waves import EXEC, VCC

Registers = frozenset[int]


class Unit(Enum):
    MFMA = "mfma"
    VALU = "valu"
    VMEM = "vmem"  # buffer and global memory
    LDS = "lds"
    SMEM = "smem"
    SALU = "salu"
    CONTROL = "control"  # branches, barriers and waits


# The first that matches an opcode's start.
_UNITS = {
    Unit.MFMA: re.compile(r"v_s?mfma"),
    Unit.VALU: re.compile(r"v_"),
    Unit.VMEM: re.compile(r"(t?buffer|global|flat|scratch)_"),
    Unit.LDS: re.compile(r"ds_"),
    Unit.SMEM: re.compile(r"s_(buffer_)?load"),
    Unit.CONTROL: re.compile(r"s_(c?branch|barrier|endpgm|nop|waitcnt|setprio|sleep)"),
    Unit.SALU: re.compile(r""),
}
_NO_DESTINATION = re.compile(r"^s_(bit)?cmp|^s_set_gpr|_store_|_load_lds_")
_LDS_DESTINATION = re.compile(r"read|permute|swizzle|_rtn_")
_TWO_DESTINATIONS = re.compile(r"^v_.*(_co_|mad_[iu]64|div_scale|swap)")
_READS_DESTINATION = re.compile(r"^v_.*(mac_|swap|writelane)|_atomic_")


@dataclass(frozen=True, eq=False)
class Operation:
    text: str
    statement: Statement
    unit: Unit
    reads: Registers  # EXEC only where it is an operand
    writes: Registers

    @property
    def opcode(self) -> str:
        return self.statement.opcode

    def operand(self, index: int) -> Registers:
        return _registers(self.statement.operands[index:][:1])

    def number(self, modifier: str, default: int = 0) -> int:
        return int(self.statement.modifiers.get(modifier, str(default)), 0)

    @property
    def op_sel(self) -> list[int]:
        """One bit for each source, then any for the destination."""
        return [int(bit) for bit in re.findall(r"\d", self.statement.modifiers.get("op_sel", ""))]

    @property
    def wait_states(self) -> int:
        """That it puts between its neighbours."""
        return 1 + (self.statement.operands[0].integer & 15) if self.opcode == "s_nop" else 1


@lru_cache(maxsize=16384)
def decode(text: str) -> Operation:
    statement = parse(text)
    opcode, operands = statement.opcode, statement.operands
    unit = next(unit for unit, pattern in _UNITS.items() if pattern.match(opcode))
    count = _destinations(statement, unit)
    keeps_lanes = statement.encoding == "dpp" or _READS_DESTINATION.search(opcode)
    reads, writes = (
        _registers(operands[0 if keeps_lanes else count :]),
        _registers(operands[:count]),
    )
    if opcode.startswith("v_cmpx"):
        writes |= {EXEC, EXEC + 1}
    if opcode.startswith("v_div_fmas"):
        reads |= {VCC, VCC + 1}
    return Operation(text, statement, unit, reads, writes)


def _destinations(statement: Statement, unit: Unit) -> int:
    """How many of the first operands are written."""
    opcode = statement.opcode
    if unit is Unit.CONTROL or "lds" in statement.modifiers or _NO_DESTINATION.search(opcode):
        return 0
    if unit is Unit.LDS:
        return int(bool(_LDS_DESTINATION.search(opcode)))
    if "_atomic_" in opcode:
        return int("sc0" in statement.modifiers)
    return 2 if _TWO_DESTINATIONS.search(opcode) else 1


def _registers(operands: Iterable[Operand]) -> Registers:
    return frozenset(register for operand in operands for register in operand.registers)
