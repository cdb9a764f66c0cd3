"""Fit the gfx950 cost model to the shipped table: `python -m f4gemm.tools.table.fit`.

A row gives only the winner and its time, so the loss has two parts: the winner's modelled time
should match, and it should be the least among the objects that are safe for the shape.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import torch

from f4gemm.hsaco.catalog import known
from f4gemm.tables.lookup import DATA
from f4gemm.tables.model import FITTED, Constants, Tile, evaluate
from f4gemm.tables.reader import read_table
from f4gemm.tables.rows import AITER_ARCH, Row

FOLDS = 5

_GUESS = Constants(2.0, 0.3, 0.1, 1.2, 0.2, 0.5, 2.0, 1.0, 0.2, 2e4)
_TIME_WEIGHT = 10.0
_NOISE = 0.025  # between two timings of one kernel, as a share
_UPSET = 0.003  # the chance of a winner that no model explains, which bounds its pull on the fit
_FACTOR_RIDGES = (0.3, 0.1)  # on the step's and the epilogue's factors
_GUESS_RIDGE = 0.002

_OBJECTS = [obj for obj in known().values() if obj.family.b_shuffled]


class Fit(NamedTuple):
    log_constants: torch.Tensor
    log_factors: torch.Tensor  # [step or epilogue, objects]


class Score(NamedTuple):
    """Counts of rows. A row whose winner is unsafe for its shape can be neither first nor near."""

    rows: int
    safe_winner: int
    first: int
    top_three: int
    median_time_error: float

    def __str__(self) -> str:
        shares = (
            f"{label} {count / self.rows:.1%} ({count / self.safe_winner:.1%})"
            for label, count in (("first", self.first), ("top three", self.top_three))
        )
        return (
            f"{self.rows} rows ({self.safe_winner} with a safe winner): {', '.join(shares)},"
            f" median time error {self.median_time_error:.1%}"
        )


def _floats(values: Sequence[object]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)


class _Data:
    """Rows as tensors of [rows, objects]."""

    def __init__(self, rows: Sequence[Row]) -> None:
        names = [obj.name for obj in _OBJECTS]
        columns = _floats([(r.m, r.n, r.k, r.compute_units, r.us) for r in rows])
        self.m, self.n, self.k, self.units, self.us = columns.T[:, :, None]
        self.tile_m, self.tile_n = _floats([(obj.tile_m, obj.tile_n) for obj in _OBJECTS]).T
        self.winner = torch.tensor([[names.index(row.config.kernel)] for row in rows])
        self.safe = torch.tensor([[obj.stores_within(row.n) for obj in _OBJECTS] for row in rows])

    def times(self, fit: Fit) -> torch.Tensor:
        constants = Constants._make(fit.log_constants.exp())
        tile = Tile(self.tile_m, self.tile_n, *fit.log_factors.exp())
        us: torch.Tensor = evaluate(constants, tile, (self.m, self.n, self.k), self.units, 1).us
        return us


def fit(rows: Sequence[Row]) -> Fit:
    data = _Data(rows)
    guess = _floats(_GUESS).log()
    ridges = _floats(_FACTOR_RIDGES)
    neutral = guess.new_zeros(len(ridges), len(_OBJECTS))
    fitted = Fit(guess.clone().requires_grad_(), neutral.requires_grad_())
    optimizer = torch.optim.LBFGS(fitted, max_iter=150, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        log_times = data.times(fitted).log()
        miss = log_times.gather(1, data.winner) - data.us.log()
        odds = (-log_times / _NOISE).masked_fill(~data.safe, -1e9)
        chance = odds.softmax(dim=1).gather(1, data.winner)
        total: torch.Tensor = (
            _TIME_WEIGHT * (miss**2 + _NOISE**2).sqrt().mean()
            - (chance + _UPSET).log().mean()
            + (ridges @ fitted.log_factors.square()).sum()
            + _GUESS_RIDGE * (fitted.log_constants - guess).square().sum()
        )
        torch.autograd.backward(total)
        return total

    optimizer.step(loss)  # type: ignore[no-untyped-call]
    return Fit(fitted.log_constants.detach(), fitted.log_factors.detach())


def held_out_score(groups: Sequence[Sequence[Row]]) -> Score:
    """Score each group with a fit to all the others."""
    places, errors, safe = [], [], []
    for held_out in groups:
        data = _Data(held_out)
        times = data.times(fit([row for g in groups if g is not held_out for row in g]))
        winner = times.gather(1, data.winner)
        places.append(((times < winner) & data.safe).sum(dim=1))
        errors.append((winner / data.us - 1).abs())
        safe.append(data.safe.gather(1, data.winner)[:, 0])
    place = torch.cat(places)[torch.cat(safe)]
    return Score(
        rows=sum(map(len, groups)),
        safe_winner=len(place),
        first=int((place == 0).sum()),
        top_three=int((place < 3).sum()),
        median_time_error=float(torch.cat(errors).median()),
    )


def folds(rows: Sequence[Row]) -> list[list[Row]]:
    """Groups that share no (N, K)."""
    pairs = sorted({(row.n, row.k) for row in rows})
    return [[row for row in rows if (row.n, row.k) in pairs[i::FOLDS]] for i in range(FOLDS)]


def halves(rows: Sequence[Row]) -> list[list[Row]]:
    """Small weights apart from large ones, so that each half is outside the other's range."""
    middle = sorted(row.n * row.k for row in rows)[len(rows) // 2]
    return [[row for row in rows if (row.n * row.k < middle) == small] for small in (True, False)]


def stored_form(fitted: Fit) -> dict[str, object]:
    def rounded(names: Sequence[str], logs: torch.Tensor) -> dict[str, float]:
        return {name: float(f"{x:.4g}") for name, x in zip(names, logs.exp(), strict=True)}

    return {
        "constants": rounded(Constants._fields, fitted.log_constants),
        "factors": {
            obj.name: rounded(Tile._fields[2:], logs)
            for obj, logs in zip(_OBJECTS, fitted.log_factors.T, strict=True)
        },
    }


def main() -> None:
    torch.set_num_threads(1)  # one order of summation, so one result
    rows = read_table(DATA / f"{AITER_ARCH}.csv").rows
    print(f"(N, K) pairs held out, {FOLDS} folds: {held_out_score(folds(rows))}")
    print(f"small and large weights, each from the other: {held_out_score(halves(rows))}")
    FITTED.write_text(json.dumps(stored_form(fit(rows)), indent=2) + "\n")
    print(f"wrote {FITTED}")


if __name__ == "__main__":
    main()
