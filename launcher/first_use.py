"""The check on first use, for kernels that only the emulator has proved.

The kernels of each Plan run once on a probe. Those that fail go into quarantine, and the selector's
next choices are checked in turn, until every Plan that it chooses has passed.
"""

from collections.abc import Callable, Hashable
from statistics import mode
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from f4gemm._errors import LaunchError
from f4gemm._once import warn_once
from f4gemm.gpus import GPUS
from f4gemm.launcher import quarantine
from f4gemm.launcher.backends import forget_calls
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.launcher.probes import probe_for, reach
from f4gemm.launcher.quarantine import Symbols
from f4gemm.launcher.select import Planned

Plans = list[Planned[Any]]
Faults = dict[Symbols, str | None]  # for each Plan's kernels: what went wrong, or None


class _Findings(NamedTuple):
    faults: Faults
    probed: set[Hashable]


_findings: WeakKeyDictionary[Driver, _Findings] = WeakKeyDictionary()


def is_checked(arch: str) -> bool:
    return arch in GPUS and GPUS[arch].emulated


def checked_plans(driver: Driver, choose: Callable[[], Plans]) -> Plans:
    """What `choose`, which asks the selector, returns once all of it has passed."""
    device, plans = driver.device, choose()
    if not is_checked(device.arch) or _is_capturing(driver):
        return plans
    findings = _findings.setdefault(driver, _Findings({}, set()))
    known = quarantine.blamed.setdefault(device, set())
    while True:
        _check_new(plans, driver, findings)
        blame = _blame(findings.faults)
        if quarantine.blamed[device] == known | blame.keys():
            break
        quarantine.blamed[device] = known | blame.keys()
        forget_calls()
        plans = choose()
    for culprits in blame.keys() - known:
        warn_once(
            f"{' with '.join(sorted(culprits))} failed its check on this {device.arch} GPU"
            f" ({blame[culprits]}), so other kernels take its place. Please report this, with the"
            " output of `f4gemm doctor --json`"
        )
    return plans


def _check_new(plans: Plans, driver: Driver, findings: _Findings) -> None:
    """Of the problems that one probe can stand for, the largest gives it."""
    faults, probed = findings
    for problem, _, _, plan in sorted(plans, key=_size, reverse=True):
        symbols = quarantine.symbols(plan)
        if (case := (symbols, reach(problem))) not in probed:
            try:
                probe_for(problem, plan.config).check(driver)
                faults.setdefault(symbols, None)
            except LaunchError as error:
                faults[symbols] = str(error)
            probed.add(case)


def _size(planned: Planned[Any]) -> tuple[int, ...]:
    return planned.problem.top_k, planned.problem.m, planned.plan.config.splits


def _blame(faults: Faults) -> dict[Symbols, str]:
    """Few kernels that explain every failure, each with the fault of a Plan that it was in."""
    cleared = frozenset[str]().union(*(each for each, fault in faults.items() if not fault))
    failed = {each - cleared or each: fault for each, fault in faults.items() if fault}
    suspects = [each for each in failed if not any(other < each for other in failed)]
    blamed = {}
    while suspects:
        commonest = mode(name for each in suspects for name in sorted(each))
        explained = [each for each in suspects if commonest in each]
        blamed[frozenset.intersection(*explained)] = failed[explained[0]]
        suspects = [each for each in suspects if commonest not in each]
    return blamed


def _is_capturing(driver: Driver) -> bool:
    """A graph would record the probes, and reading their results would end its capture."""
    if driver.torch_device.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        warn_once("warmup ran while a graph was being captured, so it checked no kernel")
        return True
    return False
