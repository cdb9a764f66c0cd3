import json
import re
from collections import Counter

import pytest

from f4gemm._errors import ArgumentError, F4gemmWarning
from f4gemm.tables.shapes import KNOWN_MODELS, model_shapes, read_shapes
from support.aiter_files import aiter_file

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
DEEPSEEK_R1 = {
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
}


@pytest.fixture
def weights(tmp_path):
    def weights(config, tp):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text)
        return {(shape.n, shape.k) for shape in model_shapes(tmp_path, tp, [1, 16], "gemm")}

    return weights


@pytest.mark.parametrize("t", [1, 8])
def test_published_layer_shapes(weights, t):
    llama = {(10240 // t, 8192), (8192, 8192 // t), (57344 // t, 8192), (8192, 28672 // t)}
    assert weights(LLAMA_70B, t) == weights({"text_config": LLAMA_70B}, t) == llama
    assert weights(DEEPSEEK_R1, t) == {
        *((2112, 7168), (24576 // t, 1536), (32768 // t, 512), (7168, 16384 // t)),
        *((36864 // t, 7168), (7168, 18432 // t), (4096 // t, 7168), (7168, 2048 // t)),
    }


@pytest.mark.filterwarnings("error::f4gemm.F4gemmWarning")
@pytest.mark.parametrize("model_type", KNOWN_MODELS)
def test_shapes_add_up_to_the_layers_that_transformers_builds(tmp_path, model_type):
    """Servers fuse layers that share an input, so the sum of N for each K must agree."""
    transformers = pytest.importorskip("transformers")
    import torch

    config = transformers.AutoConfig.for_model(model_type)
    if model_type == "deepseek_v2":
        config.num_experts_per_tok = 6  # it has no default
    config.save_pretrained(tmp_path)
    config.num_hidden_layers = 4
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    layers = {
        re.sub(r"\d+", "", name): layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and not name.endswith(("_gate", "router"))
    }
    built, listed = Counter(), Counter()
    for layer in layers.values():
        built[-(-layer.in_features // 32) * 32] += layer.out_features
    for shape in model_shapes(tmp_path, 1, [1], "gemm"):
        listed[shape.k] += shape.n
    assert listed == built
    stacks = {
        (
            len(weight),
            weight.shape[1] * (-(-weight.shape[2] // 32) * 32),
            config.num_experts_per_tok,
        )
        for name, weight in model.named_parameters()
        if name.endswith("experts.down_proj") and model_type != "llama4_text"
    }
    shapes = model_shapes(tmp_path, 1, [1], None)
    assert {(s.experts, s.n * s.k, s.top_k) for s in shapes if s.op == "experts"} == stacks


def test_an_unknown_layout_gets_a_warning(weights):
    with pytest.warns(F4gemmWarning, match="layout of 'jamba' is unknown"):
        assert weights({**LLAMA_70B, "model_type": "jamba"}, 1) == weights(LLAMA_70B, 1)


def test_key_heads_are_copied_when_ranks_outnumber_them(weights):
    assert ((4 + 2) * 128, 8192) in weights(LLAMA_70B, 16)


def test_routed_experts_are_no_dense_layers(weights):
    assert weights({**LLAMA_70B, "num_local_experts": 8}, 1) == {(10240, 8192), (8192, 8192)}


@pytest.mark.parametrize(
    ("config", "tp", "message"),
    [
        (LLAMA_70B, 3, "num_attention_heads is 64, which 3 ranks"),
        ({"n_embd": 768}, 1, "hidden_size is None"),
        ({**LLAMA_70B, "intermediate_size": "big"}, 1, "intermediate_size is 'big'"),
        ('{\n"a" 1}', 1, "config.json:2: not JSON"),
        ("[1]", 1, "a JSON object"),
        ("[" * 100_000, 1, "nested"),
    ],
    ids=range(6),
)
def test_bad_configs(weights, config, tp, message):
    with pytest.raises(ArgumentError, match=message):
        weights(config, tp)


def test_aiters_shape_list():
    path = aiter_file("aiter/configs/a4w4_blockscale_untuned_gemm.csv")
    lines = [line for line in path.read_text().splitlines()[1:] if line.strip()]
    expected = [("gemm", *map(int, line.split(","))) for line in lines]
    assert [shape[:4] for shape in read_shapes(path, "gemm")] == expected
