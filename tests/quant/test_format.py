"""The torch quantizer against the format's definition, ml_dtypes and torchao."""

import numpy as np
import pytest
import torch

from f4gemm._errors import ArgumentError
from f4gemm.quant import format
from f4gemm.quant.format import dequantize, dequantize_mxfp8, quantize, quantize_mxfp8
from support import blocks

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
INPUTS = {
    "bf16 values": lambda: blocks.every_value(BF16),
    "bf16 maxima": lambda: blocks.every_maximum(BF16),
    "bf16 codes": lambda: blocks.every_value_at_every_code(BF16),
    "bf16 corners": lambda: blocks.corners(BF16),
    "fp16 values": lambda: blocks.every_value(FP16),
    "fp16 codes": lambda: blocks.every_value_at_every_code(FP16),
    "fp16 corners": lambda: blocks.corners(FP16),
    "fp32 random": lambda: blocks.wide_range(64, 1024, FP32),
    "fp32 corners": lambda: blocks.corners(FP32),
}


def codes_of(packed):
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)


def by_definition(x, rounding):
    """In float64 with frexp, and ml_dtypes' rounding to e2m1: no bit tricks."""
    ml_dtypes = pytest.importorskip("ml_dtypes")
    values = x.double().numpy().reshape(-1, 32)
    finite = np.isfinite(values).all(axis=1, keepdims=True)
    values = np.where(finite, values, 0.0)
    largest = np.abs(values).max(axis=1, keepdims=True)
    fraction, exponent = np.frexp(largest)
    m, e = 2 * fraction, exponent - 1
    bump = {"even": m >= 1.75, "up": m > 1.5, "floor": False}[rounding]
    scales = np.where(largest == 0, 0, np.maximum(e + 125 + bump, 0))
    codes = np.ldexp(values, 127 - scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    return codes.view(np.uint8), np.where(finite, scales, 255)


@pytest.mark.parametrize("rounding", blocks.ROUNDINGS)
@pytest.mark.parametrize("name", INPUTS)
def test_equals_the_definition(name, rounding):
    x = INPUTS[name]()
    packed, scales = quantize(x, rounding)
    expected_codes, expected_scales = by_definition(x, rounding)
    np.testing.assert_array_equal(scales.reshape(-1, 1), expected_scales)
    np.testing.assert_array_equal(codes_of(packed).reshape(-1, 32), expected_codes)


@pytest.mark.parametrize(
    ("rounding", "mode"), [("even", "EVEN"), ("up", "RCEIL"), ("floor", "FLOOR")]
)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_equals_torchao(dtype, rounding, mode):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = blocks.wide_range(64, 2048, dtype)
    fp4 = torch.float4_e2m1fn_x2
    their_scales, their_codes = mx.to_mx(x, fp4, 32, getattr(mx.ScaleCalculationMode, mode))
    packed, scales = quantize(x, rounding)
    assert torch.equal(scales, their_scales.view(torch.uint8))
    assert torch.equal(packed, their_codes.view(torch.uint8))
    theirs = mx.to_dtype(their_codes, their_scales, fp4, 32, FP32)
    assert torch.equal(dequantize(packed, scales), theirs)


@pytest.mark.parametrize("name", INPUTS)
def test_mxfp8_equals_the_definition(name):
    """A search for the smallest scale in float64, and ml_dtypes' rounding to e4m3."""
    ml_dtypes = pytest.importorskip("ml_dtypes")
    x = INPUTS[name]()
    values = x.double().numpy().reshape(-1, 32)
    finite = np.isfinite(values).all(axis=1, keepdims=True)
    values = np.where(finite, values, 0.0)
    limits = np.ldexp(448.0, np.arange(255) - 127)
    smallest = np.searchsorted(limits, np.abs(values).max(axis=1, keepdims=True))
    elements = np.ldexp(values, 127 - smallest).astype(ml_dtypes.float8_e4m3fn)

    codes, scales = quantize_mxfp8(x)
    np.testing.assert_array_equal(scales.reshape(-1, 1), np.where(finite, smallest, 255))
    np.testing.assert_array_equal(codes.reshape(-1, 32), elements.view(np.uint8))
    np.testing.assert_array_equal(
        dequantize_mxfp8(codes, scales, torch.float64).reshape(-1, 32),
        np.where(finite, np.ldexp(elements.astype(np.float64), smallest - 127), np.nan),
    )


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_mxfp8_equals_torchao(dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = blocks.wide_range(64, 2048, dtype)
    their_scales, their_codes = mx.to_mx(x, torch.float8_e4m3fn, 32, mx.ScaleCalculationMode.RCEIL)
    codes, scales = quantize_mxfp8(x)
    assert torch.equal(scales, their_scales.view(torch.uint8))
    assert torch.equal(codes, their_codes.view(torch.uint8))
    theirs = mx.to_dtype(their_codes, their_scales, torch.float8_e4m3fn, 32, FP32)
    assert torch.equal(dequantize_mxfp8(codes, scales), theirs)


def test_ties_go_to_the_even_code():
    packed, scales = quantize(torch.tensor([4, 0.25, 1.25, 2.5, 5] + [0] * 27))
    assert codes_of(packed)[:5].tolist() == [6, 0, 2, 4, 6]
    assert scales.tolist() == [127]


@pytest.mark.parametrize(("rounding", "scale"), [("even", 127), ("up", 128), ("floor", 127)])
def test_the_rules_differ(rounding, scale):
    assert quantize(torch.tensor([6.5, 0.5] + [0] * 30), rounding)[1].tolist() == [scale]


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, torch.float64], ids=str)
def test_dequantize_every_byte_under_every_scale(dtype):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    packed = torch.arange(256, dtype=torch.uint8).expand(256, 256)
    scales = packed.T[:, :16]
    values = codes_of(packed).numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    factors = scales[:, :1].numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    expected = torch.from_numpy(values * factors).to(dtype)
    actual = dequantize(packed, scales, dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual[:255].signbit(), expected[:255].signbit())


def test_dequantize_takes_torchs_own_dtypes():
    packed, scales = quantize(blocks.wide_range(3, 64, FP32))
    typed = packed.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    assert torch.equal(dequantize(*typed), dequantize(packed, scales))


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (0, 64), (5, 0), (2, 0, 32)], ids=str)
def test_leading_and_empty_dimensions(shape):
    packed, scales = quantize(torch.full(shape, 3.0))
    assert packed.shape == (*shape[:-1], shape[-1] // 2)
    assert torch.equal(dequantize(packed, scales), torch.full(shape, 3.0))
    assert torch.equal(dequantize_mxfp8(*quantize_mxfp8(torch.ones(shape))), torch.ones(shape))


def test_strides_gradients_and_chunks_change_nothing(monkeypatch):
    x = blocks.wide_range(7, 96, FP32)
    original, expected = x.clone(), quantize(x)
    monkeypatch.setattr(format, "_CHUNK_BLOCKS", 4)
    for variant in (x, x.T.contiguous().T, x.clone().requires_grad_()):
        assert all(map(torch.equal, quantize(variant), expected))
    assert torch.equal(x, original)


BYTES = torch.zeros(2, 32, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize([1.0] * 32), "x is a list"),
        (lambda: quantize(torch.zeros(32, dtype=torch.float64)), "x has dtype torch.float64"),
        (lambda: quantize(torch.tensor(1.0)), "x has no dimensions"),
        (lambda: quantize(torch.zeros(2, 32).to_sparse()), "x has layout torch.sparse_coo"),
        (lambda: quantize(torch.zeros(2, 40)), r"\(2, 40\).*pad it with 24 zeros"),
        (lambda: quantize(torch.zeros(32), "ceil"), "rounding is 'ceil'.*'even', 'up', 'floor'"),
        (lambda: quantize(torch.zeros(32), ["even"]), r"rounding is \['even'\]"),
        (lambda: dequantize(BYTES.float(), BYTES[:, :2]), "packed has dtype torch.float32"),
        (lambda: dequantize(BYTES, BYTES[:, :8]), r"scales \(2, 8\).*unshuffle_scales"),
        (lambda: dequantize(BYTES, BYTES[:, :2], torch.int8), "dtype is torch.int8"),
        (lambda: dequantize(BYTES, BYTES[:, :2].to("meta")), "scales on meta"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
