"""aiter's objects launched on the bare emulator: numpy and ml_dtypes only, no launcher."""

import struct

import numpy as np
import pytest

from f4gemm import emulator
from f4gemm.hsaco.reader import read_code_object


def dequantize(packed, scales):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    return values * np.repeat(2.0 ** (scales - 127.0), 32, axis=1)


def _scale_tiles(scales):
    rows, blocks = scales.shape
    padded = np.pad(scales, ((0, -rows % 32), (0, 0)), constant_values=255)
    return padded.reshape(-1, 2, 16, blocks // 8, 2, 4).transpose(0, 3, 5, 2, 4, 1)


class RawGemm:
    """Random operands, their float64 product, and buffers of exactly the size needed."""

    def __init__(self, obj, m, n, k):
        self.obj, self.m, self.n, self.k = obj, m, n, k
        rng = np.random.default_rng(m + n + k)
        a, b = (rng.integers(0, 256, (rows, k // 2), np.uint8) for rows in (m, n))
        a_scale, b_scale = (rng.integers(126, 129, (rows, k // 32), np.uint8) for rows in (m, n))
        self.expected = dequantize(a, a_scale) @ dequantize(b, b_scale).T
        if obj.family.b_shuffled:
            b = b.reshape(n // 16, 16, k // 32, 16).transpose(0, 2, 1, 3)
        arrays = {
            "D": np.zeros((m, 2 * n), np.uint8),
            "A": a,
            "B": b,
            "ScaleA": _scale_tiles(a_scale),
            "ScaleB": _scale_tiles(b_scale),
        }
        self.buffers = {
            name: emulator.Buffer(name, (index + 1 << 36) - 256, array.ravel())
            for index, (name, array) in enumerate(arrays.items())
        }

    def run(self, image=None, log2_split=0):
        m, n, k, obj = self.m, self.n, self.k, self.obj
        kernarg = bytearray(b"\xee" * 384)
        for offset, buffer in zip(
            (0, 0x20, 0x30, 0x110, 0x120), self.buffers.values(), strict=True
        ):
            struct.pack_into("<Q", kernarg, offset, buffer.address)
        struct.pack_into("<f", kernarg, 0x40, 1.0)
        sizes = {0x80: n, 0xA0: k, 0xC0: k, 0xE0: m, 0xF0: n, 0x100: k, 0x170: log2_split}
        for offset, value in {**sizes, 0x130: k // 32, 0x150: k // 32}.items():
            struct.pack_into("<I", kernarg, offset, value)
        image = image or obj.image()
        grid = (-(-n // obj.tile_n), -(-m // obj.tile_m), 1 << log2_split)
        symbol = read_code_object(image).kernels[0].symbol
        buffers = list(self.buffers.values())
        return emulator.run(image, symbol, bytes(kernarg), grid, (256, 1, 1), 0, buffers)

    def output(self):
        return self.buffers["D"].data.view("bfloat16").reshape(self.m, self.n)
