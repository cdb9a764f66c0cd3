"""The launch before the GEMMs over a stack: it lists their row tiles, and converts A.

Workgroup e finds the rows of expert e on its own, so there are no atomics and no workgroup waits
for another. One more takes what belongs to no expert, and all after it convert a tile of A each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import epilogue, geometry, hardware, quantizer, routing
from f4gemm.plan.experts import MAX_EXPERTS

IDS_IN_FLIGHT = gl.constexpr(4)  # in each lane
MOST_EXPERTS = gl.constexpr(MAX_EXPERTS)
ROWS = gl.constexpr(geometry.QUANTIZE_TILE.rows)
BLOCKS = gl.constexpr(geometry.QUANTIZE_TILE.columns)
THREADS = gl.constexpr(8 * geometry.LANES)
EACH = gl.constexpr(hardware.blocked((1,), (64,), (8,), (0,)))


@gluon.jit
def group_slots(
    ids,  # [m, top_k], of `id_words` 32-bit words each
    expert_map,
    ids_stride,
    id_words,
    map_length,  # 0 for no map
    experts,
    m,
    top_k,
    choice_bits,  # that hold any number below top_k
    weights,  # [m, top_k]
    weights_stride,
    weights_dtype,
    tiles,
    tile_count,
    tile_bits,  # log2 of the rows in a tile
    row_tokens,
    row_weights,
    places,
    a,
    a_stride,
    a_dtype,
    blocks,
    bits,
    carry,
    packed,
    packed_stride,
    scales,
):
    """Sorts the slots by expert, in two passes over the ids: one counts, and one gives out rows."""
    expert = gl.program_id(0)
    if expert > experts:
        source, target = (a, a_stride, m, blocks), (packed, packed_stride, scales)
        _convert(expert - experts - 1, source, a_dtype, bits, carry, *target)
        return
    chosen = (ids, ids_stride, id_words, expert_map, map_length, experts)
    # [lane, the slots that it examines at once]
    SLOTS: gl.constexpr = hardware.blocked((1, 1), (64, 1), (8, 1), (0, 1))
    lane = hardware.index(THREADS, 0, SLOTS) + THREADS * hardware.index(IDS_IN_FLIGHT, 1, SLOTS)
    before, own = gl.zeros_like(lane), gl.zeros_like(lane)
    for first in range(0, m << choice_bits, THREADS * IDS_IN_FLIGHT):
        _, _, named = _slots(first + lane, m, top_k, choice_bits, chosen)
        before += (named < expert).to(gl.int32)
        own += (named == expert).to(gl.int32)

    counts = gl.sum(own, 1)
    start, count = gl.sum(gl.sum(before, 1), 0), gl.sum(counts, 0)
    skipped = expert == experts
    end = gl.where(skipped, start, start + count)
    _list_tiles(expert, start, end, experts, tiles, tile_count, tile_bits)
    if count == 0:
        return
    # Each counter has a run of rows to give out, so this pass needs no word between lanes either.
    row = start + _sum_before(counts[:, None], 0) + _sum_before(own, 1)
    given, recorded = (weights, weights_stride, weights_dtype), (row_tokens, row_weights, places)
    for first in range(0, m << choice_bits, THREADS * IDS_IN_FLIGHT):
        token, choice, named = _slots(first + lane, m, top_k, choice_bits, chosen)
        routing.write_rows(row, token, choice, named == expert, skipped, top_k, *given, *recorded)
        row += (named == expert).to(gl.int32)


@gluon.jit
def group_rows(
    offsets,  # [experts]: each group's end row
    experts,
    m,
    tiles,
    tile_count,
    tile_bits,
    a,
    a_stride,
    a_dtype,
    blocks,
    bits,
    carry,
    packed,
    packed_stride,
    scales,
):
    """For rows that are sorted already. Those past the last group get tiles of expert -1."""
    expert = gl.program_id(0)
    if expert > experts:
        source, target = (a, a_stride, m, blocks), (packed, packed_stride, scales)
        _convert(expert - experts - 1, source, a_dtype, bits, carry, *target)
        return
    group = hardware.index(MOST_EXPERTS, 0, EACH)
    ends = hardware.load(routing.words(offsets), group, (group <= expert) & (group < experts))
    ends = gl.minimum(gl.maximum(ends, 0), m)
    start = gl.max(gl.where(group < expert, ends, 0), 0)
    end = gl.where(expert == experts, m, gl.max(ends, 0))
    _list_tiles(expert, start, end, experts, tiles, tile_count, tile_bits)


@gluon.jit
def _slots(number, m, top_k, choice_bits, chosen):
    """Token, choice and expert. A number that is no slot's names an expert after all others."""
    token, choice = number >> choice_bits, number & (1 << choice_bits) - 1
    named = routing.expert_of(gl.minimum(token, m - 1), gl.minimum(choice, top_k - 1), *chosen)
    return token, choice, gl.where((token < m) & (choice < top_k), named, MOST_EXPERTS + 1)


@gluon.jit
def _add(a, b):
    return a + b


@gluon.jit
def _sum_before(values, AXIS: gl.constexpr):
    return gl.associative_scan(values, AXIS, _add) - values


@gluon.jit
def _first_tile(expert, start, tile_bits):
    """No more tiles than this come before an expert's, whatever the other experts' counts.

    A tile has at least one row, and an expert has at most one that is not full.
    """
    return gl.minimum(start, (start >> tile_bits) + expert)


@gluon.jit
def _list_tiles(expert, start, end, experts, tiles, tile_count, tile_bits):
    """Writes the tiles of rows `start` to `end`, and empty ones as far as the next expert's."""
    last = expert == experts
    own = _first_tile(expert, start, tile_bits)
    following = gl.where(last, tile_count, _first_tile(expert + 1, end, tile_bits))
    for batch in range(own, following, THREADS):
        tile = batch + hardware.index(THREADS, 0, EACH)
        first = gl.minimum(start + (tile - own << tile_bits), end)
        rows = (first, gl.minimum(first + (1 << tile_bits), end))
        routing.write_tiles(tiles, tile, gl.where(last, -1, expert), *rows, tile < following)


@gluon.jit
def _convert(tile, source, dtype, bits, carry, packed, packed_stride, scales):
    """Quantizes a tile of A, with plain scales. At 16 bits, rounds it from float32 to bf16."""
    _, _, m, blocks = source
    across = gl.cdiv(blocks, BLOCKS)
    origin = (tile // across * ROWS, tile % across * BLOCKS)
    arguments = origin + source + (carry, packed, packed_stride, scales, m, blocks)
    if bits == 4:
        _quantize(arguments, dtype, 4)
    elif bits == 8:
        _quantize(arguments, dtype, 8)
    else:
        _round_to_bf16(*origin, *source, packed, packed_stride)


@gluon.jit
def _quantize(arguments, dtype, BITS: gl.constexpr):
    if dtype == epilogue.BF16:
        quantizer.quantize_tile(*arguments, 0, "bf16", BITS, ROWS, BLOCKS)
    elif dtype == epilogue.FP16:
        quantizer.quantize_tile(*arguments, 0, "fp16", BITS, ROWS, BLOCKS)
    else:
        quantizer.quantize_tile(*arguments, 0, "fp32", BITS, ROWS, BLOCKS)


@gluon.jit
def _round_to_bf16(first_row, first_block, a, a_stride, m, blocks, out, out_stride):
    FLOATS: gl.constexpr = hardware.blocked((1, 8), (2, 32), (8, 1), (1, 0))
    row = (first_row + hardware.index(ROWS, 0, FLOATS)).to(gl.int64)
    column = first_block * 32 + hardware.index(BLOCKS * 32, 1, FLOATS)
    mask = (row < m) & (column < blocks * 32)
    values = gl.load((a + row * a_stride).to(gl.pointer_type(gl.float32)) + column, mask)
    target = (out + row * out_stride).to(gl.pointer_type(gl.bfloat16)) + column
    gl.store(target, values.to(gl.bfloat16), mask)
