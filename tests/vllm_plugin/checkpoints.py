"""Tiny checkpoints in each format, and the transformers models that they stand for."""

import json
import re
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import f4gemm
from f4gemm.serving import schemes
from support.serving import activations, fake_quant

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
}
# 96 is three blocks, so that two ranks get unequal shares of an expert.
MODELS = {
    "llama": {},
    "qwen2": {},  # has biases
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
    | {"swiglu_limit": 1.5, "sliding_window": 8},
}
_FLOAT = ["lm_head", r"re:.*mlp\.gate$"]
_STATIC_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False, "symmetric": True}


def quark(precision, static=False, rounding="even"):
    config = schemes.quark_config({"all": schemes.Activations(precision, rounding)}, _FLOAT[:])
    if static:
        config["global_quant_config"]["input_tensors"] = _STATIC_FP8
    return config


def compressed_tensors(precision, static=False):
    fp4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    fp4 |= {"symmetric": True, "scale_dtype": "torch.uint8"}
    bits = int(precision.removeprefix("w4a"))
    inputs = None if bits == 16 else fp4 | {"num_bits": bits, "dynamic": True}
    if static:
        inputs = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    group = {"targets": ["Linear"], "weights": fp4, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
    return config | {"config_groups": {"0": group}, "ignore": _FLOAT[:]}


def gpt_oss():
    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}


def fp8_with_mxfp4_experts():
    """Its other layers stay in bfloat16, since vLLM's wheel has no fp8 kernels for a CPU."""
    dense = [f"self_attn.{letter}_proj" for letter in "qkvo"] + ["mlp.gate"]
    ignored = [f"model.layers.{layer}.{name}" for layer in (0, 1) for name in dense]
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "store_dtype": "mxfp4"}
    return config | {"ignored_layers": ignored}


def write(folder, kind, config, seed=0):
    """Returns transformers' float model, with the weights that the checkpoint holds."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    sizes = AutoConfig.for_model(kind, **SIZES | MODELS[kind])
    model = AutoModelForCausalLM.from_config(sizes, dtype=torch.bfloat16).eval()
    dense = config["quant_method"] in ("quark", "compressed-tensors") and kind != "gpt_oss"
    packed = re.compile(r".*_proj(\.weight)?" if dense else r".*experts.*_proj(\.weight)?")
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.3)
        elif packed.fullmatch(name):
            matrices = parameter.mT if kind == "gpt_oss" else parameter
            matrices.copy_(fake_quant(matrices))
    model.packed = [name for name, _ in model.named_parameters() if packed.fullmatch(name)]

    model.save_pretrained(folder)
    if kind == "gpt_oss" and config["quant_method"] == "quark":
        config = config | {"exclude": ["lm_head", r"re:.*attn\."]}
    tensors = load_file(folder / "model.safetensors")
    for name in filter(packed.fullmatch, list(tensors)):
        tensors |= _stored(name, tensors, config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    described = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(described))
    return model


def _stored(name, tensors, config):
    weight, method = tensors.pop(name), config["quant_method"]
    if method == "mxfp4":
        values, scales = f4gemm.quantize(weight.mT.contiguous())
        return {f"{name}_blocks": values.unflatten(2, (-1, 16)), f"{name}_scales": scales}
    if weight.dim() == 3:  # gpt-oss from Quark: a gate_up_proj and a down_proj for each expert
        (stack, _, projection), stored = name.rpartition("."), {}
        for expert, bias in enumerate(tensors.pop(f"{name}_bias")):
            own = f"{stack}.{expert}.{projection}"
            matrix = {f"{own}.weight": weight[expert].T.contiguous()}
            stored |= _stored(f"{own}.weight", matrix, config) | {f"{own}.bias": bias.clone()}
        return stored
    values, scales = f4gemm.quantize(weight)
    if method == "fp8":
        return {name: values.view(torch.int8), f"{name}_scale": scales.view(torch.float8_e8m0fnu)}
    stored = {name + "_packed" * (method == "compressed-tensors"): values, f"{name}_scale": scales}
    if re.search(r'"(per_)?tensor"', json.dumps(config)):
        stored[name.replace(".weight", ".input_scale")] = torch.tensor(0.02)
    return stored


def set_precision(model, precision):
    """Rounds the inputs of the packed layers, by the tests' own definition of the formats."""

    def rounded(x):
        return activations(x, precision).to(x.dtype)

    for name in {name.rpartition(".")[0] for name in model.packed}:
        module = model.get_submodule(name)
        forward = _linear if isinstance(module, nn.Linear) else _experts
        module.forward = partial(forward, module, rounded)
    return model


def _linear(module, rounded, x):
    return nn.Linear.forward(module, rounded(x))


def _experts(module, rounded, x, ids, shares):
    """With the module's own activation. Sums are in float32 until the intermediate is rounded."""

    def project(name, expert, rows):
        weight = getattr(module, name)[expert].float()
        result = rounded(rows).float() @ (weight if module.is_transposed else weight.T)
        return result + getattr(module, f"{name}_bias")[expert] if module.has_bias else result

    total = torch.zeros(x.shape)
    for expert in ids.unique():
        token, slot = torch.where(ids == expert)
        gated = module._apply_gate(project("gate_up_proj", expert, x[token])).to(x.dtype)
        total[token] += project("down_proj", expert, gated) * shares[token, slot, None]
    return total.to(x.dtype)
