"""Zero, copy, pad and epilogue on the emulator, over tight buffers with poisoned padding."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from f4gemm._errors import LaunchError
from f4gemm.gpus.cdna import support
from f4gemm.gpus.cdna.source.geometry import GRID_Y
from f4gemm.plan.launches import Pointer, Rows
from f4gemm.quant import layouts
from support.problems import gemm_problem

from .plans import DTYPES, emulate, gaps_untouched, poisoned, spaced

quick = settings(max_examples=30)


def random_bytes(*shape):
    return torch.randint(1, 255, shape, generator=torch.Generator().manual_seed(0)).to(torch.uint8)


def rows_of(buffer, tensor):
    return Rows(Pointer(buffer), tensor.stride(0) * tensor.element_size())


@quick
@given(st.integers(1, 40), st.integers(1, 80), st.integers(0, 3), st.sampled_from([1, 2, 16]))
def test_zero(emulated, rows, width, gap, unit):
    out = poisoned(rows, width * unit, gap=gap * unit)
    emulate(emulated, support.zero(rows_of("out", out), rows=rows, row_bytes=width * unit), out=out)
    assert not out.any()
    assert gaps_untouched(out)


@quick
@given(*[st.integers(1, 40)] * 2, *[st.integers(0, 20)] * 3)
def test_copy(emulated, rows, width, more_rows, more_width, gap):
    src = spaced(random_bytes(rows, 16 * width), 16 * gap)
    expected = torch.nn.functional.pad(src, (0, 16 * more_width, 0, more_rows))
    out = poisoned(*expected.shape, gap=16 * gap)
    launch = support.copy(
        rows_of("b", src),
        rows_of("out", out),
        rows=rows,
        row_bytes=16 * width,
        padded_rows=out.shape[0],
        padded_row_bytes=out.shape[1],
    )
    emulate(emulated, launch, b=src, out=out)
    assert torch.equal(out, expected)
    assert gaps_untouched(out)


@quick
@given(st.integers(1, 100), st.integers(1, 70), st.booleans(), st.sampled_from([32, 256]))
def test_pad_scales(emulated, rows, blocks, shuffled, multiple):
    scales = random_bytes(rows, blocks)
    clean = layouts.shuffle_scales(scales)
    src = (
        clean.masked_fill(clean == 0, 0xFF)[: rows + -rows % 32] if shuffled else spaced(scales, 3)
    )
    expected = clean[: rows + -rows % multiple]
    out = poisoned(*expected.shape)
    launch = support.pad_scales(
        rows_of("b_scale", src),
        rows_of("out", out),
        rows=rows,
        blocks=blocks,
        padded_rows=len(out),
        shuffled=shuffled,
    )
    emulate(emulated, launch, b_scale=src, out=out)
    assert torch.equal(out, expected)


@settings(max_examples=60)
@given(
    m=st.integers(1, 5),
    n=st.sampled_from([1, 63, 257, 2100]),
    source=st.sampled_from([("bf16", 1), *(("fp32", splits) for splits in (1, 7, 8, 9, 17))]),
    out_dtype=st.sampled_from(list(DTYPES)),
    bias_dtype=st.sampled_from([None, *DTYPES]),
    one_row=st.booleans(),
)
def test_epilogue(emulated, m, n, source, out_dtype, bias_dtype, one_row):
    src_dtype, splits = source
    torch.manual_seed(0)
    src = spaced(torch.randn(splits * m, n).to(DTYPES[src_dtype]), 5)
    bias = spaced(torch.randn(1 if one_row else m, n).to(DTYPES[bias_dtype or "bf16"]), 3)
    out = poisoned(m, n, DTYPES[out_dtype], gap=1)
    problem = gemm_problem(
        m,
        n,
        32,
        out_stride=rows_of("out", out).stride,
        out_dtype=out_dtype,
        beta=-2.0,
        bias_dtype=bias_dtype,
        bias_stride=0 if one_row else rows_of("bias", bias).stride,
    )
    rows = rows_of("a", src)
    launch = support.epilogue(
        problem, rows, src_dtype, alpha=0.5, splits=splits, split_stride=m * rows.stride
    )
    emulate(emulated, launch, a=src, bias=bias, out=out)
    in_order = sum(src.float().split(m))
    expected = 0.5 * in_order - (2 * bias.float() if bias_dtype else 0)
    assert torch.equal(out, expected.to(out.dtype))
    assert gaps_untouched(out)


def test_a_tall_grid_continues_into_z(emulated):
    rows = 4 * GRID_Y + 5
    out = poisoned(rows, 1)
    launch = support.zero(rows_of("out", out), rows=rows, row_bytes=1)
    assert launch.grid(1) == (1, GRID_Y, 2)
    emulate(
        emulated, dataclasses.replace(launch, grid=lambda _: (1, 3, 2)), out=out
    )  # each z's top
    assert (out == 0).nonzero()[:, 0].tolist() == [*range(12), *range(4 * GRID_Y, rows)]


def test_a_broken_promise_of_alignment_never_launches():
    with pytest.raises(LaunchError, match="copy needs src to be a multiple of 16"):
        support.copy(Rows(Pointer("b", 8), 32), Rows(Pointer("out"), 32), rows=1, row_bytes=32)
