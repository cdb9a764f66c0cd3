"""All that ties the kernels to CDNA: register layouts, buffer access and a few instructions.

The other kernel files use only what Gluon and plain Triton have in common. The tests swap this
file for a portable one, and run the same sources in Triton's interpreter and on NVIDIA GPUs.
"""

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import core


@gluon.constexpr_function
def blocked(per_lane, lanes, waves, order):
    """Along each axis: elements that a lane holds, lanes, and waves. `order` is fastest first."""
    return gl.BlockedLayout(list(per_lane), list(lanes), list(waves), list(order))


@gluon.constexpr_function
def _only_axis(layout, axis):
    for other in reversed(range(layout.rank)):
        if other != axis:
            layout = gl.SliceLayout(other, layout)
    return layout


@gluon.constexpr_function
def without_axis(layout, axis):
    """The layout of what a reduction over `axis` leaves."""
    return gl.SliceLayout(axis, layout)


@gluon.jit
def index(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    """An `arange` along one axis of LAYOUT, to be broadcast over the others."""
    values = gl.arange(0, SIZE, _only_axis(LAYOUT, AXIS))
    RANK: gl.constexpr = LAYOUT.rank
    for other in gl.static_range(RANK):
        if other != AXIS:
            values = gl.expand_dims(values, other)
    return values


@gluon.jit
def index_like(like, AXIS: gl.constexpr):
    """An `arange` along one axis of `like`."""
    LAYOUT: gl.constexpr = like.type.layout
    return index(like.shape[AXIS], AXIS, LAYOUT)


@gluon.jit
def spread(value, other):
    """`value`, repeated along the extra last axis of `other`."""
    LAST: gl.constexpr = len(value.shape)
    value = gl.convert_layout(value, gl.SliceLayout(LAST, other.type.layout), assert_trivial=True)
    return gl.expand_dims(value, LAST).broadcast_to(other.shape)


@gluon.jit
def load(base, offsets, mask):
    """A buffer load: 32-bit offsets from a scalar base, and zeros without a branch where masked."""
    return gl.amd.cdna4.buffer_load(base, offsets, mask=mask)


@gluon.jit
def store(base, offsets, value, mask):
    """A buffer store, addressed like `load`."""
    gl.amd.cdna4.buffer_store(value, base, offsets, mask)


@core.builtin
def _intrinsic(name, operands, _semantic=None):
    """A function of intrinsics.ll, applied to each element."""
    result = operands[0].type.with_element_ty(gl.uint32)
    handle = _semantic.builder.create_extern_elementwise(
        "", "", name.value, [x.handle for x in operands], result.to_ir(_semantic.builder), True
    )
    return gl.tensor(handle, result)


@core.builtin
def keep_order(_semantic=None):
    """Stops the compiler from moving instructions across this point.

    Left alone, it delays a load until the value is needed and waits for later loads early.
    """
    builder = _semantic.builder
    builder.create_extern_elementwise(
        "", "", "intrinsics_keep_order", [], builder.get_int32_ty(), False
    )


@gluon.jit
def _max_halves(a, b):
    return _intrinsic("intrinsics_max_halves", (a, b))


@gluon.jit
def largest_half(words):
    """The largest unsigned 16-bit half along the last axis, found two at a time."""
    halves = gl.reduce(words, len(words.shape) - 1, _max_halves)
    return gl.maximum(halves & 0xFFFF, halves >> 16)


@gluon.jit
def opaque(words):
    """`words`, with their origin hidden from LLVM's vectorizer.

    It would otherwise compute two steps' scales together, and the first would wait for the second.
    """
    return _intrinsic("intrinsics_opaque", (words,))


@gluon.jit
def exp2(x):
    """Within one unit in the last place, as is `reciprocal`. Both give 0 for a subnormal result."""
    return _intrinsic("intrinsics_exp2", (x,)).to(gl.float32, bitcast=True)


@gluon.jit
def reciprocal(x):
    return _intrinsic("intrinsics_reciprocal", (x,)).to(gl.float32, bitcast=True)


@gluon.jit
def _power(scale, like):
    """e8m0 as the conversions take it: a float32, of which they read only the exponent."""
    return spread((scale.to(gl.uint32) << 23).to(gl.float32, bitcast=True), like)


@gluon.jit
def pack_fp4(p0, p1, p2, p3, scale, FLOAT: gl.constexpr):
    """Four pairs of FLOAT, divided by 2 ** (scale - 127), as a word of eight e2m1 codes."""
    return _intrinsic("intrinsics_fp4_from_" + FLOAT, (p0, p1, p2, p3, _power(scale, p0)))


@gluon.jit
def pack_fp8(p0, p1, scale, FLOAT: gl.constexpr):
    """Two pairs of FLOAT, divided by 2 ** (scale - 127), as a word of four e4m3 codes."""
    return _intrinsic("intrinsics_fp8_from_" + FLOAT, (p0, p1, _power(scale, p0)))


@gluon.jit
def permute(high, low, selectors):
    """Each byte of `selectors` picks a byte: 0 to 3 are those of `low`, and 4 to 7 of `high`."""
    return _intrinsic("intrinsics_permute", (high, low, gl.zeros_like(low) + selectors))


@gluon.jit
def _unpack_byte(words, power, BYTE: gl.constexpr):
    return _intrinsic("intrinsics_bf16_from_fp4", (words, power, gl.full_like(words, BYTE)))


@gluon.jit
def unpack_fp4(words, scale):
    """`words[..., 4]` of e2m1 codes, times 2 ** (scale - 127), as `[..., 16]` pairs of bf16."""
    power = _power(scale, words)
    return in_turn(
        in_turn(_unpack_byte(words, power, 0), _unpack_byte(words, power, 2)),
        in_turn(_unpack_byte(words, power, 1), _unpack_byte(words, power, 3)),
    )


@gluon.jit
def in_turn(even, odd):
    """Entries of `even` and `odd` alternating along the last axis."""
    LAST: gl.constexpr = len(even.shape) - 1
    return gl.join(even, odd).reshape(even.shape[:LAST] + [2 * even.shape[LAST]])  # noqa: RUF005


@gluon.jit
def zero_sums(WAVES: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Float32 accumulators `[wave, row, column]` for `multiply` and `multiply_scaled`."""
    return gl.zeros((WAVES, ROWS, COLUMNS), gl.float32, _mfma_layout(128))


@gluon.constexpr_function
def _mfma_layout(depth):
    """Results lie alike for every depth. 16 is gfx942's instruction, and the others gfx950's."""
    version = 3 if depth == 16 else 4
    return gl.amd.AMDMFMALayout(version, [16, 16, depth], transposed=True, warps_per_cta=[4, 1, 1])


@gluon.constexpr_function
def _operand_layout(dtype):
    """`[wave, row, k]`. Four lanes take turns along k, each with one scale or with 16 bytes."""
    return gl.DotOperandLayout(0, _mfma_layout(128), 1 if dtype.is_uint8() else 4)


@gluon.jit
def _operand(words, SIDE: gl.constexpr, DTYPE: gl.constexpr, MFMA: gl.constexpr):
    """Words as elements of DTYPE. That is only a change of type: the bytes stay in place."""
    # Lanes trade words only for fp8 that they quantized: it is held in half blocks.
    words = gl.convert_layout(words, _operand_layout(gl.uint32))
    if DTYPE.is_bf16():
        values = in_turn(words, words >> 16).to(gl.uint16).to(DTYPE, bitcast=True)
    else:
        values = in_turn(in_turn(words, words >> 16), in_turn(words >> 8, words >> 24)).to(DTYPE)
    if SIDE == 1:
        values = values.permute(0, 2, 1)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(SIDE, MFMA, 8 if DTYPE.is_bf16() else 16)
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)


@gluon.jit
def multiply(a, b, sums, DEPTH: gl.constexpr):
    """`sums + a @ b.T` in each wave, for pairs of bf16 `[wave, row, 64]`, DEPTH of K at a time."""
    MFMA: gl.constexpr = _mfma_layout(DEPTH)
    a, b = _operand(a, 0, gl.bfloat16, MFMA), _operand(b, 1, gl.bfloat16, MFMA)
    product = gl.amd.cdna4.mfma(a, b, gl.convert_layout(sums, MFMA, assert_trivial=True))
    return gl.convert_layout(product, sums.type.layout, assert_trivial=True)


@gluon.jit
def multiply_scaled(a, a_scale, b, b_scale, sums):
    """The same for words of 128 codes, e2m1 or for A also e4m3, and scales `[wave, row, 4]`."""
    MFMA: gl.constexpr = sums.type.layout
    a, b = _operand(a, 0, gl.uint8, MFMA), _operand(b, 1, gl.uint8, MFMA)
    if a.shape[2] == 128:
        a = a.to(gl.float8e4nv, bitcast=True)
    return _batched_mfma(a, _linear(a_scale), b, _linear(b_scale), sums)


@core.builtin
def _batched_mfma(a, a_scale, b, b_scale, sums, _semantic=None):
    """`cdna4.mfma_scaled`, whose Python checks reject a batch axis that its lowering handles."""
    formats = ir.ScaleDotElemTypeTY
    lhs = a.handle, a_scale.handle, formats.E4M3 if a.dtype.is_fp8() else formats.E2M1
    rhs = b.handle, b_scale.handle, formats.E2M1
    handle = _semantic.builder.create_dot_scaled(*lhs, *rhs, False, True, True, sums.handle)
    return gl.tensor(handle, sums.type)


@gluon.jit
def _linear(scales):
    """The same registers, described in the one form that the lowering accepts for scales."""
    LAYOUT: gl.constexpr = gl.to_linear_layout(scales.type.layout, scales.shape)
    return gl.convert_layout(scales, LAYOUT, assert_trivial=True)


@gluon.constexpr_function
def _lds_layout(dtype, rows, width):
    """Spreads the same 16 bytes of 16 rows over the 64 banks.

    Of scales, those of every 16th row lie together, so that a lane reads all of its own at once.
    """
    if dtype.is_uint8():
        row_bits = [[0, 1 << bit, 0] for bit in range(rows.bit_length() - 1)]
        return gl.SharedLinearLayout([*row_bits[4:], *row_bits[:4], [0, 0, 1], [0, 0, 2]])
    return gl.SwizzledSharedLayout(4, 64 // width, width // 4, [2, 1, 0])


@gluon.jit
def allocate(like):
    """LDS for the rows that all waves hold of `like[wave, row, k]`."""
    SHAPE: gl.constexpr = (1, like.shape[0] * like.shape[1], like.shape[2])
    return gl.allocate_shared_memory(like.dtype, SHAPE, _lds_layout(like.dtype, SHAPE[1], SHAPE[2]))


@gluon.jit
def write(lds, values):
    """Returns `lds`, so that a portable version can do without. Triton places the barriers."""
    lds.store(values.reshape(lds.shape))
    return lds


@gluon.jit
def read(lds, sums):
    """All rows of `lds` in every wave, as an operand of a product that is added to `sums`."""
    values = lds.load(_operand_layout(lds.dtype))
    return values.broadcast_to(sums.shape[0], values.shape[1], values.shape[2])


@gluon.jit
def exchange(sums, LAYOUT: gl.constexpr):
    """Accumulators in LAYOUT, by way of LDS. The swizzle spreads a column over the banks."""
    SWIZZLE: gl.constexpr = gl.SwizzledSharedLayout(4, 1, 8, [2, 1, 0])
    return gl.allocate_shared_memory(gl.float32, sums.shape, SWIZZLE, sums).load(LAYOUT)
