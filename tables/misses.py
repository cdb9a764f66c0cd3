"""The miss log: shapes that a running server met with no measured row, for `f4gemm tune -i`."""

import errno
import os
from functools import lru_cache

from f4gemm._once import warn_once
from f4gemm.plan.config import Op
from f4gemm.quant.constants import Precision

VARIABLE = "F4GEMM_MISS_LOG"
MAX_LOG_BYTES = 16 << 20

_HEADER = "op,M,N,K,precision,experts,top_k\n"
_started: set[str] = set()  # the logs that have this process's header


def logged() -> bool:
    return bool(os.environ.get(VARIABLE))


def record_miss(
    op: Op, m: int, n: int, k: int, precision: Precision = "w4a4", experts: int = 0, top_k: int = 0
) -> None:
    """Append the shape if F4GEMM_MISS_LOG names a file. Never fails the call that missed."""
    if path := os.environ.get(VARIABLE):
        _append_once(path, f"{op},{m},{n},{k},{precision},{experts or ''},{top_k or ''}\n")


@lru_cache(maxsize=1 << 14)
def _append_once(path: str, line: str) -> None:
    # One O_APPEND write a line needs no lock between workers. Each writes the header once,
    # which the reader allows, since the log may have been started with other columns.
    try:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        descriptor = os.open(os.path.expanduser(path), flags, 0o666)
        try:
            size = os.fstat(descriptor).st_size
            if size >= MAX_LOG_BYTES:
                raise OSError(errno.EFBIG, f"it has reached its limit of {MAX_LOG_BYTES >> 20} MiB")
            os.write(descriptor, (line if size and path in _started else _HEADER + line).encode())
            _started.add(path)
        finally:
            os.close(descriptor)
    except OSError as error:
        warn_once(f"{VARIABLE}={path!r} is not written: {error.strerror}")
