"""Read a tuning table in either of our schemas or in any of aiter's three."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, get_args

from f4gemm._errors import ArgumentError
from f4gemm._once import warn_once
from f4gemm.hsaco.catalog import short_name
from f4gemm.plan.config import STACK_OPS, Config, DenseOp, Op
from f4gemm.quant.constants import PRECISIONS
from f4gemm.tables.records import Record, column_key, printable, read_records
from f4gemm.tables.rows import AITER_ARCH, COLUMNS, SCHEMA_VERSION, Key, Origin, Row, SkippedRow
from f4gemm.tables.shapes import expert_counts

MAX_LOG2_SPLITS = 16

_OURS = ("schema", "arch", "compute_units", "op", "kernel", "splits", "origin")
_AITERS = ("cu_num", "splitK", "kernelName")
_OUR_KEYS = frozenset(map(column_key, _OURS))
_AITER_KEYS = frozenset(map(column_key, _AITERS))
_TITLES = {column_key(title): title for title in COLUMNS}
_SCHEMA_1_KEYS = _TITLES.keys() - {"precision", "experts", "topk"}
_NOTE_KEYS = {"note", "notes", "comment", "comments", "remark", "remarks"}  # change no meaning
_VARYING_KEYS = ("m", "n", "k", "us", "error")
_OPS = get_args(Op)
_ORIGINS = get_args(Origin)

_Parser = Callable[[Record], Row | SkippedRow | None]


class Table(NamedTuple):
    path: Path
    rows: tuple[Row, ...] = ()  # in file order, duplicates and other GPUs' rows included
    skipped: tuple[SkippedRow, ...] = ()
    without_object: int = 0  # aiter's rows that name no code object, such as Composable Kernel's
    has_extra_values: bool = False  # it has values that writing it in our schema would lose

    def warn_of_skipped(self) -> None:
        places = defaultdict(list)
        for row in self.skipped:
            places[row.cause].append(row.where)
        for cause, (first, *others) in places.items():
            rows = f"this row and {len(others)} more are" if others else "this row is"
            warn_once(f"{first}: {rows} skipped: {cause}; a later f4gemm may understand it")


def read_table(path: Path) -> Table:
    """Raises ArgumentError with the file, line and cause if the table is broken."""
    rows, skipped = [], []
    without_object, has_extra_values = 0, False
    columns, parse = None, None
    for record in read_records(path):
        if parse is None or record.columns is not columns:
            columns, parse = record.columns, _parser(record)
            extra = columns.keys() - _SCHEMA_1_KEYS
        row = parse(record)
        if isinstance(row, SkippedRow):
            skipped.append(row)
            continue
        if row:
            rows.append(row)
        else:
            without_object += 1
        if not has_extra_values and any(map(record.text, extra)):
            is_current = parse is not _aiter_row and record.integer("schema") == SCHEMA_VERSION
            has_extra_values = not is_current or any(map(record.text, _NOTE_KEYS))
    return Table(path, tuple(rows), tuple(skipped), without_object, has_extra_values)


def read_aiter_lines(path: Path) -> list[tuple[Key, dict[str, str]]]:
    """The key and the cells of each line of aiter's table, Composable Kernel's included."""
    lines = []
    for record in read_records(path):
        if not record.columns.keys() >= _AITER_KEYS:
            raise record.fault(f"this is not aiter's table, which has {', '.join(_AITERS)}")
        lines.append((_aiter_key(record), _cells(record)))
    return lines


def _parser(record: Record) -> _Parser:
    if record.columns.keys() >= _OUR_KEYS:
        return _our_parser(record.columns)
    if record.columns.keys() >= _AITER_KEYS:
        return _aiter_row
    if record.text("schema") and record.integer("schema") > SCHEMA_VERSION:
        return _our_parser(record.columns)  # which skips it, whatever its columns
    raise _bad_header(record)


def _bad_header(record: Record) -> ArgumentError:
    ours, aiters = (
        ", ".join(title for title in schema if column_key(title) not in record.columns)
        for schema in (_OURS, _AITERS)
    )
    return record.fault(f"the header lacks {ours} to be f4gemm's table, or {aiters} to be aiter's")


def _our_parser(columns: Mapping[str, int]) -> _Parser:
    """Most rows repeat an earlier one in all but shape and result, so the rest is read once."""
    repeated = itemgetter(*(index for key, index in columns.items() if key not in _VARYING_KEYS))
    earlier: dict[tuple[str, ...], Row] = {}

    def parse(record: Record) -> Row | SkippedRow:
        cells = repeated(record.cells)
        if (like := earlier.get(cells)) is None:
            if cause := _not_understood(record):
                return SkippedRow(_cells(record), cause, record.where)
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
            like.precision,
            like.experts,
            like.top_k,
            record.where,
        )

    return parse


def _not_understood(record: Record) -> str | None:
    version, op = record.integer("schema"), record.text("op").lower()
    if version > SCHEMA_VERSION:
        return f"schema is {version}, and this f4gemm reads up to {SCHEMA_VERSION}"
    if op and op not in (ops := _OPS if version > 1 else get_args(DenseOp)):
        return f"op is {op[:40]!r}, not {' or '.join(ops)}"
    if version == 1:  # which ignores every further column
        return None
    if (precision := record.text("precision").lower()) not in ("", *PRECISIONS):
        return f"precision is {precision[:40]!r}, not {' or '.join(PRECISIONS)}"
    if op not in STACK_OPS and (record.text("experts") or record.text("topk")):
        return f"experts or top_k is set, and {op} is dense"
    for key, index in record.columns.items():
        if key not in _TITLES and key not in _NOTE_KEYS and record.text(key):
            return f"the unknown column {record.titles[index][:40]!r} has a value"
    return None


def _cells(record: Record) -> dict[str, str]:
    cells = {}
    for key, index in record.columns.items():
        text = record.text(key)
        if text and key in _VARYING_KEYS and record.delimiter != ",":
            with suppress(ArgumentError):  # between commas, 8,599 and 16.384 would mean otherwise
                text = str(record.number(key) if key in ("us", "error") else record.integer(key))
        cells[_TITLES.get(key, record.titles[index].strip())] = text
    return cells


def _our_row(record: Record) -> Row:
    if not record.columns.keys() >= _OUR_KEYS:
        raise _bad_header(record)
    version = record.integer("schema")
    arch, kernel = printable(record.text("arch").lower()), printable(record.text("kernel"))
    if not arch or not kernel:
        raise record.fault(f"{'kernel' if arch else 'arch'} is empty")
    if arch == AITER_ARCH:
        kernel = short_name(kernel) or kernel
    op = record.choice("op", _OPS)
    return Row(
        arch,
        record.integer("computeunits"),
        printable(record.text("card")),
        op,
        record.integer("m"),
        record.integer("n"),
        record.integer("k"),
        Config(kernel, record.integer("splits", most=1 << MAX_LOG2_SPLITS)),
        _time(record),
        record.number("error"),
        record.choice("origin", _ORIGINS),
        printable(record.text("by")),
        record.choice("precision", PRECISIONS, "w4a4") if version > 1 else "w4a4",
        *expert_counts(record, op),
        record.where,
    )


def _aiter_row(record: Record) -> Row | None:
    name = printable(record.text("kernelname"))
    kernel = short_name(name)
    if kernel is None and "_ZN" not in name and "f4gemm_" not in name:
        return None  # a garbled object's name is kept, to be reported as unknown
    key = _aiter_key(record)
    return Row(
        key.arch,
        key.compute_units,
        "",
        key.op,
        key.m,
        key.n,
        key.k,
        Config(kernel or name, 1 << record.integer("splitk", 0, MAX_LOG2_SPLITS)),
        _time(record),
        record.number("errratio"),
        "measured",
        "aiter's tuner",
        where=record.where,
    )


def _aiter_key(record: Record) -> Key:
    arch, integer = printable(record.text("gfx").lower()) or AITER_ARCH, record.integer
    return Key(arch, integer("cunum"), "gemm", integer("m"), integer("n"), integer("k"))


def _time(record: Record) -> float | None:
    """aiter writes 0, -1 or inf where it has no time."""
    us = record.number("us")
    return us if us is not None and 0 < us < math.inf else None
