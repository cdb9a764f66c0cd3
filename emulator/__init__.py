"""CDNA on numpy: runs a code object's real machine code. Knows code, bytes and grids only."""

from f4gemm.emulator.dispatch import run
from f4gemm.emulator.faults import EmulationError
from f4gemm.emulator.memory import Buffer, Stats
from f4gemm.emulator.program import unsupported_instructions

__all__ = ["Buffer", "EmulationError", "Stats", "run", "unsupported_instructions"]
