"""`Tiny`, laid out as AMD Quark and compressed-tensors write a checkpoint."""

import json

import torch
from safetensors.torch import save_file

import f4gemm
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
