"""The reference GEMM against a float64 product that shares no code with it."""

import pytest
import torch

from f4gemm._errors import ArgumentError
from f4gemm.quant import format, reference
from support.operands import Case


def plain(case):
    return case.packed, case.plain_a_scale, case.plain_b, case.plain_b_scale


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_alpha_beta_and_chunks_of_b(dtype, monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_BYTES", 1000)
    case = Case(5, 50, 320)
    result = reference.gemm(*plain(case), case.bias, alpha=0.5, beta=-2.0, dtype=dtype)
    assert result.dtype == dtype
    case.check(result, alpha=0.5, beta=-2.0, bias=case.bias)


def test_float64_is_exact():
    case = Case(5, 50, 320, rounding="up")
    result = reference.quant_gemm(
        case.a, case.plain_b, case.plain_b_scale, rounding="up", dtype=torch.float64
    )
    assert torch.equal(result, case.exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_w4a16_takes_16_bit_activations_as_they_are(dtype):
    a = torch.randn(5, 320, generator=torch.Generator().manual_seed(0)).to(dtype)
    b = plain(Case(5, 50, 320))[2:]
    used = a.bfloat16() if dtype == torch.float32 else a
    result = reference.quant_gemm(a, *b, precision="w4a16", dtype=torch.float64)
    torch.testing.assert_close(result, used.double() @ format.dequantize(*b, torch.float64).T)


def test_w4a8_equals_torchaos_operands_in_float64():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    case, fp4, fp8 = Case(5, 50, 320), torch.float4_e2m1fn_x2, torch.float8_e4m3fn
    scales, codes = mx.to_mx(case.a, fp8, 32, mx.ScaleCalculationMode.RCEIL)
    a = mx.to_dtype(codes, scales, fp8, 32, torch.float32)
    b = mx.to_dtype(case.plain_b, case.plain_b_scale, fp4, 32, torch.float32)
    result = reference.quant_gemm(case.a, *plain(case)[2:], precision="w4a8", dtype=torch.float64)
    torch.testing.assert_close(result, a.double() @ b.double().T)


def test_bias_is_not_read_when_beta_is_zero():
    case = Case(2, 8, 32)
    case.check(reference.gemm(*plain(case), torch.full((3, 3), torch.nan)))


def test_autocast_does_not_lower_the_precision():
    case = Case(4, 16, 1024)
    with torch.autocast("cpu", torch.bfloat16):
        case.check(reference.gemm(*plain(case), dtype=torch.float32))


def test_a_nan_block_spoils_only_its_row():
    case = Case(3, 16, 64)
    case.a[1, 40] = torch.inf
    result = reference.quant_gemm(case.a, case.plain_b, case.plain_b_scale)
    assert result.isnan().sum(dim=1).tolist() == [0, 16, 0]


def test_mismatched_operands_are_named():
    a, a_scale, b, b_scale = plain(Case(3, 16, 64))
    with pytest.raises(ArgumentError, match=r"b has shape \(16, 16\).*\[N, 32\]"):
        reference.gemm(a, a_scale, b[:, :16], b_scale)
    with pytest.raises(ArgumentError, match="b_scale has 8 rows; pass 16"):
        reference.gemm(a, a_scale, b, b_scale[:8])
