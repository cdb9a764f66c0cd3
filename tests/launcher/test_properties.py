"""Any shape, stride, type, precision, kernel and split: the result is right or the error is ours.

The planted faults at the end show that the same check can fail.
"""

import warnings
from dataclasses import replace

import pytest
import torch

import f4gemm
from f4gemm.gpus import HOPPER
from f4gemm.gpus.cdna.source.geometry import GEMM_KERNELS
from f4gemm.hsaco import catalog
from f4gemm.launcher import calls
from f4gemm.launcher.options import Options
from f4gemm.plan.gpu import Gpu
from f4gemm.plan.problems import GemmProblem
from support.operands import Case, Guards

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")

floats = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
mostly = st.sampled_from([True, True, True, False])
placements = st.sampled_from(
    [{}, {}, {}, {"gap": 16}, {"gap": 1}, {"offset": 16}, {"offset": 1}, {"transposed": True}]
)


def sizes(largest, tile):
    return st.integers(1, largest) | st.integers(1, largest // tile).map(lambda n: n * tile)


def kernels(arch, precision):
    if arch == "sm90":
        problems = [GemmProblem.dense("quant_gemm", m, 256, 512, precision) for m in (1, 40, 200)]
        configs = [c for p in problems for c in HOPPER.candidates(p, HOPPER.device)]
        return st.sampled_from(sorted({config.kernel for config in configs})[::7])
    families = {kernel.family: name for name, kernel in reversed(catalog.installed().items())}
    theirs = list(families.values()) if precision == "w4a4" else []
    specs = [spec for spec, *_ in GEMM_KERNELS.values() if spec.chip.arch == (arch or "gfx950")]
    ours = [spec.kernel for spec in specs if spec.precision == precision]
    return st.sampled_from(theirs + ours)


@pytest.mark.parametrize(("precision", "examples"), [("w4a4", 100), ("w4a8", 40), ("w4a16", 40)])
def test_right_or_refused(backend, precision, examples):
    # On Hopper most examples compile a kernel, so shrinking a failure would take minutes.
    sparing = {"max_examples": 30, "phases": [hypothesis.Phase.generate]}

    @hypothesis.settings(**(sparing if backend.name == "cuda" else {"max_examples": examples}))
    @hypothesis.given(st.data())
    def holds(data):
        check_a_random_call(backend, precision, data.draw)

    holds()


def check_a_random_call(backend, precision, draw):
    m, n, k = draw(sizes(70, 16)), draw(sizes(300, 32)), 32 * draw(sizes(40, 8))
    rounding = draw(st.sampled_from(["even", "up", "floor"])) if precision == "w4a4" else "even"
    case = Case(m, n, k, backend.device, dtype=draw(floats), rounding=rounding, precision=precision)
    kernel = draw(st.none() | kernels(backend.arch, precision)) if backend.arch else None
    theirs = catalog.known().get(kernel)
    splittable = backend.arch and (theirs is None or theirs.family.splits_k)
    options = Options(
        rounding=rounding,
        kernel=kernel,
        splits=draw(st.sampled_from([None, None, 1, 2, 3, 8])) if splittable else None,
        b_shuffled=theirs.family.b_shuffled if theirs else draw(mostly),
        scales_shuffled=draw(mostly),
        alpha=draw(st.sampled_from([1.0, 1.0, -0.75])),
        beta=0.5,
        precision=precision,
    )
    guards = Guards()

    def place(tensor, **role):
        return guards.place(tensor, **draw(placements), **role)

    a_scale = case.a_scale if options.scales_shuffled else case.plain_a_scale
    float_a = precision != "w4a4" or draw(st.booleans())
    a, a_scale = (place(case.a), None) if float_a else (place(case.packed), place(a_scale))
    b = place(case.b if options.b_shuffled else case.plain_b)
    b_scale = place(case.b_scale if options.scales_shuffled else case.plain_b_scale)
    bias_rows = draw(st.sampled_from([0, 0, 1, m]))
    bias = place(case.bias.to(draw(floats)).expand(bias_rows, n)) if bias_rows else None
    out = place(case.out(draw(floats)), output=True)

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "aiter's objects round to bfloat16")
            calls.gemm(a, a_scale, b, b_scale, bias, out, options)
    except f4gemm.ArgumentError as error:
        hypothesis.event("refused")
        assert kernel or options.splits, "with nothing forced, every call has to run"
        assert "cannot run" in str(error) or "can split" in str(error)
        assert out.isnan().all()
    else:
        roundings = 1 + min(options.splits or 1, -(-k // 256)) if theirs else 1
        case.check(out, alpha=options.alpha, beta=0.5, bias=bias, roundings=roundings)
    guards.check()


def shifted(name, amount):
    return lambda launch: replace(launch, args={**launch.args, name: launch.args[name] + amount})


def regridded(x, y):
    def fault(launch):
        return replace(launch, grid=lambda m: (launch.grid(m)[0] + x, launch.grid(m)[1] + y, 1))

    return fault


@pytest.mark.skipif(not catalog.installed(), reason="amd-aiter is not installed")
@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        pytest.param("32x128", shifted("stride_A0", -32), id="short stride of A"),
        pytest.param("32x128", shifted("stride_C0", 8), id="long stride of out"),
        pytest.param("32x128", shifted("stride_ScaleB0", -8), id="short stride of scales"),
        pytest.param("32x128", regridded(-1, 0), id="small grid"),
        pytest.param("32x128", regridded(0, 1), id="large grid"),
        pytest.param("fused_16x32", shifted("a_stride", -16), id="our stride"),
        pytest.param("fused_16x32", regridded(0, -1), id="our grid"),
    ],
)
def test_a_planted_fault_in_the_plan_is_caught(emulated, monkeypatch, kernel, fault):
    case, build = Case(40, 256, 512), Gpu.build

    def faulty(*arguments):
        plan = build(*arguments)
        return replace(plan, launches=(*plan.launches[:-1], fault(plan.launches[-1])))

    monkeypatch.setattr(Gpu, "build", faulty)
    with pytest.raises((AssertionError, f4gemm.LaunchError), match=r"are wrong|buffer"):
        case.check(f4gemm.quant_gemm(*case.floats, kernel=kernel))


def test_two_swapped_scale_bytes_are_caught(backend):
    case = Case(4, 64, 512, backend.device)
    scales = case.b_scale.view(-1)
    first = int((scales[1:] != scales[:-1]).nonzero()[0])
    scales[first : first + 2] = scales[first : first + 2].flip(0)
    with pytest.raises(AssertionError, match="are wrong"):
        case.check(f4gemm.quant_gemm(*case.floats))


def test_a_write_into_the_guard_bytes_is_caught():
    guards = Guards()
    out = guards.place(torch.zeros(2, 4), gap=1, output=True)
    out.fill_(1)
    guards.check()
    out.as_strided((5,), (1,)).fill_(1)
    with pytest.raises(AssertionError, match="outside the output"):
        guards.check()
