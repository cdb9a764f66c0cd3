"""The kernels' sources run without the emulator, so that the two cannot share a mistake."""

import dataclasses
import functools
import math

import pytest
import torch

from f4gemm.gpus import GFX950
from f4gemm.gpus.cdna.source.geometry import STACK_SPECS
from f4gemm.plan.config import Config
from f4gemm.plan.experts import ExpertsProblem
from f4gemm.plan.problems import Operand, QuantizeProblem
from f4gemm.plan.producers import ProducerProblem
from f4gemm.quant import format, layouts
from f4gemm.quant.activations import gating
from support import blocks
from support.experts import Layer, random_routing

from . import portable
from .plans import DTYPES, Gemm, build, emulate, layer_buffers, poisoned, precision_of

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
    "gfx942": (Config("fused_16x32_gfx942"), (3, 33, 160, "fp16"), {"precision": "w4a8"}),
}
LAYERS = {"experts_1x64_a16": "fp16", "experts_16x64": "fp32", "experts_64x128_a8": "fp16"}
ON_HOPPER = list(GEMMS)[:4]  # two tiles: each takes seconds to compile


def gemm_job(name, device="cpu"):
    config, shape, options = GEMMS[name]
    options = {"out_dtype": "fp32", "precision": precision_of(config.kernel), **EPILOGUE, **options}
    gemm = Gemm(*shape, device=device, **options)
    return gemm, portable.Job(build(gemm.problem, config), gemm.buffers)


def layer_job(kernel):
    """In fp16 or fp32, for the interpreter's sake, and with a gate that comes first."""
    precision, dtype = STACK_SPECS[kernel].gemm.precision, LAYERS[kernel]
    layer = Layer.random(2, 160, 64, precision=precision, activation="situ")
    given = layer.tokens(2, DTYPES[dtype]), *random_routing(2, 2, 1)
    problem = dataclasses.replace(
        ExpertsProblem.dense(2, 64, 160, 2, 1, precision),
        **dict.fromkeys(("x", "out"), Operand.dense(dtype, 2, 160)),
        gating=gating("situ"),
        gate_run=64,
    )
    plan = GFX950.build(problem, Config(kernel), DEVICE)
    return layer, given, portable.Job(plan, layer_buffers(layer, *given, gate_first=True))


def norm_job():
    draw, operand = torch.Generator().manual_seed(0), Operand.dense("fp16", 2, 160)
    x, residual, weight = torch.randn(3, 2, 160, generator=draw).half()
    layout = GFX950.producers.layout("w4a8", 160)
    given = operand, operand._replace(rows=1), operand, range(2, 3)
    problem = ProducerProblem("rms_norm", *given, "w4a8", layout, 1e-6, 1.0, math.inf)
    buffers = {"x": x, "weight": weight[0], "residual": residual, "out": poisoned(2, 160)}
    buffers["out_scale"] = poisoned(*layout.scale_shape(2))
    return portable.Job(GFX950.build_producer(problem, DEVICE), buffers)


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
    jobs |= {kernel: layer_job(kernel)[2] for kernel in LAYERS}
    jobs |= {dtype: quantize_job(dtype)[0] for dtype in DTYPES}
    jobs["norm"] = norm_job()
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


@pytest.mark.parametrize("kernel", LAYERS)
def test_a_layer_of_experts_in_the_interpreter(interpreted, kernel):
    layer, given, _ = layer_job(kernel)
    layer.check(interpreted[kernel]["out"], *given)


def test_the_interpreter_and_the_emulator_agree_on_a_norm(emulated, interpreted):
    job = norm_job()
    emulate(emulated, job.plan, written=("residual",), **job.buffers)
    assert all(map(torch.equal, job.buffers.values(), interpreted["norm"].values()))
    assert job.buffers["out"].unique().numel() > 50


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
