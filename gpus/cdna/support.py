"""Launches of the kernels around a GEMM: quantize, convert, pad, zero and the epilogue."""

from functools import cache
from typing import Literal, NamedTuple

from f4gemm._errors import LaunchError
from f4gemm.gpus.cdna.source import geometry
from f4gemm.gpus.cdna.source.geometry import (
    ACTIVATION_BITS,
    CDNA3,
    CDNA4,
    DTYPE_CODES,
    GRID_Y,
    Chip,
    Tile,
)
from f4gemm.hsaco.manifest import built_objects
from f4gemm.plan.builder import PlanBuilder
from f4gemm.plan.launches import ArgLayout, Args, Dim3, Field, Grid, Launch, M, OfM, Pointer, Rows
from f4gemm.plan.problems import ALIGNMENT, Format, GemmProblem, Operand, QuantizeProblem
from f4gemm.quant.constants import BLOCK, MXFP8_CARRY, ROUNDING_CARRY, Precision, Rounding, ceil_div

Count = int | OfM

_MX_FORMATS: dict[Precision, Format] = {"w4a4": "fp4", "w4a8": "fp8", "w4a16": "bf16"}


class Chunk(NamedTuple):
    """The rows of a call that one launch takes."""

    first: int = 0
    rows: OfM = M


def chunks(largest_m: int, height: int) -> list[Chunk]:
    """A smaller M leaves the last ones empty, and their launches are skipped."""

    def chunk(first: int) -> Chunk:
        return Chunk(first, lambda m: min(max(m - first, 0), height))

    return [Chunk()] if largest_m <= height else list(map(chunk, range(0, largest_m, height)))


def plan_quantize(plan: PlanBuilder, problem: QuantizeProblem, chip: Chip = CDNA4) -> str:
    packed = Rows(Pointer("out"), problem.a.columns // 2)
    scales = Rows(Pointer("out_scale"), problem.scale_shape(1)[1])
    shuffled_rows: Count = (lambda m: problem.scale_shape(m)[0]) if problem.shuffle else 0
    plan.add(quantize(problem.a, packed, scales, problem.rounding, shuffled_rows, 4, chip))
    return geometry.quantizer_name(problem.a.format, 4, chip)


def quantize(
    a: Operand,
    packed: Rows,
    scales: Rows,
    rounding: Rounding,
    shuffled_rows: Count,
    bits: int = 4,
    chip: Chip = CDNA4,
) -> Launch:
    """The scales are dense. They are plain if `shuffled_rows` is 0, and otherwise have that many
    rows, a multiple of 32, and padding of 0.
    """
    rows = shuffled_rows or M
    arguments = {
        **Rows(Pointer("a"), a.stride).named("a"),
        **packed.named("packed"),
        "m": M,
        "blocks": a.columns // BLOCK,
        "carry": carry(rounding, bits),
        "scales": scales.pointer,
        "scale_rows": rows,
        "scale_stride": scales.stride,
        "shuffled": int(bool(shuffled_rows)),
    }
    grid = cover(geometry.QUANTIZE_TILE, rows, scales.stride)
    return launch(geometry.quantizer_name(a.format, bits, chip), grid, arguments)


def carry(rounding: Rounding, bits: int) -> int:
    """The rule for scales, as the kernels take it. MXFP8 has only one."""
    return MXFP8_CARRY if bits == 8 else ROUNDING_CARRY[rounding]


def quantized_format(precision: Precision, chip: Chip) -> Format:
    return _MX_FORMATS[precision] if chip.mx else "bf16"


def rounding_to(precision: Precision, rounding: Rounding) -> Args:
    """For a kernel that is told the precision at run time."""
    bits = ACTIVATION_BITS[precision]
    return {"bits": bits, "carry": carry(rounding, bits)}


def as_multiplied(problem: GemmProblem, dst: Rows) -> Launch:
    """On gfx942: the bf16 values that the problem's precision multiplies, of float or fp4 A."""
    a, scales = problem.a, problem.a_scale
    arguments = {**Rows(Pointer("a"), a.stride).named("a"), "m": M, "blocks": problem.k // BLOCK}
    grid = cover(geometry.QUANTIZE_TILE, M, problem.k // BLOCK)
    if scales:
        arguments |= Rows(Pointer("a_scale"), scales.stride).named("a_scale")
        arguments |= {"shuffled": int(scales.shuffled), **dst.named("out")}
        return launch(CDNA3.name("expand"), grid, arguments)
    arguments |= {"a_dtype": DTYPE_CODES[a.format], **dst.named("packed")}
    arguments |= rounding_to(problem.precision, problem.rounding)
    return launch(CDNA3.name("convert"), grid, arguments)


def round_to_bf16(src: Rows, dst: Rows, *, columns: int) -> Launch:
    """M rows of float32, as the sum of one split."""
    arguments = {**src.named("src"), **dst.named("out"), "m": M, "n": columns, "splits": 1}
    output = {"alpha": 1.0, "out_dtype": DTYPE_CODES["bf16"]}
    return launch("reduce", cover(geometry.REDUCE_TILE, M, columns), {**arguments, **output})


def zero(dst: Rows, *, rows: Count, row_bytes: int) -> Launch:
    """Zeroes rows of any alignment, and leaves the gaps between them alone."""
    if not any(value % ALIGNMENT for value in (dst.pointer.offset, dst.stride, row_bytes)):
        return copy(dst, dst, rows=0, row_bytes=0, padded_rows=rows, padded_row_bytes=row_bytes)
    arguments = {**dst.named("dst"), "rows": rows, "row_bytes": row_bytes}
    return launch("zero", cover(geometry.ZERO_TILE, rows, row_bytes), arguments)


def copy(
    src: Rows,
    dst: Rows,
    *,
    rows: Count,
    row_bytes: int,
    padded_rows: Count | None = None,
    padded_row_bytes: int | None = None,
    chip: Chip = CDNA4,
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
    return launch(
        chip.name("copy"), cover(geometry.COPY_TILE, padded_rows, padded_row_bytes), arguments
    )


def pad_scales(
    src: Rows, dst: Rows, *, rows: Count, blocks: int, padded_rows: int, shuffled: bool
) -> Launch:
    """Shuffled or plain `src` as dense shuffled `[padded_rows, pad8(blocks)]`, with padding 0."""
    arguments = {
        **src.named("src"),
        **dst.named("dst"),
        "rows": rows,
        "blocks": blocks,
        "shuffled": int(shuffled),
        "padded_rows": padded_rows,
    }
    grid = cover(geometry.PAD_SCALES_TILE, padded_rows, dst.stride)
    return launch("pad_scales", grid, arguments)


def epilogue(
    problem: GemmProblem,
    src: Rows,
    src_format: Literal["bf16", "fp32"],
    alpha: float,
    splits: int = 1,
    split_stride: int = 0,
    chunk: Chunk = Chunk(),  # noqa: B008
    chip: Chip = CDNA4,
) -> Launch:
    """`out = alpha * (the sum of src's splits) + beta * bias`. `src` may be `out` itself.

    `src` holds only the rows of `chunk`.
    """
    arguments = {
        **src.named("src"),
        **output_arguments(problem, chunk.first, alpha),
        "split_stride": split_stride,
        "m": chunk.rows,
        "n": problem.n,
        "splits": splits,
    }
    if src_format == "fp32":
        grid = cover(geometry.REDUCE_TILE, chunk.rows, problem.n)
        return launch(chip.name("reduce"), grid, arguments)
    return launch("epilogue", cover(geometry.EPILOGUE_TILE, chunk.rows, problem.n), arguments)


def output_arguments(problem: GemmProblem, first_row: int, alpha: float) -> Args:
    """What a kernel's epilogue needs to finish the problem's rows from `first_row` on."""
    _, beta, bias = problem.epilogue
    arguments = {
        **Rows(Pointer("out"), problem.out.stride).from_row(first_row).named("out"),
        "out_dtype": DTYPE_CODES[problem.out.format],
        "alpha": alpha,
    }
    if bias and beta != 0:
        arguments |= Rows(Pointer("bias"), bias.stride).from_row(first_row).named("bias")
        arguments |= {"bias_dtype": DTYPE_CODES[bias.format], "beta": beta}
    return arguments


def spellings(name: str) -> tuple[str, ...]:
    """One of our objects' short name, symbol and file name."""
    return name, f"f4gemm_{name}", f"f4gemm_{name}.co"


def launch(name: str, grid: Grid, arguments: Args) -> Launch:
    """A launch of one of our objects, held to the alignment that its compiler was promised."""
    obj = built_objects()[name]
    for parameter in obj.arguments:
        value = arguments.get(parameter.name, 0)
        number = value.offset if isinstance(value, Pointer) else value
        if parameter.multiple_of > 1 and (callable(number) or number % parameter.multiple_of):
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


def cover(tile: Tile, rows: Count, columns: int) -> Grid:
    across = ceil_div(columns, tile.columns)

    def covering(count: int) -> Dim3:
        down = ceil_div(count, tile.rows)
        return across, min(down, GRID_Y), ceil_div(down, GRID_Y)

    if callable(rows):
        return lambda m: covering(rows(m))
    fixed = covering(rows)
    return lambda _: fixed
