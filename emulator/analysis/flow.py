"""A kernel's control flow: every instruction that can run, what can follow it, and the loops."""

from collections import defaultdict
from collections.abc import Iterator

from f4gemm.emulator.analysis.operations import Operation, decode
from f4gemm.emulator.architectures import architecture
from f4gemm.hsaco.disassembly import Instruction, disassemble
from f4gemm.hsaco.reader import CodeObject, KernelInfo

_BRANCHES = ("s_branch ", "s_cbranch_scc", "s_cbranch_vcc", "s_cbranch_exec")


def branch_target(instruction: Instruction) -> int | None:
    if not instruction.text.startswith(_BRANCHES):
        return None
    dwords = ((instruction.words[0] & 0xFFFF) ^ 0x8000) - 0x8000
    return instruction.address + instruction.size + 4 * dwords


class Flow:
    """Both ways of every conditional branch count as possible. Keys are addresses."""

    def __init__(self, code_object: CodeObject, kernel: KernelInfo) -> None:
        self.architecture = architecture(code_object.target)
        self.operations: dict[int, Operation] = {}
        self.successors: dict[int, list[int]] = {}
        self._back_edges: dict[int, list[int]] = defaultdict(list)  # by the loop's first address

        listing = {instruction.address: instruction for instruction in disassemble(code_object)}
        path: dict[int, Iterator[int]] = {-1: iter({kernel.entry} & listing.keys())}  # depth first
        while path:
            last = next(reversed(path))
            address = next(path[last], None)
            if address is None:
                path.popitem()
            elif address in path:
                self._back_edges[address].append(last)
            elif address not in self.operations:
                self.operations[address] = decode(listing[address].text)
                self.successors[address] = [a for a in _next(listing[address]) if a in listing]
                path[address] = iter(self.successors[address])

    def loops(self) -> list[set[int]]:
        """Each loop's addresses, those of its inner loops included."""
        predecessors = defaultdict(list)
        for address, successors in self.successors.items():
            for successor in successors:
                predecessors[successor].append(address)
        loops = []
        for header, ends in self._back_edges.items():
            body, pending = {header}, list(ends)
            while pending:
                if (address := pending.pop()) not in body:
                    body.add(address)
                    pending += predecessors[address]
            loops.append(body)
        return loops


def _next(instruction: Instruction) -> Iterator[int]:
    if not instruction.text.startswith(("s_branch ", "s_endpgm")):
        yield instruction.address + instruction.size
    if (target := branch_target(instruction)) is not None:
        yield target
