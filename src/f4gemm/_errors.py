"""The errors and the warning that f4gemm raises."""

import warnings


class Error(Exception):
    """Base of everything that f4gemm raises."""


class ArgumentError(Error, ValueError):
    """Bad input: the message names the argument, the value seen and what would work."""


class MissingDependencyError(Error):
    """A package or runtime is absent: the message says what to install."""


class LaunchError(Error):
    """A driver, a compiler or the emulator failed on input that was valid."""


class F4gemmWarning(UserWarning):
    """The result is right, but something deserves the operator's attention."""


def warn(message: str) -> None:
    warnings.warn(message, F4gemmWarning, stacklevel=2)
