import pytest

from f4gemm.quant.constants import PRECISIONS


@pytest.fixture(params=PRECISIONS)
def precision(request):
    """Runs the test once at each precision."""
    return request.param
