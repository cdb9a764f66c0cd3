"""The dependencies that CDNA hardware does not check, and the wait states that each needs.

From AMD's CDNA3 and CDNA4 ISA guides ("Manually Inserted Wait States" and "Dependency Resolution")
and LLVM's GCNHazardRecognizer. Where they differ the stricter is taken, unless aiter's objects,
which run on hardware, rely on the other.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from f4gemm.emulator.analysis.operations import Operation, Registers, Unit
from f4gemm.emulator.architectures import Architecture
from f4gemm.emulator.waves import EXEC, M0, VCC, VGPR0

Selector = Callable[[Operation], Registers]

_NONE: Registers = frozenset()
_SCALAR = frozenset(range(VGPR0))
_EXEC, _VCC, _M0 = frozenset({EXEC, EXEC + 1}), frozenset({VCC, VCC + 1}), frozenset({M0})
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
_NARROW_CONVERSION = re.compile(r"v_cvt_(scalef32_)?(pk|sr|sr_pk)_(fp4|fp8|bf8)_")
_MFMA = re.compile(
    r"v_mfma_(?:scale_)?[fi]32_(16|32)x\1x\d+_(f8f6f4|b?f16|i8|[bf][fp]8_[bf][fp]8)$"
)
_WITHOUT_RULES = re.compile(
    r"\.long|v_dot|s_([gs]etreg|setvskip|sendmsg|movrel|rfe|setpc|swappc|call|cbranch_.*(fork|join))"
)
_ADDRESSES_BY_M0 = r"\w+(_addtid|_store_lds|_load_lds)"  # but not `buffer_load ... lds`
_VECTOR_ALUS = (Unit.VALU, Unit.MFMA)
_SRC_C = 3


class Rule(NamedTuple):
    """`second` must not follow `first` too closely if the two select a register in common."""

    name: str
    first: Selector
    second: Selector
    wait_states: int
    after_passes: bool = False  # the first is an MFMA, whose passes are added
    unless: Callable[[Operation, Operation], bool] = lambda first, second: False

    def required(self, first: Operation) -> int:
        return self.wait_states + (_passes(first) if self.after_passes else 0)


def rules(architecture: Architecture) -> list[Rule]:
    result = architecture.extra_mfma_wait_states
    valu_sgpr, valu_vgpr = _only(_valu_writes, _SCALAR), _vector(_valu_writes)
    return [
        Rule("MFMA result", _mfma_writes, _uses_outside_src_c, 3 + result, after_passes=True),
        Rule(
            "MFMA result as an accumulator",
            _mfma_writes,
            _src_c,
            1 + result,
            after_passes=True,
            unless=_forwards_accumulator,
        ),
        Rule("MFMA accumulator overwritten", _src_c, _non_mfma_writes, -1, after_passes=True),
        Rule("VALU result read by MFMA", valu_vgpr, _reads(Unit.MFMA), 2),
        Rule("VALU result read by DPP or permlane", valu_vgpr, _permuted, 2),
        Rule("VALU result read by readlane", valu_vgpr, _lane_source, 1),
        Rule("transcendental result", _transcendental_writes, _non_transcendental_reads, 1),
        Rule("part of a register written", _partial_writes, _valu_uses, 1),
        Rule("data of a wide store overwritten", _wide_store_data, _writes(*_VECTOR_ALUS), 2),
        Rule("SGPR from VALU read by VALU", valu_sgpr, _reads(Unit.VALU), 2),
        Rule("SGPR from VALU read by VMEM", valu_sgpr, _reads(Unit.VMEM), 5),
        Rule("SGPR from VALU selects a lane", valu_sgpr, _lane_select, 4),
        Rule("VCC from VALU read by v_div_fmas", valu_sgpr, _implied(r"v_div_fmas", _VCC), 4),
        Rule("VCCZ after VALU", valu_sgpr, _implied(r"v_.*src_vccz", _VCC), 5),
        Rule(
            "EXEC from VALU before DPP or EXECZ", valu_sgpr, _implied(r"v_.*(_dpp|execz)", _EXEC), 5
        ),
        Rule(
            "EXEC from VALU before MFMA or lanes",
            valu_sgpr,
            _implied(r"v_(mfma|\w+lane)", _EXEC),
            4,
        ),
        Rule("M0 as an LDS address", _writes(Unit.SALU), _implied(_ADDRESSES_BY_M0, _M0), 1),
    ]


def has_rules(operation: Operation) -> bool:
    """False for the instructions whose own hazards are not listed here."""
    if operation.unit is Unit.MFMA:
        return bool(_MFMA.match(operation.opcode))
    return not _WITHOUT_RULES.match(operation.opcode)


def _passes(mfma: Operation) -> int:
    """Of four clocks each. In f8f6f4, formats 0 and 1 have 8 bits and run at half the rate."""
    has_fp8 = "f8f6f4" in mfma.opcode and min(mfma.number("cbsz"), mfma.number("blgp")) < 2
    return (8 if "32x32" in mfma.opcode else 4) * (2 if has_fp8 else 1)


def _forwards_accumulator(first: Operation, second: Operation) -> bool:
    same_kind = (first.opcode, _passes(first)) == (second.opcode, _passes(second))
    return same_kind and first.writes == _src_c(second)


def _reads(*units: Unit) -> Selector:
    return lambda op: op.reads if op.unit in units else _NONE


def _writes(*units: Unit) -> Selector:
    return lambda op: op.writes if op.unit in units else _NONE


def _only(select: Selector, registers: Registers) -> Selector:
    return lambda op: select(op) & registers


def _vector(select: Selector) -> Selector:
    return lambda op: select(op) - _SCALAR


def _implied(pattern: str, registers: Registers) -> Selector:
    return lambda op: registers if re.match(pattern, op.text) else _NONE


_valu_writes, _mfma_writes = _writes(Unit.VALU), _writes(Unit.MFMA)
_non_mfma_writes = _writes(Unit.VALU, Unit.VMEM, Unit.LDS)


def _valu_uses(op: Operation) -> Registers:
    return op.reads | op.writes if op.unit in _VECTOR_ALUS else _NONE


def _src_c(op: Operation) -> Registers:
    return op.operand(_SRC_C) if op.unit is Unit.MFMA else _NONE


def _uses_outside_src_c(op: Operation) -> Registers:
    if op.unit is Unit.MFMA:
        return _NONE.union(*map(op.operand, (1, 2, 4, 5)))  # A, B and their scales
    return op.reads | op.writes


def _permuted(op: Operation) -> Registers:
    return op.reads if op.statement.encoding == "dpp" or "permlane" in op.opcode else _NONE


def _lane_source(op: Operation) -> Registers:
    return op.operand(1) if op.opcode in ("v_readlane_b32", "v_readfirstlane_b32") else _NONE


def _lane_select(op: Operation) -> Registers:
    return op.operand(2) if op.opcode in ("v_readlane_b32", "v_writelane_b32") else _NONE


def _transcendental_writes(op: Operation) -> Registers:
    return op.writes if _TRANSCENDENTAL.match(op.opcode) else _NONE


def _non_transcendental_reads(op: Operation) -> Registers:
    return op.reads if op.unit is Unit.VALU and not _TRANSCENDENTAL.match(op.opcode) else _NONE


def _partial_writes(op: Operation) -> Registers:
    """LLVM exempts a conversion into the lowest part. The CDNA4 guide (section 7.3) does not."""
    if op.unit is not Unit.VALU:
        return _NONE
    sources = len(op.statement.operands) - 1
    partial = (
        op.statement.modifiers.get("dst_sel", "DWORD") != "DWORD"
        or any(op.op_sel[sources:])
        or op.opcode.startswith("v_fma_mixhi")
        or _NARROW_CONVERSION.match(op.opcode)
    )
    return op.writes if partial else _NONE


def _wide_store_data(op: Operation) -> Registers:
    if op.unit is not Unit.VMEM or not re.search(r"_store_|cmpswap", op.opcode):
        return _NONE
    if "buffer" in op.opcode and op.operand(3):  # an offset in an SGPR leaves time enough
        return _NONE
    data = op.operand(0 if "buffer" in op.opcode else 1)
    return data if len(data) > 2 else _NONE
