"""aiter's prebuilt objects as a kernel family.

They rank before ours, since only they have been timed, except in decode, where they leave the GPU
idle. They drop out where they would copy B or round twice outside prefill, or are not installed.
"""

import os
from collections.abc import Iterator, Sequence

from f4gemm._once import warn_once
from f4gemm.gpus.cdna import aiter_fit, aiter_plan, own
from f4gemm.hsaco import catalog, search
from f4gemm.hsaco.catalog import AiterObject
from f4gemm.hsaco.families import K_STEP
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config, Device, Op
from f4gemm.plan.family import Family, Ranking, SelfTest
from f4gemm.plan.problems import GemmProblem
from f4gemm.tables import model

_INVARIANT_M = 255  # ranks the objects for every M in batch-invariant mode; ragged, as most are
_SAMPLE = ("32x128", "128x512")  # the most used, and one that splits K


class AiterFamily(Family):
    source = "aiter"
    bf16_splits = True
    why_later = "that time leaves out the quantizer's launch, which decode cannot hide"

    def listing(self) -> Iterator[dict[str, object]]:
        installed, unverified = catalog.installed(), catalog.unverified()
        for name, obj in catalog.known().items():
            absent = "changed" if name in unverified else "missing"
            yield {
                "name": name,
                "status": "installed" if name in installed else absent,
                "notes": obj.family.notes,
                "tile_m": obj.tile_m,
                "tile_n": obj.tile_n,
                "family": obj.family.name,
                "symbol": obj.symbol,
                "path": unverified.get(name, installed.get(name, obj).path),
            }
        for name, path in unverified.items():
            if name not in catalog.known():
                notes = "used only when named"
                yield {"name": name, "status": "unknown", "notes": notes, "path": path}

    def resolve(self, name: str) -> str | None:
        if name in own.SHORT_NAMES:
            return None
        if catalog.short_name(name) or os.sep in name or os.path.isfile(name):
            return catalog.resolve(name).name
        return None

    def unsupported(self, problem: GemmProblem, config: Config, device: Device) -> str | None:
        return aiter_fit.unsupported(problem, catalog.resolve(config.kernel), config.splits)

    def rank(self, problem: GemmProblem, device: Device) -> Ranking:
        """Their split-K adds in bf16, so it is never ranked."""
        m = _INVARIANT_M if problem.batch_invariant else problem.m
        return model.rank(_default_objects(problem), m, problem.n, problem.k, device.compute_units)

    def plan(self, plan: PlanBuilder, problem: GemmProblem, config: Config, device: Device) -> int:
        if problem.out.format != "bf16":
            warn_once(
                f"aiter's objects round to bfloat16, so this {problem.out.format} output has only "
                "bfloat16's precision; f4gemm's own kernels, such as 'packed_64x64', keep all of it"
            )
        aiter_plan.add_launches(plan, problem, catalog.resolve(config.kernel), config.splits)
        return config.splits  # the object derives its slices from the count as it was asked for

    def candidates(self, problem: GemmProblem, device: Device) -> list[Config]:
        return [
            Config(kernel.name, splits)
            for kernel in _default_objects(problem)
            for splits in (1, 2, 4, 8, 16)
            if splits == 1 or _splits_cleanly(problem, kernel, splits)
        ]

    def workaround(self, problem: GemmProblem, config: Config) -> str | None:
        if config.kernel not in catalog.known():
            return "it is not one of the objects that f4gemm knows"
        kernel = catalog.resolve(config.kernel)
        return "; ".join(aiter_fit.workarounds(problem, kernel, config.splits)) or None

    def follows_row(self, problem: GemmProblem, config: Config, timed: Op) -> bool:
        return config.kernel in catalog.installed() and own.timing_applies(problem, timed)

    def slices(self, problem: GemmProblem, config: Config) -> int:
        return aiter_fit.fit(problem, catalog.resolve(config.kernel), config.splits).slices

    def reads_shuffled_b(self, kernel: str) -> bool:
        return catalog.resolve(kernel).family.b_shuffled

    def cost_terms(self, problem: GemmProblem, config: Config, device: Device) -> str:
        kernel, shape = catalog.resolve(config.kernel), (problem.m, problem.n, problem.k)
        return model.estimate(kernel, *shape, config.splits, device.compute_units).why()

    def self_tests(self, every_kernel: bool) -> Iterator[SelfTest]:
        """M and K are ragged, so that the hardware's range checks and our padding have work."""
        for name, obj in catalog.installed().items():
            if every_kernel or name in _SAMPLE:
                yield SelfTest(Config(name), (obj.tile_m - 3, obj.tile_n, 832))
                if obj.family.splits_k:
                    yield SelfTest(Config(name, 2), (obj.tile_m - 3, obj.tile_n, 1024))


def _default_objects(problem: GemmProblem) -> Sequence[AiterObject]:
    installed = catalog.installed()
    if not installed:
        if problem.aiter_only:
            raise catalog.not_installed("F4GEMM_KERNELS is 'aiter', but aiter's f4gemm folder")
        warn_once(
            "aiter's code objects are not installed, so f4gemm's own kernels, which are made for "
            f"small M, serve every M. For prefill: {search.INSTALL_COMMAND}"
        )
    kernels, workarounds = aiter_fit.best_fitting(problem, tuple(installed))
    return kernels if problem.aiter_only or not (workarounds or problem.batch_invariant) else []


def _splits_cleanly(problem: GemmProblem, kernel: AiterObject, splits: int) -> bool:
    return not (
        splits * K_STEP > problem.k
        or aiter_fit.unsupported(problem, kernel, splits)
        or aiter_fit.workarounds(problem, kernel, splits)
    )
