"""Tile sizes and argument codes that the kernels and their launches share. Needs no Triton."""

from typing import NamedTuple

LANES = 64

# A GEMM workgroup's waves split K between them: in each step, a wave takes one matrix
# instruction's worth of it.
GEMM_WAVES = 4
WAVE_BLOCKS = 4
STEP_BLOCKS = GEMM_WAVES * WAVE_BLOCKS

XCDS = 8  # chiplets, each with its own L2; workgroup i runs on XCD i % 8

# A grid's y and z hold 65,535 workgroups each, so tall grids continue from y into z.
GRID_Y = 1 << 15

# How a run-time argument names a dtype. 0 is "none".
DTYPE_CODES = {"bf16": 1, "fp16": 2, "fp32": 3}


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


class GemmKernel(NamedTuple):
    fused: bool  # takes bf16 or fp16 A and quantizes it in registers; otherwise A is packed
    tile: Tile
    occupancy: int  # workgroups that a CU holds at once, which bounds the registers

    @property
    def name(self) -> str:
        return f"{'fused' if self.fused else 'packed'}_{self.tile.rows}x{self.tile.columns}"

    def object_name(self, a_dtype: str) -> str:
        """A fused kernel is two objects, one for each dtype of A."""
        return f"{self.name}_fp16" if self.fused and a_dtype == "fp16" else self.name


GEMM_KERNELS = {
    kernel.name: kernel
    for kernel in (
        GemmKernel(True, Tile(16, 32), 4),
        GemmKernel(True, Tile(16, 64), 4),
        GemmKernel(True, Tile(32, 64), 2),
        GemmKernel(False, Tile(16, 32), 8),
        GemmKernel(False, Tile(16, 64), 5),
        GemmKernel(False, Tile(32, 64), 4),
        GemmKernel(False, Tile(64, 64), 2),
    )
}
FUSED_DTYPES = ("bf16", "fp16")
