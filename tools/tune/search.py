"""The tuner's search: screen every candidate briefly, then time the few best in full."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from f4gemm._errors import ArgumentError
from f4gemm.gpus import GPUS
from f4gemm.launcher.select import select
from f4gemm.launcher.shapes import checked_problem
from f4gemm.plan.config import Config, Device
from f4gemm.quant.constants import ceil_div
from f4gemm.tables.rows import Key, Origin, Row
from f4gemm.tables.shapes import Shape
from f4gemm.tools.compiling import compile_plans
from f4gemm.tools.environment import version_of
from f4gemm.tools.options import COLD_MIB
from f4gemm.tools.tune.messages import Effort, Outcome, Trial
from f4gemm.tools.tune.store import Journal, existing_table, store_rows
from f4gemm.tools.tune.worker import OpenGpu, Worker

_FINALIST_MARGIN = 1.15  # a candidate screened slower than this times the best is a clear loser


class Settings(NamedTuple):
    effort: Effort = Effort(warmup=2, iters=40, replays=11, cold_bytes=COLD_MIB << 20)
    finalists: int = 3
    max_candidates: int | None = None  # None: all
    max_error: float = 0.01
    bf16_splits: bool = False  # aiter's own split-K
    retune: bool = False
    timeout: int = 120
    rank: int = 0
    ranks: int = 1


class Result(NamedTuple):
    shape: Shape
    row: Row | None  # None: no candidate was right
    outcomes: dict[Config, Outcome]  # each candidate's last; empty if the row was kept


class Progress(NamedTuple):
    activity: str
    done: int  # kernels while compiling; then candidates, over all shapes
    total: int


Report = Callable[[Progress], None]


def distinct(shapes: Sequence[Shape]) -> list[Shape]:
    """Checked, without repeats, and with one weight's shapes together. M is at most one chunk."""
    found: dict[tuple[object, ...], Shape] = {}
    for shape in shapes:
        try:
            problem = checked_problem(shape)
            if problem.top_k > problem.experts:
                raise ArgumentError(f"top_k is {problem.top_k}, of only {problem.experts} experts")
        except ArgumentError as error:
            raise ArgumentError(f"{shape.where}: {error}" if shape.where else error) from None
        weight = shape.n, shape.k, shape.experts, problem.top_k, shape.op, shape.precision
        found.setdefault((*weight, problem.m), shape._replace(m=problem.m, top_k=problem.top_k))
    return [found[key] for key in sorted(found)]


def tune(
    shapes: Sequence[Shape],
    output: Path,
    settings: Settings,
    open_gpu: OpenGpu,
    report: Report = lambda _: None,
) -> Iterator[Result]:
    """Measure this rank's share of `shapes`. A result is in `output` before it is yielded."""
    mine = distinct(shapes)[settings.rank :: settings.ranks]
    measured = {row.key: row for row in existing_table(output).rows if row.origin == "measured"}
    with (
        closing(Journal(output, settings.rank, settings.ranks)) as journal,
        closing(Worker(open_gpu, settings.timeout)) as worker,
    ):
        store_rows(output, [])  # an output that cannot be written should fail now
        upcoming = []
        for shape in mine:
            if not settings.retune and (row := measured.get(_key(shape, worker.device))):
                yield Result(shape, row, {})
            else:
                upcoming.append((shape, _candidates(shape, worker.device, settings)))
        _compile(upcoming, worker.device, report)
        search = _Search(worker, journal, settings, report, sum(len(c) for _, c in upcoming))
        for shape, configs in upcoming:
            result = search.run(shape, configs)
            if result.row:
                store_rows(output, [result.row])
            yield result
        journal.discard()


def model(shapes: Sequence[Shape], output: Path, device: Device) -> list[Result]:
    """Write the cost model's choices, marked as such. They never replace a measurement."""
    measured = {row.key: row for row in existing_table(output).rows if row.origin == "measured"}
    results = []
    for shape in distinct(shapes):
        row = measured.get(_key(shape, device))
        if row is None:
            problem = checked_problem(shape)
            config = select(problem, device, tables=[]).config
            us = dict(GPUS[device.arch].rank(problem, device))[config]
            row = _row(shape, device, "", config, Outcome("timed", us), "modelled")
        results.append(Result(shape, row, {}))
    store_rows(output, [r.row for r in results if r.row and r.row.origin == "modelled"])
    return results


class _Search:
    def __init__(
        self,
        worker: Worker,
        journal: Journal,
        settings: Settings,
        report: Report,
        total: int,
    ) -> None:
        self._worker, self._journal, self._settings = worker, journal, settings
        self._report, self._done, self._total = report, 0, total

    def run(self, shape: Shape, configs: Sequence[Config]) -> Result:
        full = self._settings.effort
        brief = Effort(0, ceil_div(full.iters, 4), min(full.replays, 3), full.cold_bytes // 6)
        outcomes = {}
        for config in configs:
            self._report(Progress(f"{shape}: {config}", self._done, self._total))
            outcomes[config] = self._trial(shape, config, brief)
            self._done += 1

        finalists: list[tuple[float, Config]] = []
        cutoff = float("inf")
        for screened, config in sorted((o.us, c) for c, o in outcomes.items() if o.us):
            if screened > cutoff or len(finalists) == self._settings.finalists:
                break
            outcomes[config] = outcome = self._trial(shape, config, full)
            if outcome.us:
                finalists.append((outcome.us, config))
                cutoff = min(cutoff, screened * _FINALIST_MARGIN)
        if not finalists:
            return Result(shape, None, outcomes)
        _, winner = min(finalists)
        device, card = self._worker.device, self._worker.card
        row = _row(shape, device, card, winner, outcomes[winner], "measured")
        return Result(shape, row, outcomes)

    def _trial(self, shape: Shape, config: Config, effort: Effort) -> Outcome:
        trial = Trial(shape._replace(where=""), config, effort, self._settings.max_error)
        entry = self._worker.device, self._worker.card, trial
        outcome = self._journal.get(entry)
        if outcome is None:
            outcome = self._worker.run(trial)
            if outcome.status != "failed":  # the cause may pass, as a full GPU does
                self._journal.add(entry, outcome)
        return outcome


def _compile(work: Sequence[tuple[Shape, list[Config]]], device: Device, report: Report) -> None:
    plans = []
    for shape, configs in work:
        problem = checked_problem(shape)
        for config in configs:
            with suppress(ArgumentError):  # its trial will report it
                plans.append(GPUS[device.arch].build(problem, config, device))
    compile_plans(plans, lambda done, total: report(Progress("compiling", done, total)))


def _candidates(shape: Shape, device: Device, settings: Settings) -> list[Config]:
    gpu = GPUS[device.arch]
    configs = [
        config
        for config in gpu.candidates(checked_problem(shape), device)
        if settings.bf16_splits or config.splits == 1 or not gpu.family(config).bf16_splits
    ]
    # Each family has a model of its own, so only a measurement can compare their best.
    best = {gpu.family(config): config for config in reversed(configs)}.values()
    return sorted(configs, key=lambda config: config not in best)[: settings.max_candidates]


def _key(shape: Shape, device: Device) -> Key:
    return Key._make((*device, *shape[:-1]))


def _row(
    shape: Shape, device: Device, card: str, config: Config, outcome: Outcome, origin: Origin
) -> Row:
    by = f"f4gemm {version_of('f4gemm') or ''}".strip()
    us = outcome.us and round(outcome.us, 3)
    error = outcome.error and float(f"{outcome.error:.3g}")
    op, m, n, k, precision, experts, top_k, _ = shape
    return Row(*device, card, op, m, n, k, config, us, error, origin, by, precision, experts, top_k)
