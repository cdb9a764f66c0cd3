import pytest

from f4gemm.plan.batches import batch_range
from f4gemm.plan.problems import MAX_M


def ranges(last, tuned=()):
    return sorted({batch_range(m, tuned) for m in range(1, last + 1)}, key=lambda each: each[0])


@pytest.mark.parametrize("tuned", [(), (1, 20, 33, 34, 700, 1024, 8191, 9000)])
def test_ranges_cover_each_m_once(tuned):
    found = ranges(16384, tuned)
    assert [m for batch in found for m in batch] == list(range(1, 16385))
    assert all(range(m, m + 1) in found for m in (*range(1, 17), *tuned, 256, 4096))
    assert all(batch[-1] - batch[0] < batch[0] / 8 for batch in found)


def test_a_server_meets_few_ranges():
    assert len(ranges(8192)) <= 130
    assert batch_range(MAX_M)[-1] == batch_range(MAX_M - 1)[-1] + 1 == MAX_M
