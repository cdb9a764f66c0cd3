"""A problem and a Tile become Hopper launches."""

import struct
from dataclasses import replace
from typing import NamedTuple

from f4gemm.gpus.hopper import prepared
from f4gemm.gpus.hopper.headers import ARGUMENTS, Constants
from f4gemm.gpus.hopper.program import Program
from f4gemm.gpus.hopper.tiles import Tile
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config, Device
from f4gemm.plan.launches import (
    ArgLayout,
    Args,
    Buffer,
    Field,
    Grid,
    Launch,
    M,
    Plan,
    Pointer,
    Rows,
)
from f4gemm.plan.problems import ALIGNMENT, GemmProblem, QuantizeProblem
from f4gemm.quant.constants import (
    BLOCK,
    Precision,
    Rounding,
    ceil_div,
    round_up,
    shuffled_scale_shape,
)

_CODES = "".join(code for _, code in ARGUMENTS)  # `struct` pads them as C does
LAYOUT = ArgLayout(
    tuple(
        Field(name, struct.calcsize(f"{_CODES[:place]}0{code}"), code)
        for place, (name, code) in enumerate(ARGUMENTS)
    ),
    struct.calcsize(_CODES),
)

# Weights to pull into L2 while the previous kernel ends: what memory delivers in that gap. Behind
# one of our norms or activations, the gap is twice as long.
_PREFETCH_BYTES = 5 << 19
_STAGE_THREADS, _WIDE_THREADS = 1024, 256


class Staging(NamedTuple):
    """How source/staging.cuh covers a token: with `parts` blocks of `threads`."""

    constants: Constants
    threads: int
    parts: int


def plan_gemm(
    plan: PlanBuilder, problem: GemmProblem, tile: Tile, splits: int, device: Device
) -> None:
    n, k = problem.n, problem.k
    args = {**operands(problem), **splitting(splits)}
    if not problem.b_scale.shuffled:
        rows, pitch = round_up(n, 32), shuffled_scale_shape(n, k // BLOCK)[1]
        scales = plan.scratch("shuffled_b_scale", rows, pitch)
        grid = (rows, ceil_div(pitch, 128), 1)
        plan.add(launch("shuffle_scales", {}, {**args, **scales.named("out")}, lambda _: grid, 128))
        args |= scales.named("b_scale")

    running = min(tile.count(problem) * splits, device.compute_units)
    prefetched = _PREFETCH_BYTES * (2 if problem.prepared else 1)
    args["prefetch_steps"] = ceil_div(prefetched, running * tile.rows * tile.k_step // 2)
    with_a = tile.prepare_a(plan, problem, args, device)
    constants = {**reading_a(problem), **writing(problem), **tile.constants(problem)}
    blocks, shared = tile.grid(n, splits, device.compute_units), tile.shared_bytes(problem, splits)
    gemm = launch(tile.source, constants, with_a, blocks, tile.threads, shared, splits)
    # Behind others' kernels, an early start costs the shortest calls 0.2 µs more than it saves.
    plan.add(replace(gemm, only_behind_ours=tile.source == "fused"))


def plan_stage(
    plan: PlanBuilder, problem: GemmProblem, args: Args, token_bytes: int, device: Device
) -> Args:
    """Returns `args` with the staged A added."""
    if problem.prepared and token_bytes == 1:
        return args
    args = {**args, **staged_regions(plan, problem, token_bytes)}
    constants, threads, parts = staging(problem, token_bytes, device)
    stage = launch("stage", constants, args, lambda m: (m, parts, 1), threads)
    plan.add(before_a_gemm(stage, problem.m, device))
    return args


def before_a_gemm(first: Launch, m: int, device: Device) -> Launch:
    """A GEMM's block can start beside this kernel only if their shared memory is divided alike.

    That leaves little L1, which many tokens need for their loads in flight.
    """
    return replace(first, most_shared=m <= 4 * device.compute_units)


def staged_regions(plan: PlanBuilder, problem: GemmProblem, token_bytes: int) -> Args:
    staged = plan.scratch("staged_a", problem.m, round_up(problem.k, 256) * token_bytes)
    scales = plan.scratch("token_scale", problem.m, 4) if token_bytes == 1 else None
    return {"staged": staged.pointer, **(scales.named("token_scale") if scales else {})}


def staging(
    problem: GemmProblem, token_bytes: int, device: Device, least_threads: int = 32
) -> Staging:
    """A thread takes 1, 2 or 4 octets of a token, and a row that is read only once is fastest.

    Few tokens want the shortest chain of work, and many want small blocks that overlap.
    """
    octets, many = round_up(problem.k, 256) // 8, problem.m > 2 * device.compute_units
    most_for_one, most_for_two = (128, 512) if many else (512, 2 * _STAGE_THREADS)
    batch = 1 if octets <= most_for_one else 2 if octets <= most_for_two else 4
    batch, most = (batch, _STAGE_THREADS) if token_bytes == 1 else (1 + many, _WIDE_THREADS)
    threads = max(least_threads, min(most, round_up(ceil_div(octets, batch), 32)))
    constants = {**reading_a(problem), "BATCH": batch, "TOKEN_BITS": 8 * token_bytes}
    return Staging(constants, threads, 1 if token_bytes == 1 else ceil_div(octets, batch * threads))


def splitting(splits: int) -> Args:
    return {"splits": splits, "split_reciprocal": ceil_div(1 << 31, splits)}


def plan_quantize(plan: PlanBuilder, problem: QuantizeProblem) -> str:
    (a_format, _, k, a_stride, *_), (_, blocks) = problem.a, problem.scale_shape(1)
    threads = min(256, round_up(blocks * 4, 32))
    args: Args = {
        **Rows(Pointer("a"), a_stride).named("a"),
        **Rows(Pointer("out"), k // 2).named("out"),
        **Rows(Pointer("out_scale"), blocks).named("a_scale"),
        "m": M,
        "k": k,
    }
    constants = reading(a_format, "w4a4", problem.rounding, problem.shuffle)
    y, scale_shape = ceil_div(blocks * 4, threads), problem.scale_shape
    plan.add(launch("quantize", constants, args, lambda m: (scale_shape(m)[0], y, 1), threads))
    return "quantize"


def read_floor_plan(code_bytes: int, scale_bytes: int) -> Plan:
    """Reads that much of `b` and `b_scale`, as an ordinary launch."""
    args = {
        **Rows(Pointer("b"), code_bytes).named("b"),
        **Rows(Pointer("b_scale"), scale_bytes).named("b_scale"),
    }
    buffers = {"b": Buffer(lambda _: code_bytes), "b_scale": Buffer(lambda _: scale_bytes)}
    plan, blocks = PlanBuilder(range(1, 2), buffers), ceil_div(code_bytes + scale_bytes, 256 * 64)
    plan.add(Launch(Program("read_floor"), LAYOUT, args, lambda _: (blocks, 1, 1), (256, 1, 1)))
    return plan.finish(Config("read_floor"))


def launch(
    source: str,
    constants: Constants,
    args: Args,
    grid: Grid,
    threads: int,
    shared_bytes: int = 0,
    cluster: int = 1,
) -> Launch:
    kernel, block = Program(source, tuple(constants.items())), (threads, 1, 1)
    return Launch(
        kernel, LAYOUT, dict(args), grid, block, shared_bytes, starts_early=True, cluster=cluster
    )


def operands(problem: GemmProblem) -> Args:
    alpha, beta, bias = problem.epilogue
    args: Args = {"m": M, "n": problem.n, "k": problem.k, "alpha": alpha}
    for name, operand in problem.operands().items():
        args = {**args, **Rows(Pointer(name), operand.stride).named(name)}
    if problem.prepared:
        args = {**args, **prepared.parts("a", problem.prepared, problem.k, "a")}
    return {**args, "beta": beta} if bias else args


def reading(
    a_format: str, precision: Precision, rounding: Rounding = "even", scales_shuffled: bool = False
) -> Constants:
    return {
        "A_TYPE": a_format,
        "PRECISION": precision,
        "ROUNDING": rounding,
        "A_SCALES_SHUFFLED": int(scales_shuffled),
    }


def reading_a(problem: GemmProblem) -> Constants:
    if problem.prepared:
        return reading("fp4" if problem.precision == "w4a4" else "e4m3", problem.precision)
    return reading(problem.a.format, problem.precision, problem.rounding, problem.b_scale.shuffled)


def writing(problem: GemmProblem) -> Constants:
    out, bias = problem.out, problem.epilogue.bias
    in_fours = problem.n % 4 == 0 and (out.stride % ALIGNMENT == 0 or problem.m == 1)
    return {
        "B_SHUFFLED": int(problem.b.shuffled),
        "BIAS_TYPE": bias.format if bias else "none",
        "OUT_TYPE": out.format,
        "OUT_IN_FOURS": int(in_fours),
    }
