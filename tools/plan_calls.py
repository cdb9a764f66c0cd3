"""Running a Plan of the caller's choice, which the public calls cannot always name."""

from collections.abc import Callable, Mapping

from torch import Tensor

from f4gemm.launcher.backends import driver_for
from f4gemm.launcher.bind import bind
from f4gemm.launcher.select import plan_call
from f4gemm.launcher.shapes import checked_problem
from f4gemm.plan.config import Config
from f4gemm.plan.launches import Plan
from f4gemm.tables.shapes import Shape

Buffers = Callable[[int], Mapping[str, Tensor]]  # a turn's inputs, by name


def of_plan(plan: Plan, buffers: Buffers, out: Tensor) -> Callable[[int], Tensor]:
    driver = driver_for(out.device)
    assert driver
    run = bind(plan, driver, [*buffers(0), "out"])

    def call(turn: int) -> Tensor:
        run(len(out), tuple(tensor.data_ptr() for tensor in (*buffers(turn).values(), out)))
        return out

    return call


def of_config(
    shape: Shape, config: Config, buffers: Buffers, out: Tensor
) -> Callable[[int], Tensor]:
    driver = driver_for(out.device)
    assert driver
    return of_plan(plan_call(checked_problem(shape), driver.device, *config).plan, buffers, out)
