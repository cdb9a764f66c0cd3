"""Which tables apply, in what order, and which of their rows suit a shape."""

import hashlib
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from f4gemm._errors import ArgumentError, warn
from f4gemm.hsaco import catalog, search
from f4gemm.plan.config import STACK_OPS, Op
from f4gemm.quant.constants import Precision
from f4gemm.tables.reader import read_table
from f4gemm.tables.records import read_text
from f4gemm.tables.rows import AITER_ARCH, Row, preference

DATA = Path(__file__).with_name("data")

_OUR_VARIABLE = "F4GEMM_TABLES"
_AITER_VARIABLE = "AITER_CONFIG_GEMM_A4W4"
# The table of amd-aiter 0.1.7.post2.dev18, which data/gfx950.csv already holds.
_SHIPPED_SOURCE_SHA256 = "424ae423b4f18ef0e1090a7a2cf1324f24aca52d5bd5c31560878daa2654e119"
_SMALLEST_REACH = 16  # below one tile's rows, M hardly matters to a dense GEMM
_SATURATED_M = 4096  # from here on, more rows only add rounds of the same workgroups

Paths = Sequence[str | os.PathLike[str]]
_Index = Mapping[tuple[object, ...], Sequence[Row]]


class Match(NamedTuple):
    row: Row
    origin: Literal["table", "nearby"]


def lookup(
    arch: str,
    compute_units: int,
    op: Op,
    m: int,
    n: int,
    k: int,
    tables: Paths | None = None,
    precision: Precision = "w4a4",
    experts: int = 0,
    top_k: int = 0,
) -> Iterator[Match]:
    """Rows for this weight and precision, the best fit first. The caller checks that a row can run.

    The exact M comes first; then each larger M up to the next power of two; then, past the end
    of a table that reaches large M, its last. For one M, measured rows come before modelled ones,
    and then earlier tables first.
    """
    ops = serving_ops(arch, op)
    reach = max(1 if op in STACK_OPS else _SMALLEST_REACH, 1 << (m - 1).bit_length())
    weight = arch, compute_units, n, k, experts, top_k
    found = []
    for position, index in enumerate(_indexes(arch, tables)):
        rows = [r for r in index.get(weight, ()) if r.precision == precision]
        first = bisect_left(rows, m, key=_m)
        if first == len(rows) and rows and rows[-1].m >= _SATURATED_M:
            first = bisect_left(rows, rows[-1].m, key=_m)
        for row in rows[first : bisect_right(rows, reach, key=_m)]:
            if row.op in ops:
                distance = row.m < m, abs(row.m - m)
                found.append(((distance, row.origin != "measured", position, row.op != op), row))
    found.sort(key=lambda entry: entry[0])
    return (Match(row, "table" if row.m == m else "nearby") for _, row in found)


def serving_ops(arch: str, op: Op) -> tuple[Op, ...]:
    """Whose rows apply to `op`. Before aiter's objects, quantizing is a launch of its own."""
    return (op, "gemm") if (arch, op) == (AITER_ARCH, "quant_gemm") else (op,)


def tuned_sizes(
    arch: str,
    compute_units: int,
    n: int,
    k: int,
    tables: Paths | None = None,
    experts: int = 0,
    top_k: int = 0,
) -> list[int]:
    """The sorted, distinct M of this weight's rows, whatever their operation and precision."""
    weight = arch, compute_units, n, k, experts, top_k
    return sorted({row.m for index in _indexes(arch, tables) for row in index.get(weight, ())})


def default_tables(arch: str) -> list[Path]:
    """The files that apply when none is named, in order of precedence."""
    paths, missing = _listed(_OUR_VARIABLE)
    if missing:
        raise ArgumentError(missing)
    if arch == AITER_ARCH:
        aiters, missing = _listed(_AITER_VARIABLE)
        if missing:  # aiter itself starts without it
            warn(missing)
        paths += [*aiters, *_installed_tables(search.aiter_root())]
    shipped = DATA / f"{arch}.csv"
    return list(dict.fromkeys([*paths, shipped] if shipped.exists() else paths))


def rows_in_use(path: Path) -> list[Row]:
    """A table's rows, less those of the shipped gfx950 table that would only ever be a warning.

    Twelve of AMD's name an object that stores a ragged tile over the next row.
    """
    table = read_table(path)
    table.warn_of_skipped()
    rows = list(table.rows)
    if path != DATA / f"{AITER_ARCH}.csv":
        return rows
    return [row for row in rows if catalog.known()[row.config.kernel].stores_within(row.n)]


def _m(row: Row) -> int:
    return row.m


def _listed(variable: str) -> tuple[list[Path], str | None]:
    """The files that a variable names, and a complaint if some are not there."""
    names = [name.strip() for name in os.environ.get(variable, "").split(os.pathsep)]
    paths = [Path(os.path.expanduser(name)) for name in names if name]
    files = [path for path in paths if os.path.isfile(path)]
    missing = ", ".join(repr(str(path)) for path in paths if path not in files)
    complaint = f"{variable}: no such file: {missing}; it takes CSV files joined by {os.pathsep!r}"
    return files, complaint if missing else None


@cache
def _installed_tables(root: Path | None) -> tuple[Path, ...]:
    """An installed aiter's tables. Nobody asked for these, so a broken one is only a warning."""
    if root is None:
        return ()
    configs, pattern = root / "aiter" / "configs", "*a4w4_blockscale_tuned_gemm*.csv"
    usable = []
    for path in [*sorted(configs.glob(pattern)), *sorted(configs.glob(f"model_configs/{pattern}"))]:
        try:
            if hashlib.sha256(read_text(path).encode()).hexdigest() != _SHIPPED_SOURCE_SHA256:
                _index(path)
                usable.append(path)
        except ArgumentError as error:
            warn(f"aiter's table is left out: {error}")
    return tuple(usable)


def _indexes(arch: str, tables: Paths | None) -> Sequence[_Index]:
    if tables is None:
        variables = os.environ.get(_OUR_VARIABLE), os.environ.get(_AITER_VARIABLE)
        return _default_indexes(arch, variables)
    if not isinstance(tables, list | tuple) or not all(
        isinstance(table, str | os.PathLike) for table in tables
    ):
        raise ArgumentError(f"tables={tables!r} should be a list of CSV paths, or None")
    return [_index(Path(table)) for table in tables]


@lru_cache(maxsize=4)
def _default_indexes(arch: str, _variables: object) -> Sequence[_Index]:
    """Read once, so that a running server's choices never change under it."""
    return [_index(path) for path in default_tables(arch)]


def _index(path: Path) -> _Index:
    try:
        status = path.stat()
    except OSError as error:
        raise ArgumentError(f"cannot read {str(path)!r}: {error.strerror}") from None
    return _read_index(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=32)
def _read_index(path: Path, _version: object) -> _Index:
    index: dict[tuple[object, ...], list[Row]] = {}
    for row in sorted(rows_in_use(path), key=lambda row: (row.m, preference(row))):
        weight = row.arch, row.compute_units, row.n, row.k, row.experts, row.top_k
        index.setdefault(weight, []).append(row)
    return index
