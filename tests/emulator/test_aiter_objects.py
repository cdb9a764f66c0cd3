"""aiter's 35 objects, with arguments packed here, against float64."""

import struct

import numpy as np
import pytest

from f4gemm import emulator
from f4gemm.hsaco import catalog
from f4gemm.hsaco.disassembly import disassemble
from f4gemm.hsaco.reader import read_code_object
from support.aiter_files import need_aiter

from .raw_gemm import RawGemm


@pytest.fixture
def objects():
    return need_aiter()


def rounded(values):
    return values.astype(np.float32).astype("bfloat16")


@pytest.mark.parametrize("name", catalog.known())
def test_equals_float64_rounded_to_bf16(objects, name):
    obj = objects[name]
    gemm = RawGemm(obj, obj.tile_m - 3 * obj.family.guards_rows, obj.tile_n, 768)
    stats = gemm.run()
    np.testing.assert_array_equal(gemm.output(), rounded(gemm.expected))
    assert stats.bytes_written["D"] == gemm.output().nbytes
    assert emulator.unsupported_instructions(obj.image()) == []


def test_workgroups_that_take_different_paths_in_several_batches(objects):
    gemm = RawGemm(objects["32x128"], 40, 35 * 128, 256)
    assert gemm.run().workgroups == 70
    np.testing.assert_array_equal(gemm.output(), rounded(gemm.expected))


def test_split_k_adds_bf16_partial_sums(objects):
    gemm = RawGemm(objects["128x512"], 16, 512, 1024)
    gemm.run(log2_split=1)
    error = np.linalg.norm(gemm.output().astype(np.float64) - gemm.expected)
    assert 0 < error / np.linalg.norm(gemm.expected) < 2**-8


def test_a_buffer_one_byte_short_is_named(objects):
    gemm = RawGemm(objects["32x128"], 16, 128, 256)
    weights = gemm.buffers["B"]
    gemm.buffers["B"] = weights._replace(data=weights.data[:-1])
    with pytest.raises(emulator.EmulationError, match=r"`buffer_load_dwordx4 .* nearest, 'B'"):
        gemm.run()


def test_an_object_with_its_waits_removed_is_caught(objects):
    image = bytearray(objects["32x128"].image())
    code_object = read_code_object(bytes(image))
    shift = image.index(code_object.text) - code_object.text_address
    for instruction in disassemble(code_object):
        if instruction.text.startswith("s_waitcnt vmcnt"):
            struct.pack_into("<I", image, instruction.address + shift, 0xBF800000)  # s_nop
    with pytest.raises(emulator.EmulationError, match="s_waitcnt"):
        RawGemm(objects["32x128"], 16, 128, 256).run(bytes(image))
