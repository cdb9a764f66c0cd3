"""Compiled kernels on disk, without locks.

A file appears by atomic rename and begins with the SHA-256 of the rest. So processes that start
together at worst compile the same kernel twice, and a damaged file is just a miss.
"""

import contextlib
import hashlib
import os
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path

from f4gemm._errors import F4gemmWarning

_DIGEST_BYTES = 32
_MAX_BYTES = 16 << 20  # a hundred times the largest kernel


def directory() -> Path:
    if chosen := os.environ.get("F4GEMM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "f4gemm"


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """What is stored under `key`, or else what `make` returns, which is then stored."""
    path = directory() / f"{key}.bin"
    with contextlib.suppress(OSError), path.open("rb") as file:
        digest, content = file.read(_DIGEST_BYTES), file.read(_MAX_BYTES)
        if hashlib.sha256(content).digest() == digest:
            return content
    content = make()
    _store(path, hashlib.sha256(content).digest() + content)
    return content


def _store(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        warnings.warn(
            f"cannot keep compiled kernels in {path.parent} ({error.strerror}), so each start "
            "compiles them again; set F4GEMM_CACHE_DIR to a writable folder",
            F4gemmWarning,
            stacklevel=1,
        )
