"""Our GEMM kernels' machine code against float64, over tight buffers with poisoned padding."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from f4gemm.gpus import GFX950
from f4gemm.gpus.cdna import own_plan
from f4gemm.gpus.cdna.source.geometry import GEMM_KERNELS
from f4gemm.plan.config import Config
from f4gemm.quant import format, layouts
from support import blocks

from .plans import DTYPES, Gemm, emulate, far_apart, own_ranking

DEVICE = GFX950.device
FUSED = [name for name, kernel in GEMM_KERNELS.items() if kernel.fused]


def run(driver, gemm, kernel, splits=1):
    config = Config(kernel, splits)
    assert GFX950.unsupported(gemm.problem, config, DEVICE) is None
    return emulate(driver, GFX950.build(gemm.problem, config, DEVICE), **gemm.buffers)


@pytest.mark.parametrize("kernel", GEMM_KERNELS)
@settings(max_examples=30)
@given(data=st.data())
def test_any_shape_stride_split_and_epilogue(emulated, kernel, data):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    m = data.draw(st.integers(1, 70))
    gemm = Gemm(
        m,
        data.draw(st.integers(1, 140)),
        512 * data.draw(st.integers(0, 6)) + 32 * data.draw(st.integers(1, 16)),
        choose("bf16", "fp16") if kernel in FUSED else choose("fp4", "fp4", *DTYPES),
        gap=choose(0, 1, 5),
        out_gap=choose(0, 1, 8),
        b_shuffled=choose(True, False),
        scales_shuffled=choose(True, False),
        rounding=choose(*blocks.ROUNDINGS),
        out_dtype=choose(*DTYPES),
        alpha=choose(1.0, -0.3),
        beta=choose(1.0, 2.5),
        bias_dtype=choose(None, *DTYPES),
        bias_rows=choose(1, m),
    )
    stats = run(emulated, gemm, kernel, choose(1, 1, 2, 3, 8))
    gemm.check()
    assert not any(each.misaligned_accesses for each in stats)


@pytest.mark.parametrize("kernel", ["fused_16x64", "packed_16x32"])
def test_every_count_of_splits(emulated, kernel):
    gemm = Gemm(3, 40, 7168 - 96, out_dtype="fp32")
    for splits in range(1, 17):
        gemm.out.fill_(torch.nan)
        run(emulated, gemm, kernel, splits)
        gemm.check()


@pytest.mark.parametrize("column_tiles", [7, 8, 9, 19, 22])
def test_the_xcd_remap_covers_each_tile_once_and_keeps_a_column_on_one_xcd(emulated, column_tiles):
    gemm = Gemm(48, 32 * column_tiles, 32, "fp4")
    (stats,) = run(emulated, gemm, "packed_16x32")
    gemm.check()
    assert stats.bytes_written["out"] == gemm.out.nbytes

    # Launched alone, the first workgroup of each grid row shows which tile it takes.
    (launch,) = GFX950.build(gemm.problem, Config("packed_16x32"), DEVICE).launches
    gemm.out.fill_(torch.nan)
    emulate(emulated, dataclasses.replace(launch, grid=lambda _: (1, 3, 1)), **gemm.buffers)
    taken = (~gemm.out[::16, ::32].isnan()).nonzero()[:, 1].tolist()
    xcds = [row * column_tiles % 8 for row in range(3)]
    assert taken == (xcds if column_tiles >= 8 else [0, 0, 0])


@pytest.mark.parametrize("rounding", blocks.ROUNDINGS)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("values", [blocks.corners, blocks.every_value])
def test_the_fused_quantizer_equals_the_torch_one(emulated, values, dtype, rounding):
    """B is the identity, so the output is A as the kernel quantized it."""
    a = values(DTYPES[dtype]).reshape(-1, 32)
    gemm = Gemm(len(a), 32, 32, dtype, out_dtype="fp32", rounding=rounding)
    b, b_scale = format.quantize(torch.eye(32))
    gemm.buffers |= {
        "a": a,
        "b": layouts.shuffle_weight(b),
        "b_scale": layouts.shuffle_scales(b_scale),
    }
    run(emulated, gemm, "fused_16x32")
    expected = format.dequantize(*format.quantize(a, rounding))
    torch.testing.assert_close(gemm.out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("kernel", "splits"), [("fused_16x32", 1), ("packed_32x64", 2)])
def test_nan_stays_in_its_row_and_column(emulated, kernel, splits):
    gemm = Gemm(5, 40, 1056, scales_shuffled=False)
    gemm.buffers["a"][1, 1055] = torch.inf
    gemm.buffers["b_scale"][33, 0] = 255
    run(emulated, gemm, kernel, splits)
    expected = (torch.arange(5) == 1)[:, None] | (torch.arange(40) == 33)
    assert torch.equal(gemm.out.isnan(), expected)


def spread_out(m, n, k, **options):
    """Scales 40 binades apart make float32 sums inexact, so that the order of addition shows."""
    gemm = Gemm(m, n, k, out_dtype="fp32", alpha=0.3, beta=0.7, bias_dtype="bf16", **options)
    generator = torch.Generator().manual_seed(2)
    gemm.buffers["b_scale"].random_(100, 140, generator=generator)
    return gemm


def test_every_tile_gives_the_same_bits_and_another_split_does_not(emulated):
    gemm = spread_out(33, 70, 4096)
    results = {}
    for kernel, splits in itertools.product(GEMM_KERNELS, (1, 3)):
        run(emulated, gemm, kernel, splits)
        assert torch.equal(gemm.out, results.setdefault(splits, gemm.out.clone()))
    assert not torch.equal(results[1], results[3])


def test_batch_invariant_rows_have_the_same_bits_at_any_m(emulated):
    gemm = spread_out(300, 48, 7168, batch_invariant=True)
    chosen, expected = set(), None
    for m in (300, 1, 17, 70):
        problem = gemm.problem.for_batch(range(m, m + 1))
        configs = own_ranking(problem)
        chosen |= {configs[0], configs[-1]}
        for config in (configs[0], configs[-1]):
            gemm.out.fill_(torch.nan)
            emulate(emulated, GFX950.build(problem, config, DEVICE), **gemm.buffers)
            expected = gemm.out.clone() if expected is None else expected
            assert torch.equal(gemm.out[:m], expected[:m])
    assert len(chosen) > 2
    assert min(config.splits for config in chosen) > 1


@pytest.mark.parametrize("a_dtype", ["fp4", "fp16"])
@pytest.mark.parametrize(("limit", "splits"), [("_MAX_PARTIAL_BYTES", 2), ("_MAX_ROWS", 1)])
def test_rows_take_turns_past_a_limit(emulated, monkeypatch, a_dtype, limit, splits):
    monkeypatch.setattr(own_plan, limit, 64)
    gemm = Gemm(150, 33, 544, a_dtype, beta=1.0, bias_dtype="fp32", bias_rows=150)
    stats = run(emulated, gemm, "packed_32x64" if a_dtype == "fp4" else "fused_32x64", splits)
    assert len(stats) == 3 * splits
    gemm.check()


@pytest.mark.parametrize("buffer", ["a", "out"])
@pytest.mark.parametrize("stride", [(1 << 27) + (1 << 23), 1 << 28])
def test_the_best_config_takes_rows_that_lie_gigabytes_apart(emulated, buffer, stride):
    """As `hidden[:, -1]` of a long batch does. Sixteen rows of the first stride just fit 2 GiB."""
    gemm = Gemm(18, 32, 64)
    gemm.buffers[buffer] = far_apart(gemm.buffers[buffer], stride)
    operand = getattr(gemm.problem, buffer)._replace(stride=stride)
    gemm.problem = dataclasses.replace(gemm.problem, **{buffer: operand})
    stats = run(emulated, gemm, *own_ranking(gemm.problem)[0])
    assert len(stats) == (2 if stride == 1 << 28 else 1)
    gemm.case.check(gemm.buffers["out"])


@pytest.mark.parametrize("shuffled", [True, False])
@pytest.mark.parametrize("a_dtype", ["bf16", "fp4"])
@pytest.mark.parametrize("shape", [(16, 2112, 7168), (4, 2880, 512), (1, 100, 2880)], ids=str)
def test_b_is_read_once_for_up_to_16_rows(emulated, shape, a_dtype, shuffled):
    _, n, k = shape
    gemm = Gemm(*shape, a_dtype, b_shuffled=shuffled, scales_shuffled=shuffled)
    stats = run(emulated, gemm, *own_ranking(gemm.problem)[0])
    gemm.check()
    assert sum(each.bytes_read.get("b", 0) for each in stats) == n * k // 2
    assert sum(each.bytes_read.get("b_scale", 0) for each in stats) == n * k // 32
