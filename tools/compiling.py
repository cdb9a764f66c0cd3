"""Compiling ahead of a measurement, so that no compiler runs beside a timing."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from f4gemm._errors import LaunchError
from f4gemm.plan.launches import Kernel, Plan

THREADS = 16


def compile_plans(
    plans: Iterable[Plan], report: Callable[[int, int], None] = lambda done, total: None
) -> None:
    """Fill the disk cache with the plans' kernels. One that fails is reported when it is used."""
    kernels = dict.fromkeys(launch.kernel for plan in plans for launch in plan.launches)
    if kernels:
        _compile(kernels.popitem()[0])  # alone, since this one also loads the compiler
    with ThreadPoolExecutor(THREADS) as pool:
        for done, _ in enumerate(pool.map(_compile, kernels), 1):
            report(done, len(kernels))


def _compile(kernel: Kernel) -> None:
    with suppress(LaunchError):
        kernel.image()
