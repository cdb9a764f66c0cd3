"""What `f4gemm table` does to rows: check them, merge them, compare them, and pick aiter's."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, cast

from f4gemm._errors import ArgumentError
from f4gemm.gpus.cdna import aiter_fit
from f4gemm.hsaco import catalog
from f4gemm.hsaco.families import K_STEP, N_MULTIPLE
from f4gemm.launcher.explanation import dense_problem
from f4gemm.launcher.select import objection, planner_for
from f4gemm.plan.launches import Arch, Device
from f4gemm.plan.problems import Problem
from f4gemm.tables.lookup import ARCHES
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
        elif row.arch not in ARCHES:
            yield Finding("other GPU", row, f"f4gemm has no kernels for {row.arch}")
        elif best[row.key] is not row:
            yield Finding("duplicate", row, f"{best[row.key].where} comes first")


def fault(row: Row) -> Finding | None:
    """Judged from the row alone: aiter's known objects need not be installed."""
    if row.arch not in ARCHES:
        return None
    device = Device(cast(Arch, row.arch), row.compute_units)
    if unknown := _unknown(device.arch, row.config.kernel):
        return Finding("unknown", row, unknown)
    try:
        dense_problem(row.m, row.n, row.k, row.op)
    except ArgumentError as error:
        return Finding("unsafe", row, str(error))
    problem = Problem.dense(row.op, row.m, row.n, row.k)
    if obj := _aiter_object(row):
        cause = aiter_fit.refusal(problem, obj, row.config.splits)
        cause = cause or "; ".join(aiter_fit.drawbacks(problem, obj, row.config.splits))
    else:
        cause = objection(problem, row.config, device)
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
    if _aiter_object(row) is None:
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


def _aiter_object(row: Row) -> catalog.AiterObject | None:
    return catalog.known().get(row.config.kernel) if row.arch == "gfx950" else None


@lru_cache(maxsize=1024)
def _unknown(arch: Arch, kernel: str) -> str | None:
    try:
        planner_for(arch).resolve(kernel)
    except ArgumentError as error:
        return str(error)
    return None
