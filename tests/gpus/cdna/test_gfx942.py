"""What is particular to gfx942. Its GEMM kernels also run in the tests beside these."""

import pytest
import torch

import f4gemm
from f4gemm import emulator
from f4gemm.gpus import GFX942, GFX950
from f4gemm.hsaco.manifest import built_objects
from f4gemm.launcher.backends import use_driver
from f4gemm.launcher.select import plan_call
from f4gemm.plan.config import Config
from f4gemm.plan.experts import ExpertsProblem
from f4gemm.plan.problems import GemmProblem
from f4gemm.quant import format, reference
from f4gemm.quant.constants import PRECISIONS
from support import blocks
from support.experts import Layer, random_routing
from support.operands import Case

from .plans import DTYPES, Gemm, emulate

pytestmark = pytest.mark.usefixtures("emulated")
each_precision = pytest.mark.parametrize("precision", PRECISIONS)
_MACHINE = 48  # the offset of the byte in an ELF header that names the GPU


@pytest.fixture
def on_gfx942():
    with f4gemm.use_backend("emulator", arch="gfx942"):
        yield


@pytest.mark.parametrize("rounding", blocks.ROUNDINGS)
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_quantize_equals_torch_byte_for_byte(on_gfx942, dtype, rounding):
    values = [blocks.corners(dtype), blocks.wide_range(64, 32, dtype)]
    if dtype != torch.float32:
        values += [blocks.every_value(dtype), blocks.every_value_at_every_code(dtype)]
    x = torch.cat([each.flatten() for each in values])
    x = torch.nn.functional.pad(x, (0, -len(x) % 256)).view(-1, 256)
    actual, expected = f4gemm.quantize(x, rounding=rounding), format.quantize(x, rounding)
    assert all(map(torch.equal, actual, expected))


def test_w4a8_keeps_the_range_that_the_chips_own_fp8_lacks(on_gfx942):
    """FNUZ ends at 240, and would read the code of -0 as NaN."""
    a = torch.zeros(1, 32, dtype=torch.bfloat16)
    a[0, :5] = torch.tensor([448, -416, 256, 2**-9, -(2**-12)])
    out = f4gemm.linear(a, f4gemm.pack(torch.eye(32)), precision="w4a8")
    assert out[0, :5].tolist() == [448, -416, 256, 2**-9, 0]


@each_precision
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_linear_and_experts(on_gfx942, precision, dtype):
    layer = Layer.random(3, 96, 64, bias=True, precision=precision)
    for tokens in (1, 20):
        x, routing = layer.tokens(tokens, dtype), random_routing(tokens, 3, 2)
        layer.check(layer.module()(x, *routing), x, *routing)
        weight = layer.gate_up[0]
        expected = reference.activations(x, precision, dtype=torch.float64) @ weight.double().T
        actual = f4gemm.linear(x, f4gemm.pack(weight), precision=precision)
        torch.testing.assert_close(actual, expected.to(dtype), rtol=2**-7, atol=1e-5)


def test_the_hip_driver_chooses_by_the_devices_name(hip):
    case, driver = Case(5, 64, 256, "cpu"), hip.driver(2)
    assert driver.device == GFX942.device
    with use_driver(driver):
        case.check(f4gemm.quant_gemm(case.a, case.b, case.b_scale))
    assert [each.symbol for each in hip.launches] == [
        "f4gemm_convert_gfx942",
        "f4gemm_fused_16x32_gfx942",
    ]


@each_precision
def test_every_plan_launches_only_its_own_objects(precision, monkeypatch):
    monkeypatch.setenv("F4GEMM_KERNELS", "aiter")  # which has none for this GPU
    problems = [ExpertsProblem.dense(m, 2880, 2880, 128, 4, precision) for m in (1, 64, 4096)]
    problems += [GemmProblem.dense("quant_gemm", m, 2112, 7168, precision) for m in (1, 64, 4096)]
    for problem in problems:
        launches = plan_call(problem, GFX942.device).plan.launches
        assert {each.kernel.arch for each in launches} == {"gfx942"}
        assert max(each.lds_bytes for each in launches) <= 64 << 10
        assert len(launches) <= 4
    explained = f4gemm.explain(4096, 4096, 4096, arch="gfx942", precision=precision)
    assert explained["launches"][-1]["symbol"].startswith("f4gemm_tiled_")
    assert len(explained["launches"]) == (1 if precision == "w4a16" else 2)


@pytest.mark.parametrize("name", ["packed_16x32", "fused_16x32_a16", "quantize_bf16"])
def test_instructions_that_only_gfx950_has_are_refused(name):
    image = bytearray(built_objects()[name].image())
    assert not emulator.unsupported_instructions(bytes(image))
    image[_MACHINE] = built_objects()["copy_gfx942"].image()[_MACHINE]
    assert "no instruction of this GPU" in "".join(emulator.unsupported_instructions(bytes(image)))


def test_another_gpus_kernel_is_refused(emulated, on_gfx942):
    gemm = Gemm(1, 32, 32)
    with pytest.raises(f4gemm.ArgumentError, match="'fused_16x32' is no gfx942 kernel"):
        f4gemm.quant_gemm(gemm.case.a, gemm.case.b, gemm.case.b_scale, kernel="fused_16x32")
    plan = GFX950.build(gemm.problem, Config("fused_16x32"), GFX950.device)
    with pytest.raises(f4gemm.LaunchError, match="built for gfx950, and the emulator is a gfx942"):
        emulate(type(emulated)("gfx942"), plan, **gemm.buffers)


@pytest.mark.parametrize(
    ("backend", "arch", "message"),
    [("emulator", "sm90", "pass 'gfx950' or 'gfx942'"), ("hip", "gfx942", "only the backend")],
)
def test_a_wrong_arch_is_named(backend, arch, message):
    with pytest.raises(f4gemm.ArgumentError, match=message):
        f4gemm.use_backend(backend, arch=arch)
