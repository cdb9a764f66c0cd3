"""`f4gemm bench`: time `quant_gemm` on this GPU, beside the floor and the installed peers."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from f4gemm._errors import ArgumentError, LaunchError, MissingDependencyError
from f4gemm._files import check_writable, replacing
from f4gemm.plan.problems import MAX_K, MAX_M, MAX_N
from f4gemm.tools import output
from f4gemm.tools.bench import report
from f4gemm.tools.bench.report import Result
from f4gemm.tools.bench.shapes import SETS, Shape
from f4gemm.tools.options import K_OPTION, M_OPTION, N_OPTION, Json

_DEFAULT_SETS = ("task", "decode", "prefill")
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def command(
    sets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SET]...",
            help=f"Any of {', '.join(SETS)}, or all. Default: {', '.join(_DEFAULT_SETS)}.",
        ),
    ] = None,
    m: Annotated[int | None, M_OPTION] = None,
    n: Annotated[int | None, N_OPTION] = None,
    k: Annotated[int | None, K_OPTION] = None,
    tuned: Annotated[
        bool, typer.Option("--tuned", help="Also find and time the fastest candidate kernel.")
    ] = False,
    cold_mib: Annotated[
        int, typer.Option(min=1, help="Weight copies to rotate over, for each contender.")
    ] = 3072,
    save: Annotated[Path | None, typer.Option(help="Write the results to this JSON file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Write a plot: .png, .svg or .pdf.")] = None,
    json: Json = False,
) -> None:
    """Time quant_gemm with cold weights, beside bf16 and Humming if installed. Checks each result.

    Give named sets, one shape with -m -n -k, or both.
    """
    shapes = _shapes(sets or [], m, n, k)
    _check_outputs(save, plot)
    results, machine = _run(shapes, cold_mib << 20, tuned)
    document = machine | {
        "cold_mib": cold_mib,
        "summary": report.summary(results),
        "results": [dataclasses.asdict(result) for result in results],
    }
    if json:
        output.print_json(document)
    else:
        output.say(f"{machine['card']}, torch {machine['torch']}")
        report.print_results(results)
    if save:
        with replacing(save) as file:
            file.write(output.json_text(document).encode())
    if plot:
        with replacing(plot) as file:
            file.write(report.plot(results, str(machine["card"]), plot.suffix[1:].lower()))
    for result in results:
        for name in result.wrong:
            output.note(f"error: {name} is off by {result.error[name]:.2e} at {result.shape}")
    if any(result.wrong for result in results):
        raise typer.Exit(1)


def _shapes(
    sets: list[str], m: int | None, n: int | None, k: int | None
) -> list[tuple[str, Shape]]:
    if unknown := [name for name in sets if name not in (*SETS, "all")]:
        raise ArgumentError(f"there is no set {unknown[0]!r}; pass {', '.join(SETS)} or all")
    if (m, n, k) == (None, None, None):
        given, sets = [], sets or list(_DEFAULT_SETS)
    elif m is None or n is None or k is None:
        raise ArgumentError("a shape needs all of -m, -n and -k")
    elif n % 16 or k % 32 or m > MAX_M or n > MAX_N or k > MAX_K:
        raise ArgumentError(
            f"the shape is {m, n, k}; pass N in 16s and K in 32s, up to {MAX_M, MAX_N, MAX_K}"
        )
    else:
        given = [("given", (m, n, k))]
    names = [name for name in SETS if name in sets or "all" in sets]
    return [(name, shape) for name in names for shape in SETS[name]] + given


def _check_outputs(save: Path | None, plot: Path | None) -> None:
    """Before the minutes of measuring, not after."""
    if plot and plot.suffix.lower() not in _PLOT_FORMATS:
        raise ArgumentError(f"--plot is {str(plot)!r}; end it in {', '.join(_PLOT_FORMATS)}")
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise MissingDependencyError("--plot needs matplotlib: pip install matplotlib")
    if plot and save and plot.resolve() == save.resolve():
        raise ArgumentError(f"--save and --plot are both {str(plot)!r}; name two files")
    for path in filter(None, (save, plot)):
        check_writable(path)


def _run(
    shapes: list[tuple[str, Shape]], cold_bytes: int, tuned: bool
) -> tuple[list[Result], dict[str, object]]:
    import torch

    from f4gemm.launcher.backends import driver_for
    from f4gemm.tools.bench.measure import measure
    from f4gemm.tools.bench.peers import installed_peers

    if not torch.cuda.is_available() or driver_for(torch.empty(0, device="cuda").device) is None:
        raise LaunchError(
            "bench needs a Hopper or gfx950 GPU and its backend, since the emulator's time says "
            "nothing; `f4gemm launch` checks a result without one"
        )
    peers, results = installed_peers(), []
    for number, (group, shape) in enumerate(shapes, start=1):
        output.note(f"[{number}/{len(shapes)}] {group} {shape}")
        try:
            results.append(measure(group, shape, peers, cold_bytes, tuned))
        except torch.OutOfMemoryError as error:
            raise LaunchError(f"{shape} does not fit on the GPU; lower --cold-mib") from error
        torch.cuda.empty_cache()  # each graph leaves a pool of its own behind
    return results, {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
