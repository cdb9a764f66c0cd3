"""Read a CSV with M, N and K columns, however a person or a spreadsheet saved it."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from f4gemm._errors import ArgumentError

MAX_FILE_BYTES = 64 << 20  # about 400,000 rows
MAX_INTEGER = 2**31 - 1

_HEADER_SEARCH_LINES = 100
_DELIMITERS = ",;\t|"
_COMMENTS = ("#", "```")
_SHAPE = frozenset("mnk")
_EMPTY = frozenset({"", "nan", "na", "n/a", "null", "none", "-"})
NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf", re.ASCII | re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}([., '])\d{3}(?:\1\d{3})*([.,]\d+)?", re.ASCII)

FORMULA_STARTS = ("=", "+", "-", "@")
_QUOTED_FORMULAS = tuple(f"'{start}" for start in FORMULA_STARTS)

Choice = TypeVar("Choice", bound=str)


class Record(NamedTuple):
    """One data line. Columns are asked for by `column_key`."""

    where: str  # "file:line"
    columns: Mapping[str, int]
    titles: Sequence[str]  # as the header spells them
    cells: Sequence[str]
    delimiter: str

    def fault(self, cause: str) -> ArgumentError:
        return ArgumentError(f"{self.where}: {cause}")

    def bad_cell(self, column: str, remedy: str) -> ArgumentError:
        title = column.upper() if column in _SHAPE else column.replace("topk", "top_k")
        return self.fault(f"{title} is {self.text(column)[:40]!r}{remedy}")

    def text(self, column: str) -> str:
        """The cell, or "" if the file has no such column."""
        index = self.columns.get(column)
        if index is None:
            return ""
        cell = self.cells[index].strip()
        return cell[1:] if cell.startswith(_QUOTED_FORMULAS) else cell

    def choice(
        self, column: str, allowed: Sequence[Choice], default: Choice | None = None
    ) -> Choice:
        cell = self.text(column).lower() or default
        for value in allowed:
            if cell == value:
                return value
        raise self.bad_cell(column, f"; expected {' or '.join(allowed)}")

    def number(self, column: str) -> float | None:
        """The cell's value, or None if it is empty."""
        cell = self.text(column)
        if NUMBER.fullmatch(cell):
            return float(cell)
        if cell.lower() in _EMPTY:
            return None
        plain = cell
        if grouped := _GROUPED.fullmatch(cell):
            mark, fraction = grouped.groups()
            if fraction or cell.count(mark) > 1 or mark not in ".,":
                plain = cell[: grouped.start(2) if fraction else None].replace(mark, "")
                plain += fraction or ""
            elif mark == self.delimiter:
                raise self.bad_cell(column, ", which can be read two ways; use no comma")
        plain = plain.replace(",", ".")
        if not NUMBER.fullmatch(plain):
            raise self.bad_cell(column, "; expected a number")
        return float(plain)

    def integer(self, column: str, least: int = 1, most: int = MAX_INTEGER) -> int:
        cell = self.text(column)
        if cell.isdecimal() and len(cell) < 20 and least <= (whole := int(cell)) <= most:
            return whole
        value: float | None
        grouped = _GROUPED.fullmatch(cell)
        if grouped and not grouped[2] and (self.delimiter, grouped[1]) != (",", "."):
            # Between commas a point is a decimal point. Elsewhere 16.384 can only be 16384, but
            # 4.000 may be 4.
            if grouped[1] != self.delimiter and cell.endswith((".000", ",000")):
                raise self.bad_cell(column, ", which can be read two ways; use digits only")
            value = float(cell.replace(grouped[1], ""))
        else:
            value = self.number(column)
        if value is None or not math.isfinite(value) or value % 1 or not least <= value <= most:
            raise self.bad_cell(column, f"; expected a whole number from {least} to {most}")
        return int(value)


@lru_cache(maxsize=256)
def column_key(title: str) -> str:
    """A column's title without case, spaces or punctuation: `cu_num` and `CU num` are `cunum`."""
    return re.sub(r"[\W_]+", "", title).lower()


def read_text(path: Path) -> str:
    """A small text file in any encoding that Excel or Notepad writes."""
    try:
        if path.exists() and not path.is_file():
            raise ArgumentError(f"{str(path)!r} is not a regular file")
        size = path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise ArgumentError(
                f"{str(path)!r} has {size} bytes, and the limit is {MAX_FILE_BYTES >> 20} MiB"
            )
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {str(path)!r}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    # Files joined by `cat` have a byte order mark each; spreadsheets write no-break spaces.
    return text.replace("\ufeff", "").replace("\u00a0", " ").replace("\u202f", " ")


def read_records(path: Path) -> Iterator[Record]:
    """The data lines. A further header starts a new section, as in files that were joined."""
    name = printable(str(path))
    stream = io.StringIO(read_text(path), newline=None)
    title_lines, delimiter = _find_header(stream, name)
    stream.seek(0)
    # Comments are blanked before parsing, so that a quote mark in one opens no string.
    lines = (
        "" if line.startswith(_COMMENTS) else line for line in islice(stream, title_lines, None)
    )
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    columns: dict[str, int] = {}
    titles: list[str] = []
    width = 0
    line = title_lines + 1
    try:
        for cells in reader:
            where, first, line = f"{name}:{line}", line, title_lines + reader.line_num + 1
            if line > first + 1 and any(cell.count(delimiter) >= width - 1 for cell in cells):
                raise ArgumentError(f"{where}: an unclosed quote mark hides the rows below it")
            if not "".join(cells).strip():
                continue
            at_m = cells[columns["m"]].strip() if 0 <= columns.get("m", -1) < len(cells) else ""
            if not at_m.isdigit() and _is_header(cells):
                columns, titles = _columns(cells, where), cells
                width = max(columns.values()) + 1
            elif len(cells) < width or "".join(cells[width:]).strip():
                raise ArgumentError(f"{where}: {len(cells)} fields, but the header has {width}")
            else:
                yield Record(where, columns, titles, cells, delimiter)
    except csv.Error as error:
        raise ArgumentError(f"{name}:{line}: {error}") from None


def printable(text: str) -> str:
    """Text that cannot steer a terminal or break a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def _is_header(cells: Sequence[str]) -> bool:
    return _SHAPE.issubset(map(column_key, cells))


def _columns(cells: Sequence[str], where: str) -> dict[str, int]:
    columns: dict[str, int] = {}
    for index, title in enumerate(cells):
        if (key := column_key(title)) and columns.setdefault(key, index) != index:
            raise ArgumentError(f"{where}: the header has column {title[:40]!r} twice")
    return columns


def _find_header(stream: io.StringIO, name: str) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter that it uses."""
    for index, line in enumerate(islice(stream, _HEADER_SEARCH_LINES)):
        if line.startswith(_COMMENTS):
            continue
        for delimiter in _DELIMITERS:
            if _is_header(line[:4096].split(delimiter)):
                return index, delimiter
    raise ArgumentError(
        f"{name}:1: no header with columns M, N and K in the first {_HEADER_SEARCH_LINES} lines;"
        " expected CSV text"
    )
