"""What `f4gemm table` does to rows: check them, merge them, compare them, and pick aiter's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from f4gemm._errors import ArgumentError
from f4gemm.gpus import GPUS
from f4gemm.hsaco.families import K_STEP, N_MULTIPLE
from f4gemm.launcher.select import unsuitable
from f4gemm.launcher.shapes import checked_problem, problem_of
from f4gemm.plan.config import Device
from f4gemm.tables.lookup import default_tables, rows_in_use, serving_ops
from f4gemm.tables.rows import Key, Row, best_rows


class Finding(NamedTuple):
    """The first two kinds are faults; lookup takes the others in its stride."""

    kind: Literal["unsafe", "unknown", "duplicate", "other GPU"]
    row: Row
    cause: str

    def __str__(self) -> str:
        kind, row, cause = self
        shape = f"{row.m}x{row.n}x{row.k} at {row.precision}"
        shape += f", top {row.top_k} of {row.experts}" if row.experts else ""
        return f"{row.where}: {kind}: {row.config.kernel} for {shape}: {cause}"

    @property
    def is_fault(self) -> bool:
        return self.kind in ("unsafe", "unknown")


class Change(NamedTuple):
    key: Key
    old: Row | None
    new: Row | None


def check(tables: Sequence[Sequence[Row]]) -> Iterator[Finding]:
    """The rows that no call will use when these tables come first, and why."""
    rows = [row for table in tables for row in table]
    # Only a modelled row can lose to a table that comes later.
    archs = {row.arch for row in rows if row.origin == "modelled"} & GPUS.keys()
    later = [rows_in_use(path) for arch in archs for path in default_tables(arch)]
    faults = {row: fault(row) for row in rows}
    sound = [[row for row in table if not faults[row]] for table in tables]
    best = {row.key: row for row in merge([*sound, *map(without_faults, later)])}
    for row in rows:
        if finding := faults[row]:
            yield finding
        elif row.arch not in GPUS:
            yield Finding("other GPU", row, f"f4gemm has no kernels for {row.arch}")
        elif (used := _used_for(row, best)) is not row:
            yield Finding("duplicate", row, f"{used.where} comes first")


def callers(rows: Sequence[Row]) -> Iterator[str]:
    """Which calls the rows serve, since a row for one operation is lost on the other."""
    counts = Counter(row.op for row in rows)
    if counts["gemm"]:
        yield f"{counts['gemm']} rows are for gemm_a4w4 and the other calls that take A as MXFP4."
    if counts["quant_gemm"]:
        yield f"{counts['quant_gemm']} rows are for linear, Linear and quant_gemm."
    if counts["experts"]:
        yield f"{counts['experts']} rows are for Experts and fused_moe."
    if counts["grouped"]:
        yield f"{counts['grouped']} rows are for grouped_linear."
    if not counts["gemm"] and any((r.op, r.precision) == ("quant_gemm", "w4a4") for r in rows):
        yield "gemm_a4w4 and the other calls of f4gemm.aiter will use none: tune with --op gemm."


def without_faults(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if not fault(row)]


def fault(row: Row) -> Finding | None:
    """Judged from the row alone: aiter's known objects need not be installed."""
    if row.arch not in GPUS:
        return None
    if unknown := _unknown(row.arch, row.config.kernel):
        return Finding("unknown", row, unknown)
    try:
        checked_problem(row.shape)
    except ArgumentError as error:
        return Finding("unsafe", row, str(error))
    problem = problem_of(row.shape)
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


def _used_for(row: Row, best: Mapping[Key, Row]) -> Row:
    """The row that a call of exactly this row's shape follows."""
    problem = problem_of(row.shape)
    for op in serving_ops(row.arch, row.op):
        other = best.get(row.key._replace(op=op))
        if other and other.origin == "measured":
            family = GPUS[row.arch].family(other.config)
            if op == row.op or family.follows_row(problem, other.config, op):
                return other
    return best[row.key]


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
