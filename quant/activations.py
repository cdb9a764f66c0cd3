"""The gated activations between an expert's two GEMMs. Needs neither torch nor Triton."""

import math
import reprlib
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from f4gemm._errors import ArgumentError

# Each one's constants, with their defaults. Kernels know an activation by its place here.
ACTIVATIONS: dict[str, dict[str, float]] = {
    "silu": {},
    "gelu_tanh": {},
    "swiglu_oai": {"alpha": 1.702, "beta": 1.0},
    "situ": {"beta": 4.0, "linear_beta": 25.0},
}

_FLOAT32_RANGE = 2.0**-126, 2.0**127


class Gating(NamedTuple):
    """An activation and its clamp, as kernels take them."""

    name: str = "silu"
    first: float = 0.0  # its constants, in the order of ACTIVATIONS
    second: float = 0.0
    limit: float = math.inf

    @property
    def code(self) -> int:
        return list(ACTIVATIONS).index(self.name)


@dataclass(frozen=True)
class Activation:
    """What an expert makes of its gate `g` and its up projection `u`.

    - `"silu"`: `g * sigmoid(g) * u`
    - `"gelu_tanh"`: `gelu(g, approximate="tanh") * u`
    - `"swiglu_oai"`: `g * sigmoid(alpha * g) * (u + beta)`; by default 1.702 and 1
    - `"situ"`: `beta * tanh(g / beta) * sigmoid(g) * linear_beta * tanh(u / linear_beta)`; by
      default 4 and 25
    """

    __module__ = "f4gemm"  # the name in saved files, which must outlive this file's

    name: str
    alpha: float | None = None
    beta: float | None = None
    linear_beta: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in ACTIVATIONS:
            allowed = ", ".join(map(repr, ACTIVATIONS))
            raise ArgumentError(f"activation is {reprlib.repr(self.name)}; pass one of {allowed}")
        defaults = ACTIVATIONS[self.name]
        for constant in ("alpha", "beta", "linear_beta"):
            value = getattr(self, constant)
            if constant in defaults:
                value = defaults[constant] if value is None else value
                divides = self.name == "situ"
                object.__setattr__(self, constant, finite_number(constant, value, positive=divides))
            elif value is not None:
                raise ArgumentError(f"activation {self.name!r} has no constant {constant}")


def gating(activation: Activation | str, limit: float | None = None) -> Gating:
    """With `limit`, the gate is first clamped from above, and the up projection on both sides."""
    if not isinstance(activation, Activation):
        activation = Activation(activation)
    constants = [getattr(activation, name) for name in ACTIVATIONS[activation.name]]
    unclamped = limit is None or (isinstance(limit, float) and limit == math.inf)
    clamp = math.inf if unclamped else finite_number("limit", limit, positive=True)
    return Gating(activation.name, *constants)._replace(limit=clamp)


def finite_number(name: str, value: object, *, positive: bool) -> float:
    smallest, largest = _FLOAT32_RANGE
    if (
        not isinstance(value, Real)
        or isinstance(value, bool)
        or not (smallest if positive else -largest) <= float(value) <= largest
    ):
        kind = "positive number" if positive else "number"
        raise ArgumentError(f"{name} is {reprlib.repr(value)}; pass a {kind}, finite in float32")
    return float(value)
