"""All that commands print. Results go to stdout, the rest to stderr, and text stays text."""

import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

from f4gemm.tables.records import printable


def say(text: str = "") -> None:
    print(_inert(text), flush=True)


def note(text: str) -> None:
    """Warnings, errors and progress, which must not mix with JSON."""
    print(_inert(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json_text(value), flush=True)


def json_text(value: object) -> str:
    """Strict JSON: NaN and infinity become null."""
    return json.dumps(_finite(value), indent=2, default=str)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of numbers are aligned right, and None is left blank. `header` may be empty.

    Nothing is wrapped or cut. rich's own tables take over a millisecond a row.
    """
    from rich.cells import cell_len

    columns = []
    for index, values in enumerate(zip_longest(*rows)):
        numeric = header and all(isinstance(value, int | float | None) for value in values)
        cells = [_cell(value) for value in (*header[index : index + 1], *values)]
        width = max(map(cell_len, cells))
        padded = ((cell, " " * (width - cell_len(cell))) for cell in cells)
        columns.append([gap + cell if numeric else cell + gap for cell, gap in padded])
    say("\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True)))


def print_fields(fields: Mapping[str, object]) -> None:
    """One name and value a line."""
    print_table((), ((name.replace("_", " "), value) for name, value in fields.items()))


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return " ".join(map(_cell, value))
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) >= 1 else f"{value:.3g}"
    return "" if value is None else printable(str(value))


def _inert(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
