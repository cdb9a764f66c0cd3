"""Read a tuning table in our schema or in any of aiter's three."""

import math
from collections.abc import Callable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, get_args

from f4gemm.hsaco.catalog import short_name
from f4gemm.plan.config import Config, Op
from f4gemm.tables.records import Record, column_key, printable, read_records
from f4gemm.tables.rows import COLUMNS, SCHEMA_VERSION, Origin, Row

MAX_LOG2_SPLITS = 16

_OURS = ("schema", "arch", "compute_units", "op", "kernel", "splits", "origin")
_AITERS = ("cu_num", "splitK", "kernelName")
_OUR_KEYS = frozenset(map(column_key, _OURS))
_ALL_OUR_KEYS = frozenset(map(column_key, COLUMNS))
_REPEATED_KEYS = _ALL_OUR_KEYS - {"m", "n", "k", "us", "error"}
_AITER_KEYS = frozenset(map(column_key, _AITERS))
_OPS = get_args(Op)
_ORIGINS = get_args(Origin)


class Table(NamedTuple):
    path: Path
    rows: tuple[Row, ...]  # in file order, duplicates and other GPUs' rows included
    without_object: int  # aiter's rows that name no code object, such as Composable Kernel's
    foreign: bool  # it has columns that writing it in our schema would lose


def read_table(path: Path) -> Table:
    """Raises ArgumentError with the file, line and cause if the table is broken."""
    rows = []
    without_object, foreign = 0, False
    columns, parse = None, None
    for record in read_records(path):
        if parse is None or record.columns is not columns:
            columns, parse = record.columns, _parser(record)
            foreign |= not _ALL_OUR_KEYS.issuperset(columns)
        if row := parse(record):
            rows.append(row)
        else:
            without_object += 1
    return Table(path, tuple(rows), without_object, foreign)


def _parser(record: Record) -> Callable[[Record], Row | None]:
    if record.columns.keys() >= _OUR_KEYS:
        return _our_parser(record.columns)
    if record.columns.keys() >= _AITER_KEYS:
        return _aiter_row
    ours, aiters = (
        ", ".join(title for title in schema if column_key(title) not in record.columns)
        for schema in (_OURS, _AITERS)
    )
    raise record.fault(f"the header lacks {ours} to be f4gemm's table, or {aiters} to be aiter's")


def _our_parser(columns: Mapping[str, int]) -> Callable[[Record], Row]:
    """Most rows repeat an earlier one in all but shape and result, so the rest is read once."""
    repeated = itemgetter(*(columns[key] for key in _REPEATED_KEYS & columns.keys()))
    earlier: dict[tuple[str, ...], Row] = {}

    def parse(record: Record) -> Row:
        cells = repeated(record.cells)
        if (like := earlier.get(cells)) is None:
            return earlier.setdefault(cells, _our_row(record))
        return Row(
            like.arch,
            like.compute_units,
            like.card,
            like.op,
            record.integer("m"),
            record.integer("n"),
            record.integer("k"),
            like.config,
            _time(record),
            record.number("error"),
            like.origin,
            like.by,
            record.where,
        )

    return parse


def _our_row(record: Record) -> Row:
    version = record.integer("schema")
    if version > SCHEMA_VERSION:
        raise record.fault(
            f"schema is {version}, and this f4gemm reads up to {SCHEMA_VERSION}; upgrade f4gemm"
        )
    arch, kernel = printable(record.text("arch").lower()), printable(record.text("kernel"))
    if not arch or not kernel:
        raise record.fault(f"{'kernel' if arch else 'arch'} is empty")
    if arch == "gfx950":
        kernel = short_name(kernel) or kernel
    return Row(
        arch,
        record.integer("computeunits"),
        printable(record.text("card")),
        record.choice("op", _OPS),
        record.integer("m"),
        record.integer("n"),
        record.integer("k"),
        Config(kernel, record.integer("splits", most=1 << MAX_LOG2_SPLITS)),
        _time(record),
        record.number("error"),
        record.choice("origin", _ORIGINS),
        printable(record.text("by")),
        record.where,
    )


def _aiter_row(record: Record) -> Row | None:
    name = printable(record.text("kernelname"))
    kernel = short_name(name)
    if kernel is None and "_ZN" not in name and "f4gemm_" not in name:
        return None  # a garbled object's name is kept, to be reported as unknown
    return Row(
        printable(record.text("gfx").lower()) or "gfx950",
        record.integer("cunum"),
        "",
        "gemm",
        record.integer("m"),
        record.integer("n"),
        record.integer("k"),
        Config(kernel or name, 1 << record.integer("splitk", 0, MAX_LOG2_SPLITS)),
        _time(record),
        record.number("errratio"),
        "measured",
        "aiter's tuner",
        record.where,
    )


def _time(record: Record) -> float | None:
    """aiter writes 0, -1 or inf where it has no time."""
    us = record.number("us")
    return us if us is not None and 0 < us < math.inf else None
