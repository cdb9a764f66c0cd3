"""What the tuner and its worker send each other."""

from typing import Literal, NamedTuple

from f4gemm.plan.config import Config
from f4gemm.tables.shapes import Shape


class Effort(NamedTuple):
    warmup: int  # untimed calls
    iters: int  # the fewest calls in the timed graph
    replays: int
    cold_bytes: int  # of weight copies that one replay goes through


class Trial(NamedTuple):
    shape: Shape
    config: Config
    effort: Effort
    max_error: float


class Outcome(NamedTuple):
    """Of one trial of one candidate."""

    status: Literal["timed", "wrong", "inaccurate", "failed"]
    us: float | None = None
    error: float | None = None
    detail: str = ""
