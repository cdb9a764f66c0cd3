import pytest

from f4gemm.launcher.backends import use_driver

from . import hopper_on_cpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def device(request):
    """Without a GPU, the kernels' source runs compiled for the CPU."""
    if request.param == "cuda":
        yield "cuda"
        return
    if reason := hopper_on_cpu.unavailable():
        pytest.skip(reason)
    with use_driver(hopper_on_cpu.Driver()):
        yield "cpu"
