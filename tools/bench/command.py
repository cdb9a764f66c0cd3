"""`f4gemm bench`: time f4gemm on this GPU, beside the floor and the installed peers."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from f4gemm._errors import ArgumentError, LaunchError, MissingDependencyError
from f4gemm._files import check_writable, replacing
from f4gemm.gpus import gpu_titles
from f4gemm.plan.problems import MAX_K, MAX_M, MAX_N
from f4gemm.quant.constants import Precision
from f4gemm.tools import options, output
from f4gemm.tools.bench import report
from f4gemm.tools.bench.report import Result
from f4gemm.tools.bench.shapes import SETS, Shape
from f4gemm.tools.options import K_OPTION, M_OPTION, N_OPTION, Json

if TYPE_CHECKING:
    import torch

    from f4gemm.tools.bench.measure import Method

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
    precision: Annotated[
        options.Repeated,
        options.precision("Repeatable; all share the peers' times. Default: w4a4."),
    ] = None,
    back_to_back: Annotated[
        bool, typer.Option("--back-to-back", help="Let no kernel write A between the calls.")
    ] = False,
    host_time: Annotated[
        bool, typer.Option("--host-time", help="Measure host time while M changes at random.")
    ] = False,
    tuned: Annotated[
        bool, typer.Option("--tuned", help="Also find and time the fastest candidate kernel.")
    ] = False,
    cold_mib: Annotated[
        int, typer.Option(min=1, help="Weight copies to rotate over, for each contender.")
    ] = options.COLD_MIB,
    save: Annotated[Path | None, typer.Option(help="Write the results to this JSON file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Write a plot: .png, .svg or .pdf.")] = None,
    json: Json = False,
) -> None:
    """Time f4gemm with cold weights, beside bf16 and Humming if installed. Checks each result.

    A kernel writes A before each call, as in a model. Give named sets, one shape with -m -n -k,
    --host-time, or any of these together.
    """
    shapes = _shapes(sets or [], m, n, k)
    if not shapes and not host_time:
        shapes = _shapes(list(_DEFAULT_SETS), m, n, k)
    if not shapes and (tuned or back_to_back or plot):
        raise ArgumentError("--tuned, --back-to-back and --plot need a set or a shape")
    _check_outputs(save, plot)
    import torch

    from f4gemm.tools.bench.host import changing_m_us
    from f4gemm.tools.bench.measure import Method
    from f4gemm.tools.bench.peers import installed_peers

    device, card = _gpu()
    precisions: list[Precision] = list(dict.fromkeys(precision or ["w4a4"]))
    method = Method(device, precisions, installed_peers(), cold_mib << 20, tuned, not back_to_back)
    host_us = {each: changing_m_us(device, each) for each in precisions if host_time}
    results = _run(shapes, method)
    document = {
        "card": card,
        "torch": torch.__version__,
        "method": "back to back" if back_to_back else "chained",
        "cold_mib": cold_mib,
        "summary": report.summary(results),
        "results": [dataclasses.asdict(result) for result in results],
        "host_time": host_us,
    }
    if json:
        output.print_json(document)
    else:
        output.say(f"{card}, torch {torch.__version__}, {document['method']}")
        if results:
            report.print_results(results)
        if host_us:
            report.print_host_times(host_us)
    if save:
        with replacing(save) as file:
            file.write(output.json_text(document).encode())
    if plot:
        with replacing(plot) as file:
            file.write(report.plot(results, card, plot.suffix[1:].lower()))
    for result in results:
        for name in result.wrong:
            place = f"{result.shape}, {result.precision}"
            output.note(f"error: {name} is off by {result.error[name]:.2e} at {place}")
    if any(result.wrong for result in results):
        raise typer.Exit(1)


def _shapes(
    sets: list[str], m: int | None, n: int | None, k: int | None
) -> list[tuple[str, Shape]]:
    if unknown := [name for name in sets if name not in (*SETS, "all")]:
        raise ArgumentError(f"there is no set {unknown[0]!r}; pass {', '.join(SETS)} or all")
    if (m, n, k) == (None, None, None):
        given = []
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


def _gpu() -> tuple["torch.device", str]:
    import torch

    from f4gemm.launcher.backends import driver_for

    if not torch.cuda.is_available() or driver_for(torch.empty(0, device="cuda").device) is None:
        raise LaunchError(
            f"bench needs a {gpu_titles(' or ')} GPU and its backend, since the emulator's time "
            "says nothing; `f4gemm launch` checks a result without one"
        )
    return torch.device("cuda", torch.cuda.current_device()), torch.cuda.get_device_name()


def _run(shapes: list[tuple[str, Shape]], method: "Method") -> list[Result]:
    import torch

    from f4gemm.tools.bench.measure import compile_ahead, measure

    results, doing = [], "compiling"
    try:
        output.note(doing)
        compile_ahead([shape for _, shape in shapes], method)
        for number, (group, shape) in enumerate(shapes, start=1):
            torch.cuda.empty_cache()  # each graph leaves a pool of its own behind
            output.note(doing := f"[{number}/{len(shapes)}] {group} {shape}")
            for result in measure(group, shape, method):
                output.note(f"  {result}")  # a run that is cut short still leaves its times
                results.append(result)
    except torch.OutOfMemoryError as error:
        raise LaunchError(f"the GPU ran out of memory at {doing}; lower --cold-mib") from error
    return results
