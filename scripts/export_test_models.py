"""Makes the checkpoints in tests/serving/exported/ with the real exporters.

Each needs an environment of its own, with torch==2.13.0:

    pip install llmcompressor==0.15.0
    python scripts/export_test_models.py llmcompressor [CASE ...]

    pip install amd-quark==0.13 transformers==5.27.1 accelerate
    python scripts/export_test_models.py quark [CASE ...]

A case is a tiny random model. Its folder also gets expected.safetensors, with inputs and the logits
of the exporter's own quantized model.
"""

import argparse
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

FOLDER = Path(__file__).parents[1] / "tests/serving/exported"
LAYERS = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
TEXT = LAYERS | {"num_hidden_layers": 2, "num_key_value_heads": 1, "vocab_size": 48, "head_dim": 32}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": False}
MOE = TEXT | {"num_hidden_layers": 1, "num_experts_per_tok": 2}
IMAGE_TOKEN = 47
MODELS = {
    "llama": TEXT,
    "qwen2": TEXT | {"tie_word_embeddings": True},  # its attention has biases
    "phi3": TEXT,  # qkv_proj and gate_up_proj are fused
    "qwen3_moe": MOE | {"num_experts": 4, "moe_intermediate_size": 96},
    "mixtral": MOE | {"num_local_experts": 4},
    "gpt_oss": MOE | {"num_local_experts": 4},
    "llava": {
        "text_config": TEXT | {"model_type": "llama", "num_hidden_layers": 1},
        "vision_config": LAYERS | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        "image_token_index": IMAGE_TOKEN,
        "vision_feature_layer": -1,
    },
}


@dataclass
class Case:
    model: str
    scheme: str
    ignore: list[str] = field(default_factory=list)
    by_layer: dict[str, str] = field(default_factory=dict)
    rotations: list[str] = field(default_factory=list)
    shard_size: str = "1GB"


LLMCOMPRESSOR = {
    "w4a4-tied": Case("qwen2", "MXFP4"),
    "w4a8": Case("llama", "MXFP4 weights, MXFP8 inputs"),
    "w4a16-sharded": Case("llama", "MXFP4A16", ["re:.*1.mlp.down_proj"], shard_size="20KB"),
    "mixed-fused": Case("phi3", "MXFP4", by_layer={"re:.*down_proj": "MXFP4A16"}),
    "w4a4-moe": Case("qwen3_moe", "MXFP4", ["re:.*mlp.gate$"]),
    "w4a16-moe": Case("mixtral", "MXFP4A16", ["re:.*gate$"]),
    "w4a4-vision": Case("llava", "MXFP4", ["re:.*vision_tower.*"]),
    "w4a4-rotated": Case("llama", "MXFP4", rotations=["R1", "R2"]),
    "refused-online": Case("llama", "MXFP4", rotations=["R1", "R4"]),
    "refused-nvfp4": Case("llama", "NVFP4A16"),
}
QUARK = {
    "w4a4-tied": Case("qwen2", "mxfp4"),
    "w4a8": Case("llama", "mxfp4_fp8"),
    "w4a16": Case("llama", "mxfp4_weight_only", ["*1.mlp.down_proj"]),
    "mixed-fused": Case("phi3", "mxfp4", by_layer={"*down_proj": "mxfp4_weight_only"}),
    "w4a4-moe": Case("qwen3_moe", "mxfp4", ["*mlp.gate"]),
    "w4a8-moe": Case("gpt_oss", "mxfp4_fp8", ["*router*", "*self_attn*"]),
    "w4a16-moe": Case("gpt_oss", "mxfp4_weight_only", ["*router*"]),
    "w4a4-vision": Case("llava", "mxfp4", ["*vision_tower*"]),
    "w4a4-rotated": Case("llama", "mxfp4", rotations=["R1", "R2"]),
    "refused-online": Case("llama", "mxfp4", rotations=["R1", "R4"]),
    "refused-mxfp6": Case("llama", "mxfp4_mxfp6_e2m3"),
}


def random_model(kind: str) -> Any:
    """Its norms and biases are random too, so that losing one shows in the logits."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    auto = "AutoModelForImageTextToText" if kind == "llava" else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float(name.endswith("norm.weight")), 0.1)
    return model


def random_inputs(kind: str) -> dict[str, Tensor]:
    torch.manual_seed(1)
    tokens = torch.randint(3, IMAGE_TOKEN, (8, 6))
    if kind != "llava":
        return {"input_ids": tokens}
    tokens[:, 1:5] = IMAGE_TOKEN
    return {"input_ids": tokens, "pixel_values": torch.randn(8, 3, 8, 8).bfloat16()}


def with_llmcompressor(case: Case, model: Any, inputs: dict[str, Tensor], folder: Path) -> Tensor:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import SpinQuantModifier

    groups = {}
    for target, name in (case.by_layer | {"Linear": case.scheme}).items():
        group = groups[f"group_{len(groups)}"] = preset_name_to_scheme(name.split()[0], [target])
        if "MXFP8" in name:
            group.input_activations = preset_name_to_scheme("MXFP8", []).input_activations
    recipe = [QuantizationModifier(config_groups=groups, ignore=["lm_head", *case.ignore])]
    if case.rotations:
        recipe.insert(0, SpinQuantModifier(rotations=case.rotations, transform_block_size=32))
    with tempfile.TemporaryDirectory() as floats:  # it reads the model's files again
        model.save_pretrained(floats)
        model = type(model).from_pretrained(floats)
        oneshot(model=model, recipe=recipe, pipeline="datafree")
        logits = model(**inputs).logits
        model.save_pretrained(folder, save_compressed=True, max_shard_size=case.shard_size)
    return logits


def with_quark(case: Case, model: Any, inputs: dict[str, Tensor], folder: Path) -> Tensor:
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.quantization import tensor_quantize
    from quark.torch.utils.llm import preprocess_for_quantization

    # Quark's fused quantizer of activations needs a GPU; this is its own unfused one.
    tensor_quantize.mxfp4_dynamic_fake_quantize = lambda x, fake_quantizer, **_: (
        fake_quantizer.fake_quantize(x.float()).to(x.dtype)
    )
    config = LLMTemplate.get(model.config.get_text_config().model_type).get_config(
        case.scheme, layer_config=case.by_layer, exclude_layers=["lm_head", *case.ignore]
    )
    if case.rotations:
        config.algo_config = [quark_rotation(case.rotations)]
    preprocess_for_quantization(model)
    quantizer = ModelQuantizer(config)
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader([inputs], batch_size=None))
    logits = model(**inputs).logits
    export_safetensors(quantizer.freeze(model), folder)
    return logits


def quark_rotation(rotations: list[str]) -> Any:
    """Quark's own settings for Llama, with these rotations."""
    from quark.torch import LLMTemplate

    (config,) = LLMTemplate.get("llama").get_config("mxfp4", algorithm="rotation").algo_config
    for name in ("R1", "R2", "R3", "R4"):
        setattr(config, name.lower(), name in rotations)
    return config


EXPORTERS = {"llmcompressor": (with_llmcompressor, LLMCOMPRESSOR), "quark": (with_quark, QUARK)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("exporter", choices=EXPORTERS)
    parser.add_argument("cases", nargs="*", help="by default, all")
    options = parser.parse_args()
    export, cases = EXPORTERS[options.exporter]
    for name in options.cases or cases:
        case, folder = cases[name], FOLDER / options.exporter / name
        shutil.rmtree(folder, ignore_errors=True)
        inputs = random_inputs(case.model)
        logits = export(case, random_model(case.model), inputs, folder)
        save_file(inputs | {"logits": logits}, folder / "expected.safetensors")
        for path in folder.iterdir():
            if not path.name.startswith(("config", "model", "expected")):
                path.unlink()


if __name__ == "__main__":
    main()
