"""Hopper plans, which need no GPU."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import f4gemm
from f4gemm.gpus import HOPPER
from f4gemm.gpus.hopper.family import FAMILIES
from f4gemm.gpus.hopper.tiles import MAX_SHARED_BYTES
from f4gemm.launcher import validate
from f4gemm.launcher.experts.validate import experts_problem
from f4gemm.launcher.select import select
from f4gemm.plan.experts import ExpertsProblem
from f4gemm.plan.problems import MAX_K, MAX_M, MAX_N, GemmProblem
from f4gemm.quant.constants import PRECISIONS

H100 = HOPPER.device


def sizes(limit):
    """Spread evenly over the binades."""
    return st.integers(0, limit.bit_length() - 1).flatmap(
        lambda e: st.integers(2**e // 2 + 1, 2**e)
    )


def plan_for(problem):
    return HOPPER.build(problem, select(problem, H100).config, H100)


@given(sizes(MAX_M), sizes(MAX_N), sizes(MAX_K // 32), st.booleans(), st.sampled_from(PRECISIONS))
def test_any_shape_gets_a_plan_within_cudas_limits(m, n, blocks, invariant, precision):
    k = 32 * blocks
    problem = replace(
        GemmProblem.dense("quant_gemm", m, n, k, precision), batch_invariant=invariant
    )
    assume(m * n < 1 << 39)  # a terabyte of output
    plan = plan_for(problem)
    assert plan.scratch_bytes <= 2 * (m * k + m * n) + (256 << 20)
    for launch in plan.launches:
        assert 0 < launch.grid(m)[0] < 2**31 and 0 < launch.grid(m)[1] < 2**16
        assert launch.grid(m)[0] % launch.cluster == 0 and launch.cluster <= 8
        assert launch.block[0] <= 1024 and launch.lds_bytes <= MAX_SHARED_BYTES


@pytest.mark.parametrize("precision", PRECISIONS)
def test_no_shape_brings_a_kernel_of_its_own(precision):
    kernels = {
        launch.kernel
        for n, k in [(4096, 4096), (2880, 2880), (57344, 8192)]
        for m in [*range(1, 300), *range(300, 20000, 487)]
        for launch in plan_for(GemmProblem.dense("quant_gemm", m, n, k, precision)).launches
    }
    tiles = sum(len(family.tiles) for family in FAMILIES if precision in family.precisions)
    assert len(kernels) <= tiles + 3  # and those that stage A


@pytest.mark.parametrize("m", [1, 16, 100, 5000])
@pytest.mark.parametrize(
    ("precision", "kind"), [("w4a4", "wgmma"), ("w4a8", "wgmma"), ("w4a16", "direct")]
)
def test_batch_invariant_plans_never_cut_k(m, precision, kind):
    problem = replace(
        GemmProblem.dense("quant_gemm", m, 2112, 7168, precision), batch_invariant=True
    )
    for config, _ in HOPPER.rank(problem, H100):
        assert config.kernel.startswith(kind) and "_k1_" in config.kernel and config.splits == 1


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        ("32x128", "no Hopper kernel"),
        ("fused_24x64_k4_d2", "8, 16 or 32 tokens"),
        ("fused_8x0_k4_d2", "up to 512"),
        ("fused_16x32_k4_d1", "multiple of 16 times its tokens"),
        ("wgmma_256x256_k1_d3", "registers"),
        ("wgmma_8x192_k2_d4", "at most 256"),
        ("wgmma_32x128_k2_d5", "multiple of its slices"),
        ("wgmma_32x128_k0_d4", "64 to 256 rows"),
        ("wgmma_128x256_k1_d4", "shared memory"),
        ("wide_256x128_k1_d4", "shared memory"),
        ("direct_256x256_k1_d2", "registers"),
    ],
)
def test_a_kernel_that_cannot_be_built_is_refused_with_the_cause(kernel, cause):
    with pytest.raises(f4gemm.Error, match=cause):
        HOPPER.resolve(kernel)


@pytest.mark.parametrize(
    ("kernel", "splits", "cause"),
    [("fused_16x64_k8_d2", 1, "shared memory"), ("wgmma_16x128_k2_d8", 9, "at most 8")],
)
def test_a_forced_kernel_that_does_not_fit_is_refused(kernel, splits, cause):
    with pytest.raises(f4gemm.Error, match=cause):
        select(GemmProblem.dense("quant_gemm", 16, 4096, 28672), H100, kernel, splits)


@pytest.mark.parametrize(("kernel", "m"), [("wgmma_8x64_k1_d2", MAX_M), ("fused_8x32_k4_d1", 1)])
def test_tiles_too_many_to_count_are_refused(kernel, m):
    with pytest.raises(f4gemm.Error, match="too small for a grid"):
        select(GemmProblem.dense("quant_gemm", m, MAX_N, 256), H100, kernel, 1)


@pytest.mark.parametrize(
    ("change", "uneven"),
    [
        (lambda scales: scales[:, :4].sub_(30), False),  # dead channels
        (lambda scales: scales[:, ::3].zero_(), False),  # blocks of zeros
        (lambda scales: scales[7, ::8].sub_(30), True),
        (lambda scales: scales[7, 3].fill_(255), True),
    ],
)
@pytest.mark.parametrize("precision", ["w4a4", "w4a8"])
def test_uneven_scales_keep_a_weight_off_the_fp8_tensor_cores(change, uneven, precision):
    codes, scales = torch.ones(64, 2048, dtype=torch.uint8), torch.full((64, 128), 125).byte()
    layer = f4gemm.Linear.from_packed(codes, scales, precision=precision)
    change(scales)
    layer.load_state_dict({"weight": codes, "weight_scale": scales})
    down = torch.ones(1, 4096, 16).byte(), torch.ones(1, 4096, 1).byte()
    experts = f4gemm.Experts.from_packed(codes[None], scales[None], *down, precision=precision)

    x, ids = torch.empty(4096, 4096, dtype=torch.bfloat16), torch.zeros(4096, 1).int()
    tensors = validate.Tensors(x, None, layer.shuffled_weight, layer.shuffled_scale, None, None)
    dense = validate.gemm_problem(tensors, layer._options[x.dtype])
    stacked = experts_problem(experts._tensors(x, ids, ids.float()), experts._options)
    for problem, fp8 in (dense, "wgmma"), (stacked, "sorted8"):
        kinds = {config.kernel.split("_")[0] for config, _ in HOPPER.rank(problem, H100)}
        assert kinds and (fp8 in kinds) != uneven


@pytest.mark.parametrize("projection", ["gate_up", "down"])
@pytest.mark.parametrize("expert", range(3))
def test_any_experts_gate_up_makes_the_layer_uneven(projection, expert):
    scales = {"gate_up": torch.full((3, 512, 8), 125), "down": torch.full((3, 256, 8), 125)}
    scales[projection][expert, 7, 0] -= 30
    stacks = [(torch.ones(*each.shape[:2], 128).byte(), each.byte()) for each in scales.values()]
    layer = f4gemm.Experts.from_packed(*stacks[0], *stacks[1])
    assert layer._options.uneven == (projection == "gate_up")


@given(sizes(1 << 16), sizes(256), sizes(512), sizes(1024), sizes(16), st.sampled_from(PRECISIONS))
@settings(max_examples=40)
def test_any_layer_of_experts_takes_four_launches_at_most(m, n, k, experts, top_k, precision):
    problem = ExpertsProblem.dense(m, 32 * n, 32 * k, experts, top_k, precision).first_chunk()
    plan, slots = plan_for(problem), problem.m * top_k
    assert len(plan.launches) <= 4
    assert plan.scratch_bytes <= 4 * slots * (32 * n + 32 * k + 256) + 4096
    for launch in plan.launches:
        assert 0 < launch.grid(problem.m)[0] < 2**31 and launch.grid(problem.m)[1] < 2**16
        assert launch.block[0] <= 1024 and launch.lds_bytes <= MAX_SHARED_BYTES


def test_one_token_takes_two_launches():
    assert len(plan_for(ExpertsProblem.dense(1, 2880, 2880, 128, 4, "w4a16")).launches) == 2


def test_batch_invariant_experts_on_fp16_keep_to_one_length_of_step():
    """Weights that fp16 cannot hold are added at the end of their step."""
    steps = set()
    for m in (1, 64, 4096):
        problem = ExpertsProblem.dense(m, 768, 2048, 128, 8, "w4a16")
        halves = {name: getattr(problem, name)._replace(format="fp16") for name in ("x", "out")}
        for launch in plan_for(replace(problem, batch_invariant=True, **halves)).launches[1:3]:
            steps.add(dict(launch.kernel.constants)["STEP_BLOCKS"])
    assert len(steps) == 1
