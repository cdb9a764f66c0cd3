"""`f4gemm convert`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from f4gemm._errors import ArgumentError
from f4gemm.quant.constants import Precision, check_precision
from f4gemm.tools import options, output


def command(
    model: Annotated[str, typer.Argument(help="A float checkpoint: a folder, or a Hub name.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    precision: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[PATTERN=]PRECISION",
            help="w4a16 (the default), w4a8 or w4a4. Repeat it with patterns for some layers.",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Layers to keep in floats, besides the output head."),
    ] = None,
    device: Annotated[str, typer.Option(help="Where to quantize, such as cuda.")] = "cpu",
    as_json: options.Json = False,
) -> None:
    """Turn a float checkpoint into an MXFP4 one, in AMD Quark's format. Needs no GPU.

    Weights are rounded to nearest, with no calibration. A pattern is a part of a layer's name, such
    as down_proj, or a glob, or re: and a regular expression.
    """
    wanted = _by_pattern(precision or [])
    from rich.console import Console
    from rich.progress import Progress

    from f4gemm.serving import convert_files, folder, weights

    place, target = weights.usable_device(device), Path(os.path.realpath(os.path.expanduser(out)))
    if place.type == "meta":
        raise ArgumentError("--device meta holds no values; pass cpu or cuda")
    folder.check_vacant(target)
    source = _source(model)
    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("converting", total=None, visible=False)

        def progress(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total, visible=True)

        layers = convert_files.convert_folder(
            source, target, wanted, exclude or [], place, progress
        )
    columns = "name", "precision", "weights", "error"
    rows = [{key: getattr(layer, key) for key in columns} for layer in layers]
    sizes = [sum(f.stat().st_size for f in folder.weight_files(each)) for each in (source, target)]
    if as_json:
        output.print_json({"layers": rows, "bytes_before": sizes[0], "bytes_after": sizes[1]})
        return
    output.print_table(columns, (list(row.values()) for row in rows))
    worst = max(layers, key=lambda layer: layer.error)
    output.say(f"\nThe weights' relative error is largest in {worst.name}: {worst.error:.3f}")
    output.say(f"Wrote {out}: {sizes[1] / 1e6:,.1f} MB, from {sizes[0] / 1e6:,.1f} MB")


def _by_pattern(given: list[str]) -> dict[str, Precision]:
    """As `quantize_model` takes it. A bare precision comes last, for the layers that are left."""
    wanted: dict[str, Precision] = {}
    for option in sorted(given, key=lambda option: "=" not in option):
        pattern, _, precision = option.rpartition("=")
        if (pattern := pattern or "*") in wanted:
            raise ArgumentError(f"--precision is given twice for {pattern!r}; pass one")
        check_precision(precision := precision.lower())
        wanted[pattern] = precision  # type: ignore[assignment]
    return wanted


def _source(model: str) -> Path:
    from f4gemm.serving import hugging_face

    if (path := Path(os.path.expanduser(model))).is_dir():
        return path
    if path.exists():
        raise ArgumentError(f"MODEL is {model!r}, a file; pass the folder that holds config.json")
    return hugging_face.downloaded(model)
