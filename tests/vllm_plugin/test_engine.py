"""Whole models in vLLM's engine, in float32: every format, precision and exporter."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from vllm_plugin import checkpoints
from vllm_plugin.checkpoints import compressed_tensors, quark, set_precision, write
from vllm_plugin.engine import log_probabilities

import f4gemm

TOKENS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))
EXPORTED = Path(__file__).parents[1] / "serving/exported"
# vLLM's vision models import torchvision, and its online rotations are CUDA code.
EXPORTS = sorted(
    str(path.relative_to(EXPORTED))
    for path in EXPORTED.glob("*/*")
    if "refused" not in path.name and "vision" not in path.name
)


def assert_same(result, model, tokens=TOKENS):
    """Another precision is off by over 0.01. Rarely, a rounding flips and moves a few tokens."""
    with torch.no_grad():
        expected = model.float()(tokens).logits[:, :-1].log_softmax(-1)
    assert (result - expected).abs().amax(-1).median() < 1e-3


@pytest.mark.parametrize("case", EXPORTS)
def test_what_quark_and_llm_compressor_wrote(tmp_path, case):
    """tests/serving holds `load_checkpoint` to the exporters' own logits."""
    folder = shutil.copytree(EXPORTED / case, tmp_path / "model")
    tokens = load_file(folder / "expected.safetensors")["input_ids"]
    (folder / "expected.safetensors").unlink()  # or vLLM would take it for weights
    result, _ = log_probabilities(folder, tokens)
    assert_same(result, f4gemm.load_checkpoint(folder), tokens)


@pytest.mark.parametrize(
    ("kind", "config", "precision"),
    [
        ("gpt_oss", checkpoints.gpt_oss(), "w4a16"),
        ("gpt_oss", quark("w4a4"), "w4a4"),
        ("qwen3_moe", checkpoints.fp8_with_mxfp4_experts(), "w4a8"),
        ("qwen3_moe", quark("w4a8"), "w4a8"),  # vLLM's own Quark experts refuse MXFP8
        ("qwen3_moe", quark("w4a8", static=True), "w4a8"),
        ("qwen3_moe", compressed_tensors("w4a8"), "w4a8"),
        ("qwen3_moe", compressed_tensors("w4a8", static=True), "w4a8"),
    ],
)
def test_the_other_formats_and_precisions(tmp_path, kind, config, precision):
    model = write(tmp_path, kind, config)
    result, (log,) = log_probabilities(tmp_path, TOKENS)
    assert_same(result, set_precision(model, precision))
    assert f"runs at {precision}:" in log


def test_a_weight_only_checkpoint_does_not_run_as_w4a4(tmp_path):
    model = write(tmp_path, "qwen3_moe", compressed_tensors("w4a16"))
    result, (log,) = log_probabilities(tmp_path, TOKENS)
    assert_same(result, set_precision(model, "w4a16"))
    for other in ("w4a8", "w4a4"):
        with pytest.raises(AssertionError):
            assert_same(result, set_precision(model, other))
    assert log.splitlines()[1:] == [
        "  runs at w4a16:",
        "    model.layers.{0-1}.self_attn.qkv_proj",
        "    model.layers.{0-1}.self_attn.o_proj",
        "    model.layers.{0-1}.mlp.experts",
        "  leaves to vLLM, since the checkpoint does not pack them:",
        "    model.layers.{0-1}.mlp.gate",
        "    lm_head",
    ]


@pytest.mark.parametrize(("activation", "precision"), [(None, "w4a16"), ("mxfp8", "w4a8")])
def test_vllms_own_option_overrides_the_precision(tmp_path, activation, precision):
    model = write(tmp_path, "qwen3_moe", quark("w4a4"))
    chosen = {kind: {"activation": activation} for kind in ("linear", "moe")}
    result, _ = log_probabilities(tmp_path, TOKENS, quantization_config=chosen)
    assert_same(result, set_precision(model, precision))


def test_a_checkpoint_that_we_saved_with_a_precision_for_each_layer(tmp_path):
    model = write(tmp_path / "source", "qwen3_moe", quark("w4a4"))
    precision = {"0.mlp.experts": "w4a16", "o_proj": "w4a8", "*": "w4a4"}
    f4gemm.save_checkpoint(f4gemm.quantize_model(model, precision=precision), tmp_path / "ours")
    result, (log,) = log_probabilities(tmp_path / "ours", TOKENS)
    assert_same(result, model)
    assert "runs at w4a16:\n    model.layers.0.mlp.experts" in log


def test_new_weights_reach_a_running_engine(tmp_path):
    write(tmp_path / "old", "qwen3_moe", compressed_tensors("w4a4"))
    new = write(tmp_path / "new", "qwen3_moe", compressed_tensors("w4a4"), seed=1)
    result, _ = log_probabilities(tmp_path / "old", TOKENS, reload_from=tmp_path / "new")
    assert_same(result, set_precision(new, "w4a4"))


def test_experts_that_vllm_does_not_load_are_an_error(tmp_path):
    """Its gpt-oss knows no `weight_packed` of a gate_up_proj, and would leave the experts zero."""
    write(tmp_path, "gpt_oss", compressed_tensors("w4a16") | {"ignore": ["re:.*attn"]})
    with pytest.raises(f4gemm.ArgumentError, match=r"loaded nothing into model\.layers\.0\.mlp"):
        log_probabilities(tmp_path, TOKENS)
    result, _ = log_probabilities(tmp_path, TOKENS, load_format="dummy")
    assert result.isfinite().all()


def test_the_gfx950_kernels_on_the_emulator(tmp_path):
    model = write(tmp_path, "qwen3_moe", quark("w4a4"))
    result, _ = log_probabilities(tmp_path, TOKENS, {"F4GEMM_BACKEND": "emulator"})
    assert_same(result, set_precision(model, "w4a4"))
