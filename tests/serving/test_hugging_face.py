"""Hugging Face models: small random ones, and SmolLM2 where the Hub can be reached."""

import contextlib
import copy
import io
import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import f4gemm
from f4gemm import Linear
from support.models import EXAMPLES
from support.serving import TOKENS, assert_rounded, expected, fake_quantized, randn

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(params=[True, False], ids=["tied", "untied"])
def llama(request, transformers):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=96,
        intermediate_size=80,  # not a whole number of blocks
        num_hidden_layers=2,
        num_attention_heads=3,
        attention_bias=True,
        tie_word_embeddings=request.param,
        **SIZES,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def test_llama_converts_saves_reloads_and_generates(llama, precision, tmp_path):
    plain = fake_quantized(copy.deepcopy(llama), precision=precision)
    llama.generation_config.max_new_tokens = 3
    f4gemm.save_checkpoint(f4gemm.quantize_model(llama, precision=precision), tmp_path)
    loaded = f4gemm.load_checkpoint(tmp_path)

    assert sum(isinstance(module, Linear) for module in loaded.modules()) == 14
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (
        llama.config.tie_word_embeddings
    )
    assert torch.equal(loaded(TOKENS).logits, llama(TOKENS).logits)
    torch.testing.assert_close(loaded(TOKENS).logits, plain(TOKENS).logits)
    assert torch.equal(loaded.generate(TOKENS[:1, 3:]), llama.generate(TOKENS[:1, 3:]))
    assert not torch.nn.Linear(1, 1).weight.is_meta  # building the model left no hook behind


def test_transformers_own_saving_holds_the_stored_format(llama, tmp_path):
    f4gemm.quantize_model(llama).save_pretrained(tmp_path)
    saved, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.up_proj."
    for key, tensor in llama.model.layers[1].mlp.up_proj.state_dict().items():
        assert torch.equal(saved[name + key], tensor)


def test_buffers_left_on_the_meta_device_are_reported(llama, tmp_path):
    with torch.device("meta"):
        hollow = type(llama)(llama.config)
    f4gemm.save_checkpoint(f4gemm.quantize_model(llama), tmp_path)
    with pytest.raises(f4gemm.ArgumentError, match=r"inv_freq is on the meta device"):
        f4gemm.load_checkpoint(tmp_path, hollow)


def test_a_folder_that_describes_no_model(transformers, tmp_path):
    f4gemm.save_checkpoint(torch.nn.Sequential(Linear(32, 32)), tmp_path)
    with pytest.raises(f4gemm.ArgumentError, match="pass it as `model`"):
        f4gemm.load_checkpoint(tmp_path)


@torch.no_grad()
def test_gpt2s_transposed_layers(transformers, tmp_path):
    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, n_positions=16, **SIZES)
    model = transformers.GPT2LMHeadModel(config).eval()
    original, x = model.transformer.h[0].mlp.c_fc, randn(3, 64, dtype=torch.float32)
    f4gemm.save_checkpoint(f4gemm.quantize_model(model), tmp_path)
    loaded = f4gemm.load_checkpoint(tmp_path)
    result = loaded.transformer.h[0].mlp.c_fc(x)
    assert_rounded(result, expected(x, original.weight.T, original.bias))
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def tiny(transformers, kind):
    """Models that transformers saves under other names than their layers have."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    text, vision = sizes | SIZES, sizes | {"image_size": 8, "patch_size": 4}
    if kind == "gpt_neox":
        return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**text))
    if kind == "llava":
        config = transformers.LlavaConfig(text_config=text, vision_config=vision)
        return transformers.LlavaForConditionalGeneration(config)
    text |= {"head_dim": 16, "num_key_value_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    return transformers.Gemma3ForConditionalGeneration(config)


@pytest.mark.parametrize("kind", ["gemma3", "llava", "gpt_neox"])
@torch.no_grad()
def test_a_checkpoint_under_the_names_that_transformers_saves(transformers, tmp_path, kind):
    """As Quark writes one: by `save_pretrained`, here with one kind of layer packed."""
    model, layer = (
        tiny(transformers, kind).eval(),
        "dense_4h_to_h" if "neox" in kind else "down_proj",
    )
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors.keys() - model.state_dict().keys()
    (key,) = (key for key in tensors if key.endswith(f"{layer}.weight"))
    tensors[key], tensors[f"{key}_scale"] = f4gemm.quantize(tensors[key])
    save_file(tensors, tmp_path / "model.safetensors")
    fp4 = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}
    scheme = {
        "quant_method": "quark",
        "global_quant_config": {"weight": fp4, "input_tensors": fp4},
        "layer_quant_config": {key.removesuffix(".weight"): {"weight": fp4}},
    }
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config))

    given = type(model)(model.config).eval() if kind == "llava" else None  # no causal LM
    loaded = f4gemm.load_checkpoint(tmp_path, f4gemm.load_checkpoint(tmp_path, given))
    f4gemm.quantize_model(model, rf"re:(?!.*{layer}$)", precision="w4a16")
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_a_head_that_differs_from_its_tied_embedding_survives_saving(transformers, tmp_path):
    model = f4gemm.quantize_model(tiny(transformers, "gemma3"))
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight.detach())
    f4gemm.save_checkpoint(model, tmp_path)
    with pytest.warns(f4gemm.F4gemmWarning, match="no longer tied"):
        loaded = f4gemm.load_checkpoint(tmp_path)
    loaded.tie_weights()
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)
    assert torch.equal(loaded.get_input_embeddings().weight, -model.lm_head.weight)


def test_every_matrix_left_in_floats_is_excluded(transformers, tmp_path):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(num_experts=8, **sizes, **heads, **SIZES)
    model = transformers.Qwen3MoeForCausalLM(config)
    f4gemm.save_checkpoint(f4gemm.quantize_model(model, ["lm_head", "experts"]), tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    moe = "model.layers.0.mlp"
    assert sorted(saved["exclude"]) == ["lm_head", f"{moe}.experts", f"{moe}.gate"]


@pytest.fixture(scope="module")
def smollm2(transformers, tmp_path_factory):
    """The example's run: the model's folder, the checkpoint that it saved and what it printed."""
    from huggingface_hub import snapshot_download

    example = runpy.run_path(str(EXAMPLES / "perplexity.py"))
    try:
        source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:  # each version of the client has its own
        pytest.skip(f"cannot download {SMOLLM2}: {type(error).__name__}")
    saved = tmp_path_factory.mktemp("smollm2")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        example["main"]([source, "--save", str(saved), "--tokens", "512"])
    return source, saved / Path(source).name, printed.getvalue()


@torch.no_grad()
def test_smollm2(transformers, smollm2, request):
    source, saved, printed = smollm2
    bf16, w4a16, w4a8, w4a4 = map(float, re.findall(r"perplexity ([\d.]+)", printed))
    assert bf16 < w4a16 < w4a4 < 3 * bf16 < 200
    assert w4a8 == pytest.approx(w4a16, rel=0.1)

    model, inputs = f4gemm.load_checkpoint(saved, precision="w4a4"), []
    layer = model.model.layers[7].self_attn.k_proj
    layer.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    tokens = tokenizer("The ferry leaves twice a day", return_tensors="pt").input_ids
    logits = model(tokens).logits

    floats = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    weight = floats.model.layers[7].self_attn.k_proj.weight
    torch.testing.assert_close(logits, fake_quantized(floats)(tokens).logits)

    # Its K of 576 is off every tile. Six copies of the prompt are enough rows for aiter's objects.
    driver = request.getfixturevalue("emulated")
    for x in (inputs[0], inputs[0].repeat(6, 1, 1)):
        assert_rounded(layer(x), expected(x, weight))
    assert len(driver.executed) >= 3
