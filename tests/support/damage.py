"""Code objects with their headers, notes and section tables overwritten at random."""

import random
import struct

from f4gemm.hsaco.reader import read_code_object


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
