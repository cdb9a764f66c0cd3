"""Write tuning tables, so that a reader sees the whole old file or the whole new one."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from f4gemm._files import replacing
from f4gemm.hsaco.catalog import known, symbol_of
from f4gemm.tables.records import FORMULA_STARTS, column_key, printable
from f4gemm.tables.rows import COLUMNS, SCHEMA_VERSION, Row, SkippedRow

AITER_COLUMNS = (
    *("gfx", "cu_num", "M", "N", "K", "kernelId", "splitK", "us", "kernelName"),
    *("tflops", "bw", "errRatio"),
)


def write_table(path: Path, rows: Iterable[Row], skipped: Iterable[SkippedRow] = ()) -> None:
    """Our schema, sorted so that one weight's rows stand together. Skipped rows follow, whole."""
    ordered = sorted(rows, key=lambda r: (r.key._replace(m=0), r.m))
    titles = {column_key(title): title for title in COLUMNS}
    kept = [
        {titles.setdefault(column_key(title), title): cell for title, cell in row.cells.items()}
        for row in skipped
    ]
    header = list(titles.values())
    blanks = [None] * (len(header) - len(COLUMNS))
    lines = [(*stored_values(row), *blanks) for row in ordered]
    lines += dict.fromkeys(tuple(cells.get(title, "") for title in header) for cells in kept)
    _write_csv(path, header, lines)


def stored_values(row: Row) -> tuple[str | int | float | None, ...]:
    """A row's value for each of COLUMNS."""
    return (
        *(SCHEMA_VERSION, row.arch, row.compute_units, row.card, row.op, row.precision),
        *(row.experts or None, row.top_k or None, row.m, row.n, row.k),
        *(row.config.kernel, row.config.splits, row.us, row.error, row.origin, row.by),
    )


def row_fields(row: Row) -> dict[str, object]:
    """A row by column, with its place, for JSON."""
    return dict(zip(COLUMNS, stored_values(row), strict=True)) | {"where": row.where}


def write_aiter_table(path: Path, rows: Iterable[Row], *, gfx_column: bool) -> None:
    """aiter's schema. Rows must name known objects; newer aiter keys on a leading `gfx` too."""
    kernel_ids = {name: index for index, name in enumerate(known())}  # aiter goes by the name
    first = 0 if gfx_column else 1
    lines = []
    for row in sorted(rows, key=lambda r: (r.compute_units, r.m, r.n, r.k)):
        m, n, k, kernel = row.m, row.n, row.k, row.config.kernel
        moved = (m + n) * k // 2 + 2 * m * n
        rates = [round(x / row.us, 2) if row.us else 0 for x in (2e-6 * m * n * k, 1e-3 * moved)]
        line = (
            *(row.arch, row.compute_units, m, n, k, kernel_ids[kernel], row.config.log2_splits),
            *(row.us or 0, symbol_of(kernel), *rates, row.error or 0.0),
        )
        lines.append(line[first:])
    _write_csv(path, AITER_COLUMNS[first:], lines)


def _inert(value: object) -> object:
    """Text that no spreadsheet takes for a formula. The reader removes the quote mark."""
    if not isinstance(value, str):
        return value
    text = printable(value).strip()
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text


def _write_csv(path: Path, header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(_inert, line) for line in (header, *lines))
    with replacing(path) as file:
        file.write(text.getvalue().encode())
