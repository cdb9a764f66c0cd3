"""The command line, run in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


def f4gemm(line, *more):
    """`line` is split at spaces; each of `more` is one argument."""
    pytest.importorskip("typer")
    from f4gemm.tools.cli import main

    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main([*line.split(), *map(str, more)])
    return Ran(status, out.getvalue(), err.getvalue())
