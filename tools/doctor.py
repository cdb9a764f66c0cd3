"""`f4gemm doctor`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, NamedTuple

import typer

from f4gemm._errors import ArgumentError, Error, LaunchError
from f4gemm.gpus import GPUS
from f4gemm.quant.constants import Precision
from f4gemm.tools import options, output


class Result(NamedTuple):
    name: str
    passed: bool
    detail: str


def command(
    backend: options.Backend = "auto",
    arch: Annotated[str | None, options.arch("The GPU to test, or to emulate.")] = None,
    precision: Annotated[options.Repeated, options.precision("Repeatable. Default: all.")] = None,
    full: Annotated[
        bool,
        typer.Option("--full", help="Test every kernel, also where that takes minutes."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Report what is installed, and test the kernels against float64 on this machine.

    On an AMD GPU, also time our kernels beside aiter's. The output is meant to be pasted into a
    report. It holds local paths, and no other personal data.
    """
    from f4gemm.tools.environment import survey

    found, problems = survey()
    if not as_json:
        output.print_table((), found.items())
        output.say()
    show = output.note if as_json else output.say  # line by line: a GPU fault may end the process
    results: list[Result] = []
    timings: list[dict[str, object]] = []
    for result in _results(problems, backend, arch, precision or (), full, timings):
        results.append(result)
        show(f"{'ok' if result.passed else 'FAIL':4}  {result.name:36}  {result.detail}")
    failures = sum(not result.passed for result in results)
    if as_json:
        checks = [result._asdict() for result in results]
        report = {"found": found, "checks": checks, "timings": timings, "passed": not failures}
        output.print_json(report)
    else:
        if timings:
            output.say()
            output.print_table(list(timings[0]), (list(row.values()) for row in timings))
        output.say(f"\n{len(results) - failures} of {len(results)} checks passed.")
    if failures:
        raise typer.Exit(1)


def _results(
    problems: list[str],
    backend: str,
    arch: str | None,
    precisions: Sequence[Precision],
    full: bool,
    timings: list[dict[str, object]],
) -> Iterator[Result]:
    from f4gemm.tools import self_test, targets

    yield from (Result("installation", False, problem) for problem in problems)
    try:
        target = targets.choose_target(backend, GPUS[arch] if arch else None)
        with target.entered():
            if target.backend == "emulator":
                _check_emulator_starts()
    except ArgumentError:
        raise  # the options are at fault, and not the machine
    except Error as error:
        yield Result("backend", False, str(error))
        return
    yield Result("backend", True, f"{target.backend}: {target.description}")
    # Testing every kernel takes minutes where each must be compiled or emulated.
    quick = target.backend != "emulator" and bool(target.gpu and target.gpu.emulated)
    checks = list(self_test.checks(target, full or quick, precisions))
    if quick and (not precisions or "w4a4" in precisions):
        checks.append(("timings", partial(_time, target.device.index, timings)))
    for name, check in checks:
        try:
            with target.entered():
                result = Result(name, True, check())
        except Error as error:
            result = Result(name, False, str(error))
        yield result


def _time(ordinal: int, timings: list[dict[str, object]]) -> str:
    """A check too, since a kernel is timed only if it is right at the full size."""
    from f4gemm.tools import side_by_side
    from f4gemm.tools.tune import trial

    timings.extend(each._asdict() for each in side_by_side.timings(trial.open_gpu(ordinal)))
    if failed := {str(row["kernel"]) for row in timings if row["fault"]}:
        raise LaunchError(f"{', '.join(sorted(failed))} failed at a timed shape")
    return "quant_gemm at w4a4 on cold weights, with the kernel that writes A before it"


def _check_emulator_starts() -> None:
    """Without its disassembler every check would fail for the same reason."""
    from f4gemm.emulator.program import load_program
    from f4gemm.hsaco.manifest import built_objects

    load_program(next(iter(built_objects().values())).image())
