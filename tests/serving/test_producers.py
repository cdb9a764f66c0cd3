"""`rms_norm_quantize`, `silu_mul_quantize`, and GEMMs on the `QuantizedInput` that they make."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import f4gemm
from f4gemm import ArgumentError, Linear, aiter, rms_norm_quantize, silu_mul_quantize
from f4gemm.quant.constants import PRECISIONS
from support.operands import Guards
from support.serving import float_linear

K = 288
precisions = pytest.mark.parametrize("precision", PRECISIONS)


def randn(*shape, device="cpu", dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def exact_norm(x, gain, eps=1e-6):
    return F.rms_norm(x.cpu().double(), x.shape[-1:], gain.cpu().double(), eps)


def exact_silu(gate_up, limit=math.inf):
    gate, up = gate_up.cpu().double().chunk(2, -1)
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def torchao_rounds(y, precision):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode as Mode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    if precision == "w4a16":
        return y.bfloat16().double() if y.dtype == torch.float32 else y.double()
    fp4, fp8 = (torch.float4_e2m1fn_x2, Mode.EVEN), (torch.float8_e4m3fn, Mode.RCEIL)
    element, mode = fp4 if precision == "w4a4" else fp8
    blocks = F.pad(y.float(), (0, -y.shape[-1] % 32))
    rounded = MXTensor.to_mx(blocks, element, 32, mode).dequantize(torch.float32)
    return rounded[..., : y.shape[-1]].double()


def assert_holds(made, exact):
    """float32 arithmetic may tip a rare value over a rounding boundary, and no more."""
    pytest.importorskip("torchao")
    expected = torchao_rounds(exact.to(made.dtype), made.precision)
    actual = made.dequantize(torch.float64).cpu()
    assert made.shape == actual.shape == exact.shape
    assert (actual != expected).double().mean() <= 0.01
    assert (actual - expected).norm() <= 0.02 * expected.norm()


def assert_product(result, made, weight, bias=None):
    expected = made.dequantize(torch.float64) @ weight.dequantize(torch.float64).T
    expected = expected if bias is None else expected + bias
    assert (result.dtype, result.shape) == (made.dtype, expected.shape)
    assert (result - expected).abs().max() <= 2**-7 * expected.abs().max()


@precisions
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, K), torch.bfloat16), ((3, 11, K), torch.float16), ((K,), torch.float32)],
)
def test_values_and_products(backend, precision, shape, dtype):
    on = {"device": backend.device, "dtype": dtype}
    x, gain = randn(*shape, **on) * 3, randn(K, **on, seed=1)
    gate_up = randn(*shape[:-1], 2 * K, **on, seed=2) * 3
    weight, bias = f4gemm.pack(randn(40, K, **on, seed=3)), randn(40, **on, seed=4)
    normed = rms_norm_quantize(x, gain, 0.5, weight_offset=1.0, precision=precision)
    assert_holds(normed, exact_norm(x, gain.double() + 1, 0.5))
    assert_product(f4gemm.linear(normed, weight, bias, precision=precision), normed, weight, bias)
    gated = silu_mul_quantize(gate_up, limit=2.0, precision=precision)
    assert_holds(gated, exact_silu(gate_up, 2.0))
    assert_product(Linear.from_packed(weight, precision=precision)(gated), gated, weight)


@precisions
@pytest.mark.parametrize("k", [32, 50, 8448])
def test_any_width(backend, precision, k):
    x, gain = randn(2, 2 * k, device=backend.device), randn(k, device=backend.device, seed=1)
    assert_holds(silu_mul_quantize(x, precision=precision), exact_silu(x))
    made = rms_norm_quantize(x[:, k:], gain, precision=precision)
    assert_holds(made, exact_norm(x[:, k:], gain))
    weight = f4gemm.pack(randn(16, k, device=backend.device, seed=2))
    assert_product(f4gemm.linear(made, weight, precision=precision), made, weight)


def test_the_limit_clamps_an_infinity_and_keeps_a_nan(backend):
    gate_up = randn(6, 2 * K)
    gate_up[0, 7] = gate_up[1, K + 7] = math.nan
    gate_up[2, 7] = gate_up[3, K + 7] = math.inf
    gate_up[4, K + 7], gate_up[5, 7] = -math.inf, -200
    made = silu_mul_quantize(gate_up.to(backend.device), limit=2.0, precision="w4a16")
    actual, exact = made.dequantize(torch.float64).cpu(), exact_silu(gate_up, 2.0)
    torch.testing.assert_close(actual, exact, rtol=2**-8, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("placing", [{}, {"gap": 8}, {"gap": 3}, {"offset": 1}])
def test_the_residual_is_updated_in_place_and_nothing_else(backend, placing):
    guards, device = Guards(), backend.device
    x, before = guards.place(randn(5, K, device=device), **placing), randn(5, K, seed=1)
    residual = guards.place(before.to(device), **placing, output=True)
    gain = guards.place(randn(K, device=device, dtype=torch.float32, seed=2), **placing)
    made = rms_norm_quantize(x, gain, residual=residual)
    assert torch.equal(residual.cpu(), before + x.cpu())
    assert_holds(made, exact_norm(residual, gain))
    guards.check()


@precisions
def test_a_row_depends_on_neither_its_batch_nor_a_nan_beside_it(backend, precision):
    x, gain = randn(19, K, device=backend.device), randn(K, device=backend.device, seed=1)
    x[1], x[2, 7] = 0, math.nan
    layer = Linear.from_float(
        float_linear(16, K, device=backend.device), precision=precision, batch_invariant=True
    )
    results = [layer(rms_norm_quantize(x[:m], gain, precision=precision)) for m in (19, 17, 2, 0)]
    assert results[0][2].isnan().all() and results[0][[0, 1, 3]].isfinite().all()
    for result in results[1:]:
        torch.testing.assert_close(
            result, results[0][: len(result)], atol=0, rtol=0, equal_nan=True
        )


@pytest.mark.parametrize("precision", ["w4a4", "w4a16"])
def test_one_compiled_graph_serves_every_batch(backend, precision):
    up, down = (
        Linear.from_float(float_linear(n, k, device=backend.device), precision=precision)
        for n, k in ((256, K), (32, 128))
    )
    gain = randn(K, device=backend.device)

    def mlp(x, residual):
        normed = rms_norm_quantize(x, gain, residual=residual, precision=precision)
        return down(silu_mul_quantize(up(normed), limit=math.inf, precision=precision))

    torch.compiler.reset()
    compiled = torch.compile(mlp, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in (3, 5):
            x, first = (randn(m, K, device=backend.device, seed=seed) for seed in (1, 2))
            second = first.clone()
            assert torch.equal(compiled(x, first), mlp(x, second)) and torch.equal(first, second)


@pytest.mark.hopper
@precisions
def test_a_graph_replays_on_new_values(precision):
    x, gain = randn(5, K, device="cuda"), randn(K, device="cuda", seed=1)
    layer = Linear.from_float(float_linear(64, K, device="cuda"), precision=precision)

    def step():
        return layer(rms_norm_quantize(x, gain, precision=precision))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    x.copy_(randn(5, K, seed=2))
    graph.replay()
    assert torch.equal(result, step())


def test_the_reference_backend_multiplies_what_a_gpu_prepared(backend):
    made = silu_mul_quantize(randn(3, 2 * K, device=backend.device))
    weight = f4gemm.pack(randn(16, K, device=backend.device, seed=1))
    with f4gemm.use_backend("reference"):
        assert_product(f4gemm.linear(made, weight), made, weight)


X, GAIN, WEIGHT = randn(2, 64), randn(64), f4gemm.pack(randn(16, 64))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rms_norm_quantize([1.0], GAIN), "x is a list"),
        (lambda: rms_norm_quantize(X, None), "weight is a NoneType"),
        (lambda: rms_norm_quantize(X, GAIN[:32]), r"weight has shape \[32\]"),
        (lambda: rms_norm_quantize(X, GAIN, -1.0), "eps is -1.0"),
        (lambda: rms_norm_quantize(X, GAIN, weight_offset="1"), "weight_offset is '1'"),
        (lambda: rms_norm_quantize(X, GAIN, residual=X[:1]), r"residual has shape \[1, 64\]"),
        (lambda: rms_norm_quantize(X, GAIN, residual=X.float()), "residual has dtype"),
        (lambda: rms_norm_quantize(X, GAIN, residual=X), "residual overlaps x"),
        (lambda: rms_norm_quantize(X, GAIN, residual=GAIN.expand(2, 64)), "residual has strides"),
        (lambda: silu_mul_quantize(X[:, :33]), r"gate_up has shape \[2, 33\]"),
        (lambda: silu_mul_quantize(X, limit=0), "limit is 0"),
        (lambda: silu_mul_quantize(X, precision="w8a8"), "'w4a4', 'w4a8', 'w4a16'"),
        (lambda: f4gemm.linear(silu_mul_quantize(X), WEIGHT), r"a has shape \[2, 32\]"),
        (
            lambda: f4gemm.linear(rms_norm_quantize(X, GAIN, precision="w4a8"), WEIGHT),
            "quantized for 'w4a8', but the GEMM's precision is 'w4a4'",
        ),
        (
            lambda: f4gemm.linear(rms_norm_quantize(X, GAIN), WEIGHT, rounding="up"),
            "rounding is 'up'",
        ),
        (lambda: aiter.rmsnorm_quant(X, X, X, GAIN, 1e-6), "group_size is 0"),
        (lambda: aiter.act_mul_and_mxfp4_quant(X, "relu"), "activation is 'relu'"),
    ],
)
def test_a_wrong_argument_is_named(emulated, call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


def assert_mx(packed, scales, exact, shuffled=False, rounding="even"):
    """Against the quantizer, which its own tests hold to torchao."""
    m, k = exact.shape
    scales = f4gemm.unshuffle_scales(scales, m, k // 32) if shuffled else scales[:m, : k // 32]
    with f4gemm.use_backend("reference"):
        expected = f4gemm.dequantize(*f4gemm.quantize(exact.bfloat16(), rounding=rounding))
    assert (f4gemm.dequantize(packed, scales).cpu() != expected).double().mean() <= 0.01


@pytest.mark.parametrize("shuffle", [False, True])
def test_aiters_triton_names(backend, shuffle):
    x, residual, gain = (randn(3, K, device=backend.device, seed=seed) for seed in range(3))
    gain, total, before = gain[0], x + residual, residual.clone()
    (packed, scales), normed, second, new = aiter.fused_rms_mxfp4_quant(
        x, gain, 1e-6, x[:, :64], gain[:64], 1e-6, residual, shuffle, scale_shuffle_padding=True
    )
    assert scales.shape == (256, 16) and normed is None
    assert_mx(packed, scales, exact_norm(total, gain), shuffle)
    torch.testing.assert_close(second.cpu(), exact_norm(x[:, :64], gain[:64]).bfloat16())
    assert torch.equal(new, total) and torch.equal(residual, before)
    _, normed, *rest = aiter.fused_rms_mxfp4_quant(x, gain, 1e-6, output_unquantized_inp1=True)
    torch.testing.assert_close(normed.cpu(), exact_norm(x, gain).bfloat16())
    assert rest == [None, None]

    x = x[:, :256]
    gate, up = x.cpu().double().chunk(2, -1)
    for name, function in ("silu", F.silu), ("gelu", F.gelu):
        made = aiter.act_mul_and_mxfp4_quant(x, name, shuffle=shuffle)
        assert_mx(*made, function(gate) * up, shuffle)


def test_aiters_mxfp8_name():
    pytest.importorskip("torchao")
    codes, scales = aiter.fused_rms_mxfp8_quant(X, GAIN, 1e-6)
    values = codes.double() * torch.exp2(scales.double() - 127).repeat_interleave(32, -1)
    assert torch.equal(values, torchao_rounds(exact_norm(X, GAIN).bfloat16(), "w4a8"))


def test_aiters_hip_names_fill_their_outputs():
    out = torch.empty(2, 32, dtype=torch.uint8).view(aiter.dtypes.fp4x2)
    scale, residual = torch.empty(256, 8, dtype=torch.uint8), randn(2, 64, seed=1)
    total = X + residual
    aiter.add_rmsnorm_quant(out, X, residual, residual, scale, GAIN, 1e-6, 32, True, True)
    assert_mx(out, scale, exact_norm(total, GAIN.double() + 1), True, "up")
    assert torch.equal(residual, total)
    gate_up, scale = randn(2, 128), torch.empty(2, 2, dtype=torch.uint8)
    aiter.silu_and_mul_quant(out, gate_up, scale, 32, limit=1.0)
    assert_mx(out, scale, exact_silu(gate_up, 1.0), rounding="up")


@pytest.mark.parametrize("wrong", ["values", "scales"])
@pytest.mark.parametrize(
    ("call", "dtype", "width"),
    [
        (lambda out, scale: aiter.rmsnorm_quant(out, X, scale, GAIN, 1e-6, 32), torch.uint8, 32),
        (partial(aiter.fused_rms_mxfp8_quant, X, GAIN, 1e-6), torch.float8_e4m3fn, 64),
    ],
)
def test_a_refused_output_leaves_the_other_unwritten(call, dtype, width, wrong):
    values = torch.zeros(2, width + (wrong == "values"), dtype=torch.uint8)
    scales = torch.zeros(2, 2 + (wrong == "scales"), dtype=torch.uint8)
    with pytest.raises(ArgumentError, match="one of shape"):
        call(values.view(dtype), scales)
    assert not values.any() and not scales.any()
