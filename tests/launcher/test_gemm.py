"""One GEMM suite, run on every backend and at every precision against float64."""

import math

import pytest
import torch

import f4gemm
from f4gemm.launcher import calls
from f4gemm.launcher.options import Options
from f4gemm.quant import format, layouts
from f4gemm.quant.constants import PRECISIONS
from support.operands import Case, Guards

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = [
    (1, 256, 512),
    (16, 128, 256),
    (33, 160, 1024),
    (130, 288, 768),
    (32, 128, 320),  # K off the 256 step, with NaN in the scale padding
    (40, 128, 1664),
    (3, 32, 32),
    (5, 48, 5120),  # N off the 32-row scale tile
    (70, 2560, 640),
]


@pytest.fixture(params=PRECISIONS)
def precision(request):
    return request.param


@pytest.fixture
def quant_gemm(precision):
    """The public function, or at another precision the call that it would make."""

    def call(a, b, b_scale, bias=None, *, out=None):
        return calls.gemm(a, None, b, b_scale, bias, out, Options(precision=precision))

    return f4gemm.quant_gemm if precision == "w4a4" else call


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_both_operations_match_float64(backend, shape):
    case = Case(*shape, backend.device)
    for result in (f4gemm.quant_gemm(*case.floats), f4gemm.gemm_a4w4(*case.quantized)):
        assert (result.shape, result.dtype) == (shape[:2], torch.bfloat16)
        case.check(result)


@pytest.mark.parametrize("precision", ["w4a8", "w4a16"])
@pytest.mark.parametrize(("shape", "dtype"), list(zip(SHAPES, FLOATS * 3, strict=True)), ids=str)
def test_wider_activations_match_float64(backend, quant_gemm, precision, shape, dtype):
    case = Case(*shape, backend.device, dtype=dtype, precision=precision)
    case.check(quant_gemm(*case.floats, out=case.out(torch.float32)))


@pytest.mark.parametrize("precision", ["w4a8"])
@pytest.mark.parametrize("m", [4, 130])
@pytest.mark.parametrize("outlier", [1, 1000])
def test_w4a8_is_within_4_percent_of_unquantized_a(backend, quant_gemm, precision, m, outlier):
    case = Case(m, 256, 1024, backend.device)
    case.a[:, 5::170] *= outlier
    weight = format.dequantize(case.plain_b, case.plain_b_scale, torch.float64)
    exact = case.a.double() @ weight.T
    assert (quant_gemm(*case.floats) - exact).norm() < 0.04 * exact.norm()


@pytest.mark.parametrize("padding", [0x00, 0x7F, 0xFE])
@pytest.mark.parametrize("m", [2, 64])
def test_scale_padding_is_never_read(backend, quant_gemm, precision, m, padding):
    case = Case(m, 64, 128, backend.device, precision=precision, padding=padding)
    case.check(quant_gemm(*case.floats))
    if precision == "w4a4":
        case.check(f4gemm.gemm_a4w4(*case.quantized))


@pytest.mark.parametrize("m", [4, 40])
@pytest.mark.parametrize(
    ("dtype", "rounding"), list(zip(FLOATS, ["floor", "up", "even"], strict=True))
)
def test_input_types_and_rounding_rules(backend, m, dtype, rounding):
    case = Case(m, 64, 256, backend.device, dtype=dtype, rounding=rounding)
    case.check(f4gemm.quant_gemm(*case.floats, rounding=rounding))


@pytest.mark.parametrize("m", [4, 40])
@pytest.mark.parametrize("dtype", FLOATS)
def test_bias_and_output_type_round_once(backend, quant_gemm, precision, m, dtype):
    case = Case(m, 96, 256, backend.device, precision=precision)
    out = case.out(dtype)
    assert quant_gemm(*case.floats, case.bias.to(dtype), out=out) is out
    case.check(out, beta=1, bias=case.bias.to(dtype))


@pytest.mark.parametrize("bias_shape", [(96,), (1, 96), (40, 96)])
def test_alpha_and_beta(backend, bias_shape):
    case = Case(40, 96, 256, backend.device)
    bias = torch.randn(bias_shape, generator=torch.Generator().manual_seed(1)).to(backend.device)
    result = f4gemm.gemm_a4w4(*case.quantized, bias, alpha=-0.3, beta=2.5)
    case.check(result, alpha=-0.3, beta=2.5, bias=bias)


def test_alpha_alone(backend):
    case = Case(40, 512, 256, backend.device)
    case.check(f4gemm.gemm_a4w4(*case.quantized, alpha=0.37), alpha=0.37)


def test_an_old_out_argument_in_the_place_of_bias_is_not_read(backend):
    case = Case(5, 64, 256, backend.device)
    stale = torch.full((32, 64), math.nan, device=backend.device)
    with pytest.warns(f4gemm.F4gemmWarning, match="neither read nor written"):
        case.check(f4gemm.gemm_a4w4(*case.quantized, stale))


@pytest.mark.parametrize("n", [1, 12, 24, 100])
@pytest.mark.parametrize("m", [3, 40])
def test_ragged_n_through_the_width_of_out(backend, quant_gemm, precision, m, n):
    case, guards = Case(m, n, 256, backend.device, precision=precision), Guards()
    out = guards.place(case.out(), output=True)
    case.check(quant_gemm(*case.floats, out=out))
    guards.check()


@pytest.mark.parametrize("shape", [(3, 50, 96), (256, 256, 512)], ids=str)
def test_unshuffled_b(backend, shape):
    case = Case(*shape, backend.device)
    arguments = case.packed, case.plain_b, case.a_scale, case.b_scale
    case.check(f4gemm.gemm_a4w4(*arguments, bpreshuffle=False))


@pytest.mark.parametrize("m", [3, 40])
def test_operands_as_a_checkpoint_holds_them(backend, precision, m):
    case = Case(m, 72, 288, backend.device, precision=precision)
    plain = Options(b_shuffled=False, scales_shuffled=False, precision=precision)
    weights = case.plain_b, case.plain_b_scale
    case.check(calls.gemm(case.a, None, *weights, None, None, plain))
    if precision == "w4a4":
        case.check(calls.gemm(case.packed, case.plain_a_scale, *weights, None, None, plain))


def test_leading_dimensions(backend):
    case = Case(6, 64, 256, backend.device)
    result = f4gemm.quant_gemm(case.a.view(2, 1, 3, 256), case.b, case.b_scale)
    assert result.shape == (2, 1, 3, 64)
    case.check(result)
    case.check(f4gemm.gemm_a4w4(case.packed.view(3, 2, 128), *case.quantized[1:]))
    assert torch.equal(f4gemm.quant_gemm(case.a[4], case.b, case.b_scale), result[1, 0, 1])


def test_batches_that_are_not_one_matrix(backend, quant_gemm, precision):
    case = Case(6, 64, 256, backend.device, precision=precision)
    a = case.a.view(2, 3, 256).transpose(0, 1).contiguous().transpose(0, 1)
    out = case.out().view(3, 2, 64).transpose(0, 1)
    case.check(quant_gemm(a, case.b, case.b_scale, out=out))


def test_an_expanded_row(backend, quant_gemm, precision):
    case = Case(1, 64, 256, backend.device, precision=precision)
    for row in quant_gemm(case.a.expand(3, 256), case.b, case.b_scale):
        case.check(row)


def test_no_rows(backend):
    case = Case(1, 64, 256, backend.device)
    assert f4gemm.quant_gemm(case.a[:0], case.b, case.b_scale).shape == (0, 64)
    packed, scales = f4gemm.quantize(case.a[:0], shuffle=True)
    assert (packed.shape, scales.shape) == ((0, 128), (0, 8))
    result = f4gemm.gemm_a4w4(packed, case.b, scales, case.b_scale, dtype=torch.float16)
    assert (result.shape, result.dtype) == ((0, 64), torch.float16)


def test_torchs_fp4_and_e8m0_types(backend):
    case = Case(5, 64, 256, backend.device)
    packed = Guards().place(case.packed, gap=3)  # has to be copied
    values = [tensor.view(torch.float4_e2m1fn_x2) for tensor in (packed, case.b)]
    scales = [tensor.view(torch.float8_e8m0fnu) for tensor in (case.a_scale, case.b_scale)]
    case.check(f4gemm.gemm_a4w4(*values, *scales))


def test_out_with_aiters_padding_rows(backend):
    case = Case(5, 64, 256, backend.device)
    out = torch.full((32, 64), 7.0, dtype=torch.bfloat16, device=backend.device)
    assert f4gemm.gemm_a4w4_asm(*case.quantized, out) is out
    case.check(out[:5])
    assert (out[5:] == 7).all()


@pytest.mark.filterwarnings("ignore:the reference backend runs no kernel")
@pytest.mark.parametrize("log2_k_split", [0, 1, 3])
def test_surplus_splits_into_an_output_full_of_nan(backend, log2_k_split):
    case = Case(1, 256, 512, backend.device)
    case.check(f4gemm.gemm_a4w4_asm(*case.quantized, case.out(), log2_k_split=log2_k_split))


@pytest.mark.parametrize("m", [4, 40])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_block_that_is_not_finite_spoils_only_its_row(backend, quant_gemm, precision, m, value):
    case = Case(m, 64, 320, backend.device, precision=precision)
    clean = quant_gemm(*case.floats)
    case.a[2, 5] = value
    result = quant_gemm(*case.floats)
    others = [row for row in range(m) if row != 2]
    unquantized_infinity = precision == "w4a16" and math.isinf(value)
    assert (~result[2].isfinite() if unquantized_infinity else result[2].isnan()).all()
    assert torch.equal(result[others], clean[others])


@pytest.mark.parametrize("m", [1, 40])
def test_ties_round_to_even_inside_the_gemm(backend, m):
    a = torch.zeros(m, 32, dtype=torch.bfloat16)
    a[:, :5] = torch.tensor([4, 0.25, 1.25, 2.5, 5])
    identity, scales = format.quantize(torch.eye(32))
    operands = a, layouts.shuffle_weight(identity), layouts.shuffle_scales(scales)
    result = f4gemm.quant_gemm(*(tensor.to(backend.device) for tensor in operands))
    assert result[-1, :5].tolist() == [4, 0, 1, 2, 4]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_quantize_equals_the_torch_version(backend, dtype, shuffle):
    x = torch.randn(3, 11, 352, generator=torch.Generator().manual_seed(0)).to(dtype)
    packed, scales = format.quantize(x, "up")
    if shuffle:
        scales = layouts.shuffle_scales(scales.flatten(0, 1))
    for placement in ({}, {"gap": 8}, {"gap": 1}, {"offset": 1}):
        placed = Guards().place(x.to(backend.device), **placement)
        actual = f4gemm.quantize(placed, shuffle=shuffle, rounding="up")
        assert torch.equal(actual[0].cpu(), packed)
        assert torch.equal(actual[1].cpu(), scales)


def test_batch_invariant_rows_have_the_same_bits_at_any_m(
    backend, quant_gemm, precision, monkeypatch
):
    monkeypatch.setenv("F4GEMM_BATCH_INVARIANT", "1")
    case = Case(70, 64, 2048, backend.device, precision=precision)
    # Blocks of very different sizes make the order of the sum show in float32.
    a = case.a * torch.logspace(-3, 3, 64, device=backend.device).repeat_interleave(32).bfloat16()
    whole = quant_gemm(a, case.b, case.b_scale, out=case.out(torch.float32))
    for m in (1, 17, 33):
        part = quant_gemm(a[:m], case.b, case.b_scale, out=case.out(torch.float32)[:m])
        assert torch.equal(part, whole[:m])


def test_inputs_that_require_grad(backend):
    case = Case(2, 32, 256, backend.device)
    bias = torch.nn.Parameter(case.bias)
    with pytest.warns(f4gemm.F4gemmWarning, match="requires a gradient"):
        result = f4gemm.quant_gemm(case.a.requires_grad_(), case.b, case.b_scale, bias)
    assert not result.requires_grad
    case.check(result, beta=1, bias=case.bias)
