"""Checkpoints and arguments that are refused, with the cause."""

import pytest
import torch

from f4gemm import ArgumentError, load_checkpoint, save_checkpoint
from support.checkpoints import (
    COMPRESSED,
    COMPRESSED_INPUT,
    FLOAT8,
    FP4,
    FP8,
    QUARK,
    QUARK_INPUT,
    UP,
    changed,
    write,
)
from support.serving import TOKENS, Tiny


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
