import dataclasses
import os
import random
import struct
import tracemalloc

import pytest

from f4gemm._errors import ArgumentError
from f4gemm.hsaco import reader
from f4gemm.hsaco.disassembly import disassemble
from f4gemm.hsaco.manifest import built_objects
from f4gemm.hsaco.reader import read_code_object, read_image
from support.aiter_files import aiter_file, object_path
from support.damage import damaged_images


@pytest.fixture(params=["aiter's", "ours"])
def path(request):
    pytest.importorskip("elftools")
    return object_path() if request.param == "aiter's" else built_objects()["quantize_bf16"].path


def test_agrees_with_a_general_elf_reader(path):
    from elftools.elf.elffile import ELFFile

    code_object = read_code_object(read_image(path))
    (kernel,) = code_object.kernels
    with path.open("rb") as file:
        elf = ELFFile(file)
        text = elf.get_section_by_name(".text")
        assert (code_object.text, code_object.text_address) == (text.data(), text["sh_addr"])
        (symbol,) = elf.get_section_by_name(".dynsym").get_symbol_by_name(kernel.symbol)
    assert code_object.target == "gfx950"
    assert kernel.entry == symbol["st_value"]
    assert kernel.descriptor.lds_bytes == kernel.metadata[".group_segment_fixed_size"]
    assert 0 <= kernel.descriptor.vector_registers - kernel.metadata[".vgpr_count"] < 8


def test_arguments_of_an_aiter_object():
    (kernel,) = read_code_object(object_path().read_bytes()).kernels
    offsets = {argument.name: argument.offset for argument in kernel.arguments}
    assert (offsets["A"], offsets["Mdim"], offsets["log2_k_split"]) == (0x20, 0xE0, 0x170)
    assert (kernel.kernarg_bytes, kernel.max_block_size) == (384, 256)
    assert kernel.descriptor.user_sgprs == 2


def test_disassembly_accounts_for_every_byte(path):
    pytest.importorskip("rocm.llvm")
    code_object = read_code_object(read_image(path))
    instructions = disassemble(code_object)
    words = [word for instruction in instructions for word in instruction.words]
    assert struct.pack(f"<{len(words)}I", *words) == code_object.text
    assert instructions[0].address == code_object.text_address
    assert {i.words for i in instructions if i.text == "s_endpgm"} == {(0xBF810000,)}
    assert not [i for i in instructions if i.text.startswith(".long")]


def test_random_code_disassembles(path):
    pytest.importorskip("rocm.llvm")
    noise = random.Random(0).randbytes(40_000)
    instructions = disassemble(dataclasses.replace(read_code_object(read_image(path)), text=noise))
    assert sum(instruction.size for instruction in instructions) == len(noise)
    assert any(instruction.text.startswith(".long") for instruction in instructions)


def test_another_architecture_is_read_but_not_disassembled():
    pytest.importorskip("elftools")
    image = read_image(aiter_file("aiter_meta/hsa/gfx942/layer_norm.co"))
    with pytest.raises(ArgumentError, match="is for gfx90a; only gfx950 and gfx942"):
        disassemble(read_code_object(image[:48] + b"\x3f" + image[49:]))


def test_every_truncation_is_refused(path):
    image = read_image(path)
    for length in (*range(70), *range(70, len(image), 331), len(image) - 1):
        with pytest.raises(ArgumentError, match=r"cut\.co is not a usable"):
            read_code_object(image[:length], "cut.co")


def test_fuzzed_images_are_read_or_refused_in_little_memory(path):
    refused = 0
    for attempt, image in enumerate(damaged_images(read_image(path))):
        if attempt % 10 == 0:  # tracing slows the reader tenfold
            tracemalloc.start()
        try:
            read_code_object(image)
        except ArgumentError:
            refused += 1
        finally:
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        assert peak < 4 << 20
    assert 100 < refused < 600


def test_what_is_no_small_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.co").open("wb") as file:
        file.truncate(reader.MAX_IMAGE_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.co")
    for name, cause in [("huge.co", "16 MiB"), ("pipe.co", "regular"), ("none.co", "No such")]:
        with pytest.raises(ArgumentError, match=cause):
            read_image(tmp_path / name)
