"""Tile sizes and argument codes that the kernels and their launches share. Needs no Triton."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from f4gemm.quant.constants import BLOCK, PRECISIONS, Precision

Kind = Literal["fused", "packed", "tiled"]

LANES = 64

# In each step of a GEMM, a wave takes one scaled matrix instruction's worth of K. Unless the waves
# are tiled, each takes another part. Splits of K are counted in the longer step.
GEMM_WAVES = 4
WAVE_BLOCKS = 4
STEP_BLOCKS = GEMM_WAVES * WAVE_BLOCKS

XCDS = 8  # chiplets, each with its own L2; workgroup i runs on XCD i % 8
BAND = 4  # rows of large tiles that run together
STORE_COLUMNS = 4  # that a lane of a tiled kernel stores at once

# A grid's y and z hold 65,535 workgroups each, so tall grids continue from y into z.
GRID_Y = 1 << 15

# How a run-time argument names a dtype. 0 is "none".
DTYPE_CODES = {"bf16": 1, "fp16": 2, "fp32": 3}


@dataclass(frozen=True)
class Chip:
    arch: str
    mx: bool  # it converts and multiplies MXFP4 and MXFP8; otherwise every product is bf16's
    bf16_depth: int  # the K of its bf16 matrix instruction
    suffix: str  # in the names of its objects

    def name(self, stem: str) -> str:
        return stem + self.suffix


CDNA4 = Chip("gfx950", mx=True, bf16_depth=32, suffix="")
CDNA3 = Chip("gfx942", mx=False, bf16_depth=16, suffix="_gfx942")


class Tile(NamedTuple):
    """What one workgroup covers."""

    rows: int
    columns: int


QUANTIZE_TILE = Tile(32, 8)  # columns are blocks: one tile of shuffled scales
PAD_SCALES_TILE = Tile(32, 32)
COPY_TILE = Tile(16, 512)
ZERO_TILE = Tile(4, 512)
EPILOGUE_TILE = Tile(1, 2048)
REDUCE_TILE = Tile(1, 256)
COMBINE_TILE = Tile(1, 1024)
SILU_MUL_TILE = Tile(1, 128)  # columns are blocks
NORM_BLOCKS = (128, 256, 512)  # the longest row that each of the norm's objects holds

TILE_WORDS = 4  # an entry of a table of row tiles: expert, first row, end row, and one unused


ACTIVATION_BITS: dict[Precision, int] = {"w4a4": 4, "w4a8": 8, "w4a16": 16}
_ELEMENT_BITS = {"fp4": 4, "fp8": 8, "bf16": 16, "fp16": 16}


def quantizer_name(dtype: str, bits: int, chip: Chip = CDNA4) -> str:
    return chip.name(f"quantize_{dtype}" if bits == 4 else f"quantize_a{bits}_{dtype}")


def norm_name(blocks: int) -> str:
    return f"rms_norm_{blocks * BLOCK}"


@dataclass(frozen=True)
class GemmSpec:
    """One compiled GEMM. A kernel, as tables and callers name it, is one for each format of A."""

    # In `fused` and `packed` kernels, which read float and quantized A, the waves divide K. In
    # `tiled` ones they divide the columns, and share A through LDS.
    kind: Kind
    rows: int
    columns: int
    precision: Precision  # of the product
    a_format: str  # of A in memory
    occupancy: int  # workgroups that a CU holds at once, which bounds the registers and LDS
    chip: Chip = CDNA4

    @property
    def takes_rounded(self) -> bool:
        """Whether it also runs the other precisions, on an A that was rounded to their values."""
        return not self.chip.mx and self.a_format == "bf16"

    @property
    def precisions(self) -> tuple[Precision, ...]:
        return PRECISIONS if self.takes_rounded else (self.precision,)

    @property
    def bits(self) -> int:
        """Of A in the product."""
        return ACTIVATION_BITS[self.precision]

    @property
    def kernel(self) -> str:
        suffix = f"_a{self.bits}" if self.chip.mx and self.bits > 4 else ""
        return self.chip.name(f"{self.kind}_{self.rows}x{self.columns}{suffix}")

    @property
    def name(self) -> str:
        return f"{self.kernel}_fp16" if self.a_format == "fp16" else self.kernel

    @property
    def tiled(self) -> bool:
        return self.kind == "tiled"

    @property
    def a_scaled(self) -> bool:
        return _ELEMENT_BITS[self.a_format] < 16

    @property
    def a_block_words(self) -> int:
        return _ELEMENT_BITS[self.a_format] * BLOCK // 32

    @property
    def a_terms(self) -> int:
        """How many operands add up to A: unquantized fp16 is multiplied as two bf16."""
        return 2 if (self.bits, self.a_format) == (16, "fp16") else 1

    @property
    def step_blocks(self) -> int:
        return WAVE_BLOCKS if self.tiled else STEP_BLOCKS

    @property
    def wave_columns(self) -> int:
        return self.columns // GEMM_WAVES if self.tiled else self.columns

    @property
    def wide(self) -> bool:
        """Whether the main loop takes nearly all registers."""
        return self.columns == 256


def _kernel(
    kind: Kind, rows: int, columns: int, precision: Precision, **occupancy: int
) -> list[GemmSpec]:
    return [GemmSpec(kind, rows, columns, precision, *each) for each in occupancy.items()]


def _gfx942(kind: Kind, rows: int, columns: int, **occupancy: int) -> list[GemmSpec]:
    return [GemmSpec(kind, rows, columns, "w4a16", *each, CDNA3) for each in occupancy.items()]


# By name, the objects of each kernel. Its formats of A are given with their occupancy.
GEMM_KERNELS = {
    specs[0].kernel: specs
    for specs in (
        _kernel("fused", 16, 32, "w4a4", bf16=4, fp16=4),
        _kernel("fused", 16, 64, "w4a4", bf16=4, fp16=4),
        _kernel("fused", 32, 64, "w4a4", bf16=2, fp16=2),
        _kernel("packed", 16, 32, "w4a4", fp4=8),
        _kernel("packed", 16, 64, "w4a4", fp4=5),
        _kernel("packed", 32, 64, "w4a4", fp4=4),
        _kernel("packed", 64, 64, "w4a4", fp4=2),
        _kernel("tiled", 64, 128, "w4a4", fp4=4),
        _kernel("tiled", 128, 256, "w4a4", fp4=2),
        _kernel("fused", 16, 32, "w4a8", bf16=4, fp16=4),
        _kernel("fused", 16, 64, "w4a8", bf16=3, fp16=3),
        _kernel("fused", 32, 64, "w4a8", bf16=2, fp16=2),
        _kernel("packed", 16, 64, "w4a8", fp8=4),
        _kernel("packed", 64, 64, "w4a8", fp8=2),
        _kernel("tiled", 64, 128, "w4a8", fp8=3),
        _kernel("tiled", 128, 128, "w4a8", fp8=2),
        _kernel("tiled", 128, 256, "w4a8", fp8=1),
        _kernel("fused", 16, 32, "w4a16", bf16=4, fp16=3),
        _kernel("fused", 16, 64, "w4a16", bf16=3, fp16=2),
        _kernel("fused", 32, 64, "w4a16", bf16=2, fp16=2),
        _kernel("tiled", 64, 128, "w4a16", bf16=2, fp16=2),
        _kernel("tiled", 64, 256, "w4a16", bf16=2),
        _gfx942("fused", 16, 32, bf16=3),
        _gfx942("fused", 16, 64, bf16=2, fp16=2),
        _gfx942("fused", 32, 64, bf16=2),
        _gfx942("tiled", 64, 128, bf16=2, fp16=1),
        _gfx942("tiled", 128, 128, bf16=1),
    )
}
GEMM_SPECS = {spec.name: spec for specs in GEMM_KERNELS.values() for spec in specs}


# What a GEMM over a stack of experts does. `grouped` is also the layer's down projection.
# `slot_gate_up` needs no sorting: each slot is a tile of one row.
Role = Literal["grouped", "gate_up", "slot_gate_up"]


class StackSpec(NamedTuple):
    """One compiled GEMM over a stack of experts."""

    role: Role
    gemm: GemmSpec

    @property
    def rows(self) -> int:
        """The most that a tile has."""
        return 1 if self.role == "slot_gate_up" else self.gemm.rows

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """With no sort, no launch comes before it that could round A."""
        return (self.gemm.precision,) if self.role == "slot_gate_up" else self.gemm.precisions

    @property
    def kernel(self) -> str:
        """A whole layer's kernel is named after its first GEMM."""
        op = "grouped" if self.role == "grouped" else "experts"
        return f"{op}_{self.rows}x{self.gemm.kernel.partition('x')[2]}"

    @property
    def name(self) -> str:
        return self.kernel + self.gemm.name.removeprefix(self.gemm.kernel)


_SORTED_TILES = (
    *_kernel("packed", 16, 64, "w4a4", fp4=5),
    *_kernel("tiled", 64, 128, "w4a4", fp4=4),
    *_kernel("tiled", 128, 256, "w4a4", fp4=2),
    *_kernel("packed", 16, 64, "w4a8", fp8=4),
    *_kernel("tiled", 64, 128, "w4a8", fp8=3),
    *_kernel("tiled", 128, 128, "w4a8", fp8=2),
    *_kernel("fused", 16, 64, "w4a16", bf16=3, fp16=2),
    *_kernel("tiled", 64, 128, "w4a16", bf16=2, fp16=2),
    *_kernel("tiled", 64, 256, "w4a16", bf16=2),
    *_gfx942("fused", 16, 64, bf16=2, fp16=2),
    *_gfx942("tiled", 64, 128, bf16=2, fp16=1),
)
_SLOT_TILES = (
    *_kernel("fused", 16, 64, "w4a4", bf16=4, fp16=4),
    *_kernel("fused", 16, 64, "w4a8", bf16=3, fp16=3),
    *_kernel("fused", 16, 64, "w4a16", bf16=3, fp16=2),
    *_gfx942("fused", 16, 64, bf16=2, fp16=2),
)
STACK_SPECS = {
    spec.name: spec
    for spec in (
        *(StackSpec("slot_gate_up", gemm) for gemm in _SLOT_TILES),
        *(StackSpec("gate_up", gemm) for gemm in _SORTED_TILES),
        *(StackSpec("grouped", gemm) for gemm in _SORTED_TILES),
    )
}
