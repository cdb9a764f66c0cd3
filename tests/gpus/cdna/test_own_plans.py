"""What our kernels' Plans look like: launches, workgroups, scratch, names and refusals."""

import itertools
import math
import re
from pathlib import Path

import pytest

import f4gemm
from f4gemm.gpus import GFX950, find_kernel
from f4gemm.gpus.cdna.source.geometry import GEMM_KERNELS, GEMM_SPECS
from f4gemm.hsaco.manifest import built_objects
from f4gemm.launcher.select import select
from f4gemm.plan.config import Config
from f4gemm.plan.problems import MAX_K, MAX_M, MAX_N
from f4gemm.quant.constants import PRECISIONS
from support.problems import gemm_problem as problem

from .plans import DTYPES, OWN, own_ranking

DEVICE = GFX950.device
MANUAL = Path(__file__).parents[3] / "docs" / "gfx950-kernels.md"


def best_plan(problem):
    return GFX950.build(problem, own_ranking(problem)[0], DEVICE)


@pytest.mark.parametrize("shape", [(4, 2880, 512), (32, 4096, 512), (32, 2880, 512)], ids=str)
def test_short_k_takes_one_launch_and_no_scratch(shape):
    (launch,) = f4gemm.explain(*shape)["launches"]
    assert launch["symbol"].startswith("f4gemm_fused")
    assert best_plan(problem(*shape)).scratch_bytes == 0


def test_long_k_takes_two_launches_and_fills_the_gpu():
    gemm, reduce = f4gemm.explain(16, 2112, 7168)["launches"]
    assert 119 <= math.prod(gemm["grid"]) <= DEVICE.compute_units
    assert reduce["symbol"] == "f4gemm_reduce"


@pytest.mark.parametrize("m", [1, 32, 100, 4096])
@pytest.mark.parametrize("a_dtype", ["bf16", "fp4"])
def test_unshuffled_weights_are_read_in_place(a_dtype, m):
    plain = problem(m, 2880, 2880, a_dtype, b_shuffled=False, scales_shuffled=False)
    plan = GFX950.build(plain, select(plain, DEVICE).config, DEVICE)
    assert not {"copy", "pad_scales"} & {launch.kernel.name for launch in plan.launches}
    assert plan.config.kernel in GEMM_KERNELS


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(MAX_M, 32, 32), (MAX_M, 48, 5120), (1, MAX_N, MAX_K), (1, 1, MAX_K), (16384, 2112, 7168)],
    ids=str,
)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_grids_and_scratch_stay_within_their_limits(precision, shape, invariant):
    m, n, k = shape
    plan = best_plan(problem(*shape, batch_invariant=invariant, precision=precision))
    assert plan.scratch_bytes <= 2 * m * (k + n) + (256 << 20)
    for launch in plan.launches:
        assert launch.grid(m)[0] * launch.block[0] < 1 << 32
        assert max(launch.grid(m)[1:]) < 1 << 16


@pytest.mark.parametrize("shape", [(1, 4096, 4096), (16, 2112, 7168), (200, 96, 640)], ids=str)
@pytest.mark.parametrize(
    ("precision", "a_dtype"), [("w4a4", "fp4"), *itertools.product(PRECISIONS, DTYPES)]
)
def test_every_candidate_runs_as_named(shape, precision, a_dtype):
    each = problem(*shape, a_dtype, precision=precision)
    candidates = OWN.candidates(each, DEVICE)
    assert len(set(candidates)) == len(candidates) > 1
    for config in candidates:
        assert GFX950.unsupported(each, config, DEVICE) is None
        assert GFX950.build(each, config, DEVICE).config == config


@pytest.mark.parametrize("precision", ["w4a8", "w4a16"])
@pytest.mark.parametrize("a_dtype", ["bf16", "fp16"])
def test_decode_is_fused_and_prefill_is_tiled_with_no_copy_of_the_weights(a_dtype, precision):
    for m, kind in ((1, "fused"), (16, "fused"), (1024, "tiled"), (8192, "tiled")):
        each = problem(m, 8192, 4096, a_dtype, precision=precision, aiter_only=True)
        plan = GFX950.build(each, select(each, DEVICE).config, DEVICE)
        assert plan.config.kernel.startswith(kind)
        assert set(plan.scratch) <= {"partial_sums", "packed_a", "packed_a_scale"}


def test_w4a4_is_tiled_only_by_name_or_by_tuning():
    each = problem(4096, 4096, 4096)
    assert {config.kernel for config in own_ranking(each)} == {"packed_64x64"}
    assert Config("tiled_128x256") in OWN.candidates(each, DEVICE)


def test_surplus_splits_are_left_out():
    plan = GFX950.build(problem(1, 256, 512), Config("fused_16x32", 8), DEVICE)
    assert plan.config.splits == len(plan.launches) == 1


@pytest.mark.parametrize(
    ("kernel", "changes", "message"),
    [
        ("fused_16x32", {"a_dtype": "fp32"}, "this A is fp32"),
        ("fused_16x32", {"a_dtype": "fp4"}, "this A is fp4"),
        ("fused_32x64", {"a_stride": 1 << 27}, "32 rows of A, 134217728 bytes apart"),
        ("packed_16x64", {"b_stride": 1 << 26}, "64 rows of B, 67108864 bytes apart"),
        ("packed_16x32", {"b_scale_stride": 1 << 27}, "32 rows of B's scales"),
        ("packed_16x32", {"batch_invariant": True}, "splits this K 7 ways, not 1"),
        ("fused_16x32", {"precision": "w4a8"}, "runs only w4a4, not w4a8"),
        ("fused_16x32_a16", {}, "runs only w4a16, not w4a4"),
        ("tiled_64x256_a16", {"precision": "w4a16", "a_dtype": "fp16"}, "this A is fp16"),
        ("tiled_64x128", {"batch_invariant": True}, "adds in another order"),
    ],
)
def test_an_unsupported_config_says_why(kernel, changes, message):
    assert message in GFX950.unsupported(problem(16, 2112, 7168, **changes), Config(kernel), DEVICE)


def test_a_kernel_is_found_by_its_name_symbol_and_file():
    for name, spec in GEMM_SPECS.items():
        obj = built_objects()[name]
        assert {find_kernel(it)[2] for it in (obj.name, obj.symbol, obj.file_name)} == {spec.kernel}
    assert OWN.resolve("32x128") is OWN.resolve("reduce") is None


@pytest.mark.skipif(not MANUAL.exists(), reason="the manual is not beside the tests")
def test_the_manual_gives_todays_counts():
    text = MANUAL.read_text()
    rows = re.findall(
        r"^\| (\d+), (\d+), (\d+) \| `(\w+)` \| (\d+) \| (\d+) \| (\d+) \|", text, re.M
    )
    assert rows
    for m, n, k, name, *counts in rows:
        plan = best_plan(problem(int(m), int(n), int(k)))
        found = plan.config.splits, len(plan.launches), math.prod(plan.launches[0].grid(int(m)))
        assert (plan.config.kernel, *found) == (name, *map(int, counts))
