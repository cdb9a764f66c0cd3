import json
import math
import random

import pytest

import f4gemm
from f4gemm.hsaco import catalog
from f4gemm.tables import model
from f4gemm.tables.lookup import DATA
from f4gemm.tables.reader import read_table
from f4gemm.tools.table import fit

ROWS = read_table(DATA / "gfx950.csv").rows
OBJECTS = [obj for obj in catalog.known().values() if obj.family.b_shuffled]


def test_held_out_accuracy():
    folds = fit.folds(ROWS)
    pairs = [{(row.n, row.k) for row in fold} for fold in folds]
    assert sum(map(len, pairs)) == len(set().union(*pairs))
    score = fit.held_out_score(folds)
    assert score.rows == len(ROWS)
    assert score.first >= 0.72 * score.rows
    assert score.top_three >= 0.95 * score.safe_winner  # an unsafe winner must never be ranked
    assert score.top_three >= 0.943 * score.rows  # docs/code-objects.md gives what it reaches
    assert score.median_time_error <= 0.08


def test_the_shipped_constants_are_what_the_fit_gives(monkeypatch):
    """Compared by their predictions: the optimum is flat, so constants vary with the BLAS."""

    def times():
        return [
            model.estimate(catalog.known()[r.config.kernel], r.m, r.n, r.k, 1, 256).us for r in ROWS
        ]

    shipped, fresh = times(), fit.stored_form(fit.fit(ROWS))
    assert fresh["factors"].keys() == json.loads(model.FITTED.read_text())["factors"].keys()
    fitted = model.Constants(**fresh["constants"]), fresh["factors"]
    monkeypatch.setattr(model, "_fitted", lambda: fitted)
    assert times() == pytest.approx(shipped, rel=0.03)


def test_ranking_and_estimate_are_one_formula():
    ranking = model.rank(OBJECTS, 300, 2880, 2880, 256)
    assert [us for _, us in ranking] == sorted(us for _, us in ranking)
    for config, us in ranking:
        obj = catalog.known()[config.kernel]
        estimate = model.estimate(obj, 300, 2880, 2880, 1, 256)
        assert estimate.us == pytest.approx(us)
        assert estimate.workgroups == math.ceil(300 / obj.tile_m) * math.ceil(2880 / obj.tile_n)


def test_it_stays_physical_far_from_the_table():
    generator = random.Random(0)
    for _ in range(300):
        m, n, k = (round(2 ** generator.uniform(0, top)) for top in (20, 13, 11))
        n, k = 32 * n, 32 * k
        best = model.rank(OBJECTS, m, n, k, 256)[0][1]
        # The MI355X's peaks: 10.1 PFLOP/s of dense fp4, and 8 TB/s.
        assert best > max(2 * m * n * k / 10.1e9, (m + n) * k / 2 / 8e6)
        assert model.rank(OBJECTS, 4 * m, n, k, 256)[0][1] > 0.99 * best
        assert model.rank(OBJECTS, m, n, 4 * k, 256)[0][1] >= best
        assert model.rank(OBJECTS, m, n, k, 32)[0][1] >= best


@pytest.mark.parametrize("shape", [(7000, 2112, 7168), (16384, 2880, 4096), (16384, 800, 5120)])
def test_only_safe_objects_are_ranked(shape):
    ranking = f4gemm.explain(*shape, op="gemm", tables=[])["ranking"]
    assert not {"192x256", "224x256", "128x512", "256x256"} & set(ranking)
