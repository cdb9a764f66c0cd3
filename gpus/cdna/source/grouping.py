"""The launch before the GEMMs over a stack: it lists their row tiles, and converts A.

Workgroup e finds the rows of expert e on its own, so there are no atomics and no workgroup waits
for another. One more takes what belongs to no expert, and all after it convert a tile of A each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import geometry, hardware, quantizer, routing
from f4gemm.plan.experts import MAX_EXPERTS

IDS_IN_FLIGHT = gl.constexpr(4)  # in each lane
MOST_EXPERTS = gl.constexpr(MAX_EXPERTS)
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
    MX: gl.constexpr,
):
    """Sorts the slots by expert, in two passes over the ids: one counts, and one gives out rows."""
    expert = gl.program_id(0)
    if expert > experts:
        source, target = (a, a_stride, m, blocks), (packed, packed_stride, scales)
        _convert(expert - experts - 1, source, a_dtype, bits, carry, target, MX)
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
    MX: gl.constexpr,
):
    """For rows that are sorted already. Those past the last group get tiles of expert -1."""
    expert = gl.program_id(0)
    if expert > experts:
        source, target = (a, a_stride, m, blocks), (packed, packed_stride, scales)
        _convert(expert - experts - 1, source, a_dtype, bits, carry, target, MX)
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
def _convert(tile, source, dtype, bits, carry, target, MX: gl.constexpr):
    _, _, _, blocks = source
    across = gl.cdiv(blocks, quantizer.BLOCKS)
    origin = tile // across * quantizer.ROWS, tile % across * quantizer.BLOCKS
    quantizer.convert_tile(origin, source, dtype, bits, carry, *target, MX)
