"""What machine code shows without being run: missing wait states, occupancy and the main loop."""

from f4gemm.emulator.analysis.flow import Flow, branch_target
from f4gemm.emulator.analysis.hazards import find_hazards
from f4gemm.emulator.analysis.resources import main_loop, occupancy

__all__ = ["Flow", "branch_target", "find_hazards", "main_loop", "occupancy"]
