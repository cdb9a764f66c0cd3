"""A tuning table's row, and the stored format that holds it (docs/tuning.md)."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from f4gemm.plan.config import Config, Op

Origin = Literal["measured", "modelled"]

# Users keep these files. Adding a column needs no new version; changing a meaning does.
SCHEMA_VERSION = 1
COLUMNS = (
    *("schema", "arch", "compute_units", "card", "op", "M", "N", "K"),
    *("kernel", "splits", "us", "error", "origin", "by"),
)


class Key(NamedTuple):
    arch: str
    compute_units: int
    op: Op
    m: int
    n: int
    k: int


class Row(NamedTuple):
    """The configuration that won one shape on one kind of GPU."""

    arch: str
    compute_units: int
    card: str
    op: Op  # the operation that `us` is the time of
    m: int
    n: int
    k: int
    config: Config
    us: float | None
    error: float | None  # share of outputs outside rtol = atol = 1e-2; aiter's errRatio
    origin: Origin
    by: str
    where: str = ""  # "file:line", for messages

    @property
    def key(self) -> Key:
        return Key(self.arch, self.compute_units, self.op, self.m, self.n, self.k)


def preference(row: Row) -> tuple[bool, float]:
    """Orders one table's rows for one key: measured before modelled, then the fastest."""
    return row.origin != "measured", row.us or math.inf


def best_rows(rows: Iterable[Row]) -> dict[Key, Row]:
    """The row that lookup would try first for each key of one table."""
    best: dict[Key, Row] = {}
    for row in sorted(rows, key=preference):
        best.setdefault(row.key, row)
    return best
