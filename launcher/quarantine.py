"""The kernels that have failed their check in this process, which the selector then avoids."""

from collections.abc import Iterable

from f4gemm._errors import LaunchError
from f4gemm._once import warn_once
from f4gemm.gpus import GPUS
from f4gemm.plan.config import Config, Device
from f4gemm.plan.family import Problem
from f4gemm.plan.launches import Plan

Symbols = frozenset[str]

# A Plan is avoided if it launches all of one entry. An entry has several kernels when the checks
# could not tell which of them is at fault.
blamed: dict[Device, set[Symbols]] = {}


class NoKernelLeftError(LaunchError):
    """Every config for a problem is in quarantine. Calls then run on the reference backend."""


def symbols(plan: Plan) -> Symbols:
    return frozenset(launch.kernel.symbol for launch in plan.launches)


def holds(plan: Plan, device: Device) -> bool:
    return any(entry <= symbols(plan) for entry in blamed.get(device, ()))


def allows(problem: Problem, config: Config, device: Device) -> bool:
    if not blamed.get(device):
        return True
    return not holds(GPUS[device.arch].build(problem, config, device), device)


def first_allowed(problem: Problem, configs: Iterable[Config], device: Device) -> Config:
    for config in configs:
        if allows(problem, config, device):
            return config
    calls = f"some {problem.op} calls at {problem.precision}"
    cause = f"every {device.arch} kernel for {calls} has failed its check"
    warn_once(f"{cause}: they use the reference backend, which is right but slow")
    raise NoKernelLeftError(cause)
