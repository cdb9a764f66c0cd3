"""Disassemble CDNA machine code with AMD's LLVM, through its C API."""

import ctypes
import importlib.util
import struct
from functools import cache
from pathlib import Path
from typing import NamedTuple

from f4gemm._errors import ArgumentError, MissingDependencyError
from f4gemm.hsaco.reader import CodeObject

_TARGETS = ("gfx950", "gfx942")
_INSTALL = "pip install 'f4gemm[emulator]'"
_LONGEST_INSTRUCTION = 16  # bytes: a scaled MFMA


class Instruction(NamedTuple):
    """`text` is LLVM's, or `.long 0x...` for a word that is no instruction on the object's chip.

    A branch's operand is its raw 16-bit field: a signed count of dwords from the next instruction.
    """

    address: int
    size: int
    text: str
    words: tuple[int, ...]


@cache
def _llvm() -> ctypes.CDLL:
    package = importlib.util.find_spec("rocm")
    folders = package.submodule_search_locations if package else None
    paths = [Path(folder, "llvm", "librocmllvm.so") for folder in folders or ()]
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        raise MissingDependencyError(f"disassembling needs rocm-llvm-python: {_INSTALL}")
    try:
        llvm = ctypes.CDLL(str(path))
    except OSError as error:
        raise MissingDependencyError(
            f"rocm-llvm-python does not load ({error}); it needs the system's zlib and zstd:"
            " apt-get install zlib1g libzstd1"
        ) from None
    if not hasattr(llvm, "LLVMInitializeAMDGPUDisassembler"):
        raise MissingDependencyError(f"rocm-llvm-python is older than 7.2: {_INSTALL}")
    llvm.LLVMInitializeAMDGPUTargetInfo()
    llvm.LLVMInitializeAMDGPUTargetMC()
    llvm.LLVMInitializeAMDGPUDisassembler()
    pointer, text, u64 = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint64
    llvm.LLVMCreateDisasmCPU.argtypes = [text, text, pointer, ctypes.c_int, pointer, pointer]
    llvm.LLVMCreateDisasmCPU.restype = pointer
    llvm.LLVMDisasmInstruction.argtypes = [pointer, text, u64, u64, text, ctypes.c_size_t]
    llvm.LLVMDisasmInstruction.restype = ctypes.c_size_t
    llvm.LLVMDisasmDispose.argtypes = [pointer]
    return llvm


def disassemble(code_object: CodeObject) -> list[Instruction]:
    """Every instruction of the object's code, in address order, padding included."""
    if (target := code_object.target) not in _TARGETS:
        known = " and ".join(_TARGETS)
        raise ArgumentError(f"the code object is for {target}; only {known} are known")
    llvm = _llvm()
    context = llvm.LLVMCreateDisasmCPU(b"amdgcn-amd-amdhsa", target.encode(), None, 0, None, None)
    if not context:
        raise MissingDependencyError(f"this rocm-llvm-python does not know {target}: {_INSTALL}")
    line = ctypes.create_string_buffer(512)
    instructions = []
    offset = 0
    try:
        while offset + 4 <= len(code_object.text):
            address = code_object.text_address + offset
            code = code_object.text[offset : offset + _LONGEST_INSTRUCTION]
            size = llvm.LLVMDisasmInstruction(context, code, len(code), address, line, len(line))
            words = struct.unpack_from(f"<{size // 4 or 1}I", code)
            text = line.value.decode().strip() if size else f".long {words[0]:#010x}"
            instructions.append(Instruction(address, 4 * len(words), text, words))
            offset += 4 * len(words)
    finally:
        llvm.LLVMDisasmDispose(context)
    return instructions
