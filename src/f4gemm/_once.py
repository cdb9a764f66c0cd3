"""Warnings that a server should see once, not on every step."""

from f4gemm._errors import warn
from f4gemm._traced import constant_when_traced

_given: set[str] = set()


@constant_when_traced  # torch.compile then warns as it traces, with no break in the graph
def warn_once(message: str) -> None:
    """The message must come from a small set: no shapes in it."""
    if message not in _given:
        _given.add(message)
        warn(message)
