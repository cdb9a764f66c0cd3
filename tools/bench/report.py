"""Benchmark results as ratios, a table and a plot."""

import io
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from f4gemm.plan.config import Config
from f4gemm.quant.constants import Precision
from f4gemm.tools import output
from f4gemm.tools.bench.shapes import Shape

_NOT_PEERS = ("f4gemm", "serial", "tuned", "floor")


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
        return min(us for name, us in self.us.items() if name not in _NOT_PEERS)


# A ratio, and the contender that it needs. Above 1, f4gemm is ahead.
_RATIOS: dict[str, tuple[str, Callable[[Result], float]]] = {
    "vs_peer": ("f4gemm", lambda r: r.peer_us / r.us["f4gemm"]),
    "serial_vs_peer": ("serial", lambda r: r.peer_us / r.us["serial"]),
    "vs_bf16": ("bf16", lambda r: r.us["bf16"] / r.us["f4gemm"]),
    "vs_tuned": ("tuned", lambda r: r.us["tuned"] / r.us["f4gemm"]),
    "host_vs_bf16": ("f4gemm", lambda r: r.host_us["bf16"] / r.host_us["f4gemm"]),
}


def summary(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    """Each set's geometric mean of each ratio."""
    return {
        group: {
            name: statistics.geometric_mean(map(ratio, members))
            for name, (needed, ratio) in _RATIOS.items()
            if all(needed in result.us for result in members)
        }
        for group, members in _by_group(results).items()
    }


def print_results(results: Sequence[Result]) -> None:
    names = list(dict.fromkeys(name for result in results for name in result.us))
    output.print_table(
        ("set", "M", "N", "K", "kernel", "splits", *names, "vs peer", "host", "bf16 host", "error"),
        (
            (
                *(r.label, *r.shape, *r.config, *map(r.us.get, names)),
                *(r.peer_us / r.us["f4gemm"], *r.host_us.values(), r.error["f4gemm"]),
            )
            for members in _by_group(results).values()
            for r in members
        ),
    )
    output.say("\nTimes in µs. Geometric means; above 1, f4gemm is ahead:")
    means = summary(results)
    ratios = [name for name in _RATIOS if any(name in row for row in means.values())]
    output.print_table(
        ("set", *(name.replace("_", " ") for name in ratios)),
        ((label, *map(row.get, ratios)) for label, row in means.items()),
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
            labels.append(f"{result.label}  {', '.join(map(str, result.shape))}")

    def speed(name: str) -> list[float]:
        return [r.us["bf16"] / r.us.get(name, math.nan) for members in groups for r in members]

    axes.barh(places, speed("f4gemm"), color="#8fbce6", label="f4gemm")
    marks = {
        "serial": ("|", "#1b4f80", "f4gemm, no dependent launch"),
        "humming_a16": ("s", "#d9822b", "Humming A16"),
        "humming_a8": ("o", "#b5332e", "Humming A8"),
    }
    for name, (marker, colour, label) in marks.items():
        if any(name in result.us for result in results):
            axes.plot(speed(name), places, marker, color=colour, markersize=5, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(places, labels, fontsize=8)
    axes.set_ylim(places[-1] + 1, -1)
    axes.set_xlabel("speed relative to bf16 F.linear (cold weights)")
    axes.set_title(f"f4gemm on {card}, by M, N, K", parse_math=False)
    figure.legend(loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format=image_format, dpi=110)
    return image.getvalue()


def _by_group(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.label, []).append(result)
    return groups
