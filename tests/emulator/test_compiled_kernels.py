"""Kernels whose instructions and layouts AMD's compiler chose, against numpy.

A misreading of the ISA that the emulator and a test written in assembly share would show here.
"""

import struct

import numpy as np
import pytest

from f4gemm import emulator
from f4gemm.emulator import analysis
from f4gemm.hsaco.reader import read_code_object

from .raw_gemm import dequantize

ml_dtypes = pytest.importorskip("ml_dtypes")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytest.importorskip("rocm.llvm")


def run(kernel, arrays, arch="gfx950", **options):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    types = {"int32": "*i32", "int64": "*i64", "float32": "*fp32", "uint8": "*u8"}
    types["bfloat16"] = "*bf16"
    signature = {n: types[a.dtype.name] for n, a in zip(kernel.arg_names, arrays, strict=True)}
    hints = {(index,): [["tt.divisibility", 16]] for index in range(len(arrays))}
    source = ASTSource(kernel, signature, {}, hints)
    built = triton.compile(source, target=GPUTarget("hip", arch, 64), options=options)
    buffers = [
        emulator.Buffer(name, index + 1 << 33, array.view(np.uint8).ravel())
        for index, (name, array) in enumerate(zip(kernel.arg_names, arrays, strict=True))
    ]
    kernarg = b"".join(struct.pack("<Q", buffer.address) for buffer in buffers)
    shape = (1, 1, 1), (64 * built.metadata.num_warps, 1, 1), built.metadata.shared
    emulator.run(built.asm["hsaco"], built.metadata.name, kernarg, *shape, buffers)
    code_object = read_code_object(built.asm["hsaco"])
    (info,) = code_object.kernels
    assert not analysis.find_hazards(analysis.Flow(code_object, info))
    return built.asm["amdgcn"]


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@triton.jit
def divide(a, b, out):
    i = tl.arange(0, 512)
    tl.store(out + i, tl.load(a + i) // tl.load(b + i), mask=i % 7 != 0)


@triton.jit
def reduce_and_transpose(x, sums, maxima, transposed):
    rows, columns = tl.arange(0, 32), tl.arange(0, 128)
    tile = tl.load(x + rows[:, None] * 128 + columns[None, :])
    tl.store(sums + rows, tl.sum(tile, axis=1))
    tl.store(maxima + columns, tl.max(tile, axis=0))
    tl.store(transposed + columns[:, None] * 32 + rows[None, :], tile.T)


@triton.jit
def tile(matrix, COLUMNS: tl.constexpr):
    """The addresses of 64 rows."""
    return matrix + tl.arange(0, 64)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def fp4_dot(a, a_scale, b, b_scale, out):
    x, x_scale = tl.load(tile(a, 128)), tl.load(tile(a_scale, 8))
    y, y_scale = tl.load(tile(b, 128)), tl.load(tile(b_scale, 8))
    tl.store(tile(out, 64), tl.dot_scaled(x, x_scale, "e2m1", y.T, y_scale, "e2m1"))


@triton.jit
def fp8_dot(a, a_scale, b, b_scale, out):
    x, x_scale = tl.load(tile(a, 256)), tl.load(tile(a_scale, 8))
    y, y_scale = tl.load(tile(b, 128)), tl.load(tile(b_scale, 8))
    tl.store(tile(out, 64), tl.dot_scaled(x, x_scale, "e4m3", y.T, y_scale, "e2m1"))


@triton.jit
def bf16_dot(a, b, b_scale, out):
    x, y, y_scale = tl.load(tile(a, 256)), tl.load(tile(b, 128)), tl.load(tile(b_scale, 8))
    tl.store(tile(out, 64), tl.dot_scaled(x, None, "bf16", y.T, y_scale, "e2m1", fast_math=True))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_division(dtype):
    rng, bits = np.random.default_rng(0), np.iinfo(dtype).bits
    a, b = rng.integers(1, 2 ** (bits - 1), (2, 512)) >> rng.integers(0, bits, (2, 512)) | 1
    out = np.zeros(512, dtype)
    run(divide, [-a.astype(dtype), b.astype(dtype), out])
    np.testing.assert_array_equal(out, np.where(np.arange(512) % 7, -(a // b), 0))


def test_reductions_and_transpose():
    x = np.random.default_rng(0).integers(-99, 99, (32, 128)).astype(np.float32)
    sums, maxima, transposed = (np.zeros(shape, np.float32) for shape in (32, 128, (128, 32)))
    assert "_dpp" in run(reduce_and_transpose, [x, sums, maxima, transposed])
    np.testing.assert_array_equal(sums, x.sum(axis=1))
    np.testing.assert_array_equal(maxima, x.max(axis=0))
    np.testing.assert_array_equal(transposed, x.T)


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize("a_format", ["fp4", "fp8", "bf16"])
def test_a_product_with_fp4_weights(a_format, side):
    """With two formats in one product, each operand's layout must be right on its own.

    The values are close enough for every sum to be exact.
    """
    rng = np.random.default_rng(0)
    codes, b = rng.integers(0, 256, (2, 64, 128), np.uint8)
    a_scale, b_scale = rng.integers(126, 129, (2, 64, 8), np.uint8)
    b_scale[3, 5] = 255
    a = rng.integers(-15, 16, (64, 256)).astype(np.float64)
    scaled = f"v_mfma_scale_f32_{side}x{side}"
    kernel, operands, values, opcodes = {
        "fp4": (fp4_dot, [codes, a_scale], dequantize(codes, a_scale), [scaled]),
        "fp8": (
            fp8_dot,
            [a.astype(ml_dtypes.float8_e4m3fn).view(np.uint8), a_scale],
            a * 2.0 ** (a_scale.repeat(32, axis=1) - 127.0),
            [scaled],
        ),
        "bf16": (
            bf16_dot,
            [a.astype(ml_dtypes.bfloat16)],
            a,
            [f"v_mfma_f32_{side}x{side}x{512 // side}_bf16", "v_cvt_scalef32_pk_bf16_fp4"],
        ),
    }[a_format]
    out = np.zeros((64, 64), np.float32)
    assembly = run(kernel, [*operands, b, b_scale, out], matrix_instr_nonkdim=side)
    assert all(opcode in assembly for opcode in opcodes)
    expected = values @ dequantize(b, b_scale).T
    expected[:, 3] = np.nan
    np.testing.assert_array_equal(out, expected)


@triton.jit
def plain_dot(a, b, out):
    tl.store(tile(out, 64), tl.dot(tl.load(tile(a, 64)), tl.load(tile(b, 64)).T))


@pytest.mark.parametrize("side", [16, 32])
def test_a_bf16_product_on_gfx942(side):
    a, b = np.random.default_rng(0).integers(-15, 16, (2, 64, 64))
    operands, out = [each.astype(ml_dtypes.bfloat16) for each in (a, b)], np.zeros((64, 64), "f4")
    assembly = run(plain_dot, [*operands, out], "gfx942", matrix_instr_nonkdim=side)
    assert f"v_mfma_f32_{side}x{side}x{256 // side}_bf16" in assembly
    np.testing.assert_array_equal(out, a @ b.T)
