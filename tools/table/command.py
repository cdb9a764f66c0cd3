"""`f4gemm table`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from f4gemm._errors import ArgumentError
from f4gemm._files import check_apart
from f4gemm.gpus import GPUS
from f4gemm.tables.lookup import default_tables, rows_in_use
from f4gemm.tables.reader import Table, read_aiter_lines, read_table
from f4gemm.tables.rows import COLUMNS, Row
from f4gemm.tables.writer import row_fields, stored_cells, write_aiter_table, write_table
from f4gemm.tools import options, output
from f4gemm.tools.table import audit

command = typer.Typer(
    help="Show, check, merge, compare and export tuning tables, in f4gemm's schema or aiter's.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Files = Annotated[
    list[Path] | None,
    typer.Argument(metavar="CSV", help="Default: the tables in use, in order of precedence."),
]
Output = Annotated[Path, typer.Option("-o", "--output", metavar="CSV", help="The file to write.")]


@command.command()
def show(
    files: Files = None,
    m: Annotated[int | None, options.M_OPTION] = None,
    n: Annotated[int | None, options.N_OPTION] = None,
    k: Annotated[int | None, options.K_OPTION] = None,
    arch: Annotated[str | None, options.arch("Only this architecture.")] = None,
    precision: Annotated[str | None, options.precision("Only this precision.")] = None,
    as_json: options.Json = False,
) -> None:
    """Print the rows; all, or those of one M, N, K, architecture or precision."""
    tables = {
        path: [
            row
            for row in rows
            if m in (None, row.m) and n in (None, row.n) and k in (None, row.k)
            if arch in (None, row.arch) and precision in (None, row.precision)
        ]
        for path, rows in _read(files).items()
    }
    if as_json:
        output.print_json([row_fields(row) for rows in tables.values() for row in rows])
        return
    for path, rows in tables.items():
        output.say(f"{path}: {len(rows)} rows")
        if rows:
            output.print_table(COLUMNS[1:], ([*stored_cells(row).values()][1:] for row in rows))


@command.command()
def check(files: Files = None, as_json: options.Json = False) -> None:
    """Report rows that are unsafe, unknown or shadowed. Exits with 1 for the first two."""
    tables = list(_read(files).values())
    rows, findings = [row for table in tables for row in table], list(audit.check(tables))
    faults = sum(finding.is_fault for finding in findings)
    if as_json:
        listed = [{"kind": f.kind, "cause": f.cause, "row": row_fields(f.row)} for f in findings]
        output.print_json({"rows": len(rows), "faults": faults, "findings": listed})
    else:
        for finding in findings:
            output.say(str(finding))
        output.say(f"{len(rows)} rows checked, {faults} unsafe or unknown")
    for line in audit.callers(rows):
        output.note(line)
    if faults:
        raise typer.Exit(1)


@command.command(short_help="Combine tables into one.")
def merge(
    files: Annotated[list[Path], typer.Argument(metavar="CSV", help="Earlier files win.")],
    to: Output,
    fastest: Annotated[
        bool, typer.Option("--fastest", help="Keep the fastest row, whichever file has it.")
    ] = False,
    drop_unsafe: Annotated[
        bool, typer.Option("--drop-unsafe", help="Leave out the rows that fail `table check`.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a table in f4gemm's schema: one row for each GPU, operation, precision and shape."""
    check_apart("-o", to, files)
    named = _read_named(files)
    tables = [audit.without_faults(table.rows) if drop_unsafe else table.rows for table in named]
    rows = audit.merge(tables, fastest=fastest)
    write_table(to, rows, [row for table in named for row in table.skipped])
    if faults := list(filter(None, map(audit.fault, rows))):
        output.note("\n".join(map(str, faults)))
        output.note(f"{len(faults)} rows are unsafe or unknown; --drop-unsafe leaves them out")
    read, offered = sum(len(table.rows) for table in named), sum(map(len, tables))
    left_out = {
        "it names no code object": sum(table.without_object for table in named),
        "it is unsafe or unknown": read - offered,
        "another row has the same key": offered - len(rows),
    }
    _report_written(to, len(rows), +Counter(left_out), as_json)


@command.command(short_help="Compare two tables.")
def diff(
    old: Annotated[Path, typer.Argument(help="The table before.")],
    new: Annotated[Path, typer.Argument(help="The table after.")],
    as_json: options.Json = False,
) -> None:
    """List the shapes that only one table has, or for which the two choose differently."""
    tables = _read([old, new])
    changes = audit.diff(tables[old], tables[new])
    if as_json:
        output.print_json(
            [
                {"old": c.old and row_fields(c.old), "new": c.new and row_fields(c.new)}
                for c in changes
            ]
        )
        return
    if changes:
        key = "arch", "compute_units", "op", "M", "N", "K", "precision", "experts", "top_k"
        shown = len(key) if any(change.key.experts for change in changes) else -2
        lines = ((*c.key[:shown], *_choice(c.old), *_choice(c.new)) for c in changes)
        output.print_table([*key[:shown], "old", "splits", "us", "new", "splits", "us"], lines)
    output.say(f"{len(changes)} shapes differ")


@command.command(short_help="Write a table that aiter loads.")
def export(
    to: Output,
    files: Files = None,
    gfx: Annotated[
        bool, typer.Option("--gfx", help="Add the leading gfx column of newer aiter releases.")
    ] = False,
    update: Annotated[
        Path | None,
        typer.Option(metavar="CSV", help="aiter's table: keep its columns, and its other rows."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write the safe, measured rows that name aiter's objects, for AITER_CONFIG_GEMM_A4W4."""
    if gfx and update:
        raise ArgumentError("--update keeps that table's own columns; drop --gfx")
    tables = _read(files)
    check_apart("-o", to, [*tables, *filter(None, [update])])
    reasons = {row: audit.unexportable(row) for rows in tables.values() for row in rows}
    usable = [[row for row in rows if not reasons[row]] for rows in tables.values()]
    rows = audit.for_aiter(audit.merge(usable))
    left_out = Counter(filter(None, reasons.values()))
    left_out["another row has the same shape"] = sum(map(len, usable)) - len(rows)
    if not rows:
        raise ArgumentError(
            f"no row can be exported ({'; '.join(+left_out) or 'there are none'}); make some with"
            " `F4GEMM_KERNELS=aiter f4gemm tune --op gemm`"
        )
    written = write_aiter_table(
        to, rows, read_aiter_lines(update) if update else (), gfx_column=gfx
    )
    if update:
        output.note(f"{written - len(rows)} rows are kept from {update}")
    _report_written(to, written, +left_out, as_json)


def _read(files: Sequence[Path] | None) -> dict[Path, Sequence[Row]]:
    if not files:
        return {path: rows_in_use(path) for arch in GPUS for path in default_tables(arch)}
    return {table.path: table.rows for table in _read_named(files)}


def _read_named(files: Sequence[Path]) -> list[Table]:
    tables = [read_table(path) for path in dict.fromkeys(files)]
    for table in tables:
        table.warn_of_skipped()
        if table.without_object:
            output.note(
                f"{table.path}: {table.without_object} rows name no code object, like Composable"
                " Kernel's, and are left out; `table export --update` keeps them"
            )
    return tables


def _choice(row: Row | None) -> tuple[object, ...]:
    return (*row.config, row.us) if row else ("-", None, None)


def _report_written(path: Path, rows: int, left_out: Counter[str], as_json: bool) -> None:
    if as_json:
        output.print_json({"table": path, "rows": rows, "left_out": left_out})
        return
    output.say(f"wrote {rows} rows to {path}")
    for reason, count in left_out.items():
        output.say(f"left out {count}: {reason}")
