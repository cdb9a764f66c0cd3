import pytest

from f4gemm.gpus import GPUS
from f4gemm.quant.constants import PRECISIONS


@pytest.fixture(params=PRECISIONS)
def precision(request):
    """Runs the test once at each precision."""
    return request.param


@pytest.fixture(autouse=True)
def skip_precisions_without_kernels(request):
    given = getattr(getattr(request.node, "callspec", None), "params", {})
    served = {each for family in GPUS["sm90"].families for each in family.precisions}
    if request.node.get_closest_marker("hopper") and given.get("precision", "w4a4") not in served:
        pytest.skip(f"Hopper has no {given['precision']} kernels")
