"""Our GEMM kernels' machine code against float64, over tight buffers with poisoned padding."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from f4gemm.gpus import GFX950
from f4gemm.gpus.cdna import own_plan
from f4gemm.gpus.cdna.source.geometry import GEMM_KERNELS, GEMM_SPECS
from f4gemm.plan.config import Config
from f4gemm.quant import format, layouts, reference
from f4gemm.quant.constants import PRECISIONS
from support import blocks

from .plans import (
    DTYPE_NAMES,
    DTYPES,
    Gemm,
    build,
    emulate,
    far_apart,
    own_ranking,
    poisoned,
    precision_of,
)

DEVICE = GFX950.device


def a_formats(kernel, precision):
    """Those that it reads in place, and those that a launch before it converts."""
    read = [spec.a_format for spec in GEMM_KERNELS[kernel]]
    if precision == "w4a16":
        return [*read, "fp32"]
    if GEMM_SPECS[kernel].bits < 16 and "bf16" in read:
        return read
    return ["fp4", "fp4", *DTYPES] if precision == "w4a4" else list(DTYPES)


def run(driver, gemm, kernel, splits=1):
    return emulate(driver, build(gemm.problem, Config(kernel, splits)), **gemm.buffers)


@pytest.mark.parametrize("kernel", GEMM_KERNELS)
@settings(max_examples=15)
@given(data=st.data())
def test_any_shape_stride_split_and_epilogue(emulated, kernel, data):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    spec = GEMM_SPECS[kernel]
    precision = choose(*spec.precisions)
    m = data.draw(st.integers(1, max(70, spec.rows + 20)))
    gemm = Gemm(
        m,
        data.draw(st.integers(1, max(140, spec.columns + 20))),
        512 * data.draw(st.integers(0, 2 if spec.tiled else 6))
        + 32 * data.draw(st.integers(1, 16)),
        choose(*a_formats(kernel, precision)),
        precision=precision,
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


@pytest.mark.parametrize("name", [name for name, spec in GEMM_SPECS.items() if spec.tiled])
@pytest.mark.parametrize(("dtype", "k"), [("bf16", 32), ("fp16", 256), ("fp32", 608)])
def test_a_tiled_kernel_finishes_aligned_rows_itself(emulated, name, dtype, k):
    spec = GEMM_SPECS[name]
    options = {"out_dtype": dtype, "bias_dtype": dtype, "alpha": -0.3, "beta": 2.5, "out_gap": 4}
    a_format = "bf16" if spec.a_scaled else spec.a_format
    shape = spec.rows + 1, spec.columns + 4, k
    gemm = Gemm(*shape, a_format, precision=precision_of(spec.kernel), **options)
    stats = run(emulated, gemm, spec.kernel)
    gemm.check()
    assert len(stats) == 1 + spec.a_scaled
    assert stats[-1].bytes_written["out"] == gemm.out.nbytes


@pytest.mark.parametrize(("down", "across"), [(1, 9), (4, 4), (5, 3), (7, 1), (10, 5)])
def test_bands_cover_each_tile_once(emulated, down, across):
    gemm = Gemm(64 * down - 1, 128 * across - 8, 32, "fp4")
    (stats,) = run(emulated, gemm, "tiled_64x128")
    gemm.check()
    assert stats.bytes_written["out"] == gemm.out.nbytes


@pytest.mark.parametrize(
    ("kernel", "m"), [("fused_32x64_a8", 45), ("tiled_64x128_a8", 150), ("tiled_64x128_a16", 150)]
)
@pytest.mark.parametrize("splits", [1, 2])
def test_a_plan_holds_for_every_m_of_its_range(emulated, monkeypatch, kernel, m, splits):
    """Across the edges of tiles, of shuffled scales and of chunks of rows."""
    monkeypatch.setattr(own_plan, "_MAX_PARTIAL_BYTES", 64)
    a_dtype = "bf16" if kernel.startswith("fused") else "fp32"
    gemm = Gemm(m, 40, 544, a_dtype, precision=precision_of(kernel))
    plan = GFX950.build(gemm.problem.for_batch(range(1, m + 1)), Config(kernel, splits), DEVICE)
    emulate(emulated, plan, **gemm.buffers)
    gemm.check()
    for rows in (1, 32, 33, m // 2 - 11, m - 1):
        a, out = gemm.buffers["a"][:rows], poisoned(rows, 40, torch.bfloat16)
        emulate(emulated, plan, rows, **{**gemm.buffers, "a": a, "out": out})
        assert torch.equal(out, gemm.out[:rows])


@pytest.mark.parametrize("kernel", ["fused_16x64", "packed_16x32", "tiled_64x128_a8"])
def test_every_count_of_splits(emulated, kernel):
    gemm = Gemm(3, 40, 7168 - 96, out_dtype="fp32", precision=precision_of(kernel))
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


@pytest.mark.parametrize(
    ("kernel", "precision", "rounding"),
    [("fused_16x32", "w4a4", rounding) for rounding in blocks.ROUNDINGS]
    + [(kernel, "w4a8", "even") for kernel in ("fused_16x32_a8", "packed_16x64_a8")]
    + [("fused_16x32_gfx942", "w4a4", "floor"), ("fused_16x32_gfx942", "w4a8", "even")],
)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("values", [blocks.corners, blocks.every_value])
def test_a_is_quantized_as_the_reference_does(emulated, values, dtype, kernel, precision, rounding):
    a = values(DTYPES[dtype]).reshape(-1, 32)
    expected = reference.activations(a, precision, rounding)
    if GEMM_SPECS[kernel].takes_rounded:  # what rounds up to 2 ** 128 is infinite, as in float32
        expected = expected @ torch.eye(32)
    assert_equal(product(emulated, kernel, a, precision=precision, rounding=rounding), expected)


@pytest.mark.parametrize("kernel", ["fused_16x32_a16", "tiled_64x128_a16", "fused_16x64_gfx942"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_w4a16_keeps_every_finite_16_bit_value_and_rounds_float32(emulated, kernel, dtype):
    a = blocks.wide_range(64, 32, torch.float32)
    if dtype != "fp32":
        a = blocks.every_value(DTYPES[dtype]).reshape(-1, 32).nan_to_num(0, 0, 0)
    assert_equal(product(emulated, kernel, a), (a.bfloat16() if dtype == "fp32" else a).float())


@pytest.mark.parametrize("kernel", ["fused_32x64_a16", "fused_16x64_gfx942"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_w4a16_takes_every_code_at_every_scale(emulated, dtype, kernel):
    """Most of these weights lie outside fp16's range."""
    b = torch.arange(256, dtype=torch.uint8).view(16, 16).repeat(253, 1)
    b_scale = torch.arange(253, dtype=torch.uint8).repeat_interleave(16)[:, None]
    out = product(emulated, kernel, torch.eye(32, dtype=DTYPES[dtype]), (b, b_scale))
    assert_equal(out.T, format.dequantize(b, b_scale))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_w4a16_keeps_the_sign_of_an_infinity(emulated, dtype):
    a = torch.zeros(2, 32, dtype=DTYPES[dtype])
    a[0, 4], a[1, 7] = torch.inf, -torch.inf
    weights = torch.tensor([[1.0], [-2.0], [0.0], [3.0]]).repeat(4, 32)
    out = product(emulated, "fused_16x32_a16", a, format.quantize(weights))
    assert_equal(out, a.float() @ weights.T)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def product(driver, kernel, a, weights=None, **options):
    """For one block of K. B is the identity unless given: the output is then A as multiplied."""
    b, b_scale = weights or format.quantize(torch.eye(32))
    options = {"out_dtype": "fp32", "precision": precision_of(kernel), **options}
    gemm = Gemm(len(a), len(b), 32, DTYPE_NAMES[a.dtype], **options)
    gemm.buffers |= {
        "a": a,
        "b": layouts.shuffle_weight(b),
        "b_scale": layouts.shuffle_scales(b_scale),
    }
    run(driver, gemm, kernel)
    return gemm.out


@pytest.mark.parametrize("kernel", GEMM_KERNELS)
@pytest.mark.parametrize(("value", "splits"), [(torch.inf, 1), (torch.nan, 2)])
def test_nan_and_infinity_stay_in_their_row_and_column(emulated, kernel, value, splits):
    gemm = Gemm(5, 40, 1056, scales_shuffled=False, precision=precision_of(kernel))
    gemm.buffers["a"][1, 1055] = value
    gemm.buffers["b_scale"][33, 0] = 255
    run(emulated, gemm, kernel, splits)
    expected = (torch.arange(5) == 1)[:, None] | (torch.arange(40) == 33)
    keeps_infinity = value == torch.inf and precision_of(kernel) == "w4a16"
    assert torch.equal(~gemm.out.isfinite() if keeps_infinity else gemm.out.isnan(), expected)


def spread_out(m, n, k, **options):
    """Scales 40 binades apart make float32 sums inexact, so that the order of addition shows."""
    gemm = Gemm(m, n, k, out_dtype="fp32", alpha=0.3, beta=0.7, bias_dtype="bf16", **options)
    generator = torch.Generator().manual_seed(2)
    gemm.buffers["b_scale"].random_(100, 140, generator=generator)
    return gemm


@pytest.mark.parametrize(
    ("arch", "precision"), [*itertools.product(["gfx950"], PRECISIONS), ("gfx942", "w4a8")]
)
def test_every_untiled_kernel_gives_the_same_bits_and_another_split_does_not(
    emulated, arch, precision
):
    gemm = spread_out(33, 70, 4096, precision=precision)
    untiled = [spec for spec, *_ in GEMM_KERNELS.values() if not spec.tiled]
    kernels = [s.kernel for s in untiled if s.chip.arch == arch and precision in s.precisions]
    results = {}
    for kernel, splits in itertools.product(kernels, (1, 3)):
        run(emulated, gemm, kernel, splits)
        assert torch.equal(gemm.out, results.setdefault(splits, gemm.out.clone()))
    assert not torch.equal(results[1], results[3])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_batch_invariant_rows_have_the_same_bits_at_any_m(emulated, precision):
    gemm = spread_out(300, 48, 7168, batch_invariant=True, precision=precision)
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
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_best_config_takes_rows_that_lie_gigabytes_apart(emulated, precision, buffer, stride):
    """As `hidden[:, -1]` of a long batch does. Sixteen rows of the first stride just fit 2 GiB."""
    gemm = Gemm(18, 32, 64, precision=precision)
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
