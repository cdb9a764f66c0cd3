"""The GEMMs over a stack of experts, and the sum of each token's shares.

They are the dense GEMM's operands and main loop, between another tile position and another
epilogue. A workgroup reads its rows and its expert from the table that `routing.py` describes, and
ends at once if it has no rows. B and its scales are shuffled, and A's scales are plain.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import (
    epilogue,
    gating,
    gemm,
    hardware,
    mainloop,
    mx,
    operands,
    routing,
    software,
)
from f4gemm.gpus.cdna.source.movers import tile_origin
from f4gemm.gpus.cdna.source.operands import consecutive

# As gemm.SUMS, but with columns 16 apart in one lane: a gate and its up projection.
PAIRED_SUMS = gl.constexpr(hardware.blocked((4, 1, 1), (1, 4, 16), (1, 4, 1), (2, 1, 0)))
SHARES_IN_FLIGHT = gl.constexpr(8)


@gluon.jit
def grouped(
    tiles,
    a,  # [rows, K] in SPEC.a_format
    b,  # packed [experts, n, K / 2]
    b_step,  # bytes from one expert to the next
    tile_count,
    n,
    blocks,
    a_stride,
    b_stride,
    b_scale_stride,
    b_scale,
    b_scale_step,
    a_scale,
    a_scale_stride,
    bias,  # [experts, n]
    bias_stride,
    bias_dtype,
    weighted,
    row_weights,
    out,  # [rows, n]
    out_stride,
    out_dtype,
    SPEC: gl.constexpr,
):
    """`out = row_weights * (a @ b[expert].T + bias[expert])`. Expert -1 gives zeros."""
    tile, _ = tile_origin(1, 1)
    if tile >= tile_count:
        return
    expert, first_row, end_row = routing.read_tile(tiles, tile)
    if first_row == end_row:
        return
    first_column = gemm.column_tile(gl.cdiv(n, SPEC.columns)) * SPEC.columns
    blocks, bias_dtype = gl.where(expert < 0, 0, blocks), gl.where(expert < 0, 0, bias_dtype)

    rows, columns = (first_row, end_row), (first_column, n)
    lhs = operands.activations(a, a_stride, a_scale, a_scale_stride, 0, consecutive, rows, SPEC)
    stack = (b, b_stride, b_step, b_scale, b_scale_stride, b_scale_step)
    rhs = _weights_of(expert, *stack, consecutive, columns, SPEC)
    pipeline = mainloop.run(lhs, rhs, 0, blocks, 0, SPEC)

    row, column = gemm.outputs(pipeline[0], gemm.SUMS, SPEC)
    column += first_column
    exists = row < end_row - first_row
    row_weights = row_weights.to(gl.pointer_type(gl.float32)) + first_row
    weight = hardware.load(row_weights, row, exists & (weighted != 0))

    addend = (bias + expert * bias_stride, 0, column, column < n, bias_dtype)
    result = _biased_totals(pipeline, blocks, 0, addend, gemm.SUMS, SPEC)
    result *= gl.where(weighted != 0, weight, 1.0)
    mask = exists & (gemm.in_runs(column, n) if SPEC.tiled else column < n)
    out += first_row.to(gl.int64) * out_stride
    epilogue.store(result, out, row * out_stride, column, mask, out_dtype)


@gluon.jit
def gate_up(
    tiles,
    row_tokens,
    ids,  # this, and the others that `grouping.group_slots` has too: only with BY_SLOT
    ids_stride,
    id_words,
    map_length,
    experts,
    expert_map,
    top_k,
    n,  # twice the intermediate size
    a,  # [tokens, K] in SPEC.a_format
    a_scale,
    a_stride,
    a_scale_stride,
    b,
    b_step,
    b_scale,
    b_scale_step,
    b_stride,
    b_scale_stride,
    blocks,
    gate_run,  # rows of the gate that come before as many of the up projection: 16, or n / 2
    carry,
    bias_dtype,
    bias,
    bias_stride,
    activation,
    first,
    second,
    limit,
    x_dtype,  # the result is rounded to it before it is quantized
    out_stride,
    out,  # [rows, n / 2], as `grouped` reads A at this precision
    out_scale,
    weights,
    weights_stride,
    weights_dtype,
    row_weights,
    places,
    bits,  # to which the result is quantized, if that is fewer than the product's
    SPEC: gl.constexpr,
    BY_SLOT: gl.constexpr,
):
    """Gathers a tile's tokens, multiplies, applies the activation and quantizes the result.

    With BY_SLOT nothing was sorted: each slot is a row, and a tile of its own. One more column of
    workgroups records that for the launches that follow.
    """
    a_source = (a, a_stride, a_scale, a_scale_stride)
    across = gl.cdiv(n, SPEC.columns)
    if BY_SLOT:
        tile_column, choice, token = gl.program_id(0), gl.program_id(1), gl.program_id(2)
        chosen = (ids, ids_stride, id_words, expert_map, map_length, experts)
        expert = routing.expert_of(token, choice, *chosen)
        first_row = token * top_k + choice
        end_row = first_row + (expert < experts).to(gl.int32)
        if tile_column == across:
            zero = hardware.index(1, 0, hardware.blocked((1,), (64,), (4,), (0,)))
            row, slot = zero + first_row, (zero + token, zero + choice, zero == 0)
            routing.write_tiles(tiles, row, expert, row, zero + end_row, zero == 0)
            given = (weights, weights_stride, weights_dtype)
            recorded = (row_tokens, row_weights, places)
            routing.write_rows(row, *slot, expert == experts, top_k, *given, *recorded)
            return
    else:
        tile_column = gemm.column_tile(across)
        expert, first_row, end_row = routing.read_tile(tiles, gl.program_id(1))
    if first_row == end_row:
        return

    if BY_SLOT:
        lhs = operands.activations(*a_source, 0, consecutive, (token, token + 1), SPEC)
    else:
        lhs = operands.activations(*a_source, 0, _gathered, (row_tokens, first_row, end_row), SPEC)
    columns = (tile_column * SPEC.columns, n, gate_run)
    stack = (b, b_stride, b_step, b_scale, b_scale_stride, b_scale_step)
    rhs = _weights_of(expert, *stack, _gate_then_up, columns, SPEC)
    pipeline = mainloop.run(lhs, rhs, 0, blocks, carry, SPEC)

    _, column = gemm.outputs(pipeline[0], PAIRED_SUMS, SPEC)
    base, column, exists = _gate_then_up(column, columns)
    addend = (bias + expert * bias_stride, 0, base + column, exists, bias_dtype)
    totals = _biased_totals(pipeline, blocks, carry, addend, PAIRED_SUMS, SPEC)
    function, rounding = (activation, first, second, limit), (x_dtype, bits, carry)
    target = (out, out_stride, out_scale, end_row, tile_column * (SPEC.columns // 64), n // 64)
    if SPEC.tiled:
        totals = totals.permute(1, 0, 2).reshape(SPEC.rows, SPEC.columns)
    if SPEC.wide:  # half at a time, or the registers would not hold it
        HALF: gl.constexpr = SPEC.rows // 2
        top, bottom = gl.split(totals.reshape(2, HALF, SPEC.columns).permute(1, 2, 0))
        _store_hidden(_activated(top, function), first_row, rounding, target, SPEC)
        _store_hidden(_activated(bottom, function), first_row + HALF, rounding, target, SPEC)
    else:
        _store_hidden(_activated(totals, function), first_row, rounding, target, SPEC)


@gluon.jit
def _weights_of(
    expert, b, stride, step, scales, scale_stride, scale_step, PICK: gl.constexpr, rows,
    SPEC: gl.constexpr,
):  # fmt: skip
    b, scales = b + expert * step, scales + expert * scale_step
    return operands.weights(b, stride, 1, scales, scale_stride, 1, PICK, rows, SPEC)


@gluon.jit
def _gathered(row, rows):
    """Picks the token of each row."""
    row_tokens, first, end = rows
    exists = row < end - first
    token = hardware.load(routing.words(row_tokens) + first, row, exists)
    return gl.cast(0, gl.int32), token, exists


@gluon.jit
def _gate_then_up(column, columns):
    """Picks 16 rows of the gate and the same 16 of the up projection in turn, in either layout."""
    first, n, gate_run = columns
    step = gl.where(gate_run == 16, 32, 16)
    row = (column >> 5) * step + (column >> 4 & 1) * gate_run + (column & 15)
    return (first >> 5) * step, row, column < n - first


@gluon.jit
def _biased_totals(pipeline, blocks, carry, bias, LAYOUT: gl.constexpr, SPEC: gl.constexpr):
    """The last steps hide the loads of the bias, but a large tile has no registers for it."""
    if not SPEC.tiled:
        halves = epilogue.request_bias(*bias)
    sums = mainloop.drain(pipeline, 0, blocks, carry, SPEC)
    if SPEC.tiled:
        halves = epilogue.request_bias(*bias)
    return gemm.totals(sums, LAYOUT, SPEC) + epilogue.widen(halves, bias[4])


@gluon.jit
def _activated(totals, function):
    """The intermediate result as `[block, row, 32]`, with four lanes to a block."""
    ROWS: gl.constexpr = totals.shape[0]
    BLOCKS: gl.constexpr = totals.shape[1] // 64
    LANES: gl.constexpr = (BLOCKS, 16 // BLOCKS, 4)
    gate, up = gl.split(totals.reshape(ROWS, 2 * BLOCKS, 2, 16).permute(0, 1, 3, 2))  # in one lane
    hidden = gating.gated(gate, up, *function).reshape(ROWS, BLOCKS, 32).permute(1, 0, 2)
    return hardware.exchange(hidden, hardware.blocked((1, 1, 8), LANES, (1, 4, 1), (2, 0, 1)))


@gluon.jit
def _store_hidden(hidden, first_row, rounding, target, SPEC: gl.constexpr):
    out, stride, scales, end_row, first_block, blocks = target
    x_dtype, bits, carry = rounding
    tile = (first_row, end_row, first_block, blocks)
    if SPEC.bits < 16:
        codes, block_scales = mx.quantize(_pairs_as(hidden, x_dtype), carry, "fp32", SPEC.bits)
        _store_blocks(codes, out, stride, *tile)
        _store_blocks(gl.expand_dims(block_scales, 2), scales, blocks, *tile)
    elif SPEC.takes_rounded and bits < 16:
        pairs, _ = software.rounded(_pairs_as(hidden, x_dtype), carry, "fp32", bits)
        _store_blocks(pairs, out, stride, *tile)
    else:
        values = hidden.to(gl.float16 if SPEC.a_format == "fp16" else gl.bfloat16)
        _store_blocks(values, out, stride, *tile)


@gluon.jit
def _pairs_as(values, dtype):
    """Pairs of float32, with the precision of `dtype`."""
    if dtype == epilogue.BF16:
        values = values.to(gl.bfloat16).to(gl.float32)
    elif dtype == epilogue.FP16:
        values = values.to(gl.float16).to(gl.float32)
    return mx.paired(values)


@gluon.jit
def _store_blocks(values, out, stride, first_row, end_row, first_block, blocks):
    """Stores `values[block, row, the block's elements]`."""
    block, row = first_block + hardware.index_like(values, 0), hardware.index_like(values, 1)
    out = (out + first_row.to(gl.int64) * stride).to(gl.pointer_type(values.dtype))
    offsets = row * (stride >> values.dtype.primitive_bitwidth // 16)
    offsets += block * values.shape[2] + hardware.index_like(values, 2)
    hardware.store(out, offsets, values, (row < end_row - first_row) & (block < blocks))


@gluon.jit
def combine(
    places,  # [m, top_k]
    shares,  # [rows, n], in the dtype of `out`, with whole runs of columns
    shares_stride,
    out,  # [m, n]
    out_stride,
    m,
    n,
    top_k,
    out_dtype,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
):
    """Adds a token's shares in the order of its slots, so the result is the same on every run."""
    gl.static_assert(ROWS == 1)
    token, first_column = tile_origin(ROWS, COLUMNS)
    if token >= m:
        return
    column = first_column + hardware.index(COLUMNS, 0, hardware.blocked((4,), (64,), (4,), (0,)))
    source = (routing.words(places) + token * top_k, top_k, shares, shares_stride, column, n)
    if out_dtype == epilogue.BF16:
        sums = _add_shares(*source, gl.bfloat16)
    elif out_dtype == epilogue.FP16:
        sums = _add_shares(*source, gl.float16)
    else:
        sums = _add_shares(*source, gl.float32)
    epilogue.store(sums, out + token * out_stride, 0, column, column < n, out_dtype)


@gluon.jit
def _add_shares(places, top_k, shares, stride, column, n, DTYPE: gl.constexpr):
    sums = gl.zeros_like(column).to(gl.float32)
    for first in range(0, top_k, SHARES_IN_FLIGHT):
        for ahead in gl.static_range(SHARES_IN_FLIGHT):
            row = gl.load(places + gl.minimum(first + ahead, top_k - 1))
            mask = gemm.in_runs(column, n) & (row >= 0) & (first + ahead < top_k)
            share = (shares + row * stride).to(gl.pointer_type(DTYPE))
            sums += hardware.load(share, column, mask).to(gl.float32)
    return sums
