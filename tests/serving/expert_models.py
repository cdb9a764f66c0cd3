"""Tiny models with experts, in each layout of checkpoint, and measures of a loaded one."""

import json

import torch
from safetensors.torch import save_file
from torch.profiler import ProfilerActivity, profile

import f4gemm
from support.checkpoints import COMPRESSED, COMPRESSED_INPUT, QUARK, QUARK_INPUT, changed
from support.models import build

FIRST = "model.layers.0.mlp.experts"
DENSE = ["lm_head", "self_attn"]
GPT_OSS = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
WEIGHT_ONLY = changed(COMPRESSED, COMPRESSED_INPUT, None)  # vllm#56770 ran this as W4A4
LAYOUTS = {
    "gpt-oss": ("gpt_oss", GPT_OSS, None),
    "quark-fused": ("gpt_oss", changed(QUARK, QUARK_INPUT, None), ["gate_up_proj", "down_proj"]),
    "quark": (
        "qwen3_moe",
        changed(QUARK, QUARK_INPUT, None),
        ["gate_proj", "up_proj", "down_proj"],
    ),
    "compressed-split": ("gpt_oss", WEIGHT_ONLY, ["gate_proj", "up_proj", "down_proj"]),
    "compressed-numbered": ("mixtral", WEIGHT_ONLY, ["w1", "w3", "w2"]),
}


def write(folder, layout, config=None, change=None, **sizes):
    """Packs the experts as an exporter would. Returns the float model."""
    kind, usual, projections = LAYOUTS[layout]
    model, config = build(kind, **sizes), config or usual
    tensors = model.state_dict()
    for key in [key for key in tensors if key.endswith(".gate_up_proj")]:
        name = key.removesuffix("gate_up_proj")
        stacks = {part: tensors.pop(name + part) for part in ("gate_up_proj", "down_proj")}
        stacks = {part: stack.mT if kind == "gpt_oss" else stack for part, stack in stacks.items()}
        if projections is None:
            for part, stack in stacks.items():
                values, tensors[f"{name}{part}_scales"] = f4gemm.quantize(stack)
                tensors[f"{name}{part}_blocks"] = values.unflatten(2, (-1, 16))
            continue
        groups = {"weight": [*stacks.values()]}
        if kind == "gpt_oss":
            groups["bias"] = [tensors.pop(f"{name}{part}_bias") for part in stacks]
        for role, (both, down) in groups.items():
            halves = (both[:, ::2], both[:, 1::2]) if kind == "gpt_oss" else both.chunk(2, 1)
            parts = (both, down) if len(projections) == 2 else (*halves, down)
            for projection, stack in zip(projections, parts, strict=True):
                for expert, tensor in enumerate(stack):
                    own = f"{name}{expert}.{projection}.{role}"
                    if role == "bias":
                        tensors[own] = tensor.clone()
                    else:
                        packed = own + "_packed" * ("format" in config)
                        tensors[packed], tensors[own + "_scale"] = f4gemm.quantize(tensor)
    if kind == "mixtral":
        tensors = {key.replace(".mlp.", ".block_sparse_moe."): t for key, t in tensors.items()}
    tensors = {k: v for k, v in (tensors | (change or {})).items() if v is not None}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    described = model.config.to_diff_dict() | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(described))
    return model


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def assert_near(result, expected):
    """W4A16 rounds each GEMM's float32 input to bfloat16."""
    assert (result.cpu() - expected).norm() < 6e-3 * expected.norm()


def peak_bytes(call):
    """The most that torch's allocator held at once, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())
