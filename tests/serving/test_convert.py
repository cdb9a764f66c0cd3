"""`quantize_model` on torch models."""

import copy
import weakref

import pytest
import torch
from torch import nn

import f4gemm
from f4gemm import ArgumentError, F4gemmWarning, Linear, quantize_model
from support.serving import TOKENS, Tiny, fake_quantized, randn

PROJECTIONS = [f"layers.{i}.{name}" for i in (0, 1) for name in ("gate", "up_proj", "down_proj")]


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, Linear)]


@pytest.mark.parametrize("rounding", ["even", "floor"])
def test_the_result_is_that_of_a_fake_quant_model(rounding):
    model = Tiny()
    assert quantize_model(model, rounding=rounding) is model
    assert converted(model) == PROJECTIONS
    assert model.lm_head.weight is model.embed.weight
    torch.testing.assert_close(model(TOKENS), fake_quantized(Tiny(), rounding=rounding)(TOKENS))


@pytest.mark.parametrize(
    ("exclude", "kept"),
    [
        ((), []),
        ("lm_head", ["lm_head"]),
        (["gate"], ["layers.0.gate", "layers.1.gate"]),
        (["layers.1"], PROJECTIONS[3:]),
        (["layers.0.up_proj", "*.down_*"], [*PROJECTIONS[1:3], PROJECTIONS[5]]),
        (iter([r"re:.*\.1\.(up|down)"]), PROJECTIONS[4:]),
    ],
)
def test_exclusions(exclude, kept):
    model = quantize_model(Tiny(), exclude)
    assert converted(model) == [name for name in [*PROJECTIONS, "lm_head"] if name not in kept]


def test_one_precision_for_all_layers(precision):
    model = quantize_model(Tiny(), precision=precision)
    torch.testing.assert_close(model(TOKENS), fake_quantized(Tiny(), precision=precision)(TOKENS))


@pytest.mark.parametrize(
    ("precision", "bits"),
    [
        ({}, [4, 4, 4, 4, 4, 4]),
        ({"down_proj": "w4a16"}, [4, 4, 16, 4, 4, 16]),
        ({"layers.0.gate": "w4a4", r"re:.*\.0": "w4a16", "*": "w4a8"}, [4, 16, 16, 8, 8, 8]),
    ],
)
def test_the_first_pattern_that_matches_gives_a_layer_its_precision(precision, bits):
    model = quantize_model(Tiny(), precision=precision)
    assert [model.get_submodule(n).precision for n in PROJECTIONS] == [f"w4a{b}" for b in bits]


@pytest.mark.parametrize("last", ["proj", "lm_head", "down_proj"])
def test_a_precision_that_no_layer_gets_is_reported(last):
    with pytest.warns(F4gemmWarning, match=f"'w4a16' for '{last}' applies to no layer"):
        model = quantize_model(Tiny(), precision={"*_proj": "w4a8", last: "w4a16"})
    with pytest.warns(F4gemmWarning, match="applies to no layer"):
        quantize_model(model, precision="w4a16")


def test_a_pattern_that_matches_nothing_is_reported():
    with pytest.warns(F4gemmWarning, match="'proj', which matches nothing"):
        quantize_model(Tiny(), ["proj"])


def test_each_float_layer_is_freed_before_the_next_is_converted(monkeypatch):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    storages, alive = [weakref.ref(layer.weight.untyped_storage()) for layer in model], []
    from_float = Linear.from_float

    def counting(linear, **options):
        alive.append(sum(storage() is not None for storage in storages))
        return from_float(linear, **options)

    monkeypatch.setattr(Linear, "from_float", counting)
    quantize_model(model)
    assert alive == [4, 3, 2, 1]


def test_a_shared_layer_stays_shared_and_a_second_pass_changes_nothing():
    layer = nn.Linear(32, 32)
    model = quantize_model(nn.Sequential(layer, layer).eval())
    first = model[0]
    assert isinstance(first, Linear)
    assert not first.training
    assert list(quantize_model(model)) == [first, first]


def test_a_subclass_with_its_own_forward_is_left_alone():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert converted(quantize_model(nn.Sequential(Doubling(32, 32), nn.Linear(32, 32)))) == ["1"]


@torch.no_grad()
def test_torchs_transformer_whose_fused_path_reads_weights():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 96, batch_first=True), 1).eval()
    plain = fake_quantized(copy.deepcopy(model), keep=["layers.0.self_attn.out_proj"])
    plain.use_nested_tensor = plain.layers[0].activation_relu_or_gelu = False
    x, mask = randn(2, 5, 64, dtype=torch.float32), torch.arange(5) >= torch.tensor([[5], [3]])
    assert converted(quantize_model(model)) == ["layers.0.linear1", "layers.0.linear2"]
    torch.testing.assert_close(
        model(x, src_key_padding_mask=mask), plain(x, src_key_padding_mask=mask)
    )


def test_what_would_be_lost_is_reported():
    model = Tiny()
    model.layers[0]["gate"].register_forward_hook(lambda *_: None)
    with pytest.warns(F4gemmWarning, match="hooks"):
        quantize_model(model)
    with pytest.warns(F4gemmWarning, match="no linear layer"):
        quantize_model(nn.ReLU())


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda last: last.to("meta"), {}, "layers.1.down_proj is on the meta device"),
        (lambda last: last.double(), {}, "layers.1.down_proj.weight has dtype torch.float64"),
        (id, {"rounding": "nearest"}, "rounding is 'nearest'"),
        (id, {"precision": "a8"}, "'a8'; pass one of 'w4a4', 'w4a8', 'w4a16'"),
        (id, {"precision": None}, "precision is None"),
        (id, {"precision": {"gate": "w4a8", "1.down_proj": "bf16"}}, "precision is 'bf16'"),
        (id, {"precision": {"re:(": "w4a8"}}, "precision holds 're:.', which is not a regular"),
        (id, {"exclude": ["re:("]}, "not a regular expression"),
        (id, {"exclude": [nn.Linear]}, "exclude holds <class"),
    ],
)
def test_after_an_error_nothing_has_changed(spoil, options, message):
    model = Tiny()
    spoil(model.layers[1]["down_proj"])
    with pytest.raises(ArgumentError, match=message):
        quantize_model(model, **options)
    assert not converted(model)


def test_things_that_are_no_model():
    with pytest.raises(ArgumentError, match=r"Linear\.from_float"):
        f4gemm.quantize_model(nn.Linear(32, 32))
    with pytest.raises(ArgumentError, match="model is a str"):
        f4gemm.quantize_model("HuggingFaceTB/SmolLM2-135M-Instruct")


class Lora(nn.Module):
    """What matters here of PEFT 0.22's `lora.Linear`. DoRA is one of its variants."""

    adapter_layer_names = ("lora_A", "lora_B")

    def __init__(self, base, **variants):
        super().__init__()
        self.base_layer, self.lora_variant = base, variants
        self.lora_A = nn.ModuleDict({"default": nn.Linear(base.in_features, 4)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(4, base.out_features)})


def test_adapters_stay_in_floats():
    model = nn.Sequential(Lora(nn.Linear(32, 32)), Lora(nn.Linear(32, 32), default="DoRA"))
    with pytest.warns(F4gemmWarning, match="other than plain LoRA"):
        quantize_model(model.append(nn.Linear(32, 32)))
    assert converted(model) == ["0.base_layer", "2"]
