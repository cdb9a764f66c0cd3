"""A norm or an activation that writes A as the GEMM reads it. `plan/producers.py` has the formulas.

A workgroup takes one row, or for the activation a part of one. The norm holds its row in registers
while it sums the squares, so each input is read once. `x` is bf16 or fp16.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import epilogue, gating, hardware, mx, quantizer, software
from f4gemm.gpus.cdna.source.movers import tile_origin

# [row, block, pair]: four lanes share a block, with 16 bytes each.
PAIRS = gl.constexpr(hardware.blocked((1, 1, 4), (1, 16, 4), (1, 8, 1), (2, 1, 0)))


@gluon.jit
def rms_norm(
    x,
    x_stride,
    residual,
    residual_stride,
    weight,
    m,
    blocks,
    adds_residual,
    weight_dtype,
    x_dtype,
    inverse_k,
    eps,
    weight_offset,
    bits,
    carry,
    out,
    out_stride,
    scales,  # shuffled
    scale_stride,
    BLOCKS: gl.constexpr,  # at least a row's
    MX: gl.constexpr,
):
    row, _ = tile_origin(1, BLOCKS)
    if row >= m:
        return
    block = hardware.index(BLOCKS, 1, hardware.without_axis(PAIRS, 2))
    offsets, exists = _offsets(block, blocks)
    residual = _pairs(residual + row * residual_stride, "bf16")
    pairs = hardware.load(_pairs(x + row * x_stride, "bf16"), offsets, exists)
    added = hardware.load(residual, offsets, exists & (adds_residual != 0))
    if weight_dtype == epilogue.FP32:
        gains = mx.widen(hardware.load(_pairs(weight, "fp32"), offsets, exists), "fp32")
    else:
        gains = _widen(hardware.load(_pairs(weight, "bf16"), offsets, exists), weight_dtype)

    low, high = _widen(pairs, x_dtype)
    if adds_residual != 0:
        more = _widen(added, x_dtype)
        pairs = _narrow(low + more[0], high + more[1], x_dtype)
        hardware.store(residual, offsets, pairs, exists)
        low, high = _widen(pairs, x_dtype)
    squares = gl.sum(gl.sum(gl.sum(gl.fma(low, low, high * high), 2), 1), 0)
    factor = gl.rsqrt(squares * inverse_k + eps)
    low = low * factor * (gains[0] + weight_offset)
    high = high * factor * (gains[1] + weight_offset)
    target = (out, out_stride, scales, m, scale_stride, 1)
    _finish(low, high, row, 0, block, m, blocks, x_dtype, bits, carry, target, MX)


@gluon.jit
def silu_mul(
    x,  # [m, 2 * blocks * 32], the gate first
    x_stride,
    m,
    blocks,
    x_dtype,
    limit,
    bits,
    carry,
    out,
    out_stride,
    scales,
    scale_stride,
    BLOCKS: gl.constexpr,
    MX: gl.constexpr,
):
    row, first_block = tile_origin(1, BLOCKS)
    if row >= m:
        return
    block = hardware.index(BLOCKS, 1, hardware.without_axis(PAIRS, 2))
    offsets, exists = _offsets(first_block + block, blocks)
    x = _pairs(x + row * x_stride, "bf16")
    gate, up = hardware.load(x, offsets, exists), hardware.load(x + blocks * 16, offsets, exists)
    gate, up = _widen(gate, x_dtype), _widen(up, x_dtype)
    low = gating.gated(gate[0], up[0], gating.SILU, 0.0, 0.0, limit)
    high = gating.gated(gate[1], up[1], gating.SILU, 0.0, 0.0, limit)
    target = (out, out_stride, scales, m, scale_stride, 1)
    _finish(low, high, row, first_block, block, m, blocks, x_dtype, bits, carry, target, MX)


@gluon.jit
def _pairs(pointer, FLOAT: gl.constexpr):
    return pointer.to(gl.pointer_type(mx.pair_type(FLOAT)))


@gluon.jit
def _offsets(block, blocks):
    return block[:, :, None] * 16 + hardware.index(16, 2, PAIRS), (block < blocks)[:, :, None]


@gluon.jit
def _widen(pairs, dtype):
    if dtype == epilogue.BF16:
        low, high = mx.widen(pairs, "bf16")
    else:
        low, high = mx.widen(pairs, "fp16")
    return low, high


@gluon.jit
def _narrow(low, high, dtype):
    if dtype == epilogue.BF16:
        pairs = mx.narrow(low, high, gl.bfloat16)
    else:
        pairs = mx.narrow(low, high, gl.float16)
    return pairs


@gluon.jit
def _finish(
    low, high, row, first_block, block, m, blocks, dtype, bits, carry, target, MX: gl.constexpr
):
    """Rounds to x's format, quantizes unless `bits` is 16, and stores."""
    pairs = _narrow(low, high, dtype)
    in_tile = hardware.index(1, 0, hardware.without_axis(PAIRS, 2)) + (row & 31)
    place = ((row & -32, first_block), (in_tile, block), m, blocks) + target  # noqa: RUF005
    if bits == 16:
        block += first_block
        quantizer.store_words(pairs, in_tile + (row & -32), block, block < blocks, *target[:2])
    elif dtype == epilogue.BF16:
        _quantize(pairs, bits, carry, place, "bf16", MX)
    else:
        _quantize(pairs, bits, carry, place, "fp16", MX)


@gluon.jit
def _quantize(pairs, bits, carry, place, FLOAT: gl.constexpr, MX: gl.constexpr):
    if not MX:
        quantizer.store_blocks(*software.rounded(pairs, carry, FLOAT, bits), *place)
    elif bits == 4:
        quantizer.store_blocks(*mx.quantize(pairs, carry, FLOAT, 4), *place)
    else:
        quantizer.store_blocks(*mx.quantize(pairs, carry, FLOAT, 8), *place)
