"""Checkpoints laid out as AMD Quark and compressed-tensors write them, and our own."""

import copy
import json
import os
import re
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import f4gemm
from f4gemm import ArgumentError, Linear, load_checkpoint, save_checkpoint
from f4gemm.serving import folder
from support.serving import TOKENS, Tiny, fake_quantized

FLOAT_LAYERS = "lm_head", "layers.0.gate", "layers.1.gate"
FP4 = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0", "scale_calculation_mode": "even"}
QUARK_LAYER = {"weight": FP4 | {"is_dynamic": False}, "input_tensors": FP4 | {"is_dynamic": True}}
QUARK = {
    "quant_method": "quark",
    "global_quant_config": QUARK_LAYER,
    "layer_quant_config": {},
    "exclude": ["lm_head", "*.0.gate", r"re:.*\.1\.gate$"],
    "export": {"weight_format": "real_quantized", "pack_method": "reorder"},
}
FLOAT4 = {"num_bits": 4, "type": "float", "group_size": 32, "strategy": "group"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": FLOAT4 | {"dynamic": False},
            "input_activations": FLOAT4 | {"dynamic": True},
        }
    },
    "ignore": ["lm_head", "re:.*gate$"],
}
QUARK_INPUT = "global_quant_config/input_tensors"
COMPRESSED_INPUT = "config_groups/group_0/input_activations"
FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
UP = "layers.0.up_proj"


def changed(config, path, value):
    config = json.loads(json.dumps(config))
    *parents, last = path.split("/")
    part = config
    for key in parents:
        part = part[key]
    part[last] = value
    return config


def write(path, config, *, shards=1, rounding="even", change=None):
    """Tiny(), packed. `change` replaces tensors, or with None removes them."""
    tensors = Tiny().state_dict()
    del tensors["lm_head.weight"]  # tied
    packed_name = "weight_packed" if config and "format" in config else "weight"
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        layer = name.removesuffix("weight")
        packed = f4gemm.quantize(tensors.pop(name), rounding=rounding)
        tensors[layer + packed_name], tensors[layer + "weight_scale"] = packed
    tensors = {k: v for k, v in (tensors | (change or {})).items() if v is not None}

    # Dealt out in turn, so that a layer's values and scales lie in different files.
    files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({k: v for k, v in tensors.items() if files[k] == file}, path / file)
    if shards > 1:
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (path / "config.json").write_text(json.dumps({"quantization_config": config}))
    return path


def check(model, rounding="even", precision="w4a4"):
    torch.testing.assert_close(
        model(TOKENS), fake_quantized(Tiny(), FLOAT_LAYERS, rounding, precision)(TOKENS)
    )
    assert model.lm_head.weight is model.embed.weight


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


def refused(path, message):
    """The error is ours, and the model is as it was."""
    model = Tiny(7)
    with pytest.raises(ArgumentError, match=message):
        load_checkpoint(path, model)
    assert torch.equal(model(TOKENS), Tiny(7)(TOKENS))


@pytest.mark.parametrize(
    ("config", "path", "value", "message"),
    [
        (QUARK, "quant_method", "awq", "another format: quant_method is 'awq'"),
        (QUARK, "quant_method", "fp8", "another format: quant_method is 'fp8'"),
        (QUARK, "export/weight_format", "fake_quantized", "another format.*fake_quantized"),
        (QUARK, "global_quant_config/weight/dtype", "fp8_e4m3", "another format.*fp8_e4m3"),
        (QUARK, "global_quant_config/weight/group_size", 16, "another format.*group_size is 16"),
        (QUARK, "global_quant_config/weight", [FP4, FP4], "another format.*weight is"),
        (QUARK, "global_quant_config/input_tensors/dtype", "fp6_e2m3", "another format.*fp6"),
        (QUARK, "global_quant_config/input_tensors/is_dynamic", False, "is_dynamic is False"),
        (QUARK, "global_quant_config/input_tensors/scale_calculation_mode", "ceil", "'ceil'"),
        (QUARK, "layer_quant_config", {"*1.down_proj": {"weight": {"dtype": "int4"}}}, "int4"),
        (QUARK, "global_quant_config", "mxfp4", "must be an object"),
        (QUARK, "exclude", ["*.down_proj"], "down_proj is packed, yet .* excludes it"),
        (QUARK, "exclude", ["re:["], "not a regular expression"),
        (COMPRESSED, "format", "nvfp4-pack-quantized", "another format.*nvfp4"),
        (COMPRESSED, COMPRESSED_INPUT, FLOAT8 | {"type": "int"}, "num_bits is 8"),
        (QUARK, QUARK_INPUT, FP8 | {"dtype": "int8"}, "another format.*int8"),
        (COMPRESSED, "config_groups/group_0/targets", ["re:.*up_proj"], "none of config_groups"),
        (COMPRESSED, "transform_config", {"config_groups": {"u": {"apply": [{}]}}}, "not rotate"),
        (QUARK, "algo_config", [{"online_r1_rotation": True}], "online_r1_rotation is True"),
        (QUARK, "algo_config", ["rotation"], "algo_config in config.json is 'rotation'"),
    ],
)
def test_other_formats_are_named(tmp_path, config, path, value, message):
    refused(write(tmp_path, changed(config, path, value)), message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers.1.norm.bias": None}, "needs layers.1.norm.bias"),
        ({f"{UP}.bias": None}, f"needs {UP}.bias"),
        ({f"{UP}.weight_scale": None}, rf"{UP}.weight is U8 \[96, 32\]"),
        ({f"{UP}.weight_scale": torch.ones(96, 2)}, "weight_scale is F32"),
        ({f"{UP}.weight": torch.zeros(96, 16).byte()}, r"takes U8 \[96, 32\]"),
        ({"embed.weight": torch.zeros(41, 64)}, r"embed.weight is F32 \[41, 64\]"),
        ({f"{UP}.input_rotation": torch.eye(32)}, "no use for 1 .*input_rotation"),
        ({f"{UP}.input_scale": torch.ones(1)}, "no use for 1 .*input_scale"),
        ({"layers.1.down_proj.bias": torch.zeros(64)}, "no use for 1 .*down_proj.bias"),
        ({"layers.2.up_proj.weight_scale": torch.ones(1)}, "no layer of that name"),
    ],
)
def test_tensors_that_do_not_fit_the_model(tmp_path, change, message):
    refused(write(tmp_path, QUARK, change=change), message)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "cannot read .*config.json"),
        ("config.json", b"{", "cannot read .*config.json"),
        ("config.json", b"[]", "not a JSON object"),
        ("config.json", b"{}", "no quantization_config.*quantize_model"),
        ("model-1.safetensors", None, "cannot read .*model-1"),
        ("model-1.safetensors", b"version https://git-lfs", "model-1.*download it again"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../b"}}', "its own folder"),
    ],
)
def test_damaged_folders(tmp_path, file, content, message):
    write(tmp_path, QUARK, shards=2)
    (tmp_path / file).unlink()
    if content is not None:
        (tmp_path / file).write_bytes(content)
    refused(tmp_path, message)


def test_bad_arguments(tmp_path):
    refused("amd/Llama-3.3-70B-Instruct-MXFP4-Preview", "not a folder.*snapshot_download")
    refused(Tiny(), "path is a Tiny")
    with pytest.raises(ArgumentError, match="device is 'gpu'"):
        load_checkpoint(write(tmp_path, QUARK), Tiny(), device="gpu")
    with pytest.raises(ArgumentError, match="'fp8'; pass one of 'w4a4', 'w4a8', 'w4a16'"):
        load_checkpoint(tmp_path, Tiny(), precision="fp8")
    with pytest.raises(ArgumentError, match="allow_weight_only and precision"):
        load_checkpoint(tmp_path, Tiny(), precision="w4a16", allow_weight_only=True)
    with pytest.raises(ArgumentError, match="quantize_model first"):
        save_checkpoint(Tiny(), tmp_path / "new")


@pytest.mark.parametrize("shard_bytes", [folder.SHARD_BYTES, 8000])
def test_what_we_save_loads_to_the_same_bits(tmp_path, monkeypatch, shard_bytes):
    monkeypatch.setattr(folder, "SHARD_BYTES", shard_bytes)
    model = f4gemm.quantize_model(Tiny(), ["lm_head", "gate"], rounding="up")
    model.layers[1]["down_proj"].rounding = "floor"
    for name, precision in ((UP, "w4a8"), ("layers.1.up_proj", "w4a16")):
        model.get_submodule(name).rounding, model.get_submodule(name).precision = "even", precision
    with pytest.warns(f4gemm.F4gemmWarning, match="only f4gemm can load"):
        save_checkpoint(model, tmp_path / "a" / "b")
    files = list((tmp_path / "a" / "b").glob("*.safetensors"))
    assert (len(files) > 1) == (shard_bytes == 8000)
    loaded = load_checkpoint(tmp_path / "a" / "b", Tiny(7))
    assert torch.equal(loaded(TOKENS), model(TOKENS))
    assert repr(loaded) == repr(model)


def test_what_we_save_is_what_quark_would(tmp_path):
    theirs = write(tmp_path, QUARK)
    save_checkpoint(f4gemm.quantize_model(Tiny(), ["lm_head", "gate"]), tmp_path / "ours")
    torch.testing.assert_close(
        load_file(tmp_path / "ours/model.safetensors"),
        load_file(theirs / "model-0.safetensors"),
        rtol=0,
        atol=0,
    )
    config = json.loads((tmp_path / "ours/config.json").read_text())["quantization_config"]
    assert sorted(config["exclude"]) == sorted(FLOAT_LAYERS)
    for name, spec in QUARK_LAYER.items():
        assert config["global_quant_config"][name].items() >= spec.items()


def test_a_shared_layer_and_a_k_off_the_block(tmp_path):
    layer = torch.nn.Linear(50, 50)
    floats = torch.nn.Sequential(layer, layer)
    model, x = f4gemm.quantize_model(copy.deepcopy(floats)), torch.ones(2, 50)
    save_checkpoint(model, tmp_path)
    assert torch.equal(load_checkpoint(tmp_path, floats)(x), model(x))


def test_a_compiled_model_keeps_the_names_of_the_plain_one(tmp_path):
    model = f4gemm.quantize_model(torch.compile(Tiny(), backend="eager"), "re:lm_head")
    assert type(model.lm_head) is torch.nn.Linear
    save_checkpoint(model, tmp_path)
    assert "embed.weight" in load_file(tmp_path / "model.safetensors")
    plain, compiled = Tiny(7), torch.compile(Tiny(8), backend="eager")
    assert load_checkpoint(tmp_path, compiled) is compiled
    torch.testing.assert_close(compiled.state_dict(), model.state_dict())
    assert torch.equal(load_checkpoint(tmp_path, plain)(TOKENS), model._orig_mod(TOKENS))


def test_an_empty_folder_is_filled_in_place_with_files_as_readable_as_any(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_checkpoint(torch.nn.Sequential(Linear(32, 32)), ".")
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]
    (tmp_path / "usual").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_saving_never_overwrites_or_leaves_half(tmp_path, monkeypatch):
    model = torch.nn.Sequential(Linear(32, 32))
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ArgumentError, match="new or empty folder"):
        save_checkpoint(model, tmp_path)

    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(folder, "save_file", full_disk)
    with pytest.raises(ArgumentError, match="No space left"):
        save_checkpoint(model, tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    (tmp_path / "empty").mkdir()
    with pytest.raises(ArgumentError, match="No space left"):
        save_checkpoint(model, tmp_path / "empty")
    assert not list((tmp_path / "empty").iterdir())


@pytest.mark.parametrize("existing", [False, True])
def test_the_next_save_names_what_a_killed_one_left(tmp_path, monkeypatch, existing):
    model, path = torch.nn.Sequential(Linear(32, 32)), tmp_path / "model[1]"
    if existing:
        path.mkdir()
    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(folder.shutil, "rmtree", lambda *_, **__: None)  # as SIGKILL skips it
        killed.setattr(folder.shutil, "copymode", Mock(side_effect=KeyboardInterrupt))
        save_checkpoint(model, path)
    (left,) = tmp_path.rglob("*.tmp")
    refusal = pytest.raises(ArgumentError, match="new or empty") if existing else nullcontext()
    with pytest.warns(f4gemm.F4gemmWarning, match=re.escape(str(left))), refusal:
        save_checkpoint(model, path)
