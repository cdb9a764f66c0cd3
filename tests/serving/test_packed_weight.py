"""`pack`, `PackedWeight` and `linear` against a float64 layer that shares no code with them."""

import copy
import io
import pickle

import pytest
import torch

import f4gemm
from f4gemm import ArgumentError, Linear, PackedWeight, linear, pack
from support.serving import assert_rounded, expected, fake_quant, randn

SHAPES = [(64, 256), (25, 50), (1, 1), (3, 32, 64), (2, 33, 290)]


@pytest.mark.parametrize("rounding", ["even", "floor"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_packed_weight_holds_the_rounded_values(shape, rounding):
    weight = randn(*shape).mT.contiguous().mT.requires_grad_()
    w = pack(weight, rounding=rounding)
    assert (w.shape, w.device) == (weight.shape, weight.device)
    assert torch.equal(w.dequantize(torch.float64), fake_quant(weight, rounding))
    assert w.dequantize().dtype == torch.float32


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_unpack_gives_the_checkpoints_layout_and_nothing_is_shared(shape):
    weight = randn(*shape)
    plain = f4gemm.quantize(torch.nn.functional.pad(weight, (0, -shape[-1] % 32)))
    sources = [tensor.clone() for tensor in plain]
    w = PackedWeight.from_quantized(*sources)
    for tensor in (*sources, *w.unpack()):
        assert tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        tensor.zero_()
    torch.testing.assert_close([w.unpack(), pack(weight).unpack()], [plain, plain], rtol=0, atol=0)


def test_size_device_and_repr():
    w = pack(randn(2, 96, 512))
    assert w.nbytes == 2 * 96 * 512 * 17 // 32
    assert repr(w.to("meta")) == "PackedWeight(shape=[2, 96, 512], device='meta')"
    assert w.device.type == "cpu"


def saved_and_loaded(w):
    torch.save({"w": w}, file := io.BytesIO())
    assert b"f4gemm.serving" not in file.getvalue()  # only the public name is promised
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["w"]


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w)), saved_and_loaded]
)
def test_copies_are_whole_and_separate(duplicate):
    weight, a = randn(25, 50, seed=1), randn(3, 50)
    layer = Linear.from_packed(pack(weight))
    twin = duplicate(layer.packed_weight)
    layer.shuffled_weight.zero_()
    assert_rounded(linear(a, twin), expected(a, weight))


def test_a_layer_shares_a_packed_weight():
    w, bias, a = pack(randn(25, 50, seed=1)), randn(25, seed=2), randn(3, 50)
    layer = Linear.from_packed(w, bias=bias)
    assert torch.equal(layer(a), linear(a, w, bias))
    layer.load_state_dict(Linear(50, 25).state_dict())
    assert not w.dequantize().any()


@pytest.mark.parametrize(
    ("n", "k", "dtype"), [(64, 256, torch.bfloat16), (25, 50, torch.float16), (1, 1, torch.float32)]
)
def test_linear(backend, precision, n, k, dtype):
    weight, bias = randn(n, k, seed=1), randn(n, seed=2, device=backend.device)
    a, w = randn(2, 3, k, dtype=dtype, device=backend.device), pack(weight).to(backend.device)
    result = linear(a, w, precision=precision)
    assert result.dtype == dtype
    assert_rounded(result, expected(a, weight, precision=precision))
    out = torch.full((2, 3, n + 5), torch.nan, device=backend.device)[..., :n]
    assert linear(a, w, bias, precision=precision, out=out) is out
    assert_rounded(out, expected(a, weight, bias, precision=precision))
    assert linear(a[:, :0], w, precision=precision).shape == (2, 0, n)


def test_rounding_and_kernel_reach_the_launch(hip):
    weight, a = randn(64, 512, seed=1), randn(4, 512)
    result = linear(a, pack(weight), rounding="floor", kernel="32x128")
    assert_rounded(result, fake_quant(a, "floor") @ fake_quant(weight).T)
    assert any("32x128" in launch.symbol for launch in hip.launches)


A, W, STACK = randn(2, 50), pack(randn(4, 50)), pack(randn(3, 4, 50))
PACKED, SCALES = W.unpack()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack(randn(64)), r"weight has shape \[64\]; pass \[N, K\] or \[E, N, K\]"),
        (lambda: pack(randn(0, 64)), r"weight has shape \[0, 64\]"),
        (lambda: pack(PACKED), "weight has dtype torch.uint8"),
        (lambda: pack(W), "weight is a PackedWeight"),
        (lambda: pack(A, rounding="nearest"), "rounding is 'nearest'"),
        (lambda: PackedWeight.from_quantized(PACKED[:, :20], SCALES), "packed has shape"),
        (lambda: PackedWeight.from_quantized(PACKED, SCALES[None]), r"scales has shape \[1, 4, 2"),
        (lambda: PackedWeight.from_quantized(PACKED, SCALES.to("meta")), "scales on meta"),
        (lambda: W.to(torch.float16), "device is torch.float16"),
        (lambda: W.dequantize(torch.int8), "dtype is torch.int8"),
        (lambda: linear(A, PACKED), "w is a Tensor; make a PackedWeight"),
        (lambda: linear(A, STACK), "w is a stack of 3"),
        (lambda: linear(randn(2, 64), W), r"a has shape \[2, 64\].*\[\.\.\., 50\]"),
        (lambda: linear(A.double(), W), "a has dtype torch.float64"),
        (lambda: linear(A.tolist(), W), "a is a list"),
        (lambda: linear(A.float().numpy(), W), "a is a ndarray"),
        (lambda: linear(A[0, 0], W), "a has no dimensions"),
        (lambda: linear(A, W.to("meta")), "weight is on meta"),
        (lambda: linear(A, W, randn(5)), r"bias has shape \[5\]"),
        (lambda: linear(A, W, out=randn(2, 16)), r"out has shape \[2, 16\]"),
        (lambda: linear(A, W, precision="fp8"), "'fp8'; pass one of 'w4a4', 'w4a8', 'w4a16'"),
        (lambda: linear(A, W, precision=["w4a8"]), r"precision is \['w4a8'\]"),
        (lambda: linear(A, W, precision="w4a8", rounding="up"), "rounding is 'up'.*'w4a8'"),
        (lambda: linear(A, W, kernel=[]), r"kernel is \[\]"),
        (lambda: Linear.from_packed(STACK), "weight is a stack of 3"),
        (lambda: Linear.from_packed(W, randn(4)), "use bias="),
        (lambda: Linear.from_packed(PACKED), "weight_scale is a NoneType"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
