"""`f4gemm doctor`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import typer

from f4gemm._errors import Error
from f4gemm.quant.constants import Precision
from f4gemm.tools import options, output


class Result(NamedTuple):
    name: str
    passed: bool
    detail: str


def command(
    backend: options.Backend = "auto",
    precision: Annotated[options.Repeated, options.precision("Repeatable. Default: all.")] = None,
    full: Annotated[
        bool,
        typer.Option("--full", help="Test every kernel, also where that takes minutes."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Report what is installed, and test the kernels against float64 on this machine.

    The output is meant to be pasted into a report. It holds local paths, and no other personal
    data.
    """
    from f4gemm.tools.environment import survey

    found, problems = survey()
    if not as_json:
        output.print_table((), found.items())
        output.say()
    results = []
    for result in _results(problems, backend, precision or (), full):
        results.append(result)
        if not as_json:  # line by line, since a GPU fault may end the process
            output.say(f"{'ok' if result.passed else 'FAIL':4}  {result.name:36}  {result.detail}")
    failures = sum(not result.passed for result in results)
    if as_json:
        checks = [result._asdict() for result in results]
        output.print_json({"found": found, "checks": checks, "passed": not failures})
    else:
        output.say(f"\n{len(results) - failures} of {len(results)} checks passed.")
    if failures:
        raise typer.Exit(1)


def _results(
    problems: list[str], backend: str, precisions: Sequence[Precision], full: bool
) -> Iterator[Result]:
    from f4gemm.tools import self_test, targets

    yield from (Result("installation", False, problem) for problem in problems)
    try:
        target = targets.choose_target(backend)
        with target.entered():
            if target.backend == "emulator":
                _check_emulator_starts()
    except Error as error:
        yield Result("backend", False, str(error))
        return
    yield Result("backend", True, f"{target.backend}: {target.description}")
    # Testing every kernel takes minutes where each must be compiled or emulated.
    quick = target.backend != "emulator" and bool(target.gpu and target.gpu.emulated)
    for name, check in self_test.checks(target, full or quick, precisions):
        try:
            with target.entered():
                result = Result(name, True, check())
        except Error as error:
            result = Result(name, False, str(error))
        yield result


def _check_emulator_starts() -> None:
    """Without its disassembler every check would fail for the same reason."""
    from f4gemm.emulator.program import load_program
    from f4gemm.hsaco.manifest import built_objects

    load_program(next(iter(built_objects().values())).image())
