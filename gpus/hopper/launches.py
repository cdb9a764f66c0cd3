"""A Problem and a Tile become Hopper launches."""

import itertools
import struct
from collections.abc import Mapping

from f4gemm.gpus.hopper.headers import ARGUMENTS, Constant
from f4gemm.gpus.hopper.program import Program
from f4gemm.gpus.hopper.tiles import Tile
from f4gemm.plan.config import Config
from f4gemm.plan.launches import ArgLayout, Device, Dim3, Field, Launch, Plan, Pointer
from f4gemm.plan.problems import Problem, QuantizeProblem
from f4gemm.quant.constants import BLOCK, ceil_div, round_up, shuffled_scale_shape

Args = Mapping[str, int | float | Pointer]

_OFFSETS = list(itertools.accumulate((struct.calcsize(code) for _, code in ARGUMENTS), initial=0))
LAYOUT = ArgLayout(
    tuple(Field(name, at, code) for (name, code), at in zip(ARGUMENTS, _OFFSETS, strict=False)),
    _OFFSETS[-1],
)

# Weights to pull into L2 while the previous kernel ends: what memory delivers in that gap.
_PREFETCH_BYTES = 3 << 20
_STAGE_THREADS = 1024


def gemm_plan(problem: Problem, tile: Tile, splits: int, device: Device) -> Plan:
    m, n, k = problem.m, problem.n, problem.k
    args = _operands(problem) | {"splits": splits, "split_reciprocal": ceil_div(1 << 31, splits)}
    launches, scratch = [], 0
    if not problem.scales_shuffled:
        rows, pitch = round_up(n, 32), shuffled_scale_shape(n, k // BLOCK)[1]
        shuffle: Args = {**args, "out": Pointer("scratch"), "out_stride": pitch}
        grid = (rows, ceil_div(pitch, 128), 1)
        launches.append(launch("shuffle_scales", (("B_SHUFFLED", 1),), shuffle, grid, 128))
        args |= {"b_scale": Pointer("scratch"), "b_scale_stride": pitch}
        scratch = rows * pitch

    token_tiles, row_tiles = ceil_div(m, tile.tokens), ceil_div(n, tile.rows)
    running = min(token_tiles * row_tiles * splits, device.compute_units)
    step_bytes = running * tile.rows * tile.k_step // 2
    args["prefetch_steps"] = ceil_div(_PREFETCH_BYTES, step_bytes)
    reading = _reading(problem.a_dtype, problem.rounding, problem.scales_shuffled)
    if tile.kind == "wgmma":
        tokens, padded_k = token_tiles * tile.tokens, round_up(k, tile.k_step)
        args |= {
            "staged": Pointer("scratch", scratch),
            "token_scale": Pointer("scratch", scratch + tokens * padded_k),
        }
        scratch += tokens * (padded_k + 4)
        launches.append(_stage(reading, args, (token_tiles, tile.tokens, 1), padded_k, device))

    constants = (*reading, *_writing(problem), *tile.constants())
    grid, shared = tile.grid(m, n, splits, device.compute_units), tile.shared_bytes(m, k, splits)
    launches.append(launch(tile.kind, constants, args, grid, tile.threads, shared, splits))
    return Plan("sm90", Config(tile.name, splits), tuple(launches), scratch)


def quantize_plan(problem: QuantizeProblem) -> Plan:
    rows, blocks = problem.scale_shape
    threads = min(256, round_up(blocks * 4, 32))
    args: Args = {
        "a": Pointer("a"),
        "a_stride": problem.a_stride,
        "out": Pointer("out"),
        "out_stride": problem.k // 2,
        "a_scale": Pointer("out_scale"),
        "a_scale_stride": blocks,
        "m": problem.m,
        "k": problem.k,
    }
    constants = (*_reading(problem.a_dtype, problem.rounding, problem.shuffle), ("B_SHUFFLED", 1))
    grid = (rows, ceil_div(blocks * 4, threads), 1)
    return Plan("sm90", Config("quantize"), (launch("quantize", constants, args, grid, threads),))


def read_floor_plan(code_bytes: int, scale_bytes: int) -> Plan:
    """Reads that much of `b` and `b_scale`, as an ordinary launch."""
    args: Args = {
        "b": Pointer("b"),
        "b_stride": code_bytes,
        "b_scale": Pointer("b_scale"),
        "b_scale_stride": scale_bytes,
    }
    grid = (ceil_div(code_bytes + scale_bytes, 256 * 64), 1, 1)
    only = Launch(Program("read_floor"), LAYOUT, args, grid, (256, 1, 1))
    return Plan("sm90", Config("read_floor"), (only,))


def launch(
    source: str,
    constants: tuple[Constant, ...],
    args: Args,
    grid: Dim3,
    threads: int,
    shared_bytes: int = 0,
    cluster: int = 1,
) -> Launch:
    kernel, block = Program(source, constants), (threads, 1, 1)
    return Launch(
        kernel, LAYOUT, dict(args), grid, block, shared_bytes, starts_early=True, cluster=cluster
    )


def _stage(
    reading: tuple[Constant, ...], args: Args, grid: Dim3, padded_k: int, device: Device
) -> Launch:
    """A thread takes 1, 2 or 4 octets of a token, and a row that is read only once is fastest.

    Few tokens want the shortest chain of work, and many want small blocks that overlap.
    """
    octets, many = padded_k // 8, grid[0] * grid[1] > 2 * device.compute_units
    most_for_one, most_for_two = (128, 512) if many else (512, 2 * _STAGE_THREADS)
    batch = 1 if octets <= most_for_one else 2 if octets <= most_for_two else 4
    threads = min(_STAGE_THREADS, round_up(ceil_div(octets, batch), 32))
    return launch("stage", (*reading, ("B_SHUFFLED", 1), ("BATCH", batch)), args, grid, threads)


def _operands(problem: Problem) -> dict[str, int | float | Pointer]:
    args: dict[str, int | float | Pointer] = {
        "a": Pointer("a"),
        "a_stride": problem.a_stride,
        "b": Pointer("b"),
        "b_stride": problem.b_stride,
        "b_scale": Pointer("b_scale"),
        "b_scale_stride": problem.b_scale_stride,
        "out": Pointer("out"),
        "out_stride": problem.out_stride,
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "alpha": problem.alpha,
    }
    if problem.a_dtype == "fp4":
        args |= {"a_scale": Pointer("a_scale"), "a_scale_stride": problem.a_scale_stride}
    if problem.bias_dtype is not None:
        args |= {"bias": Pointer("bias"), "bias_stride": problem.bias_stride, "beta": problem.beta}
    return args


def _reading(dtype: str, rounding: str, scales_shuffled: bool) -> tuple[Constant, ...]:
    return ("A_TYPE", dtype), ("ROUNDING", rounding), ("A_SCALES_SHUFFLED", int(scales_shuffled))


def _writing(problem: Problem) -> tuple[Constant, ...]:
    in_fours = problem.n % 4 == 0 and (problem.out_aligned or problem.m == 1)
    return (
        ("B_SHUFFLED", int(problem.b_shuffled)),
        ("BIAS_TYPE", problem.bias_dtype or "none"),
        ("OUT_TYPE", problem.out_dtype),
        ("OUT_IN_FOURS", int(in_fours)),
    )
