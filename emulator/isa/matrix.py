"""MFMA on bf16, and on scaled fp8 and fp4: D[i, j] = C[i, j] + sum over k of A[i, k] * B[j, k].

For a square tile of side S, lane l holds row l % S of A and of B. The 64 / S lanes of a row take
turns along k, four registers at a time: 32 values of fp4, 16 of fp8 (twice), or 8 of bf16. One byte
of another register has the scale of block l // S, whichever lanes hold that block. Of D the lane
holds column l % S, and in register r the row 4 * (l // S) + r % 4 + (r // 4) * (256 // S).
gfx942's bf16 instructions take half the K, in two registers.

The sum is taken in float64 and rounded once; the hardware's order of rounding is not documented.
"""

from collections.abc import Callable

import numpy as np

from f4gemm.emulator.faults import Fault
from f4gemm.emulator.formats import E8M0_VALUES, FP4_VALUES, FP8_VALUES, Array, from_bf16
from f4gemm.emulator.isa.step import Builder, Formula, Step
from f4gemm.emulator.syntax import Operand, Reader, Statement
from f4gemm.emulator.waves import LANES, Waves

_UNIT_SCALE = Operand(constant=127)
_DECODED_OPERANDS_KEPT = 24

# Entry 256 * scale + byte holds the byte's scaled values, so one `take` decodes an operand.
_BYTE = np.arange(256)
_FP4_PAIRS = np.stack([FP4_VALUES[_BYTE & 15], FP4_VALUES[_BYTE >> 4]], axis=1)
_SCALED_FP4 = (E8M0_VALUES[:, None, None] * _FP4_PAIRS).view(np.complex128).ravel()
_SCALED_FP8 = (E8M0_VALUES[:, None] * FP8_VALUES).ravel()
_FORMATS = {0: (8, _SCALED_FP8), 4: (4, _SCALED_FP4)}  # by cbsz or blgp: registers, and the table


def _rows(words: list[Array], side: int) -> Array:
    """The bytes of an operand's registers in the order of k: uint8 [waves, side, bytes]."""
    count, turns = len(words[0]), LANES // side
    run = min(len(words), 4)
    packed = np.empty((count, side, len(words) // run, turns, run), np.uint32)
    for index, word in enumerate(words):
        packed[:, :, index // 4, :, index % 4] = word.reshape(count, turns, side).transpose(0, 2, 1)
    return packed.view(np.uint8).reshape(count, side, -1)


def _cached(key: tuple[int, ...], readers: list[Reader], decode: Formula) -> Reader:
    """Decodes once for as long as the registers hold the same arrays: tiles reuse operands."""

    def read(waves: Waves) -> Array:
        inputs = [read(waves) for read in readers]
        known, values = waves.decoded.pop(key, ([], inputs[0]))
        if not known or any(now is not then for now, then in zip(inputs, known, strict=True)):
            values = decode(*inputs)
        waves.decoded[key] = inputs, values
        if len(waves.decoded) > _DECODED_OPERANDS_KEPT:
            del waves.decoded[next(iter(waves.decoded))]
        return values

    return read


def _each_register(operand: Operand, count: int) -> list[Reader]:
    return [operand._replace(registers=operand.registers[i : i + 1]).reader() for i in range(count)]


def _scaled_operand(statement: Statement, index: int, byte: int, side: int) -> Reader:
    code = statement.number(("cbsz", "blgp")[index])
    if code not in _FORMATS:
        raise Fault("multiplies a format other than e2m1 and e4m3, which is not modelled")
    registers, table = _FORMATS[code]
    data = statement.operands[1 + index]
    scale = statement.operands[4 + index] if statement.operands[4:] else _UNIT_SCALE

    def decode(scales: Array, *words: Array) -> Array:
        count, blocks = len(words[0]), LANES // side
        scales = np.broadcast_to(scales >> 8 * byte & 0xFF, (count, LANES))
        by_row = scales.reshape(count, blocks, side, 1).transpose(0, 2, 1, 3).astype(np.uint16)
        entries = _rows(list(words), side).reshape(count, side, blocks, -1) + (by_row << 8)
        values: Array = table.take(entries, mode="clip")  # "raise" would copy once more
        return values.view(np.float64).reshape(count, side, -1)

    readers = [scale.reader(), *_each_register(data, registers)]
    return _cached((data.register, side, code, byte), readers, decode)


def _scaled_operands(statement: Statement, side: int) -> list[Reader]:
    low, high = statement.numbers("op_sel"), statement.numbers("op_sel_hi")
    return [_scaled_operand(statement, i, low[i] + 2 * high[i], side) for i in range(2)]


def _bf16_operands(statement: Statement, side: int) -> list[Reader]:
    def decode(*words: Array) -> Array:
        halves = _rows(list(words), side).view(np.uint16)
        return from_bf16(halves.astype(np.uint32)).astype(np.float64)

    return [
        _cached((*data.registers, side), _each_register(data, len(data.registers)), decode)
        for data in statement.operands[1:3]
    ]


def _mfma(side: int, operands: Callable[[Statement, int], list[Reader]]) -> Builder:
    def build(statement: Statement) -> Step:
        target, addend = statement.operands[0], statement.operands[3]
        read_a, read_b = operands(statement, side)
        addends = _each_register(addend, len(target.registers))

        def step(waves: Waves) -> None:
            if waves.active is not None:
                raise Fault("runs with some lanes off, which is not modelled")
            product = read_a(waves) @ read_b(waves).transpose(0, 2, 1)
            by_register = (
                product.reshape(len(waves), -1, LANES // side, 4, side)
                .transpose(1, 3, 0, 2, 4)
                .reshape(-1, len(waves), LANES)
            )
            sums = [
                (part + read(waves).view(np.float32)).astype(np.float32)
                for part, read in zip(by_register, addends, strict=True)
            ]
            for register, total in zip(target.registers, sums, strict=True):
                waves.write(register, total.view(np.uint32))

        return step

    return build


BUILDERS: dict[str, Builder] = {
    name: _mfma(side, operands)
    for side in (16, 32)
    for name, operands in (
        (f"v_mfma_f32_{side}x{side}x{256 // side}_bf16", _bf16_operands),
        (f"v_mfma_f32_{side}x{side}x{512 // side}_bf16", _bf16_operands),
        (f"v_mfma_f32_{side}x{side}x{2048 // side}_f8f6f4", _scaled_operands),
        (f"v_mfma_scale_f32_{side}x{side}x{2048 // side}_f8f6f4", _scaled_operands),
    )
}
