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
    Field,
    Grid,
    Launch,
    M,
    Plan,
    Pointer,
    Rows,
)
from f4gemm.plan.problems import ALIGNMENT, GemmProblem, QuantizeProblem
from f4gemm.quant.constants import BLOCK, ceil_div, round_up, shuffled_scale_shape

_OFFSETS = list(itertools.accumulate((struct.calcsize(code) for _, code in ARGUMENTS), initial=0))
LAYOUT = ArgLayout(
    tuple(Field(name, at, code) for (name, code), at in zip(ARGUMENTS, _OFFSETS, strict=False)),
    _OFFSETS[-1],
)

# Weights to pull into L2 while the previous kernel ends: what memory delivers in that gap.
_PREFETCH_BYTES = 3 << 20
_STAGE_THREADS = 1024


def plan_gemm(
    plan: PlanBuilder, problem: GemmProblem, tile: Tile, splits: int, device: Device
) -> None:
    m, n, k = problem.m, problem.n, problem.k
    args = {**_operands(problem), "splits": splits, "split_reciprocal": ceil_div(1 << 31, splits)}
    if not problem.b_scale.shuffled:
        rows, pitch = round_up(n, 32), shuffled_scale_shape(n, k // BLOCK)[1]
        scales = plan.scratch("shuffled_b_scale", rows, pitch)
        grid = (rows, ceil_div(pitch, 128), 1)
        shuffle = {**args, **scales.named("out")}
        plan.add(launch("shuffle_scales", (("B_SHUFFLED", 1),), shuffle, lambda _: grid, 128))
        args |= scales.named("b_scale")

    token_tiles, row_tiles = ceil_div(m, tile.tokens), ceil_div(n, tile.rows)
    running = min(token_tiles * row_tiles * splits, device.compute_units)
    step_bytes = running * tile.rows * tile.k_step // 2
    args["prefetch_steps"] = ceil_div(_PREFETCH_BYTES, step_bytes)
    reading = _reading(problem.a.format, problem.rounding, problem.b_scale.shuffled)
    if tile.kind == "wgmma":
        tokens, padded_k = token_tiles * tile.tokens, round_up(k, tile.k_step)
        args["staged"] = plan.scratch("staged_a", tokens, padded_k).pointer
        args["token_scale"] = plan.scratch("token_scale", tokens, 4).pointer
        plan.add(_stage(reading, args, tile.tokens, padded_k, tokens > 2 * device.compute_units))

    constants = (*reading, *_writing(problem), *tile.constants())
    blocks, shared = tile.grid(n, splits, device.compute_units), tile.shared_bytes(m, k, splits)
    plan.add(launch(tile.kind, constants, args, blocks, tile.threads, shared, splits))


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
    constants = (*_reading(a_format, problem.rounding, problem.shuffle), ("B_SHUFFLED", 1))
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


def _stage(
    reading: tuple[Constant, ...], args: Args, tokens: int, padded_k: int, many: bool
) -> Launch:
    """A thread takes 1, 2 or 4 octets of a token, and a row that is read only once is fastest.

    Few tokens want the shortest chain of work, and many want small blocks that overlap.
    """
    octets = padded_k // 8
    most_for_one, most_for_two = (128, 512) if many else (512, 2 * _STAGE_THREADS)
    batch = 1 if octets <= most_for_one else 2 if octets <= most_for_two else 4
    threads = min(_STAGE_THREADS, round_up(ceil_div(octets, batch), 32))
    constants = (*reading, ("B_SHUFFLED", 1), ("BATCH", batch))
    return launch("stage", constants, args, lambda m: (ceil_div(m, tokens), tokens, 1), threads)


def _operands(problem: GemmProblem) -> Args:
    alpha, beta, bias = problem.epilogue
    args: Args = {"m": M, "n": problem.n, "k": problem.k, "alpha": alpha}
    for name, operand in problem.operands().items():
        args = {**args, **Rows(Pointer(name), operand.stride).named(name)}
    return {**args, "beta": beta} if bias else args


def _reading(dtype: str, rounding: str, scales_shuffled: bool) -> tuple[Constant, ...]:
    return ("A_TYPE", dtype), ("ROUNDING", rounding), ("A_SCALES_SHUFFLED", int(scales_shuffled))


def _writing(problem: GemmProblem) -> tuple[Constant, ...]:
    out, bias = problem.out, problem.epilogue.bias
    in_fours = problem.n % 4 == 0 and (out.stride % ALIGNMENT == 0 or problem.m == 1)
    return (
        ("B_SHUFFLED", int(problem.b.shuffled)),
        ("BIAS_TYPE", bias.format if bias else "none"),
        ("OUT_TYPE", out.format),
        ("OUT_IN_FOURS", int(in_fours)),
    )
