"""A checkpoint written by compressed-tensors itself, which comes with vLLM."""

import copy

import pytest
import torch

import f4gemm
from support.serving import TOKENS, fake_quantized


@pytest.mark.parametrize(
    ("preset", "precision"), [("MXFP4", "w4a4"), ("MXFP4xFP8", "w4a8"), ("MXFP4A16", "w4a16")]
)
@torch.no_grad()
def test_its_checkpoint_gives_the_logits_of_a_fake_quant_model(tmp_path, preset, precision):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=1, vocab_size=40, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    plain = fake_quantized(copy.deepcopy(model), precision=precision)

    scheme = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, scheme)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            extremes = layer.weight.unflatten(-1, (-1, 32)).aminmax(dim=-1)
            scales, _ = calculate_qparams(*extremes, layer.quantization_scheme.weights)
            layer.weight_scale.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    loaded = f4gemm.load_checkpoint(tmp_path)
    torch.testing.assert_close(loaded(TOKENS).logits, plain(TOKENS).logits)
