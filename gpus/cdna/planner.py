"""The gfx950 planner: chooses between aiter's objects and our own kernels.

Ours come first where aiter's leave the GPU idle (quant_gemm in decode), and serve alone where
aiter's would copy B, round twice outside prefill, or are not installed. Elsewhere aiter's come
first, since only they have been timed.
"""

from collections.abc import Sequence

from f4gemm._once import warn_once
from f4gemm.gpus.cdna import aiter_fit, aiter_plan, own, support
from f4gemm.gpus.cdna.support import Rows
from f4gemm.hsaco import catalog, search
from f4gemm.hsaco.catalog import AiterObject
from f4gemm.hsaco.families import K_STEP
from f4gemm.plan.config import Config
from f4gemm.plan.launches import Device, Plan, Pointer
from f4gemm.plan.problems import Problem, QuantizeProblem
from f4gemm.tables import model
from f4gemm.tables.rows import Row

_DECODE_M = 32
_INVARIANT_M = 255  # ranks aiter's objects for every M in batch-invariant mode; ragged, as most are


def resolve(name: str) -> str:
    return own.resolve(name) or catalog.resolve(name).name


def candidates(problem: Problem, device: Device) -> list[Config]:
    configs = [
        Config(kernel.name, splits)
        for kernel in _aiter_kernels(problem)
        for splits in (1, 2, 4, 8, 16)
        if splits == 1 or _splits_cleanly(problem, kernel, splits)
    ]
    return configs if problem.aiter_only else configs + own.candidates(problem, device)


def refusal(problem: Problem, config: Config, device: Device) -> str | None:
    if config.kernel in own.NAMES:
        return own.refusal(problem, config, device)
    return aiter_fit.refusal(problem, catalog.resolve(config.kernel), config.splits)


def rank(problem: Problem, device: Device) -> list[tuple[Config, float]]:
    """The two models share no scale, so their lists are joined, not merged.

    aiter's split of K adds in bf16, so it is never ranked.
    """
    m = _INVARIANT_M if problem.batch_invariant else problem.m
    theirs = model.rank(_aiter_kernels(problem), m, problem.n, problem.k, device.compute_units)
    ours = [] if problem.aiter_only else own.rank(problem, device)
    return ours + theirs if _ours_first(problem) else theirs + ours


def build(problem: Problem, config: Config, device: Device) -> Plan:
    if config.kernel in own.NAMES:
        return own.build(problem, config, device)
    if problem.out_dtype != "bf16":
        warn_once(
            f"aiter's objects round to bfloat16, so this {problem.out_dtype} output has only "
            "bfloat16's precision; f4gemm's own kernels, such as 'packed_64x64', keep all of it"
        )
    return aiter_plan.build(problem, catalog.resolve(config.kernel), config)


def build_quantize(problem: QuantizeProblem, device: Device) -> Plan:
    launch = support.quantize(
        Rows(Pointer("a"), problem.a_stride),
        Rows(Pointer("out"), problem.k // 2),
        Pointer("out_scale"),
        m=problem.m,
        k=problem.k,
        dtype=problem.a_dtype,
        rounding=problem.rounding,
        shuffle=problem.shuffle,
    )
    return Plan("gfx950", Config(f"quantize_{problem.a_dtype}"), (launch,))


def heeds(problem: Problem, row: Row) -> bool:
    """Whether a table row has a say. One that timed the GEMM alone never met a fused kernel."""
    if row.op != problem.op and _ours_first(problem):
        return False
    return not problem.aiter_only if row.config.kernel in own.NAMES else bool(catalog.installed())


def drawback(problem: Problem, config: Config) -> str | None:
    """Why a config that can run is still left to callers who name it."""
    if config.kernel in own.NAMES:
        return None
    if catalog.installed() and config.kernel not in catalog.installed():
        return "it is not one of the installed objects that f4gemm knows"
    kernel = catalog.resolve(config.kernel)
    return "; ".join(aiter_fit.drawbacks(problem, kernel, config.splits)) or None


def why(problem: Problem, config: Config, device: Device) -> str:
    """The terms behind a modelled time."""
    if config.kernel in own.NAMES:
        return "all launches, from a model that no measurement has calibrated"
    shape = problem.m, problem.n, problem.k
    kernel = catalog.resolve(config.kernel)
    return model.estimate(kernel, *shape, config.splits, device.compute_units).why()


def _ours_first(problem: Problem) -> bool:
    return problem.op == "quant_gemm" and problem.m <= _DECODE_M and not problem.aiter_only


def _aiter_kernels(problem: Problem) -> Sequence[AiterObject]:
    """Those that may be chosen unasked."""
    installed = catalog.installed()
    if not installed:
        if problem.aiter_only:
            raise catalog.not_installed("F4GEMM_KERNELS is 'aiter', but aiter's f4gemm folder")
        warn_once(
            "aiter's code objects are not installed, so f4gemm's own kernels, which are made for "
            f"small M, serve every M. For prefill: {search.INSTALL_COMMAND}"
        )
    kernels, drawbacks = aiter_fit.best_fitting(problem, tuple(installed))
    return kernels if problem.aiter_only or not (drawbacks or problem.batch_invariant) else []


def _splits_cleanly(problem: Problem, kernel: AiterObject, splits: int) -> bool:
    return not (
        splits * K_STEP > problem.k
        or aiter_fit.refusal(problem, kernel, splits)
        or aiter_fit.drawbacks(problem, kernel, splits)
    )
