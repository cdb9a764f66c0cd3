"""A code object's instructions, each turned into a Python step when first reached."""

from functools import lru_cache

from f4gemm.emulator.faults import Fault
from f4gemm.emulator.isa import BUILDERS
from f4gemm.emulator.isa.step import Step
from f4gemm.emulator.syntax import parse
from f4gemm.hsaco.disassembly import disassemble
from f4gemm.hsaco.reader import CodeObject, read_code_object


@lru_cache(maxsize=16384)  # unrolled loops and sibling objects repeat most lines
def build_step(text: str) -> Step:
    statement = parse(text)
    if statement.opcode == ".long":
        raise Fault("is no instruction of this GPU")
    builder = BUILDERS.get(statement.opcode)
    if builder is None:
        raise Fault(f"has the unknown opcode {statement.opcode}")
    step = builder(statement)
    if statement.modifiers:
        raise Fault(f"has the unknown modifier {', '.join(statement.modifiers)}")
    return step


class Program:
    def __init__(self, listing: dict[int, tuple[str, int]]) -> None:
        """`listing` maps an address to the instruction's text and the address after it."""
        self.listing = listing
        self._steps: dict[int, tuple[Step, int]] = {}

    def fetch(self, pc: int) -> tuple[Step, int]:
        """The step at `pc` and the address after it."""
        found = self._steps.get(pc)
        if found is None:
            if pc not in self.listing:
                raise Fault("is where the program counter went")
            text, next_pc = self.listing[pc]
            found = self._steps[pc] = build_step(text), next_pc
        return found

    def describe(self, pc: int) -> str:
        what = f"`{self.listing[pc][0]}`" if pc in self.listing else "no instruction"
        return f"{what} at {pc:#x}"


@lru_cache(maxsize=64)
def load_program(image: bytes) -> tuple[CodeObject, Program]:
    code_object = read_code_object(image)
    listing = {i.address: (i.text, i.address + i.size) for i in disassemble(code_object)}
    return code_object, Program(listing)


def unsupported_instructions(image: bytes) -> list[str]:
    """Why each instruction that the emulator lacks would be refused, without running any."""
    _, program = load_program(image)
    reasons: dict[str, str] = {}
    for pc in program.listing:
        try:
            program.fetch(pc)
        except Fault as fault:
            reasons.setdefault(str(fault), f"{program.describe(pc)} {fault}")
    return list(reasons.values())
