"""Which backend runs a call, and the cache of bound calls."""

import contextvars
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import f4gemm
from f4gemm.launcher import backends, cache, calls
from f4gemm.launcher.drivers.emulator import EmulatorDriver
from support import hip_runtime
from support.operands import Case

CPU = torch.device("cpu")


def test_cpu_tensors_take_the_reference_unless_the_emulator_is_asked_for(monkeypatch):
    assert backends.driver_for(CPU) is None
    with f4gemm.use_backend("emulator"):
        assert isinstance(backends.driver_for(CPU), EmulatorDriver)
        with f4gemm.use_backend("auto"):
            assert backends.driver_for(CPU) is None
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(contextvars.Context().run, backends.driver_for, CPU).result() is None
    monkeypatch.setenv("F4GEMM_BACKEND", " Emulator")
    assert isinstance(backends.driver_for(CPU), EmulatorDriver)
    with f4gemm.use_backend("reference"):
        assert backends.driver_for(CPU) is None


def test_a_call_bound_to_one_backend_is_not_reused_on_another(emulated):
    case = Case(1, 32, 32)
    with f4gemm.use_backend("reference"):
        f4gemm.quant_gemm(*case.floats)
    assert not emulated.executed
    f4gemm.quant_gemm(*case.floats)
    assert emulated.executed


@pytest.mark.parametrize("variable", ["BACKEND", "KERNELS", "BATCH_INVARIANT"])
def test_a_misspelt_setting_is_refused(monkeypatch, variable):
    monkeypatch.setenv(f"F4GEMM_{variable}", "rocm")
    with pytest.raises(
        f4gemm.ArgumentError, match=f"F4GEMM_{variable} is 'rocm'; set it to one of"
    ):
        f4gemm.quant_gemm(*Case(1, 32, 32).floats)


def test_a_backend_must_exist_and_suit_the_device():
    with pytest.raises(f4gemm.ArgumentError, match="backend is 'rocm'; pass one of auto, hip"):
        f4gemm.use_backend("rocm")
    with f4gemm.use_backend("cuda"), pytest.raises(f4gemm.ArgumentError, match="a Hopper GPU"):
        backends.driver_for(CPU)
    with f4gemm.use_backend("emulator"), pytest.raises(f4gemm.ArgumentError, match="runs on cpu"):
        backends.driver_for(torch.device("cuda:0"))


@pytest.mark.parametrize(
    ("rocm", "properties", "expected"),
    [
        ("7.0", {"gcnArchName": "gfx950:sramecc+:xnack-", "major": 9, "minor": 5}, "hip"),
        ("7.0", {"gcnArchName": "gfx942:sramecc+:xnack-", "major": 9, "minor": 4}, "hip"),
        ("7.0", {"gcnArchName": "gfx90a:sramecc+:xnack-", "major": 9, "minor": 0}, "reference"),
        (None, {"major": 9, "minor": 0}, "cuda"),
        (None, {"major": 10, "minor": 0}, "reference"),
    ],
)
def test_the_gpu_decides(monkeypatch, rocm, properties, expected):
    monkeypatch.setattr(torch.version, "hip", rocm)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**properties)
    )
    assert backends.native_backend.__wrapped__(torch.device("cuda:0")) == expected


def test_another_accelerator_takes_the_reference_with_one_warning():
    with pytest.warns(f4gemm.F4gemmWarning, match="xpu:0 is none of them") as caught:
        for _ in range(2):
            assert backends.driver_for(torch.device("xpu:0")) is None
    assert len(caught) == 1


def test_a_shape_is_planned_once_and_holds_no_tensor(emulated, monkeypatch):
    first, second = Case(40, 32, 256, seed=1), Case(40, 32, 256, seed=2)
    inputs = [tensor.clone() for tensor in first.floats]
    result = f4gemm.quant_gemm(*inputs)
    references = [weakref.ref(tensor) for tensor in inputs]
    del inputs
    assert not any(reference() is not None for reference in references)
    monkeypatch.setattr(calls, "plan_call", None)
    second.check(f4gemm.quant_gemm(*second.floats))
    first.check(result)


def test_memory_stays_flat_over_100_000_calls_and_2000_m_from_8_threads(monkeypatch):
    if reason := hip_runtime.unavailable():
        pytest.skip(reason)
    # A smaller bound, so that each thread goes on meeting new shapes and evicting old ones.
    monkeypatch.setattr(cache, "MAX_BOUND_CALLS", 16)
    threads, rounds = 8, 5
    case = Case(2000, 32, 256)

    def work(thread):
        for m in range(thread + 1, 2001, threads):
            a = case.a[:m]
            for _ in range(100_000 // 2000 // rounds):
                f4gemm.quant_gemm(a, case.b, case.b_scale)
        return len(backends.current_scope().calls)

    def held():
        gc.collect()
        with open("/proc/self/statm") as pages:
            return sys.getallocatedblocks(), int(pages.read().split()[1]) * 4096

    pools = [ThreadPoolExecutor(1) for _ in range(threads)]
    usage = []
    with backends.use_driver(hip_runtime.do_nothing_driver()):
        for _ in range(rounds):
            jobs = [
                pool.submit(contextvars.copy_context().run, work, thread)
                for thread, pool in enumerate(pools)
            ]
            assert all(0 < job.result() <= 16 for job in jobs)
            usage.append(held())
    for pool in pools:
        pool.shutdown()
    (blocks, resident), (last_blocks, last_resident) = usage[1], usage[-1]
    assert last_blocks - blocks < 1000  # one object leaked for each new shape would be 6,000
    assert last_resident - resident < 8 << 20
