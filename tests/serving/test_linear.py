"""`Linear` against a float64 layer that shares no code with it."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import f4gemm
from f4gemm import ArgumentError, Linear
from support.serving import assert_rounded, expected, fake_quant, float_linear, randn


def check(layer, linear, x, **options):
    options.setdefault("precision", getattr(layer, "precision", "w4a4"))
    result = layer(x)
    assert result.dtype == x.dtype
    assert result.is_contiguous()
    assert_rounded(result, expected(x, linear.weight, linear.bias, **options))


@pytest.mark.parametrize(("n", "k"), [(2560, 640), (48, 5120), (12, 96), (1, 32), (25, 50)])
def test_awkward_shapes(backend, precision, n, k):
    linear, x = float_linear(n, k, device=backend.device), randn(3, k, device=backend.device)
    check(Linear.from_float(linear, precision=precision), linear, x, precision=precision)


@pytest.mark.parametrize(("n", "k"), [(800, 2880), (24, 4224), (96, 640)])
def test_awkward_shapes_in_prefill(emulated, precision, n, k):
    linear = float_linear(n, k, bias=False)
    check(Linear.from_float(linear, precision=precision), linear, randn(40, k))


@pytest.mark.parametrize("m", [4, 100])
@pytest.mark.parametrize(("n", "k"), [(256, 576), (200, 512), (12, 96)])
def test_no_call_copies_or_cleans_the_weights(hip, m, n, k):
    layer = Linear.from_float(float_linear(n, k, bias=False))
    with hip.capture() as launches:
        layer(randn(m, k))
    for held in (layer.shuffled_weight, layer.shuffled_scale):
        address = held.data_ptr().to_bytes(8, "little")
        (reader,) = [launch for launch in launches if address in launch.arguments]
        assert any(kind in reader.symbol for kind in ("fused", "packed", "BpreShuffle"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_result_has_the_dtype_of_x(backend, precision, dtype):
    linear = float_linear(40, 64, dtype=dtype, device=backend.device)
    layer = Linear.from_float(linear, precision=precision)
    check(layer, linear, randn(5, 64, dtype=dtype, device=backend.device))


@pytest.mark.parametrize("rounding", ["up", "floor"])
def test_rounding_applies_to_weights_and_activations(emulated, rounding):
    linear = float_linear(32, 256)
    check(Linear.from_float(linear, rounding=rounding), linear, randn(4, 256), rounding=rounding)


def test_without_mxfp4_activations_rounding_applies_to_the_weights():
    linear, x = float_linear(32, 256), randn(4, 256)
    layer = Linear.from_float(linear, precision="w4a16", rounding="floor")
    check(layer, linear, x, rounding="floor")
    assert repr(layer).endswith("format=mxfp4, precision='w4a16')")


@pytest.mark.parametrize("m", [4, 70])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_nan_or_infinity_spoils_its_own_row_and_no_other(backend, precision, value, m):
    linear, x = float_linear(24, 320), randn(m, 320)
    layer = Linear.from_float(linear, precision=precision).to(backend.device)
    x[2, 300], others = value, torch.arange(m) != 2
    result = layer(x.to(backend.device))
    assert_rounded(
        result[others], expected(x[others], linear.weight, linear.bias, precision=precision)
    )
    # Unquantized, an infinity stays one except where it meets a weight of 0.
    stays = precision == "w4a16" and value == -torch.inf
    assert (~result[2].isfinite() if stays else result[2].isnan()).all()


@pytest.mark.parametrize("m", [4, 70])
@pytest.mark.parametrize("outliers", [1, 1000])
@pytest.mark.parametrize("precision", ["w4a8", "w4a16"])
def test_accuracy_against_the_unquantized_input(backend, precision, outliers, m):
    linear, x = float_linear(64, 1024, bias=False), randn(m, 1024)
    x[:, [5, 333, 334, 900]] *= outliers
    layer = Linear.from_float(linear, precision=precision).to(backend.device)
    result, exact = layer(x.to(backend.device)), x.double() @ fake_quant(linear.weight).T
    if precision == "w4a16":
        assert_rounded(result, exact)
    error = (result.cpu().double() - exact).norm() / exact.norm()
    assert error < (2**-8 if precision == "w4a16" else 0.04)


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 2)])
def test_leading_dimensions(emulated, leading):
    linear = float_linear(20, 64)
    check(Linear.from_float(linear), linear, randn(*leading, 64))


def test_strided_and_empty_input(backend, precision):
    linear, device = float_linear(20, 64), backend.device
    layer = Linear.from_float(linear, precision=precision).to(device)
    check(layer, linear, randn(64, 5, device=device).T)
    check(layer, linear, randn(2, 3, 128, device=device)[..., 64:])
    assert layer(randn(2, 0, 64, device=device)).shape == (2, 0, 20)


@pytest.mark.parametrize("typed", [False, True])
def test_from_packed_takes_its_own_copy(typed, precision):
    linear, x = float_linear(20, 96), randn(3, 96)
    packed, scales = f4gemm.quantize(linear.weight)
    bias = linear.bias.detach().clone()
    views = packed.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    layer = Linear.from_packed(*(views if typed else (packed, scales)), bias, precision=precision)
    for source in (packed, scales, bias):
        source.zero_()
    check(layer, linear, x, precision=precision)


def test_the_stored_format():
    """Files written by any release hold exactly this, so these bytes must never change."""
    stored = {
        "weight": torch.tensor([[0x21] + [0] * 15 + [0xF7] + [0] * 15, [0x04] * 32]).byte(),
        "weight_scale": torch.tensor([[127, 126], [130, 0]], dtype=torch.uint8),
        "bias": torch.tensor([100.0, -1.0]),
    }
    layer = Linear(64, 2)
    layer.load_state_dict(stored)
    x = torch.zeros(64)
    x[[0, 1, 32, 33]] = torch.tensor([1.0, 4.0, 2.0, 1.0])
    assert layer(x).tolist() == [0.5 * 1 + 1 * 4 + 3 * 2 - 3 * 1 + 100, 16 * 1 - 1]
    saved = layer.state_dict()
    assert list(saved) == list(stored)
    for name, tensor in saved.items():
        assert tensor.dtype == stored[name].dtype
        assert torch.equal(tensor, stored[name])
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@pytest.mark.parametrize(("n", "k"), [(64, 256), (25, 50)])
def test_loading_twice_is_harmless_and_in_place(n, k):
    linear = float_linear(n, k)
    state = Linear.from_float(linear).state_dict()
    values = f4gemm.dequantize(state["weight"], state["weight_scale"], torch.float64)
    assert torch.equal(values[:, :k], fake_quant(linear.weight))
    layer = Linear(k, n, dtype=torch.bfloat16)
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    layer.load_state_dict(state)
    layer.load_state_dict(layer.state_dict())
    assert [buffer.data_ptr() for buffer in layer.buffers()] == addresses
    check(layer, linear, randn(3, k))


def test_loading_compressed_tensors_names_into_a_meta_model():
    linear = float_linear(20, 64)
    state = nn.Sequential(Linear.from_float(linear)).state_dict()
    state["0.weight_packed"] = state.pop("0.weight")
    model = nn.Sequential(Linear(64, 20, device="meta"))
    with pytest.raises(RuntimeError, match="assign=True"), pytest.warns(UserWarning, match="meta"):
        model.load_state_dict(state)
    model.load_state_dict(state, assign=True)
    check(model, linear, randn(3, 64))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(20, 64)}, "weight has dtype torch.float32"),
        ({"weight_scale": None}, "weight_scale is missing"),
        ({"weight_scale": torch.zeros(256, 8).byte()}, r"weight_scale has shape \[256, 8\]"),
        (
            {"weight": torch.zeros(21, 32).byte(), "weight_scale": torch.zeros(21, 2).byte()},
            r"weight has shape \[21, 32\]; pass \[20, 32\]",
        ),
    ],
)
def test_a_bad_state_dict_leaves_the_weights_alone(change, message):
    linear = float_linear(20, 64, bias=False)
    layer = Linear.from_float(linear)
    state = Linear.from_float(float_linear(20, 64, bias=False, seed=9)).state_dict() | change
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({k: v for k, v in state.items() if v is not None}, strict=False)
    check(layer, linear, randn(3, 64))


def test_missing_and_unexpected_keys_are_reported():
    report = Linear(32, 4).load_state_dict({"input_scale": torch.ones(1)}, strict=False)
    assert sorted(report.missing_keys) == ["bias", "weight", "weight_scale"]
    assert report.unexpected_keys == ["input_scale"]


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), saved_and_loaded]
)
def test_copies_are_whole_and_separate(duplicate):
    linear, x = float_linear(20, 50), randn(3, 50)
    layer = Linear.from_float(linear, rounding="up", batch_invariant=True)
    layer(x)
    twin = duplicate(layer)
    layer.shuffled_weight.zero_()
    assert twin.batch_invariant
    check(twin, linear, x, rounding="up")


def test_to_casts_only_the_bias_and_moves_everything():
    linear = float_linear(20, 64)
    layer = Linear.from_float(linear).to(torch.float16)
    assert [b.dtype for b in layer.buffers()] == [torch.uint8, torch.uint8, torch.float16]
    check(layer, linear, randn(3, 64, dtype=torch.float16))
    assert all(buffer.is_meta for buffer in layer.to("meta").buffers())


@pytest.mark.hopper
def test_moving_to_the_gpu_and_back():
    linear = float_linear(48, 5120)
    layer = Linear.from_float(linear).to("cuda")
    check(layer, linear, randn(3, 5120, device="cuda"))
    check(layer.cpu(), linear, randn(3, 5120))


def test_settings_changed_later_take_effect():
    linear, x = float_linear(20, 64), randn(9, 64)
    layer = Linear.from_float(linear)
    layer(x)
    layer.rounding, layer.bias = "floor", nn.Parameter(torch.ones(20))
    assert_rounded(layer(x), fake_quant(x, "floor") @ fake_quant(linear.weight).T + 1)
    with pytest.raises(ArgumentError, match="rounding is 'floor'"):
        layer.precision = "w4a16"
    layer.rounding, layer.precision = "even", "w4a16"
    assert_rounded(copy.deepcopy(layer)(x), x.double() @ fake_quant(linear.weight).T + 1)


def test_a_layer_made_on_the_meta_device_loads_after_to_empty():
    linear, layer = float_linear(25, 50), Linear(50, 25, device="meta", precision="w4a8")
    for buffer in layer.to_empty(device="cpu").buffers():
        buffer.fill_(255)
    layer.load_state_dict(Linear.from_float(linear).state_dict())
    check(layer, linear, randn(3, 50), precision="w4a8")


def test_a_layer_holds_about_a_quarter_of_the_bytes():
    layer = Linear(4096, 800, bias=False)
    assert sum(b.untyped_storage().nbytes() for b in layer.buffers()) == 800 * 4096 * 17 // 32


def test_sizes_may_come_from_numpy_or_torch(hip):
    layer = Linear(*torch.tensor([64, 32]).numpy())
    assert layer(randn(2, 64)).shape == (2, 32) and type(layer.in_features) is int
    sizes = torch.tensor([1, 300])
    assert f4gemm.warmup(layer, sizes) == f4gemm.warmup(layer, sizes.numpy()) > 1


PACKED, SCALES = torch.zeros(4, 32).byte(), torch.zeros(4, 2).byte()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(50, 4)(randn(2, 64)), r"x has shape \[2, 64\].*\[\.\.\., 50\]"),
        (lambda: Linear(64, 4)(torch.zeros(2, 64).double()), "x has dtype torch.float64"),
        (lambda: Linear(64, 4)([0.0] * 64), "x is a list"),
        (lambda: Linear(64, 4)(torch.zeros(64).numpy()), "x is a ndarray"),
        (lambda: Linear(64, 4)(torch.tensor(1.0)), "x has no dimensions"),
        (lambda: Linear(64, 4, device="meta")(randn(2, 64)), "weight is on meta"),
        (lambda: Linear(64, 4, torch.zeros(4)), "bias is a tensor"),
        (lambda: Linear.from_float(nn.LazyLinear(4)), "linear is a lazy layer"),
        (lambda: setattr(Linear(64, 4), "weight", nn.Linear(64, 4).weight), "cannot be assigned"),
        (lambda: Linear(0, 4), "in_features is 0"),
        (lambda: Linear(64, 4.0), "out_features is 4.0"),
        (lambda: Linear(64, 4, dtype=torch.int8), "dtype is torch.int8"),
        (lambda: Linear(64, 4, rounding="nearest"), "rounding is 'nearest'"),
        (lambda: Linear(64, 4, precision="W4A8"), "'W4A8'; pass one of 'w4a4', 'w4a8', 'w4a16'"),
        (lambda: Linear(64, 4, precision="w4a8", rounding="up"), "rounding is 'up'.*'w4a8'"),
        (lambda: Linear.from_float(nn.Linear(4, 4), precision=None), "precision is None"),
        (lambda: Linear(64, 4, batch_invariant="no"), "batch_invariant is 'no'"),
        (lambda: Linear.from_float(torch.zeros(4, 64)), "linear is a torch.Tensor"),
        (lambda: Linear.from_float(nn.Linear(4, 4, device="meta")), "meta device"),
        (lambda: Linear.from_packed(PACKED[:, :20], SCALES), r"weight has shape \[4, 20\]"),
        (lambda: Linear.from_packed(PACKED, f4gemm.shuffle_scales(SCALES)), "neither shuffled"),
        (lambda: Linear.from_packed(PACKED, SCALES.float()), "weight_scale has dtype"),
        (lambda: Linear.from_packed(PACKED, SCALES, torch.zeros(5)), r"bias has shape \[5\]"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
