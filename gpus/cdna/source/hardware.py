"""All that ties the kernels to gfx950: register layouts, buffer access and a few instructions.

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
def last_index(like):
    """An `arange` along the last axis of `like`."""
    LAST: gl.constexpr = len(like.shape) - 1
    LAYOUT: gl.constexpr = like.type.layout
    return index(like.shape[LAST], LAST, LAYOUT)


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
def pack_fp4(p0, p1, p2, p3, scale, DTYPE: gl.constexpr):
    """Four pairs of DTYPE, divided by 2 ** (scale - 127), as a word of eight e2m1 codes."""
    divisor = (scale << 23).to(gl.float32, bitcast=True)  # only its exponent is read
    return _intrinsic("intrinsics_pack_" + DTYPE.name, (p0, p1, p2, p3, spread(divisor, p0)))


@gluon.constexpr_function
def _mfma_layout(waves):
    return gl.amd.AMDMFMALayout(4, [16, 16, 128], transposed=True, warps_per_cta=[waves, 1, 1])


@gluon.jit
def zero_sums(SHAPE: gl.constexpr):
    """Float32 accumulators `[wave, row, column]` for `multiply`."""
    return gl.zeros(SHAPE, gl.float32, _mfma_layout(SHAPE[0]))


@core.builtin
def _batched_mfma(a, a_scale, b, b_scale, sums, _semantic=None):
    """`cdna4.mfma_scaled`, whose Python checks reject a batch axis that its lowering handles."""
    fp4 = ir.ScaleDotElemTypeTY.E2M1
    handle = _semantic.builder.create_dot_scaled(
        a.handle, a_scale.handle, fp4, b.handle, b_scale.handle, fp4, False, True, True, sums.handle
    )
    return gl.tensor(handle, sums.type)


@gluon.jit
def _linear(scales):
    """The same registers, described in the one form that the lowering accepts for scales."""
    LAYOUT: gl.constexpr = gl.to_linear_layout(scales.type.layout, scales.shape)
    return gl.convert_layout(scales, LAYOUT, assert_trivial=True)


@gluon.jit
def multiply(a, a_scale, b, b_scale, sums):
    """`sums + a @ b.T` in each wave, for bytes `[wave, row, 4 blocks, 16]` and their scales."""
    MFMA: gl.constexpr = sums.type.layout
    a = a.reshape(a.shape[0], a.shape[1], 64)
    b = b.reshape(b.shape[0], b.shape[1], 64).permute(0, 2, 1)
    a = gl.convert_layout(a, gl.DotOperandLayout(0, MFMA, 16), assert_trivial=True)
    b = gl.convert_layout(b, gl.DotOperandLayout(1, MFMA, 16), assert_trivial=True)
    return _batched_mfma(a, _linear(a_scale), b, _linear(b_scale), sums)


@gluon.jit
def exchange(sums, LAYOUT: gl.constexpr):
    """Accumulators in LAYOUT, by way of LDS. The swizzle spreads a column over the banks."""
    SWIZZLE: gl.constexpr = gl.SwizzledSharedLayout(4, 1, 8, [2, 1, 0])
    return gl.allocate_shared_memory(gl.float32, sums.shape, SWIZZLE, sums).load(LAYOUT)
