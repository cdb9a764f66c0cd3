"""Column and row shards, alone and on two torch.distributed ranks."""

import multiprocessing
from datetime import timedelta

import pytest
import torch
from torch import distributed

from f4gemm import ArgumentError, Linear
from support.serving import assert_rounded, expected, float_linear, randn


@pytest.mark.parametrize(("n", "k", "ranks"), [(96, 64, 8), (50, 50, 2), (12, 32, 1)])
def test_column_shards_concatenate_to_the_layer(emulated, n, k, ranks):
    linear, x = float_linear(n, k), randn(3, k)
    layer = Linear.from_float(linear, rounding="up")
    result = torch.cat([layer.column_shard(rank, ranks)(x) for rank in range(ranks)], dim=-1)
    assert_rounded(result, expected(x, linear.weight, linear.bias, "up"))


@pytest.mark.parametrize(("n", "k", "ranks"), [(24, 576, 2), (24, 640, 4), (24, 50, 1)])
def test_row_shards_sum_to_the_layer(emulated, precision, n, k, ranks):
    linear, x = float_linear(n, k), randn(3, k, dtype=torch.float32)
    layer = Linear.from_float(linear, precision=precision, batch_invariant=True)
    shards = [layer.row_shard(rank, ranks) for rank in range(ranks)]
    assert all(shard.batch_invariant for shard in shards)
    result = sum(shard(part) for shard, part in zip(shards, x.chunk(ranks, dim=-1), strict=True))
    assert_rounded(result, expected(x, linear.weight, linear.bias, precision=precision))


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        (lambda layer: layer.row_shard(0, 4), "in_features=576.*32-value blocks.*1, 2, 3, 6, 9$"),
        (lambda layer: layer.column_shard(0, 8), "out_features=12.*1, 2, 3, 4, 6, 12$"),
        (lambda layer: layer.column_shard(2, 2), "rank is 2"),
        (lambda layer: layer.row_shard(0, 0), "world_size is 0"),
    ],
)
def test_shards_that_cannot_be_cut(shard, message):
    with pytest.raises(ArgumentError, match=message):
        shard(Linear(576, 12))


def mlp():
    x = randn(5, 96, dtype=torch.float32)
    return x, Linear.from_float(float_linear(576, 96)), Linear.from_float(float_linear(40, 576))


def one_rank(rank, folder):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=2, rank=rank
    )
    x, up, down = mlp()
    hidden = up.column_shard(rank, 2)(x).relu()
    result = down.row_shard(rank, 2)(hidden)
    distributed.all_reduce(result)
    gathered = [torch.empty_like(hidden) for _ in range(2)]
    distributed.all_gather(gathered, hidden)
    torch.save((torch.cat(gathered, dim=-1), result), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_ranks_compute_the_unsharded_mlp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=one_rank, args=(rank, tmp_path), daemon=True) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(90)
    assert [process.exitcode for process in ranks] == [0, 0]
    x, up, down = mlp()
    hidden = up(x).relu()
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), (hidden, down(hidden)))
