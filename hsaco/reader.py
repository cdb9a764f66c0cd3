"""Read an AMDGPU code object: its target, machine code, kernel descriptors and argument metadata.

The formats are those of LLVM's "User Guide for AMDGPU Backend". Every offset and count in the file
is checked against the file's length before use, so a damaged one costs no more than a sound one.
"""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from f4gemm._errors import ArgumentError, MissingDependencyError

MAX_IMAGE_BYTES = 16 << 20  # aiter's largest f4gemm object has 37 KB
MAX_METADATA_BYTES = 1 << 20
MAX_TABLE_ENTRIES = 4096  # sections, exported symbols or notes
MAX_SYMBOL_BYTES = 4096

_TARGETS = {0x30: "gfx908", 0x3F: "gfx90a", 0x4C: "gfx942", 0x49: "gfx1250", 0x4F: "gfx950"}
_DESCRIPTOR = struct.Struct("<III4xq20xIIIHH4x")
_METADATA_NOTE = 32


class Argument(NamedTuple):
    """One kernel argument. Triton's have no name; `kind` is the metadata's `.value_kind`."""

    name: str
    offset: int
    size: int
    kind: str


class Descriptor(NamedTuple):
    """The 64 bytes that tell the hardware how to start a kernel's waves."""

    lds_bytes: int  # static only
    scratch_bytes: int  # per lane
    kernarg_bytes: int  # 0 in aiter's objects: use KernelInfo.kernarg_bytes
    entry_offset: int  # from the descriptor's own address
    rsrc3: int
    rsrc1: int
    rsrc2: int
    code_properties: int
    kernarg_preload: int

    @property
    def user_sgprs(self) -> int:
        return self.rsrc2 >> 1 & 31

    @property
    def vector_registers(self) -> int:
        """VGPRs and AGPRs allocated per lane."""
        return ((self.rsrc1 & 63) + 1) * 8

    @property
    def scalar_registers(self) -> int:
        """SGPRs allocated per wave."""
        return ((self.rsrc1 >> 6 & 15) + 1) * 8

    @property
    def preloaded_dwords(self) -> int:
        return self.kernarg_preload & 127


@dataclass(frozen=True, slots=True)
class KernelInfo:
    symbol: str
    entry: int  # address of the first instruction
    descriptor: Descriptor
    arguments: tuple[Argument, ...]
    kernarg_bytes: int
    max_block_size: int
    metadata: Mapping[str, Any] = field(compare=False, repr=False)  # the raw note's entry


@dataclass(frozen=True, slots=True)
class CodeObject:
    target: str  # such as "gfx950"
    version: int  # code object version, 3 or later
    text: bytes = field(repr=False)
    text_address: int
    kernels: tuple[KernelInfo, ...]  # at least one

    def kernel(self, symbol: str) -> KernelInfo:
        for kernel in self.kernels:
            if kernel.symbol == symbol:
                return kernel
        held = ", ".join(repr(kernel.symbol) for kernel in self.kernels)
        raise ArgumentError(f"symbol={symbol!r} is not in this code object, which holds {held}")


class _MalformedError(Exception):
    """What is wrong with the bytes; `read_code_object` adds whose they are."""


def read_image(path: Path) -> bytes:
    """A code object file's bytes, refusing at once what is no regular file or is too large."""
    try:
        if path.exists() and not path.is_file():
            raise ArgumentError(f"{str(path)!r} is not a regular file; name a .co or .hsaco file")
        with path.open("rb") as file:
            size = path.stat().st_size
            if size > MAX_IMAGE_BYTES:
                raise ArgumentError(f"{str(path)!r} is not readable: {_too_large(size)}")
            return file.read(size)
    except OSError as error:
        raise ArgumentError(f"cannot read {str(path)!r}: {error.strerror}") from None


def read_code_object(image: bytes, name: str = "the image") -> CodeObject:
    """Parse `image`, or raise ArgumentError saying what is wrong with `name`."""
    try:
        return _parse(image)
    except _MalformedError as error:
        raise ArgumentError(f"{name} is not a usable AMDGPU code object: {error}") from None


def _too_large(size: int) -> str:
    return f"it has {size} bytes, and the limit for a code object is {MAX_IMAGE_BYTES >> 20} MiB"


@cache
def _elf_structs() -> Any:
    # Only pyelftools' record layouts are used: its ELFFile trusts the sizes that a file declares.
    try:
        from elftools.elf.structs import ELFStructs
    except ImportError:
        raise MissingDependencyError(
            "reading a code object needs: pip install pyelftools"
        ) from None
    structs: Any = ELFStructs(little_endian=True, elfclass=64)
    structs.create_basic_structs()
    structs.create_advanced_structs()
    return structs


def _cut(data: bytes, offset: int, size: int, what: str) -> bytes:
    if offset < 0 or offset + size > len(data):
        raise _MalformedError(
            f"it is truncated or damaged: {what} takes bytes {offset} to {offset + size}"
            f" of {len(data)}"
        )
    return data[offset : offset + size]


def _records(layout: Any, data: bytes, offset: int, count: int, what: str) -> list[Any]:
    if count > MAX_TABLE_ENTRIES:
        raise _MalformedError(f"{what} has {count} entries, and the limit is {MAX_TABLE_ENTRIES}")
    size = layout.sizeof()
    table = _cut(data, offset, count * size, what)
    return [layout.parse(table[start : start + size]) for start in range(0, len(table), size)]


def _contents(image: bytes, section: Any) -> bytes:
    return _cut(image, section.sh_offset, section.sh_size, "a section")


def _parse(image: bytes) -> CodeObject:
    if len(image) > MAX_IMAGE_BYTES:
        raise _MalformedError(_too_large(len(image)))
    if image[:6] != b"\x7fELF\x02\x01":
        raise _MalformedError(f"it starts with {image[:6]!r}, not as a 64-bit ELF file does")
    structs = _elf_structs()
    header = structs.Elf_Ehdr.parse(_cut(image, 0, 64, "the ELF header"))
    if header.e_machine != "EM_AMDGPU" or header.e_type != "ET_DYN":
        raise _MalformedError(
            f"it is {header.e_type} for {header.e_machine}, not a linked object (ET_DYN) for"
            " EM_AMDGPU"
        )
    for segment in _records(structs.Elf_Phdr, image, header.e_phoff, header.e_phnum, "segments"):
        _cut(image, segment.p_offset, segment.p_filesz, "a segment")
    sections = _records(
        structs.Elf_Shdr, image, header.e_shoff, header.e_shnum, "the section table"
    )
    executable = 4  # SHF_EXECINSTR
    text = _only([s for s in sections if s.sh_flags & executable], "executable section")
    symbols = _symbols(image, sections)
    machine = header.e_flags & 0xFF
    return CodeObject(
        target=_TARGETS.get(machine, f"AMDGPU machine {machine:#x}"),
        version=header.e_ident.EI_ABIVERSION + 2,
        text=_contents(image, text),
        text_address=text.sh_addr,
        kernels=tuple(
            _kernel(entry, image, sections, symbols, text) for entry in _metadata(image, sections)
        ),
    )


def _only(found: list[Any], what: str) -> Any:
    if len(found) != 1:
        raise _MalformedError(f"it needs one {what} and has {len(found)}")
    return found[0]


def _symbols(image: bytes, sections: list[Any]) -> dict[str, Any]:
    table = _only([s for s in sections if s.sh_type == "SHT_DYNSYM"], "dynamic symbol table")
    if table.sh_link >= len(sections):
        raise _MalformedError("its symbols have no string table")
    names = _contents(image, sections[table.sh_link])
    layout = _elf_structs().Elf_Sym
    count = table.sh_size // layout.sizeof()
    symbols = {}
    for symbol in _records(layout, image, table.sh_offset, count, "the symbol table"):
        name = names[symbol.st_name : symbol.st_name + MAX_SYMBOL_BYTES].partition(b"\0")[0]
        symbols[name.decode(errors="replace")] = symbol
    return symbols


def _notes(data: bytes) -> Iterator[tuple[bytes, int, bytes]]:
    offset = 0
    while offset < len(data):
        name_size, size, kind = struct.unpack("<III", _cut(data, offset, 12, "a note"))
        name = _cut(data, offset + 12, name_size, "a note's name")
        offset += 12 + name_size + -name_size % 4
        yield name, kind, _cut(data, offset, size, "a note")
        offset += size + -size % 4


def _metadata(image: bytes, sections: list[Any]) -> list[Any]:
    """The metadata note's entry for each kernel."""
    try:
        import msgpack
    except ImportError:
        raise MissingDependencyError("reading a code object needs: pip install msgpack") from None
    note_sections = [section for section in sections if section.sh_type == "SHT_NOTE"]
    if sum(section.sh_size for section in note_sections) > MAX_METADATA_BYTES:
        raise _MalformedError(f"its notes exceed the limit of {MAX_METADATA_BYTES >> 20} MiB")
    found = [
        payload
        for section in note_sections
        for name, kind, payload in _notes(_contents(image, section))
        if (name, kind) == (b"AMDGPU\0", _METADATA_NOTE)
    ]
    try:
        note = msgpack.unpackb(_only(found, "metadata note"), max_array_len=MAX_TABLE_ENTRIES)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise _MalformedError("its metadata note is not valid MessagePack") from None
    kernels: list[Any] = _get(note, "amdhsa.kernels", list)
    if not kernels:
        raise _MalformedError("it holds no kernel")
    return kernels


def _get(entry: Any, key: str, kind: type, default: Any = None) -> Any:
    value = entry.get(key, default) if isinstance(entry, dict) else None
    if not isinstance(value, kind) or (isinstance(value, int) and value < 0):
        raise _MalformedError(f"its metadata has no valid {key}")
    return value


def _kernel(
    entry: Any, image: bytes, sections: list[Any], symbols: Mapping[str, Any], text: Any
) -> KernelInfo:
    name = _get(entry, ".name", str)
    symbol = symbols.get(_get(entry, ".symbol", str))
    if symbol is None or symbol.st_shndx not in range(len(sections)):
        raise _MalformedError(f"kernel {name!r} has no descriptor")
    section = sections[symbol.st_shndx]
    offset = section.sh_offset + symbol.st_value - section.sh_addr
    descriptor = Descriptor(
        *_DESCRIPTOR.unpack(_cut(image, offset, _DESCRIPTOR.size, "a kernel descriptor"))
    )
    address = symbol.st_value + descriptor.entry_offset
    if not text.sh_addr <= address < text.sh_addr + text.sh_size:
        raise _MalformedError(f"kernel {name!r} starts at {address:#x}, outside its code")
    kernarg_bytes = _get(entry, ".kernarg_segment_size", int)
    arguments = tuple(
        Argument(
            _get(argument, ".name", str, ""),
            _get(argument, ".offset", int),
            _get(argument, ".size", int),
            _get(argument, ".value_kind", str),
        )
        for argument in _get(entry, ".args", list, [])
    )
    if any(argument.offset + argument.size > kernarg_bytes for argument in arguments):
        raise _MalformedError(f"kernel {name!r} has arguments past its {kernarg_bytes} bytes")
    max_block_size = _get(entry, ".max_flat_workgroup_size", int)
    return KernelInfo(name, address, descriptor, arguments, kernarg_bytes, max_block_size, entry)
