"""What `f4gemm table` does to rows: check them, merge them, compare them, and pick aiter's."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from f4gemm._errors import ArgumentError
from f4gemm.gpus import GPUS
from f4gemm.hsaco.families import K_STEP, N_MULTIPLE
from f4gemm.launcher.explanation import dense_problem
from f4gemm.launcher.select import unsuitable
from f4gemm.plan.config import Device
from f4gemm.plan.problems import GemmProblem
from f4gemm.tables.rows import Key, Row, best_rows


class Finding(NamedTuple):
    """The first two kinds are faults; lookup takes the others in its stride."""

    kind: Literal["unsafe", "unknown", "duplicate", "other GPU"]
    row: Row
    cause: str

    @property
    def is_fault(self) -> bool:
        return self.kind in ("unsafe", "unknown")


class Change(NamedTuple):
    key: Key
    old: Row | None
    new: Row | None


def check(rows: Sequence[Row]) -> Iterator[Finding]:
    """What lookup and the selector would pass over in one table, and why."""
    best = best_rows(rows)
    for row in rows:
        if finding := fault(row):
            yield finding
        elif row.arch not in GPUS:
            yield Finding("other GPU", row, f"f4gemm has no kernels for {row.arch}")
        elif best[row.key] is not row:
            yield Finding("duplicate", row, f"{best[row.key].where} comes first")


def fault(row: Row) -> Finding | None:
    """Judged from the row alone: aiter's known objects need not be installed."""
    if row.arch not in GPUS:
        return None
    if unknown := _unknown(row.arch, row.config.kernel):
        return Finding("unknown", row, unknown)
    try:
        dense_problem(row.m, row.n, row.k, row.op, row.precision)
    except ArgumentError as error:
        return Finding("unsafe", row, str(error))
    problem = GemmProblem.dense(row.op, row.m, row.n, row.k, row.precision)
    cause = unsuitable(problem, row.config, Device(row.arch, row.compute_units))
    return Finding("unsafe", row, cause) if cause else None


def merge(tables: Sequence[Sequence[Row]], *, fastest: bool = False) -> list[Row]:
    """One row a key: as lookup would choose among these tables, or else the fastest of all."""
    if fastest:
        tables = [[row for rows in tables for row in rows]]
    merged: dict[Key, Row] = {}
    for rows in tables:
        for key, row in best_rows(rows).items():
            if key not in merged or (merged[key].origin, row.origin) == ("modelled", "measured"):
                merged[key] = row
    return list(merged.values())


def diff(old: Sequence[Row], new: Sequence[Row]) -> list[Change]:
    """Keys that only one table has, or for which they choose differently."""
    before, after = best_rows(old), best_rows(new)
    changes = (Change(key, before.get(key), after.get(key)) for key in sorted(before | after))
    return [c for c in changes if not (c.old and c.new and c.old.config == c.new.config)]


def unexportable(row: Row) -> str | None:
    """Why aiter could not be trusted with this row. It launches what a row names, unchecked."""
    if row.precision != "w4a4":
        return "aiter's table is for w4a4 only"
    if not _names_aiters(row):
        return "it names no object of aiter's"
    if row.origin != "measured":
        return "it is modelled, which aiter's schema cannot say"
    if fault(row) or row.k % K_STEP or row.n % N_MULTIPLE:
        return "it is unsafe without f4gemm's padding"
    return None


def for_aiter(rows: Iterable[Row]) -> list[Row]:
    """One row a shape, since aiter refuses duplicates: that of the GEMM alone, if there is one."""
    chosen: dict[Key, Row] = {}
    for row in sorted(rows, key=lambda row: row.op != "gemm"):
        chosen.setdefault(row.key._replace(op="gemm"), row)
    return list(chosen.values())


def _names_aiters(row: Row) -> bool:
    known = row.arch in GPUS and not _unknown(row.arch, row.config.kernel)
    return known and GPUS[row.arch].family(row.config).source == "aiter"


@lru_cache(maxsize=1024)
def _unknown(arch: str, kernel: str) -> str | None:
    try:
        GPUS[arch].resolve(kernel)
    except ArgumentError as error:
        return str(error)
    return None
