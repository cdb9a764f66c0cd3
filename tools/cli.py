"""The `f4gemm` command: finds the subcommand, and turns errors into messages and exit statuses."""

import importlib
import io
import os
import sys
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from f4gemm._errors import ArgumentError, Error
from f4gemm.tools import output

# Each is tools/<name>.py or tools/<name>/command.py. Its `command` is a function or a typer.Typer,
# and it may have its own `Parser`. Only the one that is run gets imported.
COMMANDS = {
    "list": "List each GPU's kernels, aiter's and ours.",
    "dump": "Show a kernel's metadata, arguments and machine code.",
    "launch": "Run one GEMM and check it against float64.",
    "explain": "Show which kernel a shape gets, why, and what it launches.",
    "bench": "Time f4gemm on this GPU, beside bf16 and other peers.",
    "tune": "Time the kernels for your shapes on this GPU, and write a tuning table.",
    "table": "Show, check, merge, compare or export tuning tables.",
    "convert": "Turn a float checkpoint into an MXFP4 one.",
    "doctor": "Report what is installed, and test the kernels on this machine.",
}

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

_ABOUT = """MXFP4 matrix multiplication on AMD gfx950 and gfx942, and NVIDIA Hopper.

Try: f4gemm launch -m 16 -n 2112 -k 7168

Every command takes --json. Exit status: 0 done, 1 a wrong result or a failed run, 2 bad input.
"""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII locale has no µ
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: output.note(f"warning: {message}")
            _refuse_control_characters(arguments)
            _application(arguments[:1])(arguments or ["--help"], prog_name="f4gemm")
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except (Error, OSError, MemoryError) as error:
        _report(str(error) or "out of memory", as_json="--json" in arguments)
        return BAD_INPUT if isinstance(error, ArgumentError) else FAILED
    return 0


def _report(message: str, as_json: bool) -> None:
    output.note(f"error: {message}")
    try:
        if as_json:
            output.print_json({"error": message})
        print(end="", flush=True)
    except OSError:  # stdout itself is the trouble, and Python would try it again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _refuse_control_characters(arguments: Sequence[str]) -> None:
    """The parser repeats bad arguments as they are, and these could steer a terminal."""
    for argument in arguments:
        if any(unicodedata.category(character) == "Cc" for character in argument):
            raise ArgumentError(f"the argument {argument!r} holds a control character")


def _application(chosen: Sequence[str]) -> typer.Typer:
    application = typer.Typer(
        help=_ABOUT,
        callback=_common_options,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name, summary in COMMANDS.items():
        if name not in chosen:
            application.command(name, short_help=summary)(_not_loaded)
            continue
        module = importlib.import_module(f"f4gemm.tools.{name}")
        if hasattr(module, "__path__"):
            module = importlib.import_module(f"{module.__name__}.command")
        if isinstance(module.command, typer.Typer):
            application.add_typer(module.command, name=name, short_help=summary)
        else:
            parser = getattr(module, "Parser", None)
            application.command(name, cls=parser, short_help=summary)(module.command)
    return application


def _not_loaded() -> None:
    raise ArgumentError("the command must be the first argument, as in: f4gemm list --json")


def _show_version(wanted: bool) -> None:
    if wanted:
        from f4gemm.tools.environment import version_of

        output.say(f"f4gemm {version_of('f4gemm') or '(not installed)'}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Typer reads the top-level options from this signature."""
