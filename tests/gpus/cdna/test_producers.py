"""The fused norm and activation: what they read and write, and the launches that follow them."""

import math

import pytest
import torch
from torch.nn import functional as F

import f4gemm
from f4gemm.quant import reference
from f4gemm.quant.constants import PRECISIONS

pytestmark = pytest.mark.parametrize("arch", ["gfx950", "gfx942"])
DTYPES = torch.bfloat16, torch.float16, torch.float32


def randn(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def only_launch(driver):
    ((launch, stats),) = driver.executed
    driver.executed.clear()
    return launch.kernel.name.removesuffix("_gfx942"), stats


def assert_rounded_from(actual, exact):
    """Within a step of the dtype, and nearly always the nearest."""
    torch.testing.assert_close(actual, exact.to(actual.dtype))
    assert (actual != exact.to(actual.dtype)).double().mean() < 0.01


@pytest.mark.parametrize(
    ("k", "most", "dtype", "weight_dtype"),
    [(4096, 4096, 0, 0), (4128, 8192, 1, 2), (16384, 16384, 0, 1)],
)
def test_the_norm_is_one_launch_that_reads_each_input_once(
    emulated, arch, k, most, dtype, weight_dtype
):
    x, residual = (randn(2, k, dtype=DTYPES[dtype], seed=seed) for seed in (0, 1))
    gain, total = randn(k, dtype=DTYPES[weight_dtype], seed=2), x + residual
    made = f4gemm.rms_norm_quantize(x, gain, residual=residual, precision="w4a16")
    name, stats = only_launch(emulated)
    assert name == f"rms_norm_{most}"
    assert stats.bytes_read["x"] == stats.bytes_read["residual"] == x.nbytes
    assert torch.equal(residual, total)
    assert_rounded_from(
        made.dequantize(x.dtype), F.rms_norm(total.double(), [k], gain.double(), 1e-6)
    )


def test_the_activation_is_one_launch_that_reads_its_input_once(emulated, arch):
    gate_up = randn(3, 2 * 4160) * 4
    made = f4gemm.silu_mul_quantize(gate_up, precision="w4a16")
    name, stats = only_launch(emulated)
    assert (name, stats.bytes_read["x"]) == ("silu_mul", gate_up.nbytes)
    gate, up = gate_up.double().chunk(2, -1)
    assert_rounded_from(made.dequantize(torch.bfloat16), F.silu(gate) * up)


@pytest.mark.parametrize("precision", ["w4a4", "w4a8"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_the_floats_are_quantized_as_the_reference_does(emulated, arch, precision, dtype):
    """Over more than one tile of scales each way, with a row of zeros and one of NaN."""
    x, gain = randn(35, 2 * 4160, dtype=dtype), randn(288, dtype=dtype)
    x[1], x[33, 5] = 0, math.nan
    for produce in (
        lambda precision: f4gemm.silu_mul_quantize(x, precision=precision),
        lambda precision: f4gemm.rms_norm_quantize(x[:, :288], gain, precision=precision),
    ):
        expected = reference.activations(produce("w4a16").dequantize(dtype), precision)
        actual = produce(precision).dequantize()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("m", [3, 70])
def test_the_gemm_reads_what_they_wrote_in_place(emulated, arch, precision, m):
    weight = f4gemm.pack(randn(64, 256, seed=1))
    made = f4gemm.silu_mul_quantize(randn(m, 512), precision=precision)
    emulated.executed.clear()
    out = f4gemm.linear(made, weight, precision=precision)
    (gemm,) = emulated.executed
    assert m > 32 or gemm.launch.kernel.symbol.startswith("f4gemm_")
    expected = made.dequantize(torch.float64) @ weight.dequantize(torch.float64).T
    torch.testing.assert_close(out, expected.bfloat16())
