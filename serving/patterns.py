"""How exclusion lists name layers."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from f4gemm._errors import ArgumentError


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
                    f"{name} holds {pattern!r}, which is no regular expression: {fault}"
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
