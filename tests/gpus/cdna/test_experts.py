"""The kernels for experts: each object, what they read and write, and their Plans at full size."""

import dataclasses
import math

import pytest
import torch

import f4gemm
from f4gemm.gpus import GFX950
from f4gemm.gpus.cdna.source.geometry import STACK_SPECS
from f4gemm.launcher.bind import bind
from f4gemm.launcher.experts import ops
from f4gemm.launcher.experts.validate import GroupedTensors, StackOptions
from f4gemm.launcher.select import plan_call
from f4gemm.plan.config import Config
from f4gemm.plan.experts import ExpertsProblem, GroupedProblem
from f4gemm.quant import layouts
from f4gemm.quant.activations import Activation
from f4gemm.quant.constants import PRECISIONS
from support.experts import Layer, as_multiplied, random_routing, random_stack

from .plans import emulate, far_apart, layer_buffers, poisoned

DEVICE = GFX950.device
LAYERS = [name for name in STACK_SPECS if name.startswith("experts")]
GROUPED = [name for name in STACK_SPECS if name.startswith("grouped")]
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


def at_each_precision(names):
    pairs = [(name, precision) for name in names for precision in STACK_SPECS[name].precisions]
    return pytest.mark.parametrize(("name", "precision"), pairs)


def dtype_for(spec):
    return torch.float16 if spec.gemm.a_format == "fp16" else torch.bfloat16


def totals(driver, counter, name):
    return sum(getattr(each.stats, counter).get(name, 0) for each in driver.executed)


@at_each_precision(LAYERS)
def test_each_layer_kernel(emulated, name, precision):
    """Ragged everywhere. One expert has two row tiles, one has no rows, and a slot is skipped."""
    spec, gate_first = STACK_SPECS[name], LAYERS.index(name) % 2 == 1
    hidden = 288 if spec.gemm.tiled else 1056  # the main loop runs
    layer = Layer.random(3, hidden, 160, bias=True, precision=precision)
    tokens = spec.rows + 2
    x, (ids, weights) = layer.tokens(tokens, dtype_for(spec)), random_routing(tokens, 3, 2)
    ids[:, 0], ids[:, 1], ids[-2:, 1] = 2, -1, 0
    layer.check(
        layer.on("cpu", kernel=name, gate_first=gate_first)(x, ids, weights), x, ids, weights
    )
    names = [each.launch.kernel.name for each in emulated.executed]
    assert names[:-2] == [spec.gemm.chip.name("group_slots")] * (spec.rows > 1) + [name]


@at_each_precision(GROUPED)
def test_each_grouped_kernel(emulated, name, precision):
    spec = STACK_SPECS[name]
    n, k = spec.gemm.columns + 20, 416
    ends = [3, 3, spec.rows + 6]
    weight, bias = random_stack(3, n, k, 0), random_stack(1, 3, n, 1)[0].half()
    a = random_stack(1, ends[-1] + 2, k, 2)[0].mul(1.3).to(dtype_for(spec))
    a[-1] = math.nan  # past the last group
    w, out = f4gemm.pack(weight), poisoned(len(a), n, torch.float32)
    tensors = GroupedTensors(a, torch.tensor(ends).int(), w._values, w._scales, bias, out)
    ops.grouped(tensors, StackOptions(n, precision, kernel=name))
    expected = torch.zeros(len(a), n, dtype=torch.float64)
    for expert, rows in ((0, slice(3)), (2, slice(3, ends[-1]))):
        expected[rows] = (
            as_multiplied(a[rows], precision) @ weight[expert].double().T + bias[expert]
        )
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-5)
    names = [each.launch.kernel.name for each in emulated.executed]
    assert names == [spec.gemm.chip.name("group_rows"), name]


@pytest.mark.parametrize("kernel", ["experts_1x64", "experts_16x64", "experts_64x128"])
@pytest.mark.parametrize("gate_run", [16, 96])
def test_only_chosen_experts_are_read_and_never_their_padding(emulated, kernel, gate_run):
    layer = Layer.random(8, 160, 96, precision="w4a4")
    x, ids = layer.tokens(2), torch.tensor([[6, 1], [1, -1]]).int()
    problem = dataclasses.replace(ExpertsProblem.dense(2, 96, 160, 8, 2), gate_run=gate_run)
    buffers = layer_buffers(layer, x, ids, torch.ones(2, 2), gate_first=gate_run != 16)
    for name, n, k in (("gate_up", 192, 160), ("down", 160, 96)):
        scales = buffers[f"{name}_scale"]
        real = layouts.shuffle_scales(torch.ones(n, k // 32, dtype=torch.uint8)).flatten()
        scales.flatten(1)[:, real[: scales[0].numel()] == 0] = 0xFF
        scales[[0, 2, 3, 4, 5, 7]] = 0xFF
    emulate(emulated, GFX950.build(problem, Config(kernel), DEVICE), **buffers)
    layer.check(buffers["out"], x, ids, torch.ones(2, 2))
    reads = 3 if kernel == "experts_1x64" else 2  # of an expert: for each slot, or once
    for name in ("gate_up", "down"):
        assert totals(emulated, "bytes_read", name) == reads * buffers[name][0].numel()
    assert totals(emulated, "bytes_written", "shares") == 3 * x[0].nbytes


@pytest.mark.parametrize("kernel", ["experts_1x64_a16", "experts_16x64_a16"])
def test_a_stack_of_ten_gigabytes(emulated, kernel):
    layer, step = Layer.random(3, 64, 32), 5_000_000_000
    x, (ids, weights) = layer.tokens(3), random_routing(3, 3, 2)
    buffers = layer_buffers(layer, x, ids, weights)
    for name in ("gate_up", "gate_up_scale", "down", "down_scale"):
        buffers[name] = far_apart(buffers[name].flatten(1), step)
    problem = ExpertsProblem.dense(3, 32, 64, 3, 2, "w4a16")
    stacks = {
        name: getattr(problem, name)._replace(values_step=step, scales_step=step)
        for name in ("gate_up", "down")
    }
    plan = GFX950.build(dataclasses.replace(problem, **stacks), Config(kernel), DEVICE)
    emulate(emulated, plan, **buffers)
    layer.check(buffers["out"], x, ids, weights)


def test_one_plan_serves_an_octave_and_sorts_in_several_passes(emulated):
    """Most slots are skipped, which keeps the GEMMs short."""
    layer = Layer.random(5, 32, 32)
    problem = ExpertsProblem.dense(300, 32, 32, 5, 9, "w4a16")
    plan = plan_call(problem, DEVICE, "experts_64x128_a16").plan
    assert plan.batch == range(257, 513)
    for m in (257, 400):
        x, (ids, weights) = layer.tokens(m), random_routing(m, 60, 9, seed=m)
        buffers = layer_buffers(layer, x, ids, weights)
        emulate(emulated, plan, m, **buffers)
        layer.check(buffers["out"], x, ids, weights)


def test_sorting_for_the_most_experts(emulated):
    layer, (ids, weights) = Layer.random(1024, 32, 32), random_routing(2, 1024, 16)
    ids[:, :2] = torch.tensor([1023, 0])
    x = layer.tokens(2)
    layer.check(layer.on("cpu", kernel="experts_16x64_a16")(x, ids, weights), x, ids, weights)


@each_precision
@pytest.mark.parametrize("tokens", [1, 40])
def test_the_layer_through_the_hip_driver(hip, precision, tokens):
    layer = Layer.random(3, 96, 64, bias=True, precision=precision)
    given = layer.tokens(tokens), *random_routing(tokens, 3, 2)
    layer.check(layer.module()(*given), *given)


@pytest.mark.parametrize(
    "kernel", ["experts_1x64", "experts_16x64", "experts_64x128", "experts_64x128_gfx942"]
)
def test_a_random_order_of_waves_changes_no_bit_of_a_layer(emulated, kernel):
    layer = Layer.random(3, 288, 64, precision="w4a4")
    call, given = layer.on("cpu", kernel=kernel), (layer.tokens(3), *random_routing(3, 3, 2))
    in_lockstep = call(*given)
    emulated.seed = 1
    assert torch.equal(call(*given), in_lockstep)


@pytest.mark.parametrize("kernel", ["experts_1x64_a8", "experts_16x64_a8"])
def test_a_captured_graph_is_right_for_any_routing(hip, kernel):
    """Launched by hand, so that the scratch memory outlives the capture as a graph's does."""
    layer, tokens = Layer.random(4, 64, 32, precision="w4a8"), 9
    x, (ids, weights) = layer.tokens(tokens), random_routing(tokens, 4, 2)
    buffers = layer_buffers(layer, x, ids, weights)
    plan = GFX950.build(ExpertsProblem.dense(tokens, 32, 64, 4, 2, "w4a8"), Config(kernel), DEVICE)
    driver, scratch = hip.driver(), poisoned(1, plan.scratch_bytes)
    driver.torch_device = driver.torch_device._replace(empty=lambda *_: scratch)
    with hip.capture() as graph:
        bind(plan, driver, list(buffers))(tokens, tuple(t.data_ptr() for t in buffers.values()))
    for routing in (ids.clone(), torch.full_like(ids, 3), torch.full_like(ids, -1), 3 - ids):
        ids.copy_(routing)
        for launch in graph:
            hip.execute(launch)
        layer.check(buffers["out"], x, ids, weights)


@each_precision
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sorting_changes_no_bit(emulated, precision, dtype):
    layer = Layer.random(3, 544, 64, bias=True, precision=precision, activation="situ")
    given = layer.tokens(3, dtype), *random_routing(3, 3, 2)
    suffix = {"w4a4": "", "w4a8": "_a8", "w4a16": "_a16"}[precision]
    unsorted, in_tiles = (
        layer.on("cpu", kernel=f"experts_{rows}x64{suffix}", rounding="up")(*given)
        for rows in (1, 16)
    )
    assert torch.equal(unsorted, in_tiles)


@pytest.mark.parametrize("bound", [0.01, 1e6])
def test_situ_keeps_its_precision_far_from_its_bounds(emulated, bound):
    situ = Activation("situ", beta=bound, linear_beta=bound)
    layer = Layer.random(2, 64, 32, activation=situ)
    given = layer.tokens(4), *random_routing(4, 2, 2)
    actual = layer.on("cpu")(*given).float()
    with f4gemm.use_backend("reference"):
        expected = layer.on("cpu")(*given).float()
    assert (actual - expected).norm() < 2e-3 * expected.norm()


@each_precision
@pytest.mark.parametrize(
    "sizes", [(2880, 2880, 128, 4), (256, 7168, 257, 9), (3072, 3584, 896, 16)]
)
def test_plans_for_real_models(precision, sizes):
    n, k, _, top_k = sizes
    for m in (1, 16, 128, 4096):
        plan = plan_call(ExpertsProblem.dense(m, *sizes, precision), DEVICE).plan
        assert len(plan.launches) == 3 if m == 1 else len(plan.launches) <= 4
        assert plan.scratch_bytes <= m * top_k * (2 * n + 2 * k + 32) + 2 * m * k + 4096
        assert max(max(each.grid(m)[1:]) for each in plan.launches) < 1 << 16
    assert STACK_SPECS[plan.config.kernel].gemm.tiled


def test_the_tallest_grouped_gemm_fits_a_grid():
    problem = dataclasses.replace(GroupedProblem.dense(1 << 24, 64, 64, 8), batch_invariant=True)
    _, down, deep = plan_call(problem, DEVICE).plan.launches[-1].grid(1 << 24)
    assert max(down, deep) < 1 << 16
    assert down * deep >= (1 << 24) // 16 + 8


@pytest.mark.parametrize(
    ("problem", "config", "message"),
    [
        (ExpertsProblem.dense(4, 64, 64, 8, 2), Config("experts_16x64", 2), "does not split K"),
        (ExpertsProblem.dense(4, 64, 64, 8, 2), Config("grouped_16x64"), "runs only grouped"),
        (ExpertsProblem.dense(200, 64, 64, 8, 2), Config("experts_1x64"), "up to 256"),
        (
            ExpertsProblem.dense(1 << 16, 64, 1 << 15, 8, 1, "w4a16"),
            Config("experts_16x64_a16"),
            "65536 rows of x, 65536 bytes apart, span 2 GiB",
        ),
        (GroupedProblem.dense(99, 50, 64, 8), Config("grouped_64x128"), "a multiple of 4"),
    ],
)
def test_an_unsupported_config_says_why(problem, config, message):
    assert message in GFX950.unsupported(problem, config, DEVICE)


def test_a_tuner_is_offered_every_tile():
    candidates = GFX950.candidates(ExpertsProblem.dense(8, 768, 2048, 128, 8), DEVICE)
    tiles = "1x64", "16x64", "64x128", "128x256"
    assert {*candidates} == {Config(f"experts_{tile}") for tile in tiles}
