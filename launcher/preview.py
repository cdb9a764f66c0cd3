"""What a call would launch, without launching it."""

from torch import Tensor

from f4gemm.launcher import validate
from f4gemm.launcher.backends import driver_for
from f4gemm.launcher.options import Options
from f4gemm.launcher.select import Planned, plan_call
from f4gemm.plan.problems import GemmProblem


def preview(
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    options: Options,
) -> Planned[GemmProblem] | None:
    """Takes the arguments of `calls.gemm`. None for the reference backend and empty products."""
    problem = validate.gemm_problem(validate.Tensors(a, a_scale, b, b_scale, bias, out), options)
    driver = driver_for(a.device)
    if driver is None or problem.m == 0 or problem.n == 0:
        return None
    return plan_call(problem, driver.device, options.kernel, options.splits)
