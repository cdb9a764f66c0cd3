"""Write tuning tables, so that a reader sees the whole old file or the whole new one."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from f4gemm._files import replacing
from f4gemm.hsaco.catalog import known, symbol_of
from f4gemm.tables.records import FORMULA_STARTS, NUMBER, column_key, printable
from f4gemm.tables.rows import COLUMNS, SCHEMA_VERSION, Key, Row, SkippedRow

AITER_COLUMNS = (
    *("gfx", "cu_num", "M", "N", "K", "kernelId", "splitK", "us", "kernelName"),
    *("tflops", "bw", "errRatio"),
)

Cells = Mapping[str, object]  # by column title


def write_table(path: Path, rows: Iterable[Row], skipped: Iterable[SkippedRow] = ()) -> None:
    """Our schema, sorted so that one weight's rows stand together. Skipped rows follow, whole."""
    ordered = sorted(rows, key=lambda r: (r.key._replace(m=0), r.m))
    kept = {frozenset(i for i in row.cells.items() if i[1]): row.cells for row in skipped}.values()
    titles = [*COLUMNS, *(title for cells in kept for title in cells)]
    _write_csv(path, titles, [*map(stored_cells, ordered), *kept])


def row_fields(row: Row) -> dict[str, object]:
    """A row by column, with its place, for JSON."""
    return {**stored_cells(row), "where": row.where}


def stored_cells(row: Row) -> Cells:
    values = (
        *(SCHEMA_VERSION, row.arch, row.compute_units, row.card, row.op, row.precision),
        *(row.experts or None, row.top_k or None, row.m, row.n, row.k),
        *(row.config.kernel, row.config.splits, row.us, row.error, row.origin, row.by),
    )
    return dict(zip(COLUMNS, values, strict=True))


def write_aiter_table(
    path: Path, rows: Iterable[Row], old: Sequence[tuple[Key, Cells]] = (), *, gfx_column: bool
) -> int:
    """aiter's schema; newer releases key on a leading `gfx` too. Rows must name known objects.

    They take the place of the `old` lines for their shapes, whose columns and order stay. Returns
    the number of lines.
    """
    new = _aiter_lines(rows)
    unwritten = dict(new)  # aiter refuses a shape that comes twice
    in_place = [unwritten.pop(key, None) if key in new else cells for key, cells in old]
    lines = [*filter(None, in_place), *unwritten.values()]
    titles = [title for _, cells in old for title in cells] or AITER_COLUMNS[not gfx_column :]
    _write_csv(path, titles, lines)
    return len(lines)


def _aiter_lines(rows: Iterable[Row]) -> dict[Key, Cells]:
    kernel_ids = {name: index for index, name in enumerate(known())}  # aiter goes by the name
    lines: dict[Key, Cells] = {}
    for row in sorted(rows, key=lambda r: (r.compute_units, r.m, r.n, r.k)):
        m, n, k, kernel = row.m, row.n, row.k, row.config.kernel
        moved = (m + n) * k // 2 + 2 * m * n
        rates = [round(x / row.us, 2) if row.us else 0 for x in (2e-6 * m * n * k, 1e-3 * moved)]
        line = (
            *(row.arch, row.compute_units, m, n, k, kernel_ids[kernel], row.config.log2_splits),
            *(row.us or 0, symbol_of(kernel), *rates, row.error or 0.0),
        )
        lines[row.key._replace(op="gemm")] = dict(zip(AITER_COLUMNS, line, strict=True))
    return lines


def _inert(value: object) -> object:
    """Text that no spreadsheet takes for a formula. The reader removes the quote mark."""
    if not isinstance(value, str):
        return value
    text = printable(value).strip()
    return f"'{text}" if text.startswith(FORMULA_STARTS) and not NUMBER.fullmatch(text) else text


def _write_csv(path: Path, titles: Iterable[str], lines: Iterable[Cells]) -> None:
    """Titles that differ only in spelling are one column. Cells under no title are left out."""
    header: dict[str, str] = {}
    for title in titles:
        header.setdefault(column_key(title), title)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, header.values()))
    for line in lines:
        cells = {column_key(title): cell for title, cell in line.items()}
        writer.writerow(_inert(cells.get(key)) for key in header)
    with replacing(path) as file:
        file.write(text.getvalue().encode())
