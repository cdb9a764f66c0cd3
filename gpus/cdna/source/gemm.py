"""The dense GEMM: find this workgroup's tile and split of K, run the main loop, store.

One source serves every tile and precision. SPEC, a `geometry.GemmSpec`, says which is compiled.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import epilogue, geometry, hardware, mainloop, operands
from f4gemm.gpus.cdna.source.operands import consecutive

WAVES = gl.constexpr(geometry.GEMM_WAVES)
STEP_BLOCKS = gl.constexpr(geometry.STEP_BLOCKS)
XCDS = gl.constexpr(geometry.XCDS)
BAND = gl.constexpr(geometry.BAND)
STORE_COLUMNS = gl.constexpr(geometry.STORE_COLUMNS)

# [wave, row, column], with all four waves' sums of an element in one lane
SUMS = gl.constexpr(hardware.blocked((4, 1, 1), (1, 2, 32), (1, 4, 1), (2, 1, 0)))


@gluon.jit
def gemm(
    # The first 14 words arrive in registers: all that is needed to request B and float A.
    a,  # [m, K] in SPEC.a_format
    b,  # packed [n, K / 2]
    b_scale,
    m,
    n,
    blocks,  # K / 32
    a_stride,
    b_stride,
    b_scale_stride,
    split_steps,  # 512s of K in each split,
    long_splits,  # but this many of the first take one more
    b_shuffled,
    scales_shuffled,
    a_scale,  # for fp4 or fp8 A
    a_scale_stride,
    carry,  # for float A that is quantized here: the rounding rule
    out,  # [splits, m, n]
    split_stride,
    bias,
    out_stride,
    bias_stride,
    alpha,
    beta,
    out_dtype,
    bias_dtype,
    SPEC: gl.constexpr,
):
    down, across = gl.cdiv(m, SPEC.rows), gl.cdiv(n, SPEC.columns)
    if SPEC.tiled:
        tile_row, tile_column = _tile_in_bands(down, across)
    else:
        tile_row, tile_column = gl.program_id(1), column_tile(across)
    first_row, first_column = tile_row * SPEC.rows, tile_column * SPEC.columns
    split = gl.program_id(2)
    steps = split_steps.to(gl.int32) + (split < long_splits).to(gl.int32)
    start = (split * split_steps + gl.minimum(split, long_splits.to(gl.int32))) * STEP_BLOCKS
    end = gl.minimum(start + steps * STEP_BLOCKS, blocks)

    a_scales, b_scales = (a_scale, a_scale_stride), (b_scale, b_scale_stride)
    rows, columns = (first_row, m), (first_column, n)
    lhs = operands.activations(a, a_stride, *a_scales, scales_shuffled, consecutive, rows, SPEC)
    rhs = operands.weights(
        b, b_stride, b_shuffled, *b_scales, scales_shuffled, consecutive, columns, SPEC
    )
    pipeline = mainloop.run(lhs, rhs, start, end, carry, SPEC)

    row, column = outputs(pipeline[0], SUMS, SPEC)
    column += first_column
    if SPEC.tiled:  # which takes only a bias of one row, and stores whole runs of columns
        addend = epilogue.request_bias(bias, 0, column, column < n, bias_dtype)
        mask = (row < m - first_row) & in_runs(column, n)
    else:
        mask = (row < m - first_row) & (column < n)
        bias += first_row.to(gl.int64) * bias_stride
        addend = epilogue.request_bias(bias, row * bias_stride, column, mask, bias_dtype)

    sums = totals(mainloop.drain(pipeline, start, end, carry, SPEC), SUMS, SPEC)
    out += split * split_stride + first_row.to(gl.int64) * out_stride
    tile = (out, row * out_stride, column, mask, out_dtype)
    epilogue.finish(sums, alpha, beta, addend, bias_dtype, *tile)


@gluon.jit
def totals(sums, LAYOUT: gl.constexpr, SPEC: gl.constexpr):
    """The tile's result. Waves that divided K add up their sums in LAYOUT."""
    if not SPEC.tiled:
        sums = gl.sum(hardware.exchange(sums, LAYOUT), 0)
    return sums


@gluon.jit
def outputs(sums, LAYOUT: gl.constexpr, SPEC: gl.constexpr):
    """The row and column, in the tile, of each of the `totals` that a lane will hold."""
    if SPEC.tiled:
        row = hardware.index_like(sums, 1)
        column = hardware.index_like(sums, 0) * sums.shape[2] + hardware.index_like(sums, 2)
    else:
        row = hardware.index(SPEC.rows, 0, hardware.without_axis(LAYOUT, 0))
        column = hardware.index(SPEC.columns, 1, hardware.without_axis(LAYOUT, 0))
    return row, column


@gluon.jit
def in_runs(column, n):
    """`column < n`, with n rounded up so that a lane can store its columns at once."""
    return column // STORE_COLUMNS < gl.cdiv(n, STORE_COLUMNS)


@gluon.jit
def column_tile(tiles):
    """This workgroup's column of tiles, such that a column's tiles all run on one XCD.

    The hardware deals workgroups to the XCDs in turn, x fastest. Rotating each eight of a grid row
    by the row's start undoes its drift, so each part of B is fetched into only one L2.
    """
    x = gl.program_id(0)
    rotated = (x & -XCDS) + ((x + gl.program_id(1) * tiles) & (XCDS - 1))
    return gl.where(x < (tiles & -XCDS), rotated, x)


@gluon.jit
def _tile_in_bands(down, across):
    """This workgroup's tile, such that the tiles on one XCD share rows of both A and B in its L2.

    Tiles are numbered column by column within bands of rows, and each XCD takes a run of numbers.
    """
    dealt, tiles = gl.program_id(1) * across + gl.program_id(0), down * across
    xcd = dealt % XCDS
    number = xcd * (tiles // XCDS) + gl.minimum(xcd, tiles % XCDS) + dealt // XCDS
    top = number // (BAND * across) * BAND
    height, inside = gl.minimum(down - top, BAND), number - top * across
    return top + inside % height, inside // height
