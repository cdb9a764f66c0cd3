"""The HIP driver, through real hip-python and the test runtime.

`make test-hip7` runs these under hip-python 7.0 as well.
"""

import contextvars
import os
import struct
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import f4gemm
from f4gemm.hsaco import catalog
from f4gemm.launcher.backends import driver_for, use_driver
from f4gemm.launcher.bind import bind
from f4gemm.launcher.options import Options
from f4gemm.launcher.preview import preview
from support import hip_runtime
from support.operands import Case

needs_aiter = pytest.mark.skipif(not catalog.installed(), reason="amd-aiter is not installed")


def pointer(launch, offset):
    return struct.unpack_from("<Q", launch.arguments, offset)[0]


@needs_aiter
def test_the_runtime_receives_aiters_384_bytes(hip):
    case = Case(40, 256, 512)
    result = f4gemm.gemm_a4w4_asm(*case.quantized, case.out(), "32x128")
    case.check(result)

    (launch,) = hip.launches
    assert Path(launch.path).name == "f4gemm_bf16_per1x32Fp4_BpreShuffle_32x128.co"
    assert (launch.grid, launch.block, launch.lds_bytes) == ((2, 2, 1), (256, 1, 1), 0)
    expected = bytearray(384)
    tensors = {
        0x0: result,
        0x20: case.packed,
        0x30: case.b,
        0x110: case.a_scale,
        0x120: case.b_scale,
    }
    for offset, tensor in tensors.items():
        struct.pack_into("<Q", expected, offset, tensor.data_ptr())
    sizes = {0x80: 256, 0xA0: 512, 0xC0: 512, 0xE0: 40, 0xF0: 256, 0x100: 512, 0x130: 16, 0x150: 16}
    for offset, value in sizes.items():
        struct.pack_into("<I", expected, offset, value)
    struct.pack_into("<f", expected, 0x40, 1.0)
    assert launch.arguments == expected


def test_each_call_goes_to_the_stream_that_is_current_then(hip):
    case = Case(2, 32, 256)
    for number in (0, 5, 9):
        with hip.stream(number):
            f4gemm.quant_gemm(*case.floats)
    assert [launch.stream for launch in hip.launches] == [0, 5, 9]


def test_a_captured_call_keeps_its_own_arguments(hip):
    first, second = Case(2, 32, 256, seed=1), Case(2, 32, 256, seed=2)
    with hip.capture() as graph:
        results = [f4gemm.quant_gemm(*case.floats) for case in (first, second)]
    assert all(result.isnan().all() for result in results)
    for launch in graph:
        hip.execute(launch)
    first.check(results[0])
    second.check(results[1])


def test_a_module_is_loaded_once_for_each_device(hip):
    drivers = [hip.driver(0), hip.driver(1)]
    assert [driver.device for driver in drivers] == [("gfx950", 256), ("gfx950", 128)]
    for m in (1, 2):
        for driver in drivers:
            case = Case(m, 32, 256)
            with use_driver(driver), hip.stream(3):
                case.check(f4gemm.quant_gemm(*case.floats, kernel="fused_16x32"))
                f4gemm.quantize(case.a)
            assert hip.current_device() == 0
    files = "f4gemm_fused_16x32.co", "f4gemm_quantize_bf16.co"
    assert hip.loads == [(file, device) for device in (0, 1) for file in files]
    assert [launch.device for launch in hip.launches] == [0, 0, 1, 1] * 2


def test_loading_ahead_launches_nothing(hip):
    case = Case(40, 64, 256)
    plan = preview(case.a, None, case.b, case.b_scale, None, None, Options()).plan
    bind(plan, driver_for(case.a.device))
    loaded = list(hip.loads)
    assert loaded and not hip.launches
    case.check(f4gemm.quant_gemm(*case.floats))
    assert hip.loads == loaded


def test_threads_get_their_own_results(hip):
    driver = hip.driver()

    def work(seed):
        case = Case(3, 32, 256, seed=seed)
        with use_driver(driver), hip.stream(seed + 1):
            for _ in range(2):
                case.check(f4gemm.quant_gemm(*case.floats))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(hip.loads) == 1


@needs_aiter
def test_a_thread_that_is_overtaken_keeps_its_pointers(hip):
    """Between a call's two launches, another thread makes the same call on other tensors."""
    mine, theirs = Case(3, 128, 256, seed=1), Case(3, 128, 256, seed=2)
    context = contextvars.copy_context()

    def call(case):
        case.check(f4gemm.quant_gemm(*case.floats, kernel="32x128"))

    def overtake(launch):
        hip.on_launch = hip.execute
        thread = threading.Thread(target=context.run, args=(call, theirs))
        thread.start()
        thread.join()
        return hip.execute(launch)

    hip.on_launch = overtake
    call(mine)
    weights = [pointer(launch, 0x30) for launch in hip.launches[2:]]
    assert weights == [theirs.b.data_ptr(), mine.b.data_ptr()]


@pytest.mark.parametrize(
    ("code", "text"), [(701, "hipErrorLaunchOutOfResources"), (31337, "31337")]
)
def test_a_failed_launch_is_reported_and_leaves_no_trace(hip, code, text):
    case = Case(2, 32, 256)
    hip.on_launch = lambda launch: code
    with pytest.raises(f4gemm.LaunchError, match=f"hipModuleLaunchKernel.*f4gemm_fused.*{text}"):
        f4gemm.quant_gemm(*case.floats)
    assert hip_runtime.library().hipGetLastError() == 0
    hip.on_launch = hip.execute
    case.check(f4gemm.quant_gemm(*case.floats))


def test_a_failed_load_is_reported_and_tried_again(hip):
    case = Case(2, 32, 256)
    hip.on_load = lambda path, device: 209
    with pytest.raises(f4gemm.LaunchError, match=r"hipModuleLoad.*\.co.*hipErrorNoBinaryForGpu"):
        f4gemm.quant_gemm(*case.floats)
    hip.on_load = lambda path, device: 0
    case.check(f4gemm.quant_gemm(*case.floats))


def test_other_and_absent_gpus_are_refused(hip):
    with pytest.raises(f4gemm.ArgumentError, match="device 3 is a gfx90a"):
        hip.driver(3)
    with pytest.raises(f4gemm.LaunchError, match="device 7: hipErrorInvalidDevice"):
        hip.driver(7)


@pytest.mark.parametrize("grid", [(1 << 26, 1, 1), (1, 65536, 1)])
def test_a_grid_that_hip_would_wrap_is_refused(hip, grid):
    case = Case(2, 32, 256)
    plan = preview(case.a, None, case.b, case.b_scale, None, None, Options()).plan
    plan = replace(plan, launches=(replace(plan.launches[0], grid=lambda _: grid),))
    with pytest.raises(f4gemm.LaunchError, match="past HIP's limits"):
        bind(plan, driver_for(case.a.device))


def in_a_new_process(code, **environment):
    """hip-python opens a runtime once for each process."""
    if reason := hip_runtime.unavailable():
        pytest.skip(reason)
    preamble = "import ctypes\nfrom f4gemm.launcher.drivers.hip_runtime import *\n"
    return subprocess.run(
        [sys.executable, "-c", preamble + textwrap.dedent(code)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )


@pytest.fixture(params=["libamdhip64.so.7", "libamdhip64.so.7.2.53150-aee46ad448"])
def two_runtimes(tmp_path, request):
    """torch's own copy, and the environment that leads hip-python to the system's."""
    if reason := hip_runtime.unavailable():
        pytest.skip(reason)
    (tmp_path / "lib").mkdir()
    hip_runtime.build(tmp_path / "lib", "libamdhip64.so")
    system = {"ROCM_PATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path / "lib")}
    return str(hip_runtime.build(tmp_path, request.param)), system


def test_the_binding_is_pinned_to_the_runtime_already_mapped(two_runtimes):
    torchs, system = two_runtimes
    code = f"ctypes.CDLL({torchs!r}); print(runtime().identify(0), mapped_runtimes())"
    assert in_a_new_process(code, **system).stdout.strip() == f"('gfx950', 256) {[torchs]}"


def test_a_second_runtime_is_refused(two_runtimes):
    torchs, system = two_runtimes
    code = f"ctypes.CDLL({torchs!r}); from hip import hip; hip.hipGetDevice(); runtime()"
    assert "LaunchError: this process has loaded 2 HIP" in in_a_new_process(code, **system).stderr


@pytest.mark.skipif(Path("/opt/rocm").exists(), reason="ROCm is installed")
def test_no_runtime_at_all():
    failure = in_a_new_process("runtime()").stderr
    assert "MissingDependencyError: no HIP runtime could be loaded" in failure


def test_no_hip_python():
    failure = in_a_new_process("import sys; sys.modules['hip'] = None; runtime()").stderr
    assert "MissingDependencyError" in failure and "pip install 'hip-python" in failure


def test_cpu_tensors_cannot_take_the_hip_backend():
    with f4gemm.use_backend("hip"), pytest.raises(f4gemm.ArgumentError, match=r"gfx942 GPU.* cpu"):
        f4gemm.quantize(torch.zeros(1, 32))
