import pytest

from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config
from f4gemm.plan.launches import Buffer, Pointer


def test_regions_are_aligned_and_apart():
    builder = PlanBuilder(range(1, 2), {})
    assert builder.scratch("first", 3, 100, slack=5).from_row(2).pointer == Pointer("first", 200)
    builder.scratch("second", 1, 8)
    plan = builder.finish(Config("any"))
    assert plan.scratch == {"first": (0, 305), "second": (512, 8)}
    assert plan.scratch_bytes == 520


@pytest.mark.parametrize("name", ["a", "sums"])
def test_a_name_is_given_out_once(name):
    builder = PlanBuilder(range(1, 2), {"a": Buffer(lambda m: m)})
    builder.scratch("sums", 1, 4)
    with pytest.raises(ValueError, match=name):
        builder.scratch(name, 1, 4)
