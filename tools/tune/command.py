"""`f4gemm tune`."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from f4gemm._errors import ArgumentError
from f4gemm._files import check_apart, check_writable
from f4gemm.gpus import GPUS
from f4gemm.plan.config import Op
from f4gemm.tables.shapes import Shape, model_shapes, read_shapes, usual_batch_sizes
from f4gemm.tables.writer import row_fields
from f4gemm.tools import options, output
from f4gemm.tools.table import audit
from f4gemm.tools.tune import search
from f4gemm.tools.tune.messages import Effort
from f4gemm.tools.tune.search import Report, Result, Settings
from f4gemm.tools.tune.store import existing_table, wait_for_ranks
from f4gemm.tools.tune.worker import real_gpu

_USUAL = Settings()
_SHAPE_SOURCES = "pass -i shapes.csv, --config config.json, or -m M -n N -k K"


class Parser(TyperCommand):
    """-k is K in our other commands, and a switch in aiter's tuner. A number after it decides."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        respelled = [
            "--splitK" if word == "-k" and not after.removeprefix("-")[:1].isdecimal() else word
            for word, after in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, respelled)


def _count(*names: str, least: int = 1, about: str) -> Any:
    return typer.Option(*names, min=least, metavar="N", help=about)


def command(
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            "-i", "--untune_file", metavar="CSV", help="M,N,K rows, or a miss log. Repeatable."
        ),
    ] = None,
    table: Annotated[
        Path, typer.Option("-o", "--tune_file", metavar="CSV", help="The table to make or extend.")
    ] = Path("f4gemm_tuned.csv"),
    config: Annotated[
        Path | None, typer.Option(metavar="JSON", help="A model's config.json, or its folder.")
    ] = None,
    tp: Annotated[int | None, _count(about="Tensor-parallel size for --config.")] = None,
    m: Annotated[
        list[str] | None,
        typer.Option(
            "-m",
            "--batch-sizes",
            metavar="M,M,...",
            help="For --config, or -n and -k. Default: powers of two up to 8192.",
        ),
    ] = None,
    n: Annotated[int | None, options.N_OPTION] = None,
    k: Annotated[int | None, options.K_OPTION] = None,
    experts: Annotated[int | None, options.EXPERTS_OPTION] = None,
    top_k: Annotated[int | None, options.TOP_K_OPTION] = None,
    op: Annotated[Op | None, options.op("Default: a CSV's, or quant_gemm and experts.")] = None,
    precision: Annotated[
        options.Repeated, options.precision("Repeatable. Default: a CSV's column, or else w4a4.")
    ] = None,
    bf16_splits: Annotated[
        bool,
        typer.Option("--splitK", help="Also try aiter's split-K, which adds in bf16. Or -k alone."),
    ] = False,
    max_error: Annotated[
        float,
        typer.Option("--errRatio", help="Largest share of outputs outside rtol = atol = 1e-2."),
    ] = _USUAL.max_error,
    warmup: Annotated[int, _count(least=0, about="Untimed calls.")] = _USUAL.effort.warmup,
    iters: Annotated[int, _count(about="Fewest calls in a timed graph.")] = _USUAL.effort.iters,
    replays: Annotated[int, _count(about="Timed runs of the graph.")] = _USUAL.effort.replays,
    cold_mib: Annotated[int, _count(about="MiB of weight copies to rotate over.")] = (
        _USUAL.effort.cold_bytes >> 20
    ),
    finalists: Annotated[int, _count(about="Candidates to time in full.")] = _USUAL.finalists,
    max_candidates: Annotated[int | None, _count(about="Try N: each family's best first.")] = None,
    timeout: Annotated[int, _count(about="Seconds after which a trial has hung.")] = _USUAL.timeout,
    retune: Annotated[
        bool, typer.Option("--all", help="Also measure shapes that the table already has.")
    ] = False,
    modelled: Annotated[
        str | None, options.arch("Use no GPU: write this architecture's modelled choices.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Time every kernel that suits each shape on this GPU, check it, and write the winners.

    Run it again after a kill and it resumes. Under torchrun the ranks share the shapes.

    \b
    Examples:
      f4gemm tune --config Llama-3.1-70B/config.json --tp 8 -m 1,16,64 -o llama.csv
      f4gemm tune -m 1,16,64 -n 7168 -k 2048
      f4gemm tune -n 2880 -k 2880 --experts 128 --top-k 4 --precision w4a16
    """
    if not 0 <= max_error <= 1:
        raise ArgumentError(f"--errRatio is {max_error}; pass a share from 0 to 1")
    shapes = _shapes(inputs or [], config, tp, m, n, k, op, experts, top_k)
    shapes = [s._replace(precision=each) for s in shapes for each in precision or [s.precision]]
    check_apart("-o", table, [*(inputs or []), *([config] if config else [])])
    check_writable(table)
    effort = Effort(warmup, iters, replays, cold_mib << 20)
    settings = Settings(effort, finalists, max_candidates, max_error, bf16_splits, retune, timeout)
    if modelled is None:
        results = _measure(shapes, table, settings)
    elif settings == _USUAL:
        results = search.model(shapes, table, GPUS[modelled].device)
        for result in results:
            output.note(_summary(result))
    else:
        raise ArgumentError("--modelled times nothing, so it takes no option about timing")

    rows = [result.row for result in results if result.row]
    done = len(rows)
    for line in audit.callers(rows):
        output.note(line)
    if modelled:  # a measured row in any table goes before these
        for kind, row, cause in audit.check([existing_table(table).rows]):
            if kind == "duplicate":
                output.note(f"{row.where}: no call will use this row: {cause}")
    if as_json:
        output.print_json({"table": table, "shapes": list(map(_result_fields, results))})
    else:
        output.say(f"{done} of {len(results)} shapes are in {table}")
        if done:
            output.say(f"To use it: export F4GEMM_TABLES={shlex.quote(str(table.absolute()))}")
    if done < len(results):
        raise typer.Exit(1)


def _shapes(
    inputs: list[Path],
    config: Path | None,
    tp: int | None,
    m: list[str] | None,
    n: int | None,
    k: int | None,
    op: Op | None,
    experts: int | None,
    top_k: int | None,
) -> list[Shape]:
    if tp and not config:
        raise ArgumentError("--tp needs --config")
    if bool(n) != bool(k):
        raise ArgumentError("a shape needs -n and -k; pass both, each with a number")
    if m and not (config or n):
        raise ArgumentError("-m needs --config, or -n and -k; a CSV gives its own M")
    if (experts or top_k) and not n:
        raise ArgumentError("--experts and --top-k need -n and -k")
    batch_sizes = _batch_sizes(",".join(m)) if m else ()
    shapes = [shape for path in inputs for shape in read_shapes(path, op)]
    if config:
        shapes += model_shapes(config, tp or 1, batch_sizes, op)
    if n and k:
        op, experts, top_k = options.operation(op, experts, top_k)
        sizes = batch_sizes or usual_batch_sizes(op)
        shapes += [Shape(op, size, n, k, experts=experts, top_k=top_k) for size in sizes]
    if not shapes:
        raise ArgumentError(f"there is no shape to tune; {_SHAPE_SOURCES}")
    return shapes


def _batch_sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise ArgumentError(f"-m is {text!r}; pass whole numbers, as in 1,16,64") from None


def _measure(shapes: list[Shape], table: Path, settings: Settings) -> list[Result]:
    rank, ranks, ordinal = _place()
    settings = settings._replace(rank=rank, ranks=ranks)
    count = len(search.distinct(shapes)[rank::ranks])
    results = []
    with _progress_bar(shown=rank == 0 and sys.stderr.isatty()) as report:
        for result in search.tune(shapes, table, settings, partial(real_gpu, ordinal), report):
            results.append(result)
            label = f"rank {rank}: " if ranks > 1 else ""
            output.note(f"[{label}{len(results)}/{count}] {_summary(result)}")
    if ranks > 1 and not all(result.row for result in results):
        wait_for_ranks(table)  # torchrun kills them all as soon as one exits with a failure
    return results


def _place() -> tuple[int, int, int]:
    """This process's rank, the number of ranks and its GPU, as torchrun sets them."""
    if "LOCAL_RANK" not in os.environ:  # clusters set RANK for a whole job, too
        return 0, 1, 0
    values = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
        raise ArgumentError(
            f"RANK, WORLD_SIZE and LOCAL_RANK are {values}; run under torchrun, or unset them"
        )
    rank, ranks, ordinal = map(int, values)
    return rank, ranks, ordinal


@contextmanager
def _progress_bar(shown: bool) -> Iterator[Report]:
    from rich import console, progress

    label = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    terminal = console.Console(stderr=True, quiet=not shown)
    with progress.Progress(
        *columns, label, console=terminal, transient=True, disable=not shown
    ) as bar:
        task = bar.add_task("starting the GPU", total=None)
        yield lambda at: bar.update(
            task, completed=at.done, total=at.total, description=at.activity
        )


def _summary(result: Result) -> str:
    shape, row, outcomes = result
    label = f"{shape.where}: {shape}" if shape.where else shape
    if row is None:
        lines = [f"{label}: no row, as all {len(outcomes)} candidates were dropped"]
    else:
        among = f"best of {len(outcomes)}" if outcomes else row.origin
        kept = ", kept from the table" if row.where else ""
        time = f", {row.us:.2f} µs" if row.us else ""
        lines = [f"{label}: {row.config}{time} ({among}{kept})"]
    dropped: dict[str, list[str]] = {}
    for config, (status, _, _, detail) in outcomes.items():
        if status != "timed":
            dropped.setdefault(f"{status}: {detail}", []).append(str(config))
    lines += [f"  dropped {', '.join(names)}; {cause}" for cause, names in dropped.items()]
    return "\n".join(lines)


def _result_fields(result: Result) -> dict[str, object]:
    op, m, n, k, precision, experts, top_k, where = result.shape
    candidates = [c._asdict() | outcome._asdict() for c, outcome in result.outcomes.items()]
    row = row_fields(result.row) if result.row else None
    return {
        "op": op,
        "precision": precision,
        "m": m,
        "n": n,
        "k": k,
        **({"experts": experts, "top_k": top_k} if experts else {}),
        "from": where,
        "row": row,
        "candidates": candidates,
    }
