"""Our kernels in a random order of waves and workgroups, and with a barrier taken out.

Every launch in every test runs under the race detector. These show that it has something to find.
"""

import pytest
import torch

from f4gemm.emulator import EmulationError
from f4gemm.launcher.probes import probe_for
from f4gemm.plan.config import Config
from f4gemm.plan.experts import ExpertsProblem
from f4gemm.plan.problems import GemmProblem
from support import damage

from .plans import precision_of

RACE = r"a race on offset \d+ of LDS"


def probe(kernel, splits=1):
    """Several workgroups, each with a trip of the main loop and both steps after it."""
    if kernel.startswith("experts"):
        return probe_for(ExpertsProblem.dense(4, 32, 64, 2, 2), Config(kernel))
    precision = precision_of(kernel)
    k = 512 if kernel.startswith("tiled") else 2048
    problem = GemmProblem.dense("quant_gemm", 17, 144, k, precision)
    return probe_for(problem, Config(kernel, splits))


def image_of(probe, driver):
    launches = probe.plan(driver.device).launches
    return next(each.kernel.image() for each in launches if each.kernel.name == probe.config.kernel)


@pytest.mark.parametrize(
    "config",
    [
        ("fused_16x64", 2),
        ("packed_64x64_a8",),
        ("experts_16x64",),
        ("tiled_64x128_a16",),
        ("tiled_64x128_gfx942",),
    ],
    ids=str,
)
def test_a_random_order_gives_the_same_bits(emulated, config):
    case = probe(*config)
    in_lockstep = case.run(emulated)
    emulated.seed = 0
    assert torch.equal(case.run(emulated), in_lockstep)


@pytest.mark.parametrize(
    "kernel", ["fused_16x32", "tiled_64x128_a8", "experts_16x64", "fused_16x32_gfx942"]
)
def test_removing_any_barrier_is_caught(emulated, monkeypatch, kernel):
    case = probe(kernel)
    image = image_of(case, emulated)
    barriers = damage.instructions(image, "s_barrier")
    assert barriers
    for barrier in barriers:
        with monkeypatch.context() as patch, pytest.raises(EmulationError, match=RACE):
            damage.run_instead(patch, image, damage.without(image, barrier))
            case.run(emulated)


def test_removing_the_wait_before_a_barrier_is_caught(emulated, monkeypatch):
    case = probe("fused_16x32")
    image = image_of(case, emulated)
    (barrier,) = damage.instructions(image, "s_barrier")
    waits = damage.instructions(image, "s_waitcnt lgkmcnt(0)")
    wait = max(each for each in waits if each.address < barrier.address)
    damage.run_instead(monkeypatch, image, damage.without(image, wait))
    with pytest.raises(EmulationError, match=f"{RACE}.*ds_write"):
        case.run(emulated)
