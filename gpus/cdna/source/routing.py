"""What the kernels of a layer tell each other about its routing.

A slot is one token's use of one expert. Each slot that is not skipped gets a row, and an expert's
rows are consecutive. The GEMMs' results are stored by row. Four arrays in scratch describe them:

    tiles        for each row tile: its expert, first row and end row. It may have no rows
    row_tokens   for each row: its token,
    row_weights  and its routing weight as float32
    places       for each slot: its row, or -1
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import epilogue, geometry, hardware

TILE_WORDS = gl.constexpr(geometry.TILE_WORDS)


@gluon.jit
def words(pointer):
    return pointer.to(gl.pointer_type(gl.int32))


@gluon.jit
def expert_of(token, choice, ids, ids_stride, id_words, expert_map, map_length, experts):
    """The expert that a slot names, or `experts` if it is skipped."""
    address = words(ids + token.to(gl.int64) * ids_stride) + choice * id_words
    expert, upper = gl.load(address), gl.load(address + (id_words - 1))
    known = (expert >= 0) & ((upper == 0) | (id_words == 1))
    if map_length != 0:
        known &= expert < map_length
        expert = gl.load(words(expert_map) + gl.where(known, expert, 0))
    return gl.where(known & (expert >= 0) & (expert < experts), expert, experts)


@gluon.jit
def write_rows(
    row, token, choice, mask, skipped, top_k, weights, weights_stride, weights_dtype,
    row_tokens, row_weights, places,
):  # fmt: skip
    """Records that these slots have these rows, or with `skipped` that they have none."""
    hardware.store(words(places), token * top_k + choice, gl.where(skipped, -1, row), mask)
    halves = epilogue.request_bias(weights, token * weights_stride, choice, mask, weights_dtype)
    weight = epilogue.widen(halves, weights_dtype)
    hardware.store(row_weights.to(gl.pointer_type(gl.float32)), row, weight, mask)
    hardware.store(words(row_tokens), row, token, mask)


@gluon.jit
def write_tiles(tiles, tile, expert, first, end, mask):
    hardware.store(words(tiles), tile * TILE_WORDS, gl.zeros_like(tile) + expert, mask)
    hardware.store(words(tiles), tile * TILE_WORDS + 1, first, mask)
    hardware.store(words(tiles), tile * TILE_WORDS + 2, end, mask)


@gluon.jit
def read_tile(tiles, tile):
    entry = words(tiles) + tile * TILE_WORDS
    return gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
