"""The kernels' sources run without the emulator, so that the two cannot share a mistake."""

import functools

import pytest
import torch

from f4gemm.gpus import GFX950
from f4gemm.plan.config import Config
from f4gemm.plan.problems import Operand, QuantizeProblem
from f4gemm.quant import format, layouts
from support import blocks

from . import portable
from .plans import DTYPES, Gemm, emulate, poisoned, precision_of

pytest.importorskip("triton")

DEVICE = GFX950.device
PLAIN = {"b_shuffled": False, "scales_shuffled": False, "gap": 1}
EPILOGUE = {"alpha": 0.5, "beta": -2.0, "out_gap": 1}

# The interpreter truncates when it casts to bf16, so these store fp32 or fp16.
GEMMS = {
    "fused": (Config("fused_16x32"), (17, 257, 96, "bf16"), {"rounding": "up"}),
    "fused, split": (Config("fused_16x32", 7), (3, 20, 7136, "bf16"), {"bias_dtype": "bf16"}),
    "packed": (Config("packed_16x32"), (19, 33, 2592, "fp4"), {"out_dtype": "fp16"}),
    "packed, plain": (Config("packed_16x32", 2), (5, 20, 1056, "fp4"), PLAIN),
    "fused fp16": (Config("fused_32x64"), (33, 50, 1568, "fp16"), {**PLAIN, "bias_dtype": "fp16"}),
    "quantized first": (Config("packed_64x64"), (40, 65, 544, "fp32"), {"bias_dtype": "fp32"}),
    "tiled": (Config("tiled_64x128"), (65, 132, 416, "fp4"), {"out_gap": 0}),
    "a8": (Config("fused_16x32_a8"), (17, 33, 544, "bf16"), {}),
    "a8, tiled": (Config("tiled_64x128_a8", 2), (20, 130, 672, "fp16"), PLAIN),
    "a16": (Config("fused_16x32_a16"), (17, 33, 544, "bf16"), {}),
    "a16, tiled": (Config("tiled_64x128_a16"), (20, 130, 288, "fp16"), PLAIN),
}
ON_HOPPER = list(GEMMS)[:4]  # two tiles: each takes seconds to compile


def gemm_job(name, device="cpu"):
    config, shape, options = GEMMS[name]
    options = {"out_dtype": "fp32", "precision": precision_of(config.kernel), **EPILOGUE, **options}
    gemm = Gemm(*shape, device=device, **options)
    return gemm, portable.Job(GFX950.build(gemm.problem, config, DEVICE), gemm.buffers)


def quantize_job(dtype, device="cpu"):
    """The job, and the bytes that it must give."""
    values = blocks.every_value(torch.bfloat16 if dtype == "fp32" else DTYPES[dtype])
    corners = blocks.corners(DTYPES[dtype]).repeat(1, 8)
    x = torch.cat((values.to(DTYPES[dtype]).view(-1, 256), corners))
    packed, scales = format.quantize(x)
    expected = {"out": packed, "out_scale": layouts.shuffle_scales(scales)}
    buffers = {name: poisoned(*tensor.shape, device=device) for name, tensor in expected.items()}
    problem = QuantizeProblem(
        Operand.dense(dtype, *x.shape), range(len(x), len(x) + 1), True, "even"
    )
    plan = GFX950.build_quantize(problem)
    return portable.Job(plan, {"a": x.to(device), **buffers}), expected


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    pytest.importorskip("elftools", reason="there is no emulator to compare with")
    jobs = {name: gemm_job(name)[1] for name in GEMMS}
    jobs |= {dtype: quantize_job(dtype)[0] for dtype in DTYPES}
    results = portable.interpret(jobs.values(), tmp_path_factory.mktemp("interpreted"))
    return dict(zip(jobs, results, strict=True))


@pytest.mark.parametrize("name", GEMMS)
def test_the_interpreter_and_the_emulator_agree_on_a_gemm(emulated, interpreted, name):
    """At W4A4 bit for bit, since the operands' scales are close enough for exact sums."""
    gemm, job = gemm_job(name)
    emulate(emulated, job.plan, **job.buffers)
    gemm.check()
    gemm.check(interpreted[name]["out"])
    assert gemm.problem.precision != "w4a4" or torch.equal(interpreted[name]["out"], gemm.out)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_interpreter_and_the_emulator_agree_on_quantizing(emulated, interpreted, dtype):
    job, expected = quantize_job(dtype)
    emulate(emulated, job.plan, **job.buffers)
    for name, tensor in expected.items():
        assert torch.equal(interpreted[dtype][name], tensor)
        assert torch.equal(job.buffers[name], tensor)


@pytest.fixture(scope="module")
def run_on_hopper(tmp_path_factory):
    recipes = portable.load_recipes(tmp_path_factory.mktemp("hopper"))
    compiled = functools.cache(lambda name: portable.compile_for_hopper(recipes[name]))
    return lambda job: portable.run(
        job.steps(), job.buffers, recipes, lambda recipe: compiled(recipe.name)
    )


@pytest.mark.hopper
@pytest.mark.parametrize("name", ON_HOPPER)
def test_a_gemm_on_hopper(run_on_hopper, name):
    gemm, job = gemm_job(name, "cuda")
    run_on_hopper(job)
    gemm.check()


@pytest.mark.hopper
def test_quantizing_on_hopper(run_on_hopper):
    job, expected = quantize_job("bf16", "cuda")
    run_on_hopper(job)
    for name, tensor in expected.items():
        assert torch.equal(job.buffers[name].cpu(), tensor)
