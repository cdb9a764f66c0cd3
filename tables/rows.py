"""A tuning table's row, and the stored format that holds it (docs/reference.md)."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from f4gemm.plan.config import Config, Op
from f4gemm.quant.constants import Precision
from f4gemm.tables.shapes import Shape

Origin = Literal["measured", "modelled"]

AITER_ARCH = "gfx950"  # what aiter's objects run on, and its tables mean with no gfx column

# Users keep these files. A new column needs no new version if an empty cell means what its absence
# did, since a row with a value in an unknown column is skipped. Changing a meaning does.
SCHEMA_VERSION = 2
COLUMNS = (
    *("schema", "arch", "compute_units", "card", "op", "precision", "experts", "top_k"),
    *("M", "N", "K", "kernel", "splits", "us", "error", "origin", "by"),
)


class Key(NamedTuple):
    arch: str
    compute_units: int
    op: Op
    m: int
    n: int
    k: int
    precision: Precision = "w4a4"
    experts: int = 0
    top_k: int = 0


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
    precision: Precision = "w4a4"
    experts: int = 0  # 0, as is top_k, for a dense operation
    top_k: int = 0
    where: str = ""  # "file:line", for messages

    @property
    def key(self) -> Key:
        shape = self.m, self.n, self.k, self.precision, self.experts, self.top_k
        return Key(self.arch, self.compute_units, self.op, *shape)

    @property
    def shape(self) -> Shape:
        return Shape(*self.key[2:])


class SkippedRow(NamedTuple):
    """A row that this version does not understand. Rewriting its table keeps it."""

    cells: Mapping[str, str]  # by column title
    cause: str
    where: str


def preference(row: Row) -> tuple[bool, float]:
    """Orders one table's rows for one key: measured before modelled, then the fastest."""
    return row.origin != "measured", row.us or math.inf


def best_rows(rows: Iterable[Row]) -> dict[Key, Row]:
    """The row that lookup would try first for each key of one table."""
    best: dict[Key, Row] = {}
    for row in sorted(rows, key=preference):
        best.setdefault(row.key, row)
    return best
