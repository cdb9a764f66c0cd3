"""Shards of layers, alone and on two torch.distributed ranks."""

import multiprocessing
from datetime import timedelta

import pytest
import torch
from torch import distributed

from f4gemm import ArgumentError, Experts, Linear
from support.experts import BACKENDS, Layer, random_routing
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


def one_rank(work, rank, folder):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=2, rank=rank
    )
    torch.save(work(rank), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture
def on_two_ranks(tmp_path, monkeypatch):
    """Returns what `work(rank)` gave on each."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(work):
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=one_rank, args=(work, r, tmp_path), daemon=True) for r in (0, 1)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(90)
        assert [process.exitcode for process in ranks] == [0, 0]
        return [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]

    return run


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_ranks_compute_the_unsharded_mlp(on_two_ranks):
    x, up, down = mlp()

    def work(rank):
        hidden = up.column_shard(rank, 2)(x).relu()
        result = down.row_shard(rank, 2)(hidden)
        distributed.all_reduce(result)
        gathered = [torch.empty_like(hidden) for _ in range(2)]
        distributed.all_gather(gathered, hidden)
        return torch.cat(gathered, dim=-1), result

    hidden = up(x).relu()
    for results in on_two_ranks(work):
        torch.testing.assert_close(results, (hidden, down(hidden)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("shard", [Experts.tensor_shard, Experts.expert_shard])
def test_two_ranks_compute_the_unsharded_experts(on_two_ranks, shard):
    layer = Layer.random(5, 64, 96, bias=True, precision="w4a8")
    given = layer.tokens(9, torch.float32), *random_routing(9, 5, 3)

    def work(rank):
        result = shard(layer.module(), rank, 2)(*given)
        distributed.all_reduce(result)
        return result

    for result in on_two_ranks(work):
        layer.check(result, *given)


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
@pytest.mark.parametrize("interleaved", [False, True])
def test_uneven_shards_of_experts_sum_to_the_layer(backend, precision, interleaved):
    expert_map = torch.tensor([4, -1, 0, 3, 1, 2])
    settings = {"activation": "swiglu_oai", "limit": 1.5, "expert_map": expert_map}
    layer = Layer.random(5, 64, 136, bias=True, precision=precision, **settings)
    whole = layer.module(backend.device, interleaved=interleaved)
    given = layer.tokens(6, torch.float32), *random_routing(6, 6, 3)
    shards = [whole.tensor_shard(i, 3).expert_shard(j, 2) for i in range(3) for j in range(2)]
    assert [each.intermediate_size for each in shards[::2]] == [32, 64, 40]
    assert [each.num_experts for each in shards[:2]] == [2, 3]
    layer.check(sum(each(*(t.to(backend.device) for t in given)) for each in shards), *given)


def test_no_shard_of_experts_is_empty():
    with pytest.raises(ArgumentError, match="world_size is 4; pass a whole number from 1 to 3"):
        Experts(8, 64, 96).tensor_shard(0, 4)
    with pytest.raises(ArgumentError, match="world_size is 9"):
        Experts(8, 64, 96).expert_shard(0, 9)
