"""What the log says of a model's layers: which f4gemm runs, and why it leaves the others."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby


def summary(outcomes: Mapping[str, str]) -> str:
    """A heading for each outcome, and under it the layers, with their numbers in ranges."""
    layers = defaultdict(list)
    for layer, outcome in outcomes.items():
        layers[outcome].append(layer)
    return "\n".join(
        f"  {outcome}:" + "".join(f"\n    {line}" for line in _folded(names))
        for outcome, names in layers.items()
    )


def _folded(names: Iterable[str]) -> list[str]:
    """Names that differ only in their first number share a line."""
    numbers: dict[tuple[str, str], list[int]] = defaultdict(list)
    unnumbered = []
    for name in names:
        if found := re.search(r"(?<![^.])\d+(?![^.])", name):
            numbers[name[: found.start()], name[found.end() :]].append(int(found[0]))
        else:
            unnumbered.append(name)
    return [start + _ranges(each) + end for (start, end), each in numbers.items()] + unnumbered


def _ranges(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return "{" + ",".join(f"{s[0]}-{s[-1]}" if s[1:] else str(s[0]) for s in spans) + "}"
