"""Loading checkpoints that are laid out as AMD Quark and compressed-tensors write them."""

import pytest
import torch

import f4gemm
from f4gemm import ArgumentError, load_checkpoint
from support.checkpoints import (
    COMPRESSED,
    COMPRESSED_INPUT,
    FLOAT4,
    FLOAT8,
    FP4,
    FP8,
    QUARK,
    QUARK_INPUT,
    QUARK_LAYER,
    UP,
    changed,
    check,
    write,
)
from support.serving import Tiny


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("config", [QUARK, COMPRESSED], ids=["quark", "compressed"])
def test_both_formats_load_and_load_again(tmp_path, config, shards):
    model = Tiny(seed=7)
    for _ in range(2):
        assert load_checkpoint(write(tmp_path, config, shards=shards), model) is model
        check(model)


def test_a_model_on_the_meta_device_keeps_nothing_of_the_files(tmp_path):
    with torch.device("meta"):
        model = Tiny()
    load_checkpoint(str(write(tmp_path, QUARK)), model, device="cpu", batch_invariant=True)
    file = tmp_path / "model-0.safetensors"
    with file.open("r+b") as overwriting:
        overwriting.write(bytes(file.stat().st_size))
    check(model)
    assert model.get_submodule(UP).batch_invariant


@pytest.mark.parametrize("inference", [False, True])
def test_a_converted_model_is_updated_in_place(tmp_path, inference):
    model = Tiny(7)
    with torch.inference_mode(inference):
        f4gemm.quantize_model(model, ["lm_head", "gate"], rounding="floor")

    def addresses():
        return [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]

    layer, before = model.get_submodule(UP), addresses()
    load_checkpoint(write(tmp_path, changed(QUARK, QUARK_INPUT, None)), model)
    assert (model.get_submodule(UP), addresses()) == (layer, before)
    check(model, precision="w4a16")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tied_tensor_that_is_stored_with_other_values_is_untied(tmp_path, device):
    embedding = Tiny().embed.weight.detach()
    check(load_checkpoint(write(tmp_path, QUARK, change={"lm_head.weight": embedding}), Tiny(7)))
    with torch.device(device):
        model = Tiny(7)
    with pytest.warns(f4gemm.F4gemmWarning, match="no longer tied"):
        load_checkpoint(write(tmp_path, QUARK, change={"lm_head.weight": -embedding}), model)
    assert torch.equal(model.embed.weight, embedding)
    assert torch.equal(model.lm_head.weight, -embedding)
    with pytest.raises(ArgumentError, match=r"lm_head.weight is F32 \[3, 64\]"):
        load_checkpoint(write(tmp_path, QUARK, change={"lm_head.weight": embedding[:3]}), Tiny())


@pytest.mark.parametrize(
    ("preset", "precision"), [("MXFP4", "w4a4"), ("MXFP4xFP8", "w4a8"), ("MXFP4A16", "w4a16")]
)
def test_compressed_tensors_presets(tmp_path, preset, precision):
    config = changed(COMPRESSED, "config_groups", {preset: ["Linear"], "FP8": ["elsewhere"]})
    check(load_checkpoint(write(tmp_path, config), Tiny(7)), precision=precision)
    with pytest.raises(ArgumentError, match="the preset FP8"):
        load_checkpoint(write(tmp_path, changed(config, "config_groups/FP8", [UP])), Tiny(7))


def test_of_two_patterns_the_first_by_alphabet_decides(tmp_path):
    """As in compressed-tensors' `match_targets`."""
    groups = {"MXFP4": ["re:layers.*"], "MXFP4A16": ["re:.*up_proj"], "MXFP4xFP8": [UP]}
    model = load_checkpoint(write(tmp_path, changed(COMPRESSED, "config_groups", groups)), Tiny())
    names = UP, "layers.1.up_proj", "layers.1.down_proj"
    assert [model.get_submodule(name).precision for name in names] == ["w4a8", "w4a16", "w4a4"]


def test_torchs_own_types_in_the_file(tmp_path):
    packed, scales = f4gemm.quantize(Tiny().get_submodule(UP).weight)
    typed = {
        f"{UP}.weight": packed.view(torch.float4_e2m1fn_x2),
        f"{UP}.weight_scale": scales.view(torch.float8_e8m0fnu),
    }
    check(load_checkpoint(write(tmp_path, QUARK, change=typed), Tiny(7)))


def test_the_rounding_rule_is_the_checkpoints(tmp_path):
    config = changed(QUARK, "global_quant_config/input_tensors/scale_calculation_mode", "floor")
    check(load_checkpoint(write(tmp_path, config, rounding="floor"), Tiny(7)), "floor")

    model = load_checkpoint(
        write(tmp_path, changed(config, "layer_quant_config", {"*up_proj": QUARK_LAYER})), Tiny()
    )
    assert [model.layers[1][name].rounding for name in ("up_proj", "down_proj")] == [
        "even",
        "floor",
    ]


@pytest.mark.parametrize(
    "config",
    [
        changed(QUARK, "global_quant_config/input_tensors", None),
        changed(COMPRESSED, "config_groups/group_0/input_activations", None),
        {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"},
    ],
)
def test_weight_only_runs_as_declared_unless_it_is_allowed_to_run_as_w4a4(tmp_path, config):
    check(load_checkpoint(write(tmp_path, config), Tiny(7)), precision="w4a16")
    check(load_checkpoint(tmp_path, Tiny(7), allow_weight_only=True), precision="w4a4")


@pytest.mark.parametrize(
    ("config", "path", "inputs"),
    [
        (QUARK, QUARK_INPUT, FP8),
        (QUARK, QUARK_INPUT, FP8 | {"qscheme": "per_channel", "is_dynamic": True}),
        (QUARK, QUARK_INPUT, FP4 | {"dtype": "fp8_e4m3", "is_dynamic": True}),
        (COMPRESSED, COMPRESSED_INPUT, FLOAT8),
        (COMPRESSED, COMPRESSED_INPUT, FLOAT8 | {"strategy": "token", "dynamic": True}),
        (COMPRESSED, COMPRESSED_INPUT, FLOAT4 | {"num_bits": 8, "dynamic": True}),
    ],
)
def test_any_fp8_runs_as_w4a8(tmp_path, config, path, inputs):
    static = inputs in (FP8, FLOAT8)
    scales = {f"{UP}.input_scale": torch.tensor(0.01)} if static else None
    write(tmp_path, changed(config, path, inputs), change=scales)
    check(load_checkpoint(tmp_path, Tiny(7)), precision="w4a8")
    check(load_checkpoint(tmp_path, Tiny(7), allow_weight_only=True), precision="w4a8")
    check(load_checkpoint(tmp_path, Tiny(7), precision="w4a16"), precision="w4a16")


@pytest.mark.parametrize(
    "config",
    [
        changed(
            QUARK,
            "layer_quant_config",
            {UP: {"weight": FP4}, "*.down_proj": {"weight": FP4, "input_tensors": FP8}},
        ),
        changed(
            changed(COMPRESSED, "config_groups/a16", {"targets": [UP], "weights": FLOAT4}),
            "config_groups/a8",
            {"targets": ["re:.*down_proj"], "weights": FLOAT4, "input_activations": FLOAT8},
        ),
    ],
    ids=["quark", "compressed"],
)
def test_each_layer_has_its_own_precision_and_a_pattern_overrides_it(tmp_path, config):
    own = {UP: "w4a16", "layers.1.up_proj": "w4a4"}
    own |= dict.fromkeys(["layers.0.down_proj", "layers.1.down_proj"], "w4a8")
    check(load_checkpoint(write(tmp_path, config), Tiny(7)), precision=own.get)
    own |= dict.fromkeys(["layers.1.up_proj", "layers.1.down_proj"], "w4a16")
    check(load_checkpoint(tmp_path, Tiny(7), precision={"layers.1": "w4a16"}), precision=own.get)


def test_another_precision_replaces_the_rounding_rule_too(tmp_path):
    config = changed(QUARK, f"{QUARK_INPUT}/scale_calculation_mode", "floor")
    write(tmp_path, config, rounding="floor")
    check(load_checkpoint(tmp_path, Tiny(7), precision="w4a8"), "floor", "w4a8")
    check(load_checkpoint(tmp_path, Tiny(7), precision="w4a4"), "floor", "w4a4")


def test_scales_for_an_fp8_cache_are_left_with_a_warning(tmp_path):
    write(tmp_path, QUARK, change={"layers.0.k_proj.output_scale": torch.ones(1)})
    with pytest.warns(f4gemm.F4gemmWarning, match="attention cache"):
        check(load_checkpoint(tmp_path, Tiny(7)))
