"""Launches of the kernels around a gfx950 GEMM: quantize, pad, zero and the epilogue."""

from collections.abc import Mapping
from functools import cache
from typing import Literal, NamedTuple

from f4gemm._errors import LaunchError
from f4gemm.gpus.cdna.source import geometry
from f4gemm.gpus.cdna.source.geometry import DTYPE_CODES, GRID_Y, Tile
from f4gemm.hsaco.manifest import built_objects
from f4gemm.plan.launches import ArgLayout, Dim3, Field, Launch, Pointer
from f4gemm.plan.problems import ALIGNMENT, Float, Problem
from f4gemm.quant.constants import (
    BLOCK,
    ROUNDING_CARRY,
    Rounding,
    ceil_div,
    round_up,
    shuffled_scale_shape,
)

Args = Mapping[str, int | float | Pointer]


class Rows(NamedTuple):
    """A matrix in memory: its first byte, and the bytes from one row to the next."""

    pointer: Pointer
    stride: int

    def from_row(self, row: int) -> "Rows":
        buffer, offset = self.pointer
        return Rows(Pointer(buffer, offset + row * self.stride), self.stride)

    def named(self, name: str) -> Args:
        return {name: self.pointer, f"{name}_stride": self.stride}


class Draft:
    """A Plan in the making: its launches so far, and the scratch that they take."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.scratch_bytes = 0

    def reserve(self, rows: int, stride: int) -> Rows:
        start = round_up(self.scratch_bytes, 256)
        self.scratch_bytes = start + rows * stride
        return Rows(Pointer("scratch", start), stride)


def quantize(
    a: Rows,
    packed: Rows,
    scales: Pointer,
    *,
    m: int,
    k: int,
    dtype: Float,
    rounding: Rounding,
    shuffle: bool,
    scale_rows: int | None = None,
) -> Launch:
    """Plain scales are dense `[m, k / 32]`; shuffled ones are `[scale_rows, pad8(k / 32)]`.

    Their padding is 0. `scale_rows` is any multiple of 32 that holds m, and pad256(m) by default.
    """
    blocks = k // BLOCK
    rows, columns = shuffled_scale_shape(m, blocks) if shuffle else (m, blocks)
    rows = scale_rows if shuffle and scale_rows else rows
    arguments = {
        **a.named("a"),
        **packed.named("packed"),
        "m": m,
        "blocks": blocks,
        "carry": ROUNDING_CARRY[rounding],
        "scales": scales,
        "scale_rows": rows,
        "scale_stride": columns,
        "shuffled": int(shuffle),
    }
    grid = _cover(geometry.QUANTIZE_TILE, rows, columns)
    return launch(f"quantize_{dtype}", grid, arguments)


def zero(dst: Rows, *, rows: int, row_bytes: int) -> Launch:
    """Zeroes rows of any alignment, and leaves the gaps between them alone."""
    if not any(value % ALIGNMENT for value in (dst.pointer.offset, dst.stride, row_bytes)):
        return copy(dst, dst, rows=0, row_bytes=0, padded_rows=rows, padded_row_bytes=row_bytes)
    arguments = {**dst.named("dst"), "rows": rows, "row_bytes": row_bytes}
    return launch("zero", _cover(geometry.ZERO_TILE, rows, row_bytes), arguments)


def copy(
    src: Rows,
    dst: Rows,
    *,
    rows: int,
    row_bytes: int,
    padded_rows: int | None = None,
    padded_row_bytes: int | None = None,
) -> Launch:
    """Copies `src` and pads it with zeros. Pointers, strides and widths are multiples of 16."""
    padded_rows, padded_row_bytes = padded_rows or rows, padded_row_bytes or row_bytes
    arguments = {
        **src.named("src"),
        **dst.named("dst"),
        "rows": rows,
        "row_bytes": row_bytes,
        "padded_rows": padded_rows,
        "padded_row_bytes": padded_row_bytes,
    }
    return launch("copy", _cover(geometry.COPY_TILE, padded_rows, padded_row_bytes), arguments)


def pad_scales(
    src: Rows, dst: Pointer, *, rows: int, blocks: int, padded_rows: int, shuffled: bool
) -> Launch:
    """Shuffled or plain `src` as dense shuffled `[padded_rows, pad8(blocks)]`, with padding 0."""
    _, columns = shuffled_scale_shape(rows, blocks)
    arguments = {
        **src.named("src"),
        **Rows(dst, columns).named("dst"),
        "rows": rows,
        "blocks": blocks,
        "shuffled": int(shuffled),
        "padded_rows": padded_rows,
    }
    return launch("pad_scales", _cover(geometry.PAD_SCALES_TILE, padded_rows, columns), arguments)


def epilogue(
    problem: Problem,
    src: Rows,
    src_dtype: Literal["bf16", "fp32"],
    *,
    alpha: float,
    splits: int = 1,
    split_stride: int = 0,
    rows: range | None = None,
) -> Launch:
    """`out = alpha * (the sum of src's splits) + beta * bias`. `src` may be `out` itself.

    With `rows`, `src` holds only those rows of the problem.
    """
    rows = rows or range(problem.m)
    arguments = {
        **src.named("src"),
        **output_arguments(problem, rows.start, alpha),
        "split_stride": split_stride,
        "m": len(rows),
        "n": problem.n,
        "splits": splits,
    }
    if src_dtype == "fp32":
        return launch("reduce", _cover(geometry.REDUCE_TILE, len(rows), problem.n), arguments)
    return launch("epilogue", _cover(geometry.EPILOGUE_TILE, len(rows), problem.n), arguments)


def output_arguments(problem: Problem, first_row: int, alpha: float) -> Args:
    """What a kernel's epilogue needs to finish the problem's rows from `first_row` on."""
    arguments = {
        **Rows(Pointer("out"), problem.out_stride).from_row(first_row).named("out"),
        "out_dtype": DTYPE_CODES[problem.out_dtype],
        "alpha": alpha,
    }
    if problem.bias_dtype is not None and problem.beta != 0:
        arguments |= Rows(Pointer("bias"), problem.bias_stride).from_row(first_row).named("bias")
        arguments |= {"bias_dtype": DTYPE_CODES[problem.bias_dtype], "beta": problem.beta}
    return arguments


def launch(name: str, grid: Dim3, arguments: Args) -> Launch:
    """A launch of one of our objects, held to the alignment that its compiler was promised."""
    obj = built_objects()[name]
    for parameter in obj.arguments:
        value = arguments.get(parameter.name, 0)
        number = value.offset if isinstance(value, Pointer) else value
        if parameter.multiple_of > 1 and number % parameter.multiple_of:
            raise LaunchError(
                f"{name} needs {parameter.name} to be a multiple of {parameter.multiple_of} "
                f"bytes, and was planned with {value}"
            )
    return Launch(obj, _layout(name), arguments, grid, (obj.threads, 1, 1), obj.lds_bytes)


@cache
def _layout(name: str) -> ArgLayout:
    obj = built_objects()[name]
    fields = tuple(Field(each.name, each.offset, each.code) for each in obj.arguments)
    return ArgLayout(fields, obj.kernarg_bytes)


def _cover(tile: Tile, rows: int, columns: int) -> Dim3:
    down = ceil_div(rows, tile.rows)
    return ceil_div(columns, tile.columns), min(down, GRID_Y), ceil_div(down, GRID_Y)
