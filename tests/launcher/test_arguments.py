"""Bad input gets an error that names it, and never reaches a launch."""

import math

import numpy as np
import pytest
import torch

import f4gemm
from f4gemm.launcher.validate import check_memory
from f4gemm.plan.problems import MAX_K, MAX_M, MAX_N
from support.operands import Case, Guards, adjoining

bf16 = torch.bfloat16


def blank(*shape, dtype=torch.uint8):
    """Of any size, at no cost."""
    return torch.zeros((), dtype=dtype).expand(shape)


QUANT_GEMM = [
    ({"a": np.zeros((4, 256))}, "a is a ndarray"),
    ({"a": blank(4, 256, dtype=torch.float64)}, "a has dtype torch.float64"),
    ({"a": blank(4, 128)}, "a has dtype torch.uint8"),
    ({"a": blank(dtype=bf16)}, "a has no dimensions"),
    ({"a": torch.zeros(4, 256).to_sparse()}, "a has layout torch.sparse_coo"),
    ({"a": blank(4, 250, dtype=bf16)}, "K = 250 must be a positive multiple of 32"),
    ({"a": blank(4, 0, dtype=bf16)}, "K = 0 must be"),
    ({"a": blank(4, 512, dtype=bf16)}, r"b has shape \[64, 128\]; a has K = 512.*\[N, 256\]"),
    ({"a": blank(MAX_M + 1, 256, dtype=bf16)}, "the limits are M = 16,777,216"),
    ({"a": blank(1, MAX_K + 32, dtype=bf16)}, "K = 1,048,576"),
    ({"b": None}, "b is a NoneType"),
    ({"b": blank(64, 128, dtype=bf16)}, "b has dtype torch.bfloat16"),
    ({"b": blank(2, 64, 128)}, r"b has shape \[2, 64, 128\]"),
    ({"b": blank(60, 128)}, "multiple of 16 rows: use shuffle_weight"),
    ({"b": blank(MAX_N + 16, 128)}, "the limit is N = 4,194,304"),
    ({"b": blank(64, 128).to("meta")}, "b is on meta but the activations are on cpu"),
    ({"b_scale": blank(32, 8)}, r"b_scale has shape \[32, 8\].*\[64 or more, 8\]"),
    ({"b_scale": blank(64, 16)}, r"b_scale has shape \[64, 16\]"),
    ({"b_scale": blank(64, 8, dtype=torch.float32)}, "b_scale has dtype torch.float32"),
    ({"b_scale": blank(64, 8).to("meta")}, "b_scale is on meta"),
    ({"bias": 1.0}, "bias is a float"),
    ({"bias": blank(32, dtype=bf16)}, r"bias has shape \[32\]; it must be \[64\] or \[4, 64\]"),
    ({"bias": blank(64, dtype=bf16).to("meta")}, "bias is on meta"),
    ({"out": torch.empty(3, 64)}, r"out has shape \[3, 64\]; it must be \[4, 64\]"),
    ({"out": torch.empty(4, 48)}, r"out has shape \[4, 48\]"),
    ({"out": torch.empty(4, 64, dtype=torch.int16)}, "out has dtype torch.int16"),
    ({"out": torch.empty(4, 64, device="meta")}, "out is on meta"),
    ({"out": torch.empty(64).expand(4, 64)}, "its elements share memory"),
    ({"out": torch.empty(256).as_strided((4, 64), (32, 1))}, "its elements share memory"),
    ({"rounding": "nearest"}, "rounding is 'nearest'"),
    ({"rounding": ["even"]}, r"rounding is \['even'\]"),
    ({"kernel": 3}, "kernel is 3"),
    ({"kernel": "fastest"}, "'fastest' is not known"),
]

GEMM_ASM = [
    ({"A": blank(4, 256, dtype=bf16)}, "A has dtype torch.bfloat16"),
    ({"A": blank(4, 256, dtype=bf16), "A_scale": None}, "A_scale is None"),
    ({"A_scale": blank(4, 8)}, r"A_scale has shape \[4, 8\].*quantize\(shuffle=True\)"),
    ({"B_scale": blank(63, 8)}, r"B_scale has shape \[63, 8\]"),
    ({"A_scale": blank(2, 16, 8)}, r"A_scale has shape \[2, 16, 8\]"),
    ({"out": None}, "out is None"),
    ({"bpreshuffle": None}, "bpreshuffle is None; pass True or False"),
    ({"bpreshuffle": "False"}, "bpreshuffle is 'False'"),
    ({"alpha": 10**400}, "alpha is 1000"),
    ({"bias": blank(64, dtype=bf16), "beta": torch.ones(64)}, "beta is tensor"),
    ({"alpha": math.nan}, "alpha is nan"),
    ({"alpha": torch.tensor(2.0)}, "alpha is tensor"),
    ({"beta": 1e39}, r"beta is 1e\+39"),
    ({"log2_k_split": -1}, "log2_k_split is -1; pass None or 0 to 12"),
    ({"log2_k_split": 1.5}, "log2_k_split is 1.5"),
]


@pytest.fixture(scope="module")
def case():
    return Case(4, 64, 256)


@pytest.fixture(params=["reference", "emulator"])
def launches(request):
    """What has been launched."""
    return request.getfixturevalue("emulated").executed if request.param == "emulator" else []


def refused(message):
    return pytest.raises(f4gemm.ArgumentError, match=message)


@pytest.mark.parametrize(("change", "message"), QUANT_GEMM, ids=[text for _, text in QUANT_GEMM])
def test_quant_gemm(launches, case, change, message):
    with refused(message):
        f4gemm.quant_gemm(**{"a": case.a, "b": case.b, "b_scale": case.b_scale, **change})
    assert not launches


@pytest.mark.parametrize(("change", "message"), GEMM_ASM, ids=[text for _, text in GEMM_ASM])
def test_gemm_a4w4_asm(launches, case, change, message):
    good = dict(zip(("A", "B", "A_scale", "B_scale"), case.quantized, strict=True))
    with refused(message):
        f4gemm.gemm_a4w4_asm(**{**good, "out": case.out(), **change})
    assert not launches


def test_gemm_a4w4_and_quantize(launches, case):
    with refused(r"dtype is torch\.int8"):
        f4gemm.gemm_a4w4(*case.quantized, dtype=torch.int8)
    with refused("bpreshuffle is None"):
        f4gemm.gemm_a4w4(*case.quantized, bpreshuffle=None)
    with refused("alpha is tensor"):
        f4gemm.gemm_a4w4(*case.quantized, alpha=torch.ones(64))
    with refused("shuffle is 'no'"):
        f4gemm.quantize(case.a, shuffle="no")
    with refused("x is a list"):
        f4gemm.quantize([1.0] * 32)
    with refused("K = 33 must be"):
        f4gemm.quantize(torch.zeros(33))
    assert not launches


@pytest.mark.parametrize("name", ["A", "A_scale", "B", "B_scale", "bias"])
@pytest.mark.parametrize("end", ["first", "last"])
def test_out_overlapping_an_input_on_a_cache_hit(launches, case, name, end):
    inputs = dict(zip(("A", "B", "A_scale", "B_scale"), case.quantized, strict=True))
    inputs["bias"] = case.bias
    inputs[name], touching, overlapping = adjoining(inputs[name], case.out(), end)
    case.check(f4gemm.gemm_a4w4_asm(**inputs, out=touching, beta=1.0), beta=1, bias=case.bias)
    launched = len(launches)
    with refused(f"out overlaps {name} in memory"):
        f4gemm.gemm_a4w4_asm(**inputs, out=overlapping, beta=1.0)
    assert len(launches) == launched


@pytest.mark.parametrize("name", ["A", "A_scale", "B", "B_scale", "bias", "out"])
def test_a_misaligned_pointer_on_a_cache_hit_never_reaches_a_kernel(emulated, case, name):
    tensors = dict(zip(("A", "B", "A_scale", "B_scale"), case.quantized, strict=True))
    tensors |= {"bias": case.bias, "out": case.out()}
    f4gemm.gemm_a4w4_asm(**tensors, beta=1.0)
    guards = Guards()
    tensors["out"] = case.out()
    tensors[name] = guards.place(tensors[name], offset=1, output=name == "out")
    case.check(f4gemm.gemm_a4w4_asm(**tensors, beta=1.0), beta=1, bias=case.bias)
    guards.check()
    assert not any(stats.misaligned_accesses for _, stats in emulated.executed)


@pytest.mark.parametrize("name", ["A", "A_scale", "B", "B_scale", "bias", "out"])
def test_a_tensor_whose_memory_was_released_on_a_cache_hit(emulated, case, name):
    """FSDP and offloading leave such tensors behind."""
    tensors = dict(zip(("A", "B", "A_scale", "B_scale"), case.quantized, strict=True))
    tensors |= {"bias": case.bias, "out": case.out()}
    f4gemm.gemm_a4w4_asm(**tensors, beta=1.0)
    emulated.executed.clear()
    tensors[name] = tensors[name].clone()
    tensors[name].untyped_storage().resize_(0)
    with refused(f"{name} is a Tensor on cpu with no memory"):
        f4gemm.gemm_a4w4_asm(**tensors, beta=1.0)
    assert not emulated.executed


def test_rows_that_are_gigabytes_apart_are_gathered(emulated, case, tmp_path):
    """As the last token of each of several long sequences is."""
    path, stride = tmp_path / "sparse", 1 << 30
    memory = torch.from_file(str(path), shared=True, size=3 * stride + 256, dtype=bf16)
    a = memory.as_strided((4, 256), (stride, 1)).copy_(case.a)
    case.check(f4gemm.quant_gemm(a, case.b, case.b_scale))
    path.unlink()


def test_a_one_row_bias_that_beta_discards_warns_once(case):
    with pytest.warns(f4gemm.F4gemmWarning, match="beta is 0") as caught:
        for _ in range(2):
            case.check(f4gemm.gemm_a4w4(*case.quantized, case.bias))
    assert len(caught) == 1


def test_the_scales_of_a_larger_weight_warn(case):
    b_scale = torch.nn.functional.pad(case.b_scale, (0, 0, 0, 448))
    with pytest.warns(f4gemm.F4gemmWarning, match="b_scale has more rows"):
        case.check(f4gemm.quant_gemm(case.a, case.b, b_scale))


def test_a_kernel_named_on_the_reference_backend_warns(case):
    with pytest.warns(f4gemm.F4gemmWarning, match="runs no kernel"):
        case.check(f4gemm.quant_gemm(*case.floats, kernel="32x128"))


def test_the_written_tensor_may_be_named_first():
    out, other = torch.zeros(2, 8)
    check_memory({"out": out, "a": other})
    with refused("out overlaps b in memory"):
        check_memory({"out": out, "a": other, "b": out[4:]})
