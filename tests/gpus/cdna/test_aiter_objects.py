"""aiter's objects forced by name, on the emulator: inside their limits, and past each of them."""

import struct

import pytest
import torch

import f4gemm
from f4gemm.gpus import GFX950
from f4gemm.gpus.cdna.kernel_args import KERNEL_ARGS
from f4gemm.hsaco import catalog
from f4gemm.launcher import calls
from f4gemm.launcher.options import Options
from f4gemm.plan.config import Config
from f4gemm.plan.problems import GemmProblem
from support.operands import Case, Guards

PLAIN = "noBpreShuffle_256x256"
ONE_OF_EACH_FAMILY = ["32x128", "192x256", "128x512", "256x256", PLAIN]

pytestmark = pytest.mark.skipif(not catalog.installed(), reason="amd-aiter is not installed")


def run(case, name, out=None, packed=None, **options):
    b = case.plain_b if name == PLAIN else case.b
    a = case.packed if packed is None else packed
    out = case.out() if out is None else out
    arguments = a, b, case.a_scale, case.b_scale, out, name
    return f4gemm.gemm_a4w4_asm(*arguments, bpreshuffle=name != PLAIN, **options)


@pytest.mark.parametrize("name", catalog.known())
def test_object_equals_float64_rounded_to_bf16(emulated, name):
    kernel = catalog.known()[name]
    m = 256 if name == PLAIN else kernel.tile_m + 3
    case = Case(m, kernel.tile_n, 512)
    assert torch.equal(run(case, name), case.exact.bfloat16())
    assert [launch.kernel.symbol for launch, _ in emulated.executed] == [kernel.symbol]


@pytest.mark.parametrize("name", catalog.known())
def test_kernel_args_match_the_objects_own_metadata(name):
    pytest.importorskip("elftools")
    from f4gemm.hsaco.reader import read_code_object

    (info,) = read_code_object(catalog.resolve(name).image()).kernels
    theirs = [
        (each.name.removesuffix("dim").replace("_", ""), each.offset, each.size)
        for each in info.arguments
        if each.name != "pad"
    ]
    ours = [
        (field.removeprefix("ptr_").replace("_", ""), offset, struct.calcsize(code))
        for field, offset, code in KERNEL_ARGS.fields
    ]
    assert KERNEL_ARGS.size == 384
    assert info.kernarg_bytes == (368 if name == PLAIN else 384)
    assert theirs == [field for field in ours if field[1] < info.kernarg_bytes]


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((5, 288, 512), id="N off the tile"),
        pytest.param((5, 48, 512), id="N off the scale tile"),
        pytest.param((65, 512, 320), id="K off the step"),
        pytest.param((1, 512, 256), id="one row and one step"),
        pytest.param((1, 512, 480), id="one row and less than two steps"),
        pytest.param((65, 32, 32), id="less than a step"),
    ],
)
def test_shapes_past_an_objects_limits_are_made_safe(emulated, name, shape):
    case, guards = Case(*shape), Guards()
    case.check(run(case, name, guards.place(case.out(), output=True)))
    guards.check()
    assert not any(stats.misaligned_accesses for _, stats in emulated.executed)


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_alpha_and_bias_are_applied(emulated, name):
    case = Case(5, 512, 512)
    exact_alpha = catalog.known()[name].family.applies_alpha
    case.check(run(case, name, alpha=0.3), alpha=0.3, roundings=1 if exact_alpha else 2)
    result = run(case, name, bias=case.bias, alpha=-2, beta=0.5)
    case.check(result, alpha=-2, beta=0.5, bias=case.bias, roundings=2)


@pytest.mark.parametrize("name", ["32x128", "256x256"])
def test_gaps_between_rows_are_left_alone(emulated, name):
    case, guards = Case(5, 256, 576), Guards()
    for gap in (8, 1):
        out = guards.place(case.out(), gap=gap, output=True)
        case.check(run(case, name, out, guards.place(case.packed, gap=16)))
    guards.check()


def test_a_wider_output_type_warns_of_its_precision(emulated):
    case = Case(5, 128, 256)
    with pytest.warns(f4gemm.F4gemmWarning, match="only bfloat16's precision"):
        result = run(case, "32x128", case.out(torch.float32))
    assert torch.equal(result, case.exact.bfloat16().float())


def test_unshuffled_scales_are_shuffled_on_the_way(emulated):
    case = Case(5, 128, 256)
    operands = case.packed, case.plain_a_scale, case.b, case.plain_b_scale
    case.check(calls.gemm(*operands, None, None, Options(kernel="32x128", scales_shuffled=False)))


@pytest.mark.parametrize("name", ["128x512", "256x256"])
@pytest.mark.parametrize(
    ("k", "log2", "slices"), [(1792, 3, 7), (1024, 1, 2), (512, 3, 2), (256, 2, 1), (32, 12, 1)]
)
def test_split_k_starts_from_zeros_and_has_no_surplus_slice(emulated, name, k, log2, slices):
    case = Case(1, 512, k)
    case.check(run(case, name, log2_k_split=log2), roundings=slices + 1)
    (gemm,) = [launch for launch, _ in emulated.executed if launch.layout is KERNEL_ARGS]
    assert gemm.grid(1)[2] == slices


@pytest.mark.parametrize(("zero_padded", "launches"), [(False, 3), (True, 2)])
def test_scales_known_to_be_padded_with_zeros_are_used_in_place(emulated, zero_padded, launches):
    case = Case(40, 128, 320, padding=0)
    options = Options(zero_padded=zero_padded)
    case.check(calls.gemm(case.a, None, case.b, case.b_scale, None, None, options))
    assert len(emulated.executed) == launches


@pytest.mark.parametrize(
    ("m", "dtype", "twice"),
    [
        (512, "bfloat16", False),
        (513, "bfloat16", True),
        (513, "float16", True),
        (513, "float32", False),
    ],
)
def test_only_prefill_into_16_bits_adds_its_bias_after_rounding(emulated, recwarn, m, dtype, twice):
    case = Case(m, 128, 256)
    result = f4gemm.quant_gemm(*case.floats, case.bias, out=case.out(getattr(torch, dtype)))
    case.check(result, beta=1, bias=case.bias, roundings=1 + twice)
    assert any(launch.layout is KERNEL_ARGS for launch, _ in emulated.executed) == twice
    assert len(recwarn) == (dtype == "float16")


def test_batch_invariance_holds_among_aiters_objects_with_an_alpha(emulated, monkeypatch):
    monkeypatch.setenv("F4GEMM_KERNELS", "aiter")
    monkeypatch.setenv("F4GEMM_BATCH_INVARIANT", "1")
    case = Case(513, 256, 512)
    whole = f4gemm.gemm_a4w4(*case.quantized, alpha=0.3)
    part = f4gemm.gemm_a4w4(case.packed[:40], *case.quantized[1:], alpha=0.3)
    assert torch.equal(part, whole[:40])


def test_the_quantizer_feeds_the_object(emulated):
    case = Case(16, 160, 768)
    case.check(f4gemm.quant_gemm(*case.floats, kernel="32x128"))
    symbols = [launch.kernel.symbol for launch, _ in emulated.executed]
    assert symbols == ["f4gemm_quantize_bf16", catalog.symbol_of("32x128")]


@pytest.mark.parametrize("spelling", ["symbol", "file_name", "path"])
def test_every_spelling_of_a_name(emulated, spelling):
    case, kernel = Case(2, 128, 256), catalog.installed()["64x128"]
    case.check(run(case, str(getattr(kernel, spelling))))
    assert emulated.executed[-1].launch.kernel.symbol == kernel.symbol


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("32x128", {"log2_k_split": 1}, "only 128x512 and 256x256 split K"),
        ("32x128", {"bpreshuffle": False}, "reads shuffled B"),
        (PLAIN, {}, "reads unshuffled B"),
        ("31x128", {}, "'31x128' is not known"),
    ],
)
def test_what_cannot_be_made_safe_is_refused(emulated, name, options, message):
    case = Case(2, 256, 1024)
    with pytest.raises(f4gemm.ArgumentError, match=message):
        f4gemm.gemm_a4w4_asm(*case.quantized, case.out(), name, **options)
    assert not emulated.executed


@pytest.mark.parametrize(
    ("name", "fits", "too_large", "what"),
    [
        ("256x256", (32512, 65536, 512), (32768, 65536, 512), "the output"),
        ("256x256", (261888, 256, 32768), (262144, 256, 32768), "of A"),
        ("256x256", (256, 261888, 32768), (256, 262144, 32768), "of B"),
        ("32x128", (32 * 65535, 128, 256), (32 * 65535 + 1, 128, 256), "at most"),
    ],
)
def test_32_bit_limits(name, fits, too_large, what):
    device, config = GFX950.device, Config(name)
    assert GFX950.unsupported(GemmProblem.dense("gemm", *fits), config, device) is None
    assert what in GFX950.unsupported(GemmProblem.dense("gemm", *too_large), config, device)
    assert name not in f4gemm.explain(*too_large, op="gemm")["ranking"]
