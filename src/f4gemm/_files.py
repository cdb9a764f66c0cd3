"""Write a file so that a reader sees the whole old one or the whole new one."""

import glob
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from f4gemm._errors import ArgumentError, warn


def check_writable(path: Path) -> None:
    """Refuses a path before any long work is done for it."""
    target = Path(os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise ArgumentError(f"cannot write {str(path)!r}: it is not a regular file")
    if not os.path.isdir(target.parent):
        raise ArgumentError(f"cannot write {str(path)!r}: its folder does not exist")
    if not os.access(target.parent, os.W_OK):
        raise ArgumentError(f"cannot write {str(path)!r}: its folder is read-only")
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise ArgumentError(f"cannot write {str(path)!r}: it is read-only")


def check_apart(option: str, target: Path, inputs: Iterable[Path]) -> None:
    """Refuses an output that is one of the inputs, under any name."""
    for path in inputs:
        if os.path.exists(target) and os.path.exists(path) and os.path.samefile(target, path):
            raise ArgumentError(
                f"{option} is {str(target)!r}, which is also an input, and inputs are never"
                " rewritten; name another file"
            )


def warn_of_drafts(folder: Path, name: str) -> None:
    """Names what killed writers left of `name`. It is not removed: one may still be alive."""
    for path in folder.glob(f".{glob.escape(name)}.*.tmp"):
        if re.fullmatch("[0-9a-f]{8,}", path.name[len(name) + 2 : -len(".tmp")]):
            message = f"{str(path)!r} is left from an unfinished save; delete it if none is running"
            warn(message)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block ends without an error."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    warn_of_drafts(target.parent, target.name)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise ArgumentError(f"cannot write {str(path)!r}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
