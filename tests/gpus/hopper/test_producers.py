"""Hopper's producers, and GEMMs on what they stage. tests/serving has their interface."""

import pytest
import torch
from torch.nn import functional as F

import f4gemm
from f4gemm.quant import reference


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def check(made, exact, kernels):
    """One weight scale is too large for fp8, so its row is worked out from A's other copy."""
    expected = reference.activations(exact.to(made.dtype), made.precision, dtype=torch.float64)
    values = made.dequantize(torch.float64).cpu()
    assert (values != expected).double().mean() < 0.01
    assert (values - expected).norm() < 0.02 * expected.norm()
    weight = normal(24, exact.shape[1], seed=3)
    weight[5] *= 2.0**80
    w, out = f4gemm.pack(weight), torch.empty(len(exact), 24, device=made.device)
    for kernel in kernels:
        f4gemm.linear(made, w.to(made.device), precision=made.precision, out=out, kernel=kernel)
        product = values @ w.dequantize(torch.float64).T
        assert ((out.cpu() - product).norm(dim=0) < 1e-3 * product.norm(dim=0)).all()


@pytest.mark.parametrize(
    ("precision", "dtype"), [("w4a4", torch.float16), ("w4a16", torch.float32)], ids=str
)
def test_a_norm_with_a_residual(device, precision, dtype):
    x, before = (normal(11, 288, seed=seed).to(dtype) for seed in (0, 1))
    gain, residual = normal(288, seed=2), before.to(device, copy=True)
    made = f4gemm.rms_norm_quantize(
        x.to(device), gain.to(device), residual=residual, weight_offset=1.0, precision=precision
    )
    assert torch.equal(residual.cpu(), x + before)
    exact = F.rms_norm((x + before).double(), [288], gain.double() + 1, 1e-6)
    check(made, exact, ["wgmma_8x64_k1_d2"] * (precision == "w4a4"))


def test_silu_mul_on_a_long_row(device):
    both = normal(9, 2 * 4384).bfloat16()
    made = f4gemm.silu_mul_quantize(both.to(device), limit=1.5, precision="w4a8")
    gate, up = both.double().chunk(2, -1)
    exact = F.silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5)
    check(made, exact, ["wgmma_8x64_k1_d2", "fused_8x32_k4_d1", "wide_8x64_k1_d2"])


@pytest.mark.hopper
@pytest.mark.parametrize("precision", ["w4a4", "w4a8"])
@pytest.mark.parametrize("k", [4096, 28672, 53248])
def test_a_producer_and_its_gemm_are_one_launch_each(precision, k):
    x, w = normal(40, 2 * k).bfloat16().cuda(), f4gemm.pack(normal(64, k).cuda())
    gate, up = x.cpu().double().chunk(2, -1)

    def run():
        made = f4gemm.silu_mul_quantize(x, precision=precision)
        f4gemm.linear(made, w, precision=precision)
        return made

    check(run(), F.silu(gate) * up, [None])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    kernels = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert len(kernels) == 2 and "f4gemm_produce" in kernels
