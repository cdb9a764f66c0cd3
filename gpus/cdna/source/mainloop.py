"""The main loop of every GEMM. B goes from memory straight to the matrix cores, and only once.

In a step, each of four waves multiplies 128 of K. Lanes 0-15 hold the first block of 16 rows of B,
lanes 16-31 the second, and so on: the layout that the scaled 16x16x128 instruction takes.

With few rows there is nothing for waves to share, so they split K. The loop then has no LDS and no
barrier, and the caller adds the four waves' sums:

    a step, 512 of K:     |    wave 0     |    wave 1     |    wave 2     |    wave 3     |
    blocks of 32:         | 0   1   2   3 | 4   5   6   7 | 8   9  10  11 |12  13  14  15 |

With many rows the waves are tiled: each takes a quarter of the columns, and a step is 128 of K.
Each loads a quarter of A's rows, and all read them from LDS. A runs a step ahead of B through two
buffers, so a step has one barrier.

The precisions and GPUs differ only in `_prepare` and `_multiply`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import geometry, hardware, mx, operands, software

WAVES = gl.constexpr(geometry.GEMM_WAVES)


@gluon.jit
def run(lhs, rhs, start, end, carry, SPEC: gl.constexpr):
    """Multiplies blocks `start` to `end`, all but the last one or two steps, which `drain` does.

    Two steps are in flight at all times, each in registers of its own.
    """
    STEP: gl.constexpr = SPEC.step_blocks
    first = operands.load(lhs, start, end) if SPEC.tiled else ()
    even = _request(lhs, rhs, start, end, SPEC)
    odd = _request(lhs, rhs, start + STEP, end, SPEC)
    even_lds, odd_lds = (), ()
    if SPEC.tiled:
        first = _prepare(first, carry, SPEC)
        even_lds = _share([hardware.allocate(part) for part in first], first)
        odd_lds = [hardware.allocate(part) for part in first]

    sums = hardware.zero_sums(WAVES, SPEC.rows, SPEC.wave_columns)
    for block in range(start + 2 * STEP, end, 2 * STEP):
        sums, odd_lds = _step(sums, even, even_lds, odd_lds, carry, SPEC)
        even = _request(lhs, rhs, block, end, SPEC)
        sums, even_lds = _step(sums, odd, odd_lds, even_lds, carry, SPEC)
        odd = _request(lhs, rhs, block + STEP, end, SPEC)
    return sums, even, odd, even_lds, odd_lds


@gluon.jit
def drain(pipeline, start, end, carry, SPEC: gl.constexpr):
    """The float32 sums, `[wave, row, column]`. What the caller loads before this is hidden."""
    sums, even, odd, even_lds, odd_lds = pipeline
    sums, odd_lds = _step(sums, even, even_lds, odd_lds, carry, SPEC)
    if (end - start - 1) & SPEC.step_blocks:
        sums = _step(sums, odd, odd_lds, (), carry, SPEC)[0]
    return sums


@gluon.jit
def _request(lhs, rhs, block, end, SPEC: gl.constexpr):
    # Loads return in order. A comes first, so it is prepared while B is still on its way.
    a = operands.load(lhs, block + SPEC.step_blocks if SPEC.tiled else block, end)
    b = operands.load(rhs, block, end)
    hardware.keep_order()
    return a, b


@gluon.jit
def _step(sums, loaded, lds, next_lds, carry, SPEC: gl.constexpr):
    a, b = loaded
    if SPEC.tiled:
        sums = _multiply(sums, [hardware.read(part, sums) for part in lds], *b, SPEC)
        next_lds = _share(next_lds, _prepare(a, carry, SPEC))
    else:
        sums = _multiply(sums, _prepare(a, carry, SPEC), *b, SPEC)
    hardware.keep_order()
    return sums, next_lds


@gluon.jit
def _share(lds, parts):
    written = ()
    for i in gl.static_range(len(lds)):
        written += (hardware.write(lds[i], parts[i]),)
    return written


@gluon.jit
def _prepare(a, carry, SPEC: gl.constexpr):
    """A as the matrix cores take it: its codes and scales, or the bf16 terms that add up to it."""
    FLOAT: gl.constexpr = SPEC.a_format
    words = a[0]
    if SPEC.a_scaled:
        parts = (_flat(words), a[1])
    elif SPEC.bits < 16:
        codes, scales = mx.quantize(words, carry, FLOAT, SPEC.bits)
        parts = (_flat(codes), scales)
    elif FLOAT == "bf16":
        parts = (_interleaved(words),)
    else:
        parts = mx.split_fp16(_interleaved(words))
    return parts


@gluon.jit
def _multiply(sums, a, b, b_scales, SPEC: gl.constexpr):
    if SPEC.bits < 16:
        sums = hardware.multiply_scaled(*a, _flat(b), b_scales, sums)
    else:
        b = hardware.unpack_fp4(b, b_scales) if SPEC.chip.mx else software.unpack_fp4(b, b_scales)
        b = _interleaved(b)
        for i in gl.static_range(len(a)):
            sums = hardware.multiply(a[i], b, sums, SPEC.chip.bf16_depth)
    return sums


@gluon.jit
def _flat(words):
    return words.reshape(words.shape[0], words.shape[1], words.shape[2] * words.shape[3])


@gluon.jit
def _interleaved(pairs):
    """Reorders K so that each bf16 instruction takes a part of each of the four blocks.

    A lane then multiplies the block that it loaded, and nothing moves. A and B are reordered alike.
    """
    quarters = pairs.reshape(pairs.shape[0], pairs.shape[1], 4, 4, 4)
    return quarters.permute(0, 1, 3, 2, 4).reshape(pairs.shape[0], pairs.shape[1], 64)
