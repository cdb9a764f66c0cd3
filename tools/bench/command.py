"""`f4gemm bench`: time f4gemm on this GPU, beside the floor and the installed peers."""

import dataclasses
import importlib.util
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from f4gemm._errors import ArgumentError, LaunchError, MissingDependencyError
from f4gemm._files import check_writable, replacing
from f4gemm.gpus import gpu_titles
from f4gemm.plan.problems import MAX_K, MAX_M, MAX_N
from f4gemm.quant.constants import PRECISIONS, Precision
from f4gemm.tools import options, output
from f4gemm.tools.bench import report
from f4gemm.tools.bench.report import Result
from f4gemm.tools.bench.shapes import LAYERS, PEERS, ROUTINGS, SETS, TOKENS, UNTIDY, Row, Shape
from f4gemm.tools.options import EXPERTS_OPTION, K_OPTION, N_OPTION, TOP_K_OPTION, Json

if TYPE_CHECKING:
    import torch

    from f4gemm.tools.bench.measure import Method

_DEFAULT_SETS = ("task", "decode", "prefill")
_GEMM: tuple[Precision, ...] = ("w4a4",)
_LAYER: tuple[Precision, ...] = ("w4a16", "w4a8")
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def command(
    sets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SET]...",
            help=f"GEMMs: {', '.join(SETS)}, or all. Expert layers: {', '.join(LAYERS)}, or"
            f" experts for all of them. untidy: times unusual data beside Gaussian, on shapes of"
            f" its own or on those given. Default: {', '.join(_DEFAULT_SETS)}.",
        ),
    ] = None,
    m: Annotated[
        list[int] | None,
        typer.Option("-m", min=1, help=f"Tokens; repeatable. Default for expert layers: {TOKENS}."),
    ] = None,
    n: Annotated[int | None, N_OPTION] = None,
    k: Annotated[int | None, K_OPTION] = None,
    experts: Annotated[int | None, EXPERTS_OPTION] = None,
    top_k: Annotated[int | None, TOP_K_OPTION] = None,
    routing: Annotated[
        options.Repeated, options.one_of(ROUTINGS, "Of tokens to experts. Default: both.")
    ] = None,
    peer: Annotated[
        options.Repeated,
        options.one_of((*PEERS, "none"), "Repeatable. Default: all that are installed."),
    ] = None,
    precision: Annotated[
        options.Repeated,
        options.precision("Repeatable. Default: w4a4 for GEMMs, w4a16 and w4a8 for experts."),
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
    """Time f4gemm with cold weights, beside the installed peers. Checks each result.

    A kernel writes A before each call, as in a model. Give named sets, a shape with -m -n -k
    (and --experts --top-k for an expert layer), --host-time, or any of these together.
    """
    untidy, names = "untidy" in (sets or []), [name for name in sets or [] if name != "untidy"]
    rows = _rows(names, m or [], (n, k, experts, top_k), routing or [])
    if untidy and (tuned or plot or peer):
        raise ArgumentError("untidy times f4gemm alone; leave out --tuned, --peer and --plot")
    if untidy:
        rows = [row for row in rows if routing or not row.skewed] or list(UNTIDY)
    if not rows and not host_time:
        rows = _rows(list(_DEFAULT_SETS), [], (None,) * 4, [])
    if not rows and (tuned or back_to_back or plot or peer):
        raise ArgumentError("--tuned, --back-to-back, --peer and --plot need a set or a shape")
    peers = peer or []
    _check_peers(peers, rows, plot)
    _check_outputs(save, plot)
    import torch

    from f4gemm.tools.bench.host import changing_m_us
    from f4gemm.tools.bench.measure import Method

    device, card = _gpu()
    precisions: list[Precision] = list(dict.fromkeys(precision or []))
    method = Method(device, precisions, peers, cold_mib << 20, tuned, not back_to_back)
    host_us = {each: changing_m_us(device, each) for each in precisions or _GEMM if host_time}
    results: list[Result] = []
    document: dict[str, object] = {
        "card": card,
        "torch": torch.__version__,
        "method": "back to back" if back_to_back else "chained",
        "cold_mib": cold_mib,
        "summary": {},
        "results": [],
        "host_time": host_us,
    }
    # After each row, so that a run which is cut short still leaves its times.
    for measured in (_run_untidy if untidy else _run)(rows, method) if rows else [[]]:
        results += measured
        document["summary"] = report.summary(results)
        document["results"] = [dataclasses.asdict(result) for result in results]
        if save:
            with replacing(save) as file:
                file.write(output.json_text(document).encode())
    if json:
        output.print_json(document)
    else:
        output.say(f"{card}, torch {torch.__version__}, {document['method']}")
        if results:
            (report.print_slowdowns if untidy else report.print_results)(results)
        if host_us:
            report.print_host_times(host_us)
    if plot:
        with replacing(plot) as file:
            file.write(report.plot(results, card, plot.suffix[1:].lower()))
    for result in results:
        for name in result.wrong:
            place = f"{result.group} {result.shape}, {result.precision}"
            output.note(f"error: {name} is off by {result.error[name]:.2e} at {place}")
    if any(result.wrong or result.failed for result in results):
        raise typer.Exit(1)


def _rows(
    sets: list[str], tokens: list[int], sizes: tuple[int | None, ...], routings: list[str]
) -> list[Row]:
    """`sizes` are the caller's N, K, experts and top-k."""
    known = *SETS, "all", *LAYERS, "experts", "untidy"
    if unknown := [name for name in sets if name not in known]:
        raise ArgumentError(f"there is no set {unknown[0]!r}; pass one of {', '.join(known)}")
    given = tuple(size for size in sizes if size is not None)
    layers: list[Shape] = [LAYERS[name] for name in LAYERS if name in sets or "experts" in sets]
    names = [name for name in SETS if name in sets or "all" in sets]
    rows = [Row(name, shape) for name in names for shape in SETS[name]]
    if sizes[2:] != (None, None):
        if len(given) < len(sizes):
            raise ArgumentError("an expert layer needs all of -n, -k, --experts and --top-k")
        _check_sizes(*given)
        layers.append(given)
    elif given or (tokens and not layers):
        if len(given) < 2 or not tokens:
            raise ArgumentError("a shape needs all of -m, -n and -k")
        _check_sizes(*given)
        rows += [Row("given", (m, *given)) for m in tokens]
    if routings and not layers:
        raise ArgumentError("--routing needs an expert layer")
    if max(tokens, default=0) > MAX_M:
        raise ArgumentError(f"-m is {max(tokens)}; pass up to {MAX_M}")
    for layer, m, routing in itertools.product(layers, tokens or TOKENS, routings or ROUTINGS):
        if routings or m > 1 or routing == "uniform":  # one token cannot be skewed
            rows.append(Row(f"{routing} {m}", (m, *layer), routing == "skewed"))
    return list(dict.fromkeys(rows))


def _check_sizes(n: int, k: int, experts: int = 0, top_k: int = 0) -> None:
    if n % 16 or k % 32 or n > MAX_N or k > MAX_K:
        raise ArgumentError(
            f"N and K are {n, k}; pass multiples of 16 and of 32, up to {MAX_N, MAX_K}"
        )
    if experts and n % 32:
        raise ArgumentError(f"-n is {n}; an intermediate size must be a multiple of 32")
    if top_k > experts:
        raise ArgumentError(f"--top-k is {top_k}, which is more than the {experts} experts")


def _check_peers(peers: list[str], rows: list[Row], plot: Path | None) -> None:
    if "none" in peers and set(peers) != {"none"}:
        raise ArgumentError("--peer none cannot go with other peers")
    if plot and peers and "bf16" not in peers:
        raise ArgumentError("--plot shows speeds relative to bf16; add --peer bf16")
    if "triton_kernels" in peers and all(len(row.shape) == 3 for row in rows):
        raise ArgumentError("triton_kernels is a peer only for expert layers")
    for name in set(peers) - {"none", "bf16"}:
        if importlib.util.find_spec(package := "humming" if "humming" in name else name) is None:
            raise MissingDependencyError(f"--peer {name} needs {package}, which is not installed")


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


def _run(rows: list[Row], method: "Method") -> Iterator[list[Result]]:
    import torch

    from f4gemm.tools.bench.measure import measure
    from f4gemm.tools.bench.rows import gemms, layer

    numbers, doing = itertools.count(1), "the first row"
    try:
        # GEMMs come first, and then each layer's rows.
        for sizes, alike in itertools.groupby(rows, lambda row: row.shape[3:] and row.shape[1:]):
            own = method._replace(precisions=method.precisions or (_LAYER if sizes else _GEMM))
            for (group, shape, _), work, rivals in (layer if sizes else gemms)(list(alike), own):
                output.note(doing := f"[{next(numbers)}/{len(rows)}] {group} {shape}")
                results = measure(group, work, rivals, own)
                del work, rivals  # before the next are made
                torch.cuda.empty_cache()  # each graph leaves a pool of its own behind
                for result in results:
                    output.note(f"  {result}")
                for name, cause in results[0].failed.items():
                    output.note(f"  error: {name} failed: {cause}")
                yield results
    except torch.OutOfMemoryError as error:
        raise LaunchError(f"the GPU ran out of memory near {doing}; lower --cold-mib") from error


def _run_untidy(rows: list[Row], method: "Method") -> Iterator[list[Result]]:
    import torch

    from f4gemm.tools.bench import untidy

    method = method._replace(precisions=method.precisions or PRECISIONS)
    for number, row in enumerate(rows, 1):
        output.note(f"[{number}/{len(rows)}] {row.shape}")
        try:
            results = untidy.results(row, method)
        except torch.OutOfMemoryError as error:
            raise LaunchError(
                f"the GPU ran out of memory at {row.shape}; lower --cold-mib"
            ) from error
        torch.cuda.empty_cache()
        for result in results:
            output.note(f"  {result.group}, {result}")
        yield results
