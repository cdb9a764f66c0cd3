"""A GPU: a list of kernel families, and the name of the driver that launches them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from f4gemm._errors import ArgumentError
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config, Device
from f4gemm.plan.family import Family, Problem, Ranking
from f4gemm.plan.launches import Plan
from f4gemm.plan.problems import QuantizeProblem
from f4gemm.plan.producers import ProducerProblem, Producers


@dataclass(frozen=True)
class Gpu:
    arch: str  # as the driver reports it
    title: str
    backend: str
    compute_units: int  # what planning assumes when there is no GPU
    families: tuple[Family[Any], ...]
    naming: str  # advice for a caller whose kernel name no family knows
    quantizer: Callable[[PlanBuilder, QuantizeProblem], str]  # adds launches; returns their name
    emulated: bool = False  # its kernels are code objects, which the emulator runs
    read_floor: Callable[[int, int], Plan] | None = None  # reads that much of `b` and `b_scale`
    producers: Producers | None = None

    @property
    def device(self) -> Device:
        return Device(self.arch, self.compute_units)

    def resolve(self, name: str) -> tuple[Family[Any], str]:
        """A kernel's family and short name."""
        for family in self.families:
            if short := family.resolve(name):
                return family, short
        raise ArgumentError(f"kernel={name!r} {self.naming}")

    def family(self, config: Config) -> Family[Any]:
        return self.resolve(config.kernel)[0]

    def unsupported(self, problem: Problem, config: Config, device: Device) -> str | None:
        family = self.family(config)
        if problem.op not in family.ops:
            return f"it runs only {' and '.join(family.ops)}, not {problem.op}"
        if problem.precision not in (precisions := family.precisions_of(config.kernel)):
            return f"it runs only {' and '.join(precisions)}, not {problem.precision}"
        return family.unsupported(problem, config, device)

    def rank(self, problem: Problem, device: Device) -> Ranking:
        """Best first."""
        entries = [
            (family.tier(problem), us, config)
            for family in self._families_for(problem)
            for config, us in family.rank(problem, device)
        ]
        return [(config, us) for _, us, config in sorted(entries, key=lambda entry: entry[:2])]

    def candidates(self, problem: Problem, device: Device) -> list[Config]:
        """In the cost models' order, with those that no model ranks last."""
        places = {config: place for place, (config, _) in enumerate(self.rank(problem, device))}
        families = self._families_for(problem)
        configs = [config for family in families for config in family.candidates(problem, device)]
        return sorted(configs, key=lambda config: places.get(config, len(places)))

    def build(self, problem: Problem, config: Config, device: Device) -> Plan:
        plan = PlanBuilder(problem.batch, problem.buffers())
        splits = self.family(config).plan(plan, problem, config, device)
        return plan.finish(config._replace(splits=splits))

    def build_quantize(self, problem: QuantizeProblem) -> Plan:
        plan = PlanBuilder(problem.batch, problem.buffers())
        return plan.finish(Config(self.quantizer(plan, problem)))

    def build_producer(self, problem: ProducerProblem, device: Device) -> Plan:
        assert self.producers, "only a GPU that has them is given such a problem"
        plan = PlanBuilder(problem.batch, problem.buffers())
        return plan.finish(Config(self.producers.plan(plan, problem, device)))

    def _families_for(self, problem: Problem) -> list[Family[Any]]:
        return [
            family
            for family in self.families
            if problem.op in family.ops and problem.precision in family.precisions
        ]
