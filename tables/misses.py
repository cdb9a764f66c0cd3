"""The miss log: shapes that a running server met with no measured row, for `f4gemm tune -i`."""

import os
import warnings
from functools import lru_cache

from f4gemm._errors import F4gemmWarning
from f4gemm.plan.config import Op
from f4gemm.quant.constants import Precision

VARIABLE = "F4GEMM_MISS_LOG"
MAX_LOG_BYTES = 16 << 20

_HEADER = "op,M,N,K,precision\n"
_started: set[str] = set()  # the logs that have this process's header


def logged() -> bool:
    return bool(os.environ.get(VARIABLE))


def record_miss(op: Op, m: int, n: int, k: int, precision: Precision = "w4a4") -> None:
    """Append the shape if F4GEMM_MISS_LOG names a file. Never fails the call that missed."""
    if path := os.environ.get(VARIABLE):
        _append_once(path, f"{op},{m},{n},{k},{precision}\n")


@lru_cache(maxsize=1 << 14)
def _append_once(path: str, line: str) -> None:
    # One O_APPEND write a line needs no lock between workers. Each writes the header once,
    # which the reader allows, since the log may have been started with other columns.
    try:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        descriptor = os.open(os.path.expanduser(path), flags, 0o666)
        try:
            size = os.fstat(descriptor).st_size
            if size < MAX_LOG_BYTES:
                header = "" if size and path in _started else _HEADER
                os.write(descriptor, (header + line).encode())
                _started.add(path)
            else:
                _warn_once(path, f"it has reached its limit of {MAX_LOG_BYTES >> 20} MiB")
        finally:
            os.close(descriptor)
    except OSError as error:
        _warn_once(path, error.strerror)


@lru_cache(maxsize=8)
def _warn_once(path: str, cause: str) -> None:
    warnings.warn(f"{VARIABLE}={path!r} is not written: {cause}", F4gemmWarning, stacklevel=2)
