"""The numbers that define MXFP4 and its shuffled layouts. Needs neither torch nor Triton."""

from typing import Literal, get_args

from f4gemm._errors import ArgumentError

Rounding = Literal["even", "up", "floor"]
Precision = Literal["w4a4", "w4a8", "w4a16"]  # bits of the weights and of the activations

PRECISIONS: tuple[Precision, ...] = get_args(Precision)

BLOCK = 32  # elements that share a scale
BLOCK_BYTES = 16  # two e2m1 codes a byte, the even index in the low nibble
NAN_SCALE = 255

# Added to the float32 bits of a block's largest magnitude, m * 2**e. The sum carries into the
# exponent when m >= 1.75 ("even"), when m > 1.5 ("up"), or never ("floor").
ROUNDING_CARRY: dict[Rounding, int] = {"even": 0x20_0000, "up": 0x3F_FFFF, "floor": 0}
# MXFP8 carries when m > 1.75, so that no value exceeds e4m3's largest, 1.75 * 2**8.
MXFP8_CARRY = 0x1F_FFFF

WEIGHT_TILE_ROWS = 16  # shuffled weights: tiles of 16 rows x 1 block
SCALE_TILE_ROWS = 32  # shuffled scales: tiles of 32 rows x 8 blocks
SCALE_TILE_BLOCKS = 8
SCALE_ROW_PADDING = 256  # aiter allocates shuffled scales in multiples of this many rows


def check_precision(precision: object) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        allowed = ", ".join(map(repr, PRECISIONS))
        raise ArgumentError(f"precision is {precision!r}; pass one of {allowed}")


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def shuffled_scale_shape(rows: int, blocks: int) -> tuple[int, int]:
    """The padded shape that `rows` x `blocks` scales take once shuffled."""
    return round_up(rows, SCALE_ROW_PADDING), round_up(blocks, SCALE_TILE_BLOCKS)
