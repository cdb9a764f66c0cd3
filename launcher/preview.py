"""What a call would launch, without launching it."""

from typing import NamedTuple

from torch import Tensor

from f4gemm.launcher import validate
from f4gemm.launcher.backends import driver_for
from f4gemm.launcher.bind import bind
from f4gemm.launcher.drivers.protocol import Driver
from f4gemm.launcher.options import Options
from f4gemm.launcher.select import Selection, planner_for, select
from f4gemm.plan.launches import Plan
from f4gemm.plan.problems import Problem


class Preview(NamedTuple):
    problem: Problem
    driver: Driver
    selection: Selection
    plan: Plan

    def load(self) -> None:
        """Compile and load the plan's kernels, as the first call would."""
        bind(self.plan, self.driver, self.problem.extents())


def preview(
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    options: Options,
) -> Preview | None:
    """Takes the arguments of `calls.gemm`. None for the reference backend and empty products."""
    problem = validate.gemm_problem(validate.Operands(a, a_scale, b, b_scale, bias, out), options)
    driver = driver_for(a.device)
    if driver is None or problem.m == 0 or problem.n == 0:
        return None
    selection = select(problem, driver.device, options.kernel, options.splits)
    plan = planner_for(driver.device.arch).build(problem, selection.config, driver.device)
    return Preview(problem, driver, selection, plan)
