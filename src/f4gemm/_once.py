"""Warnings that a server should see once, not on every step."""

import warnings

from f4gemm._errors import F4gemmWarning

_given: set[str] = set()


def warn_once(message: str) -> None:
    """The message must come from a small set: no shapes in it."""
    if message not in _given:
        _given.add(message)
        warnings.warn(message, F4gemmWarning, stacklevel=2)


# torch.compile then warns as it traces, with no break in the graph. This is all that
# torch.compiler.assume_constant_result does, after taking seconds to import Dynamo.
warn_once._dynamo_marked_constant = True  # type: ignore[attr-defined]
