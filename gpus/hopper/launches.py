"""A problem and a Tile become Hopper launches."""

import itertools
import struct

from f4gemm.gpus.hopper.headers import ARGUMENTS, Constant
from f4gemm.gpus.hopper.program import Program
from f4gemm.gpus.hopper.tiles import Tile
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.config import Config, Device
from f4gemm.plan.launches import (
    ArgLayout,
    Args,
    Buffer,
    Dim3,
    Field,
    Grid,
    Launch,
    M,
    Plan,
    Pointer,
    Rows,
)
from f4gemm.plan.problems import ALIGNMENT, Format, GemmProblem, QuantizeProblem
from f4gemm.quant.constants import (
    BLOCK,
    Precision,
    Rounding,
    ceil_div,
    round_up,
    shuffled_scale_shape,
)

_OFFSETS = list(itertools.accumulate((struct.calcsize(code) for _, code in ARGUMENTS), initial=0))
LAYOUT = ArgLayout(
    tuple(Field(name, at, code) for (name, code), at in zip(ARGUMENTS, _OFFSETS, strict=False)),
    _OFFSETS[-1],
)

# Weights to pull into L2 while the previous kernel ends: what memory delivers in that gap.
_PREFETCH_BYTES = 3 << 20
_STAGE_THREADS, _WIDE_THREADS = 1024, 64


def plan_gemm(
    plan: PlanBuilder, problem: GemmProblem, tile: Tile, splits: int, device: Device
) -> None:
    n, k = problem.n, problem.k
    args = {**_operands(problem), "splits": splits, "split_reciprocal": ceil_div(1 << 31, splits)}
    if not problem.b_scale.shuffled:
        rows, pitch = round_up(n, 32), shuffled_scale_shape(n, k // BLOCK)[1]
        scales = plan.scratch("shuffled_b_scale", rows, pitch)
        grid = (rows, ceil_div(pitch, 128), 1)
        shuffle = {**args, **scales.named("out")}
        plan.add(launch("shuffle_scales", (("B_SHUFFLED", 1),), shuffle, lambda _: grid, 128))
        args |= scales.named("b_scale")

    running = min(tile.count(problem) * splits, device.compute_units)
    args["prefetch_steps"] = ceil_div(_PREFETCH_BYTES, running * tile.rows * tile.k_step // 2)
    prepared = tile.prepare_a(plan, problem, args, device)
    constants = (*_reading_a(problem), *_writing(problem), *tile.constants(problem))
    blocks, shared = tile.grid(n, splits, device.compute_units), tile.shared_bytes(problem, splits)
    plan.add(launch(tile.source, constants, prepared, blocks, tile.threads, shared, splits))


def plan_stage(
    plan: PlanBuilder, problem: GemmProblem, args: Args, tokens: int, device: Device
) -> Args:
    """A to fp8, in tiles of so many `tokens`. Returns `args` with the result added.

    A thread takes 1, 2 or 4 octets of a token, and a row that is read only once is fastest. Few
    tokens want the shortest chain of work, and many want small blocks that overlap.
    """
    padded_m, padded_k = round_up(problem.m, tokens), round_up(problem.k, 256)
    args = {
        **args,
        "staged": plan.scratch("staged_a", padded_m, padded_k).pointer,
        "token_scale": plan.scratch("token_scale", padded_m, 4).pointer,
    }
    octets, many = padded_k // 8, padded_m > 2 * device.compute_units
    most_for_one, most_for_two = (128, 512) if many else (512, 2 * _STAGE_THREADS)
    batch = 1 if octets <= most_for_one else 2 if octets <= most_for_two else 4
    threads = min(_STAGE_THREADS, round_up(ceil_div(octets, batch), 32))
    constants = (*_reading_a(problem), ("B_SHUFFLED", 1), ("BATCH", batch))
    plan.add(launch("stage", constants, args, lambda m: (ceil_div(m, tokens), tokens, 1), threads))
    return args


def plan_wide_stage(plan: PlanBuilder, problem: GemmProblem, args: Args, tile: Tile) -> Args:
    """A to 16 bits, in the tile's layout. Returns `args` with the result added."""
    tokens, padded_k = tile.tokens, round_up(problem.k, tile.k_step)
    staged = plan.scratch("staged_a", round_up(problem.m, tokens), 2 * padded_k)
    args, parts = {**args, "staged": staged.pointer}, ceil_div(padded_k // BLOCK, _WIDE_THREADS)
    constants = (*_reading_a(problem), ("B_SHUFFLED", 1), ("STEP_BLOCKS", tile.k_step // BLOCK))

    def grid(m: int) -> Dim3:
        return ceil_div(m, tokens) * parts, tokens, 1

    plan.add(launch("stage_wide", constants, args, grid, _WIDE_THREADS))
    return args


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
    constants = (*_reading(a_format, "w4a4", problem.rounding, problem.shuffle), ("B_SHUFFLED", 1))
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
    constants: tuple[Constant, ...],
    args: Args,
    grid: Grid,
    threads: int,
    shared_bytes: int = 0,
    cluster: int = 1,
) -> Launch:
    kernel, block = Program(source, constants), (threads, 1, 1)
    return Launch(
        kernel, LAYOUT, dict(args), grid, block, shared_bytes, starts_early=True, cluster=cluster
    )


def _operands(problem: GemmProblem) -> Args:
    alpha, beta, bias = problem.epilogue
    args: Args = {"m": M, "n": problem.n, "k": problem.k, "alpha": alpha}
    for name, operand in problem.operands().items():
        args = {**args, **Rows(Pointer(name), operand.stride).named(name)}
    return {**args, "beta": beta} if bias else args


def _reading(
    a_format: Format, precision: Precision, rounding: Rounding, scales_shuffled: bool
) -> tuple[Constant, ...]:
    return (
        ("A_TYPE", a_format),
        ("PRECISION", precision),
        ("ROUNDING", rounding),
        ("A_SCALES_SHUFFLED", int(scales_shuffled)),
    )


def _reading_a(problem: GemmProblem) -> tuple[Constant, ...]:
    return _reading(problem.a.format, problem.precision, problem.rounding, problem.b_scale.shuffled)


def _writing(problem: GemmProblem) -> tuple[Constant, ...]:
    out, bias = problem.out, problem.epilogue.bias
    in_fours = problem.n % 4 == 0 and (out.stride % ALIGNMENT == 0 or problem.m == 1)
    return (
        ("B_SHUFFLED", int(problem.b.shuffled)),
        ("BIAS_TYPE", bias.format if bias else "none"),
        ("OUT_TYPE", out.format),
        ("OUT_IN_FOURS", int(in_fours)),
    )
