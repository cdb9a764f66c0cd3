"""Puts a Plan together. Planners that share a builder can follow one another in one Plan."""

from collections.abc import Mapping

from f4gemm.plan.config import Config
from f4gemm.plan.launches import Buffer, Launch, Plan, Pointer, Region, Rows
from f4gemm.quant.constants import round_up

_REGION_ALIGNMENT = 256


class PlanBuilder:
    def __init__(self, batch: range, buffers: Mapping[str, Buffer]) -> None:
        self._batch, self._buffers = batch, buffers
        self._scratch: dict[str, Region] = {}
        self._launches: list[Launch] = []

    def scratch(self, name: str, rows: int, stride: int, slack: int = 0) -> Rows:
        """A new region, sized for the largest M. `slack` is bytes that a kernel reads past it."""
        if name in self._buffers or name in self._scratch:
            raise ValueError(f"the plan already has a buffer or region called {name!r}")
        end = max(map(sum, self._scratch.values()), default=0)
        self._scratch[name] = Region(round_up(end, _REGION_ALIGNMENT), rows * stride + slack)
        return Rows(Pointer(name), stride)

    def add(self, *launches: Launch) -> None:
        self._launches += launches

    def finish(self, config: Config) -> Plan:
        return Plan(config, self._batch, self._buffers, self._scratch, tuple(self._launches))
