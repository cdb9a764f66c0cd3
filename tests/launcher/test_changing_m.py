"""One bound call serves a range of M: it must be right, and refuse rightly, for each of them."""

import dataclasses

import pytest
import torch

import f4gemm
from f4gemm.launcher import calls
from f4gemm.launcher.backends import current_scope
from f4gemm.plan.batches import batch_range
from support.operands import Case, Guards

N, K = 64, 288
SIZES = [(68, 65, 72, 66), (290, 320, 289)]  # each within one range


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("op", ["quant_gemm", "gemm"])
def test_each_m_of_a_range_is_right_and_writes_only_its_rows(backend, op, sizes):
    assert len({batch_range(m) for m in sizes}) == 1
    for m in sizes:
        case, guards = Case(m, N, K, backend.device, seed=m), Guards()
        out = guards.place(case.out(), gap=8, output=True)
        if op == "gemm":
            f4gemm.gemm_a4w4_asm(*case.quantized, out)
            case.check(out)
        else:
            bias = case.bias * torch.arange(m, device=backend.device)[:, None].remainder(3)
            f4gemm.quant_gemm(guards.place(case.a, gap=8), case.b, case.b_scale, bias, out=out)
            case.check(out, beta=1.0, bias=bias, roundings=2)
        guards.check()
    assert len(current_scope().calls) <= 2  # the scales' height may start a second


@pytest.mark.parametrize("kernel", ["32x128", "packed_64x64"])
def test_ranges_with_the_same_kernels_share_a_bound_call(emulated, monkeypatch, kernel):
    bound, bind = [], calls.bind
    monkeypatch.setattr(calls, "bind", lambda plan, *rest: bound.append(plan) or bind(plan, *rest))
    for m in (300, 260, 500):
        case = Case(m, 128, 512, seed=m)
        case.check(f4gemm.quant_gemm(*case.floats, kernel=kernel))
    assert [plan.batch for plan in bound] == [range(257, 513)]


def test_leading_dimensions_may_change_too(backend):
    for shape in ((2, 34), (5, 13), (9, 8)):
        case = Case(shape[0] * shape[1], N, K, backend.device)
        result = f4gemm.quant_gemm(case.a.view(*shape, K), case.b, case.b_scale)
        assert result.shape == (*shape, N)
        case.check(result)
    assert len(current_scope().calls) == 1


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_quantizer(backend, shuffle):
    for m in SIZES[1]:
        case = Case(m, 16, K, backend.device, seed=m)
        packed, scales = f4gemm.quantize(case.a, shuffle=shuffle)
        assert torch.equal(packed, case.packed)
        assert torch.equal(
            scales, f4gemm.shuffle_scales(case.plain_a_scale) if shuffle else case.plain_a_scale
        )
    assert len(current_scope().calls) == 1


def test_rows_that_suit_another_m_of_the_range_are_refused(backend):
    case, other = (Case(m, N, K, backend.device) for m in (68, 66))
    bias = torch.zeros_like(case.out())
    f4gemm.quant_gemm(*case.floats, bias, out=case.out())
    with pytest.raises(f4gemm.ArgumentError, match="out has shape"):
        f4gemm.quant_gemm(*case.floats, bias, out=other.out())
    with pytest.raises(f4gemm.ArgumentError, match="bias has shape"):
        f4gemm.quant_gemm(*other.floats, bias, out=other.out())


def test_scales_that_are_too_short_for_this_m_are_refused(backend):
    short, long = (Case(m, N, K, backend.device) for m in (520, 570))
    scales = short.a_scale[:544]
    f4gemm.gemm_a4w4(short.packed, short.b, scales, short.b_scale)
    with pytest.raises(f4gemm.ArgumentError, match="A_scale has shape"):
        f4gemm.gemm_a4w4(long.packed, long.b, scales, long.b_scale)


def test_the_miss_log_gets_each_m(emulated, tmp_path, monkeypatch):
    monkeypatch.setenv("F4GEMM_MISS_LOG", str(log := tmp_path / "misses.csv"))
    for m in (68, 65, 68):
        f4gemm.quant_gemm(*Case(m, 32, 32).floats)
    assert [line.split(",")[1] for line in log.read_text().splitlines()] == ["M", "68", "65"]


def test_the_emulator_sees_a_kernel_run_from_one_scratch_region_into_the_next(
    emulated, monkeypatch
):
    plan_call = calls.plan_call

    def with_a_short_first_region(*arguments):
        planned = plan_call(*arguments)
        (name, region), *others = planned.plan.scratch.items()
        assert others
        scratch = {name: region._replace(size=region.size // 2), **dict(others)}
        return planned._replace(plan=dataclasses.replace(planned.plan, scratch=scratch))

    monkeypatch.setattr(calls, "plan_call", with_a_short_first_region)
    with pytest.raises(f4gemm.LaunchError, match=r"outside every buffer.*staged_a"):
        f4gemm.quant_gemm(*Case(256, N, 256).floats)
