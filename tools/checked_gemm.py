"""One GEMM through the launcher, beside the same product in float64."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from f4gemm.gpus import GPUS
from f4gemm.launcher import calls
from f4gemm.launcher.options import Options
from f4gemm.launcher.preview import preview
from f4gemm.launcher.select import Planned
from f4gemm.tools.operands import Inputs

_ULP = 2.0**-7  # of bf16: twice what rounding may cost
_GUARD_ROWS = 8  # keeps the output 16-byte aligned at any N
_GUARD_VALUE = -12288.0


class Accuracy(NamedTuple):
    relative_l2: float
    max_absolute: float
    outside_1e_2: int  # values that miss rtol = atol = 1e-2
    wrong: int  # values that rounding does not explain
    not_finite: int  # values that should be NaN or infinite, which the errors leave out
    wrote_outside: bool

    @property
    def passed(self) -> bool:
        return not self.wrong and not self.wrote_outside

    def __str__(self) -> str:
        faults = [f"{self.wrong:,} values are wrong"] * bool(self.wrong)
        faults += ["wrote outside the output"] * self.wrote_outside
        return "; ".join([f"relative L2 error {self.relative_l2:.2e}", *faults])


class Checked(NamedTuple):
    out: Tensor
    accuracy: Accuracy
    preview: Planned | None  # None on the reference backend


def checked_gemm(inputs: Inputs, options: Options) -> Checked:
    """Runs on the backend in use, into an output with guard rows before and after it."""
    m, n = len(inputs.a), len(inputs.b)
    guarded = inputs.a.new_full((m + 2 * _GUARD_ROWS, n), _GUARD_VALUE, dtype=torch.bfloat16)
    out = guarded[_GUARD_ROWS:-_GUARD_ROWS].fill_(math.nan)
    operands = inputs.shuffled() if options.b_shuffled else inputs.shuffled()._replace(b=inputs.b)
    arguments = *operands, None, out, options._replace(n=n)
    planned = preview(*arguments)
    calls.gemm(*arguments)

    guards = torch.cat([guarded[:_GUARD_ROWS], guarded[-_GUARD_ROWS:]])
    roundings = _bf16_partial_sums(planned) if planned else 0
    wrote_outside = bool((guards != _GUARD_VALUE).any())
    exact = inputs.product(options.precision, options.rounding)
    return Checked(out, _compare(out, exact, roundings, wrote_outside), planned)


def _compare(out: Tensor, exact: Tensor, partial_sums: int, outside: bool) -> Accuracy:
    """A value is right within one bf16 step of itself, plus half a step of its row's typical size.

    The second term covers cancellation in the sum. It grows where partial sums are added in bf16.
    """
    rounded = exact.to(out.dtype)
    finite = rounded.isfinite()
    same_special = (out == rounded) | (out.isnan() & rounded.isnan())
    exact = exact.where(finite, 0)
    error = (out - exact).abs_().where(finite, torch.where(same_special, 0, math.inf))
    typical = exact.square().mean(dim=1, keepdim=True).sqrt_()
    slack = typical * _ULP * (2 * math.sqrt(partial_sums) if partial_sums else 0.5)
    size = exact.abs()
    return Accuracy(
        relative_l2=float(error.norm()) / (float(exact.norm()) or 1),
        max_absolute=float(error.max()),
        outside_1e_2=int((~(error <= 1e-2 * (1 + size))).sum()),
        wrong=int((~(error <= _ULP * size + slack + torch.finfo(out.dtype).tiny)).sum()),
        not_finite=int((~finite).sum()),
        wrote_outside=outside,
    )


def slices_of_k(planned: Planned) -> int:
    """How many really run, which for a short K is fewer than were asked for."""
    problem, device, _, plan = planned
    return GPUS[device.arch].family(plan.config).slices(problem, plan.config)


def _bf16_partial_sums(planned: Planned) -> int:
    in_bf16 = GPUS[planned.device.arch].family(planned.plan.config).bf16_splits
    return slices_of_k(planned) if in_bf16 and slices_of_k(planned) > 1 else 0
