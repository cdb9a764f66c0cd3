"""Benchmark results as ratios, a table and a plot."""

import io
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from f4gemm.plan.config import Config
from f4gemm.quant.constants import Precision
from f4gemm.tools import output
from f4gemm.tools.bench.shapes import LAYERS, Shape

_LAYER_NAMES: dict[Shape, str] = {sizes: name for name, sizes in LAYERS.items()}
_NOT_PEERS = ("f4gemm", "serial", "tuned", "floor", "gaussian")


@dataclass(frozen=True)
class Result:
    """Times and relative errors by contender; `wrong` names those whose error is too large."""

    group: str
    shape: Shape
    config: Config
    origin: str
    tuned_config: Config | None
    us: dict[str, float]
    host_us: dict[str, float]
    error: dict[str, float]
    wrong: list[str]
    precision: Precision = "w4a4"
    settings: dict[str, float] = field(default_factory=dict)  # each way of running a peer
    failed: dict[str, str] = field(default_factory=dict)  # peers that raised an error

    def __str__(self) -> str:
        times = ", ".join(f"{name} {us:.2f}" for name, us in self.us.items())
        wrong = "".join(f"; {name} is wrong" for name in self.wrong)
        return f"{self.precision} {self.config}: {times} µs{wrong}"

    @property
    def label(self) -> str:
        """Its set, and its precision if that is not the default."""
        return self.group if self.precision == "w4a4" else f"{self.group} {self.precision}"

    @property
    def peer_us(self) -> float:
        """NaN with no peer."""
        return min((us for name, us in self.us.items() if name not in _NOT_PEERS), default=math.nan)


def _ratio(times: Mapping[str, float], name: str) -> float:
    return times.get(name, math.nan) / times.get("f4gemm", math.nan)


# Above 1, f4gemm is ahead. NaN if a contender is missing.
_RATIOS: dict[str, Callable[[Result], float]] = {
    "vs_peer": lambda r: r.peer_us / r.us["f4gemm"],
    "serial_vs_peer": lambda r: r.peer_us / r.us.get("serial", math.nan),
    "vs_bf16": lambda r: _ratio(r.us, "bf16"),
    "vs_tuned": lambda r: _ratio(r.us, "tuned"),
    "vs_floor": lambda r: _ratio(r.us, "floor"),
    "vs_gaussian": lambda r: _ratio(r.us, "gaussian"),
    "host_vs_bf16": lambda r: _ratio(r.host_us, "bf16"),
}


def summary(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    """Each set's geometric mean of each ratio."""
    return {
        group: {
            name: statistics.geometric_mean(map(ratio, members))
            for name, ratio in _RATIOS.items()
            if not any(math.isnan(ratio(result)) for result in members)
        }
        for group, members in _by_group(results).items()
    }


def print_results(results: Sequence[Result]) -> None:
    ordered = [result for members in _by_group(results).values() for result in members]
    for size in dict.fromkeys(len(result.shape) for result in ordered):
        _print_rows([result for result in ordered if len(result.shape) == size])
    output.say("\nTimes in µs. Geometric means; above 1, f4gemm is ahead:")
    means = summary(results)
    ratios = [name for name in _RATIOS if any(name in row for row in means.values())]
    output.print_table(
        ("set", *(name.replace("_", " ") for name in ratios)),
        ((label, *map(row.get, ratios)) for label, row in means.items()),
    )


def _print_rows(results: Sequence[Result]) -> None:
    names = list(dict.fromkeys(name for result in results for name in result.us))
    sizes = ("M", "N", "K", "experts", "top-k")[: len(results[0].shape)]
    hosts = ("host", "bf16 host")[: len(results[0].host_us)]
    output.print_table(
        ("set", *sizes, "kernel", "splits", *names, "vs peer", *hosts, "error"),
        (
            (
                *(r.label, *r.shape, *r.config, *map(r.us.get, names)),
                None if math.isnan(r.peer_us) else r.peer_us / r.us["f4gemm"],
                *(*r.host_us.values(), r.error["f4gemm"]),
            )
            for r in results
        ),
    )


def print_slowdowns(results: Sequence[Result]) -> None:
    """For `bench untidy`: a table for each precision, with a column for each shape."""
    for precision in dict.fromkeys(result.precision for result in results):
        cases = _by_group([result for result in results if result.precision == precision])
        gaussian, *untidy = cases.values()
        output.say(f"\n{precision}: µs on Gaussian data, and each input's time over that")
        output.print_table(
            ("input", *(",".join(map(str, result.shape)) for result in gaussian)),
            [
                ("gaussian, µs", *(result.us["f4gemm"] for result in gaussian)),
                *((row[0].group, *(1 / _ratio(r.us, "gaussian") for r in row)) for row in untidy),
            ],
        )


def print_host_times(times: Mapping[Precision, Mapping[str, Mapping[str, float]]]) -> None:
    output.say("\nHost time of a call while M changes, in µs:")
    output.print_table(
        ("precision", "calls", "median", "mean"),
        (
            (precision, name, us["median"], us["mean"])
            for precision, sequences in times.items()
            for name, us in sequences.items()
        ),
    )


def plot(results: Sequence[Result], card: str, image_format: str) -> bytes:
    """Each shape's speed relative to bf16: a bar for f4gemm, and marks for the rest."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.8 + 0.22 * len(results)), layout="constrained")
    axes = figure.subplots()
    places: list[int] = []
    labels = []
    groups = _by_group(results).values()
    for gaps, members in enumerate(groups):
        for result in members:
            places.append(len(places) + gaps)
            layer = _LAYER_NAMES.get(result.shape[1:])
            labels.append(f"{result.label}  {layer or ', '.join(map(str, result.shape))}")

    def speed(name: str) -> list[float]:
        times = [result.us for members in groups for result in members]
        return [us.get("bf16", math.nan) / us.get(name, math.nan) for us in times]

    axes.barh(places, speed("f4gemm"), color="#8fbce6", label="f4gemm")
    marks = {
        "serial": ("|", "#1b4f80", "f4gemm, no dependent launch"),
        "humming_a16": ("s", "#d9822b", "Humming A16"),
        "humming_a8": ("o", "#b5332e", "Humming A8"),
        "triton_kernels": ("^", "#4c8c4a", "triton_kernels"),
    }
    for name, (marker, colour, label) in marks.items():
        if any(name in result.us for result in results):
            axes.plot(speed(name), places, marker, color=colour, markersize=5, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(places, labels, fontsize=8)
    axes.set_ylim(places[-1] + 1, -1)
    axes.set_xlabel("speed relative to torch in bf16 (cold weights)")
    key = "M, N, K" if len(results[0].shape) == 3 else "routing and tokens"
    axes.set_title(f"f4gemm on {card}, by {key}", parse_math=False)
    figure.legend(loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format=image_format, dpi=110)
    return image.getvalue()


def _by_group(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.label, []).append(result)
    return groups
