"""`explain` and `tune` on expert layers. `test_bench.py` has `bench`'s."""

import pytest

import f4gemm as library
from f4gemm.launcher.backends import forget_calls
from f4gemm.plan.config import Config
from f4gemm.tables.reader import read_table
from f4gemm.tables.shapes import Shape
from f4gemm.tools.tune.messages import Effort, Trial
from f4gemm.tools.tune.trial import Bench, Gpu
from support.experts import Layer, random_routing

from .cli import f4gemm


def test_explain_shows_the_first_chunk_of_a_long_input():
    sizes = "-m 100000 -n 3072 -k 3584 --experts 896 --top-k 16 --precision w4a8"
    found = f4gemm(f"explain {sizes} --json").json
    options = {"op": "experts", "experts": 896, "top_k": 16, "precision": "w4a8"}
    assert found["modelled"] == library.explain(100_000, 3072, 3584, **options)["modelled"]
    assert found["m"] == 4096 and len(found["launches"]) <= 4
    assert "run in chunks of 4,096" in f4gemm(f"explain {sizes}").out


def test_a_logged_miss_becomes_a_row_that_only_its_own_layer_follows(
    emulated, tmp_path, monkeypatch
):
    log, table = tmp_path / "misses.csv", tmp_path / "table.csv"
    monkeypatch.setenv("F4GEMM_MISS_LOG", str(log))
    layer = Layer.random(4, 64, 32)
    module, given = layer.module(), (layer.tokens(3), *random_routing(3, 4, 2))
    module(*given)
    assert f4gemm("tune --modelled gfx950 -i", log, "-o", table).status == 0
    (row,) = read_table(table).rows
    assert row.shape == Shape("experts", 3, 32, 64, "w4a16", 4, 2)

    other = "experts_64x128_a16"
    assert row.config.kernel != other
    table.write_text(table.read_text().replace(row.config.kernel, other))
    monkeypatch.setenv("F4GEMM_TABLES", str(table))
    forget_calls()
    layer.check(module(*given), *given)
    assert f"f4gemm_{other}" in {each.launch.kernel.symbol for each in emulated.executed}
    for top_k, origin in (2, "table"), (3, "model"):
        line = f"explain -m 3 -n 32 -k 64 --experts 4 --top-k {top_k} --precision w4a16 --json"
        assert f4gemm(line).json["origin"] == origin


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        (Shape("experts", 3, 32, 64, "w4a4", 4, 2), "experts_16x64"),
        (Shape("grouped", 3, 32, 64, "w4a8", 4, 1), "grouped_16x64_a8"),
    ],
)
def test_the_tuner_times_only_a_right_result(emulated, monkeypatch, shape, kernel):
    bench = Bench(Gpu(emulated, "Test card", lambda *_: 7.0))
    trial = Trial(shape, Config(kernel), Effort(warmup=0, iters=1, replays=1, cold_bytes=1), 0.0)
    assert bench.run(trial)[:2] == ("timed", 7.0)
    monkeypatch.setattr(emulated, "prepare", lambda *_: lambda *_: None)
    assert bench.run(trial).status == "wrong"
