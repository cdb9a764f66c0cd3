"""How exclusion lists and per-layer precisions name layers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from f4gemm._errors import ArgumentError, warn
from f4gemm.quant.constants import Precision, check_precision

Precisions = Precision | Mapping[str, Precision]  # for every layer, or by pattern


def checked(name: str, patterns: object) -> list[str]:
    """One pattern or several, as a list."""
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    result = []
    for pattern in patterns if several else [patterns]:  # type: ignore[attr-defined]
        if not isinstance(pattern, str):
            raise ArgumentError(
                f"{name} holds {pattern!r}; pass layer names, globs or 're:' patterns"
            )
        if pattern.startswith("re:"):
            try:
                re.compile(pattern[3:])
            except re.error as fault:
                raise ArgumentError(
                    f"{name} holds {pattern!r}, which is not a regular expression: {fault}"
                ) from None
        result.append(pattern)
    return result


def matches(layer: str, pattern: str) -> bool:
    """As checkpoints mean it: a full name, a glob of it, or `re:` and a match from its start."""
    if pattern.startswith("re:"):
        return re.match(pattern[3:], layer) is not None
    return layer == pattern or (any(c in pattern for c in "*?[") and fnmatchcase(layer, pattern))


def covers(layer: str, pattern: str) -> bool:
    """As people mean it: also a run of whole parts, such as `down_proj` or `layers.0`."""
    return f".{pattern}." in f".{layer}." or matches(layer, pattern)


def precisions(wanted: Precisions, layers: Sequence[Sequence[str]]) -> dict[str, Precision]:
    """The precision of each layer, by its first name, from the first pattern that covers any."""
    chosen: dict[str, Precision] = {}
    for pattern, precision in (wanted if isinstance(wanted, Mapping) else {"*": wanted}).items():
        check_precision(precision)
        checked("precision", [pattern])
        covered = {names[0] for names in layers if any(covers(name, pattern) for name in names)}
        if covered <= chosen.keys():
            message = f"precision {precision!r} for {pattern!r} applies to no layer being converted"
            warn(message)
        chosen = dict.fromkeys(covered, precision) | chosen
    return chosen
