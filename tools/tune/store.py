"""The tuner's files: the table, replaced after each shape, and a journal of the trials so far.

Ranks share the table under a lock that the kernel drops when its holder dies. Each has its own
journal, and reads all of them on starting, so a run can resume on another number of GPUs.
"""

import contextlib
import fcntl
import glob
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from f4gemm._errors import ArgumentError
from f4gemm.tables.reader import Table, read_table
from f4gemm.tables.rows import Row
from f4gemm.tables.writer import write_table
from f4gemm.tools.tune.messages import Outcome


def existing_table(path: Path) -> Table:
    """What an output already holds, refusing a file that rewriting would damage."""
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return Table(path)
    table = read_table(path)
    if table.has_extra_values:
        raise ArgumentError(
            f"{str(path)!r} holds aiter's schema or extra columns, which writing to it would lose;"
            " name a new file, and combine them with `f4gemm table merge`"
        )
    return table


def store_rows(path: Path, rows: Sequence[Row]) -> None:
    """Put `rows` in the table in place of any with their keys."""
    keys = {row.key for row in rows}
    with _locked(path):
        old = existing_table(path)
        write_table(path, [*(row for row in old.rows if row.key not in keys), *rows], old.skipped)


class Journal:
    """Outcomes by trial, on disk as soon as they are known. Locked while its rank is at work."""

    def __init__(self, table: Path, rank: int, ranks: int) -> None:
        self._path = table.with_name(f"{table.name}.journal{rank}")
        self._outcomes: dict[str, Outcome] = {}
        with _writing(self._path):
            self._file = self._path.open("a+b", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_SH)
        journals = _journals(table)
        self._mine = [path for number, path in journals.items() if number % ranks == rank]
        for path in journals.values():
            self._read(path)

    def get(self, trial: object) -> Outcome | None:
        return self._outcomes.get(json.dumps(trial))

    def add(self, trial: object, outcome: Outcome) -> None:
        self._outcomes[json.dumps(trial)] = outcome
        with _writing(self._path):
            # The leading newline ends any line that a kill cut.
            self._file.write(f"\n{json.dumps([trial, outcome])}".encode())

    def discard(self) -> None:
        for path in self._mine:
            path.unlink(missing_ok=True)

    def close(self) -> None:
        with self._file:
            if not os.fstat(self._file.fileno()).st_size:
                self._path.unlink(missing_ok=True)

    def _read(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):  # its rank may just have finished
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError, TypeError):
                    trial, outcome = json.loads(line)
                    self._outcomes[json.dumps(trial)] = Outcome(*outcome)


def wait_for_ranks(table: Path) -> None:
    """Return once every rank that was tuning for this table has ended."""
    for path in _journals(table).values():
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)


def _journals(table: Path) -> dict[int, Path]:
    paths = table.parent.glob(f"{glob.escape(table.name)}.journal*")
    numbered = ((path.name.rpartition(".journal")[2], path) for path in paths)
    return {int(rank): path for rank, path in numbered if rank.isdecimal()}


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write {str(path)!r}: {error.strerror}") from None


@contextlib.contextmanager
def _locked(table: Path) -> Iterator[None]:
    path = table.with_name(f".{table.name}.lock")
    while True:
        with _writing(table):
            file = path.open("a")
        with file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink:  # else the holder before us removed it
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
