"""Conversions between integers, float32, fp16, bf16, and scaled fp8 and fp4."""

import numpy as np

from f4gemm.emulator.formats import (
    E8M0_VALUES,
    FP4_VALUES,
    Array,
    from_bf16,
    to_bf16,
    to_fp4,
    to_fp8,
)
from f4gemm.emulator.isa.step import Builder, Formula, Step
from f4gemm.emulator.isa.vector import lanewise, sources
from f4gemm.emulator.syntax import Statement
from f4gemm.emulator.waves import Waves


def _to_integer(dtype: str) -> Builder:
    """Truncates and saturates; NaN gives 0."""
    limits = np.iinfo(dtype)
    return lanewise(
        f"{dtype} f4", lambda a: np.clip(np.nan_to_num(a.astype("f8")), limits.min, limits.max)
    )


def _half_bits(a: Array) -> Array:
    return a.astype(np.float16).view(np.uint16).astype(np.uint32)


def _from_half(bits: Array) -> Array:
    return bits.astype(np.uint16).view(np.float16)


def _narrowing(bits: int, types: str, pair: Formula) -> Builder:
    """Two values, over the power of two in the last source's exponent, into part of a register."""
    encode = to_fp4 if bits == 4 else to_fp8

    def build(statement: Statement) -> Step:
        target, *operands = statement.operands
        *readers, read_scale = sources(statement, operands, [*types.split(), "u4"], [0] * 4)
        select = statement.numbers("op_sel")
        # LLVM prints a bit for each source and then the destination's, which picks fp8's half.
        place = 8 * select[2] + 16 * select[3] if bits == 4 else 16 * select[len(operands)]
        kept = ~np.uint32((1 << 2 * bits) - 1 << place)

        def step(waves: Waves) -> None:
            exponent = ((read_scale(waves) >> 23) & 0xFF).astype(np.int32)
            values = pair(*[read(waves) for read in readers])
            low, high = encode(np.ldexp(values.astype(np.float64), 127 - exponent))
            others = waves.read(target.register) & kept
            waves.write(target.register, others | (low | high << bits) << place)

        return step

    return build


def _bf16_from_fp4(statement: Statement) -> Step:
    """The two codes in one byte, times the power of two in the second source's exponent."""
    target, *operands = statement.operands
    read_codes, read_scale = sources(statement, operands, ["u4", "u4"], [0] * 4)
    select = statement.numbers("op_sel")
    place = 8 * select[0] + 16 * select[1]

    def step(waves: Waves) -> None:
        entries = read_scale(waves) >> 15 & 0xFF00 | read_codes(waves) >> place & 0xFF
        waves.write(target.register, _BF16_PAIRS.take(entries))

    return step


def _halves(decode: Formula) -> Formula:
    return lambda both: np.stack([decode(both), decode(both >> 16)])


with np.errstate(over="ignore"):
    _SCALED_FP4 = to_bf16((E8M0_VALUES[:, None] * FP4_VALUES).astype(np.float32))
# Entry 256 * scale + byte holds the byte's two scaled values.
_BF16_PAIRS = (_SCALED_FP4[:, None, :] | _SCALED_FP4[:, :, None] << 16).ravel()

_PAIRS: dict[str, tuple[str, Formula]] = {
    "f32": ("f4 f4", lambda *ab: np.stack(np.broadcast_arrays(*ab))),
    "bf16": ("u4", _halves(from_bf16)),
    "f16": ("u4", _halves(_from_half)),
}

BUILDERS: dict[str, Builder] = {
    "v_cvt_f32_u32": lanewise("f4 u4", lambda a: a),
    "v_cvt_f32_i32": lanewise("f4 i4", lambda a: a),
    "v_cvt_f32_ubyte0": lanewise("f4 u4", lambda a: a & 0xFF),
    "v_cvt_u32_f32": _to_integer("u4"),
    "v_cvt_i32_f32": _to_integer("i4"),
    "v_cvt_f32_f16": lanewise("f4 f2", lambda a: a),
    "v_cvt_f16_f32": lanewise("f2 f4", lambda a: a),
    "v_cvt_f32_bf16": lanewise("f4 u2", lambda a: from_bf16(a.astype(np.uint32))),
    "v_cvt_pk_bf16_f32": lanewise("u4 f4 f4", lambda a, b: to_bf16(a) | to_bf16(b) << 16),
    "v_cvt_pk_f16_f32": lanewise("u4 f4 f4", lambda a, b: _half_bits(a) | _half_bits(b) << 16),
    "v_cvt_scalef32_pk_bf16_fp4": _bf16_from_fp4,
    **{
        f"v_cvt_scalef32_pk_fp{bits}_{source}": _narrowing(bits, *pair)
        for bits in (4, 8)
        for source, pair in _PAIRS.items()
    },
}
