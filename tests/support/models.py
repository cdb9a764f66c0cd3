"""Tiny random models of transformers."""

from pathlib import Path

import pytest
import torch

from f4gemm.serving.layer import PackedLayer
from support.serving import TOKENS, fake_quant

transformers = pytest.importorskip("transformers", "5")

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = {
    "vocab_size": 40,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
KINDS = {
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 1.5},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 96},
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
}


def build(kind, **changes):
    """In float32, with experts that MXFP4 holds exactly, so that it is its own reference."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_()
        elif parameter.dim() == 3:
            matrices = parameter.mT if kind == "gpt_oss" else parameter
            matrices.copy_(fake_quant(matrices))
    return model


def precisions(model):
    return {n: m.precision for n, m in model.named_modules() if isinstance(m, PackedLayer)}


@torch.no_grad()
def assert_same(model, other):
    assert precisions(model) == precisions(other)
    assert torch.equal(model(TOKENS).logits, other(TOKENS).logits)
