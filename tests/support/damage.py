"""Code objects with an instruction taken out, or with their headers overwritten at random."""

import random
import struct

from f4gemm import emulator
from f4gemm.hsaco.disassembly import disassemble
from f4gemm.hsaco.reader import read_code_object

_S_NOP = struct.pack("<I", 0xBF800000)


def instructions(image, start):
    """Those whose text has this start."""
    return [each for each in disassemble(read_code_object(image)) if each.text.startswith(start)]


def without(image, instruction):
    """The object with `s_nop` in the place of this instruction."""
    code_object = read_code_object(image)
    at = instruction.address + image.index(code_object.text) - code_object.text_address
    return image[:at] + _S_NOP * (instruction.size // 4) + image[at + instruction.size :]


def run_instead(patch, image, damaged):
    """Launches of `image` get the damaged bytes, on the emulator and the test HIP runtime."""
    run = emulator.run

    def run_damaged(given, *arguments, **options):
        return run(damaged if given == image else given, *arguments, **options)

    patch.setattr(emulator, "run", run_damaged)


def damaged_images(image):
    generator = random.Random(1)
    (section_table,) = struct.unpack_from("<Q", image, 40)
    code = image.index(read_code_object(image).text)
    regions = [(0, 64), (64, 560), (512, code), (section_table, len(image))]
    extremes = [b"\xff" * 8, b"\0" * 8, b"\xff\xff\xff\x7f", b"\xdd\x7f\xff\xff\xff", b"\x91" * 8]
    for _ in range(600):
        damaged = bytearray(image)
        for _ in range(generator.randint(1, 4)):
            patch = generator.choice([*extremes, generator.randbytes(generator.randint(1, 4))])
            at = generator.randrange(*generator.choice(regions))
            damaged[at : at + len(patch)] = patch
        yield bytes(damaged)
