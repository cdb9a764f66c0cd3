"""`warmup`'s check of the AMD kernels, with damaged objects behind the test HIP runtime."""

import dataclasses
import warnings

import pytest
import torch

import f4gemm
from f4gemm import F4gemmWarning, LaunchError, Linear
from f4gemm.gpus import GFX950, GPUS
from f4gemm.hsaco.manifest import built_objects
from f4gemm.launcher import first_use, quarantine
from f4gemm.launcher.probes import probe_for
from f4gemm.launcher.select import plan_call
from f4gemm.plan.config import Config
from f4gemm.plan.problems import Epilogue, GemmProblem, Operand
from f4gemm.quant.format import quantize
from support import damage
from support.aiter_files import need_aiter
from support.experts import Layer, random_routing
from support.serving import assert_rounded, expected, float_linear, randn

N, K = 96, 640
AMD = [gpu for gpu in GPUS.values() if gpu.emulated]


@pytest.fixture
def corrupt(monkeypatch):
    """Takes an object's `nth` instruction with this start out of it."""

    def corrupt(symbol, start="v_mfma", nth=-1):
        (image,) = (obj.image() for obj in built_objects().values() if obj.symbol == symbol)
        damaged = damage.without(image, damage.instructions(image, start)[nth])
        damage.run_instead(monkeypatch, image, damaged)

    return corrupt


def launched(hip, call):
    """The symbols, and the result."""
    hip.launches.clear()
    result = call()
    return [launch.symbol for launch in hip.launches], result


def warnings_of_warmup(*arguments, **options):
    with pytest.warns(F4gemmWarning) as caught:
        f4gemm.warmup(*arguments, **options)
    return [str(each.message) for each in caught]


def dense(m, precision="w4a4", n=N, k=K):
    """A layer, its call on `m` rows, and the result in float64."""
    floats, x = float_linear(n, k), randn(m, k)
    layer = Linear.from_float(floats, precision=precision)
    return layer, lambda: layer(x), expected(x, floats.weight, floats.bias, precision=precision)


def test_sound_kernels_run_once_and_in_silence(hip):
    layer, call, _ = dense(4)
    random_state = torch.get_rng_state()
    with warnings.catch_warnings(), torch.device("meta"):  # as a server builds its model
        warnings.simplefilter("error")
        checked, _ = launched(hip, lambda: f4gemm.warmup(layer, [1, 2, 4]))
        assert launched(hip, lambda: f4gemm.warmup(layer, [1, 2, 4]))[0] == []
    assert checked == launched(hip, call)[0]
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_wrong_kernel_is_named_and_replaced(hip, corrupt, precision):
    layer, call, exact = dense(4, precision)
    (symbol,), _ = launched(hip, call)
    corrupt(symbol)
    with pytest.raises(AssertionError):
        assert_rounded(call(), exact)

    (warning,) = warnings_of_warmup(layer, 4)
    assert warning.startswith(f"{symbol} failed its check on this gfx950 GPU (relative L2 error")
    loaded = len(hip.loads)
    symbols, result = launched(hip, call)
    assert symbols and symbol not in symbols and len(hip.loads) == loaded
    assert_rounded(result, exact)


@pytest.mark.parametrize("arch", ["gfx942"])
def test_the_check_on_another_gpu(emulated, corrupt, arch):
    layer, call, exact = dense(4)
    call()
    symbol = emulated.executed[-1].launch.kernel.symbol
    corrupt(symbol)
    (warning,) = warnings_of_warmup(layer, 4)
    assert warning.startswith(f"{symbol} failed its check on this {arch} GPU")
    assert_rounded(call(), exact)


@pytest.mark.parametrize("kernel", ["fused_16x32", "tiled_64x128_a8"])
def test_a_probe_misses_no_mfma(emulated, monkeypatch, kernel):
    """Those in the main loop, and those after it that run for only some K."""
    (precision,) = GFX950.resolve(kernel)[0].precisions_of(kernel)
    probe = probe_for(GemmProblem.dense("quant_gemm", 49, 128, 2880, precision), Config(kernel))
    image = built_objects()[kernel].image()
    mfmas = damage.instructions(image, "v_mfma")
    for mfma in mfmas[:: len(mfmas) // 4]:
        with monkeypatch.context() as patch, pytest.raises(LaunchError, match="values are wrong"):
            damage.run_instead(patch, image, damage.without(image, mfma))
            probe.check(emulated)


def test_a_longer_sum_is_checked_again(hip, corrupt):
    short, call, _ = dense(4, k=256)
    (symbol,), _ = launched(hip, call)
    corrupt(symbol)  # in a step that K = 256 never takes
    f4gemm.warmup(short, 4)
    assert not any(quarantine.blamed.values())
    assert symbol in warnings_of_warmup(dense(4)[0], 4)[0]


def test_the_kernel_at_fault_is_told_from_the_one_beside_it(hip, corrupt):
    layer, call, exact = dense(16, k=8192)
    (gemm, reduce), _ = launched(hip, call)
    corrupt(reduce, "v_add_f32")
    (warning,) = warnings_of_warmup(layer, 16)
    assert warning.startswith(f"{reduce} failed")
    symbols, result = launched(hip, call)
    assert symbols == [gemm]
    assert_rounded(result, exact)


def test_a_wrong_quantizer_is_avoided_by_table_rows_and_by_quantize(hip, corrupt):
    need_aiter()
    shape = 64, 192, 1024
    assert f4gemm.explain(*shape)["origin"] == "table"
    corrupt("f4gemm_quantize_bf16", "v_cvt_scalef32")
    (warning,) = warnings_of_warmup(Linear(1024, 192, bias=False), 64)
    assert warning.startswith("f4gemm_quantize_bf16 failed")
    assert f4gemm.explain(*shape)["kernel"].startswith("fused")
    x = randn(64, K)
    assert all(map(torch.equal, f4gemm.quantize(x), quantize(x)))


def test_with_no_kernel_left_the_reference_runs(hip):
    layer, call, exact = dense(4, "w4a16")
    hip.on_load = lambda path, device: 200  # hipErrorInvalidImage
    given = warnings_of_warmup(layer, 4)
    assert "reference backend" in given[0]
    assert all("hipModuleLoad failed" in warning for warning in given[1:]) and given[1:]
    symbols, result = launched(hip, call)
    assert not symbols
    assert_rounded(result, exact)


@pytest.mark.parametrize(
    ("place", "start", "nth"), [(0, "v_mfma", 8), (1, "v_mfma", 8), (2, "buffer_store_short", -1)]
)
def test_each_launch_of_an_expert_layer_is_checked(hip, corrupt, place, start, nth):
    """Every kernel for experts ends with the same launch, so none is left without that."""
    layer = Layer.random(4, 160, 160, bias=True, precision="w4a8", expert_map=torch.arange(4))
    module, given = layer.module(), (layer.tokens(2), *random_routing(2, 4, 2))
    symbols, _ = launched(hip, lambda: module(*given))
    corrupt(symbols[place], start, nth)
    with pytest.raises(AssertionError):
        layer.check(module(*given), *given)
    named = [each.partition(" failed its")[0] for each in warnings_of_warmup(module, 2, top_k=2)]
    assert symbols[place] in named[-1] and len(named) == (2 if place == 2 else 1)
    now, result = launched(hip, lambda: module(*given))
    assert symbols[place] not in now and bool(now) == (place < 2)
    layer.check(result, *given)


@pytest.mark.parametrize(
    ("failed", "passed", "blamed"),
    [
        ("ar", "", "ar"),
        ("ar", "br", "a"),
        ("qa qb qc", "", "q"),
        ("ar br a b", "", "a b"),
        ("ar", "a br", "ar"),
    ],
)
def test_blame(failed, passed, blamed):
    """A letter is a kernel, and a word a Plan."""
    faults = dict.fromkeys(map(frozenset, failed.split()), "wrong")
    faults |= dict.fromkeys(map(frozenset, passed.split()))
    assert first_use._blame(faults).keys() == set(map(frozenset, blamed.split()))


@pytest.mark.filterwarnings("ignore:aiter's objects round")
@pytest.mark.parametrize("gpu", AMD, ids=lambda gpu: gpu.arch)
@pytest.mark.parametrize(("n", "k"), [(2880, 2880), (7168, 18432), (50257, 768)])
def test_a_probe_launches_all_that_its_problem_does(gpu, precision, n, k):
    for dtype, bias in (("bf16", False), ("fp16", True), ("fp32", False)):
        problem = dataclasses.replace(
            GemmProblem.dense("quant_gemm", 1, n, k, precision),
            a=Operand.dense(dtype, 1, k),
            out=Operand.dense(dtype, 1, n),
            epilogue=Epilogue(1.0, 1.0, Operand(dtype, 1, n, 0)) if bias else Epilogue(),
        )
        for m in (1, 100, 8192):
            ranged, _, _, plan = plan_call(problem.for_batch(range(m, m + 1)), gpu.device)
            small = probe_for(ranged, plan.config).plan(gpu.device)
            assert quarantine.symbols(plan) <= quarantine.symbols(small)
