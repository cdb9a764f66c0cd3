"""The built quantizer, on the emulator, equals the torch one byte for byte."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from f4gemm.gpus.cdna import support
from f4gemm.plan.launches import Pointer, Rows
from f4gemm.plan.problems import Operand
from f4gemm.quant import format, layouts
from support import blocks

from .plans import DTYPE_NAMES, DTYPES, emulate, far_apart, gaps_untouched, poisoned, spaced

RULES = (*blocks.ROUNDINGS, "mxfp8")


def check(driver, x, rule="even", shuffle=False, scale_rows=None, gap=0):
    m, k = x.shape
    bits, rounding = (8, "even") if rule == "mxfp8" else (4, rule)
    packed, scales = format.quantize_mxfp8(x) if bits == 8 else format.quantize(x, rounding)
    if shuffle:
        scales = layouts.shuffle_scales(scales)[:scale_rows]
    out, out_scale = poisoned(*packed.shape, gap=gap), poisoned(*scales.shape)
    launch = support.quantize(
        Operand(DTYPE_NAMES[x.dtype], m, k, x.stride(0) * x.element_size()),
        Rows(Pointer("out"), out.stride(0)),
        Rows(Pointer("out_scale"), out_scale.stride(0)),
        rounding,
        len(scales) if shuffle else 0,
        bits,
    )
    (stats,) = emulate(driver, launch, a=x, out=out, out_scale=out_scale)
    assert torch.equal(out_scale, scales)
    assert torch.equal(out, packed)
    assert gaps_untouched(out)
    assert stats.bytes_written == {"a": 0, "out": out.numel(), "out_scale": scales.numel()}
    assert stats.misaligned_accesses == 0


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "values", [blocks.every_value, blocks.every_maximum, blocks.every_value_at_every_code]
)
def test_all_65536_values(emulated, values, name, rule):
    check(emulated, values(DTYPES[name]), rule)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", DTYPES)
def test_zero_subnormal_tie_nan_and_infinity_blocks(emulated, name, rule):
    check(emulated, blocks.corners(DTYPES[name]), rule, shuffle=True)


@settings(max_examples=60)
@given(
    m=st.integers(1, 100),
    k=st.integers(1, 30).map(lambda count: 32 * count),
    name=st.sampled_from(list(DTYPES)),
    rule=st.sampled_from(RULES),
    shuffle=st.booleans(),
    tight=st.booleans(),
    gap=st.sampled_from([0, 16, 80]),
)
def test_any_shape_stride_and_padding(emulated, m, k, name, rule, shuffle, tight, gap):
    x = spaced(blocks.wide_range(m, k, DTYPES[name]), gap // DTYPES[name].itemsize)
    check(emulated, x, rule, shuffle, m + -m % 32 if tight else None, gap)


@pytest.mark.parametrize(("m", "stride"), [(70, 1 << 26), (2, (1 << 32) + 16)])
def test_rows_that_lie_past_4_gib(emulated, m, stride):
    check(emulated, far_apart(blocks.wide_range(m, 64, torch.bfloat16), stride), shuffle=True)
