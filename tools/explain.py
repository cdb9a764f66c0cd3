"""`f4gemm explain`."""

import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from f4gemm._errors import ArgumentError
from f4gemm.gpus import DEFAULT_ARCH
from f4gemm.launcher.explanation import explain
from f4gemm.plan.config import Op
from f4gemm.quant.constants import Precision
from f4gemm.tools import options, output


def command(
    m: Annotated[int, options.M_OPTION],
    n: Annotated[int, options.N_OPTION],
    k: Annotated[int, options.K_OPTION],
    op: Annotated[Op | None, options.op("Default: quant_gemm, or experts.")] = None,
    experts: Annotated[int | None, options.EXPERTS_OPTION] = None,
    top_k: Annotated[int | None, options.TOP_K_OPTION] = None,
    precision: Annotated[Precision, options.precision("Bits of the weights and of A.")] = "w4a4",
    arch: Annotated[str, options.arch("The GPU to plan for.")] = DEFAULT_ARCH,
    table: Annotated[
        list[Path] | None,
        typer.Option(metavar="CSV", help="Use this table instead of the usual ones. Repeatable."),
    ] = None,
    no_tables: Annotated[
        bool, typer.Option("--no-tables", help="Ask the cost model alone.")
    ] = False,
    top: Annotated[int, typer.Option(min=0, help="Lines of the ranking; JSON has all.")] = 5,
    as_json: options.Json = False,
) -> None:
    """Show which kernel a shape gets, why, and what it launches. Needs no GPU.

    Example: f4gemm explain -m 64 -n 7168 -k 2048
    """
    if table and no_tables:
        raise ArgumentError("--table and --no-tables contradict each other; pass one")
    tables = [] if no_tables else table or None
    op, experts, top_k = options.operation(op, experts, top_k)
    found = explain(
        m, n, k, op=op, arch=arch, tables=tables, precision=precision, experts=experts, top_k=top_k
    )
    if as_json:
        output.print_json(found)
        return
    print_choice(found)
    if found["m"] < m:
        output.say(f"\nThe {m:,} tokens run in chunks of {found['m']:,}; this is the first.")
    if ranking := found["modelled"][:top]:
        output.say("\nRanking by the cost model (times are modelled, not measured):")
        columns = list(dict.fromkeys(key for entry in ranking for key in entry))
        output.print_table(columns, ([entry.get(key) for key in columns] for entry in ranking))
    for number, launch in enumerate(found["launches"], 1):
        output.say(f"\nLaunch {number}: {launch['symbol']}")
        shape = {key: value for key, value in launch.items() if key not in ("symbol", "args")}
        output.say(_assignments(shape))
        output.say(_assignments(launch["args"]))


def print_choice(found: dict[str, Any]) -> None:
    splits = f" in {found['splits']} splits" if found["splits"] > 1 else ""
    stack = ", top {top_k} of {experts} experts" if "experts" in found else ""
    output.print_fields(
        {
            "shape": ("{op} at {precision}, M={m} N={n} K={k}" + stack).format_map(found),
            "kernel": f"{found['kernel']} for {found['arch']}{splits}",
            "why": f"{found['origin']}: {found['reason']}",
            "scratch": f"{found['scratch_bytes']:,} bytes",
        }
    )


def _assignments(values: dict[str, Any]) -> str:
    text = " ".join(f"{name}={value}".replace(" ", "") for name, value in values.items())
    return textwrap.indent(textwrap.fill(text, width=98), "  ")
