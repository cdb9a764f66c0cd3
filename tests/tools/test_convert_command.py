"""`f4gemm convert`, against quantizing in memory, float64, and Quark's own reader."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from f4gemm import from_pretrained, quantize_model
from f4gemm.serving import convert_files
from support.models import assert_same, build
from support.serving import TOKENS, fake_quant

from .cli import f4gemm

transformers = pytest.importorskip("transformers", "5.27")
UP = "model.layers.1.mlp.up_proj"
VISION = {"hidden_size": 64, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}


@pytest.fixture
def folders(tmp_path):
    """A float Llama, and where its conversion goes."""
    build("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "floats")
    return tmp_path / "floats", tmp_path / "out"


def rewrite(source, change):
    tensors = change(load_file(source / "model.safetensors"))
    kept = {name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, source / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe", "mixtral", "granitemoe", "gpt2"])
def test_the_result_is_that_of_quantizing_in_memory(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(convert_files, "SHARD_BYTES", 30_000)
    model, out = build(kind), tmp_path / "out"
    model.save_pretrained(tmp_path / "floats", max_shard_size="100KB")
    ran = f4gemm("convert --precision W4A4 --precision 1=w4a8", tmp_path / "floats", out)
    assert ran.status == 0 and "100%" in ran.err
    assert "no use" not in ran.err
    assert ("only f4gemm reads" in ran.err) == (kind == "gpt2")
    assert len(list(out.glob("model-*.safetensors"))) > 1
    assert_same(from_pretrained(out), quantize_model(model, precision={"1": "w4a8"}))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_vision_language_model_with_stacks_either_way_round(tmp_path, transposed):
    text = build("qwen3_moe", moe_intermediate_size=64, head_dim=32).config.to_diff_dict()
    text |= {"model_type": "qwen3_vl_moe_text"}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=VISION | {"depth": 1})
    model = transformers.Qwen3VLMoeForConditionalGeneration(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path / "floats", save_original_format=False)
    if transposed:  # down_proj is square, so its own shape does not tell
        rewrite(tmp_path / "floats", lambda s: s | {k: t.mT for k, t in s.items() if t.dim() == 3})
    ran = f4gemm("convert --exclude o_proj", tmp_path / "floats", tmp_path / "out")
    assert "visual.blocks.0.mlp.linear_fc2 stays in floats" in ran.err
    quantize_model(model, ["lm_head", "o_proj", "mlp.linear_fc2"], precision="w4a16")
    assert_same(from_pretrained(tmp_path / "out"), model)


def test_the_report_and_the_other_files(folders):
    source, out = folders
    for name in ("tokenizer.json", "LICENSE", "pytorch_model.bin", ".gitattributes"):
        (source / name).write_text(name)
    rewrite(source, lambda tensors: tensors | {"mtp.proj.weight": torch.ones(2, 32)})
    report = f4gemm("convert --json --exclude self_attn", source, out).json
    (up,) = (layer for layer in report["layers"] if layer["name"] == UP)
    weight = load_file(source / "model.safetensors")[f"{UP}.weight"]
    error = float((fake_quant(weight) - weight).norm() / weight.norm())
    assert up == {
        "name": UP,
        "precision": "w4a16",
        "weights": 96 * 64,
        "error": pytest.approx(error),
    }
    assert len(report["layers"]) == 6
    assert report["bytes_after"] == (out / "model.safetensors").stat().st_size
    written = {"config.json", "generation_config.json", "model.safetensors"}
    assert set(os.listdir(out)) == written | {"tokenizer.json", "LICENSE"}
    assert (out / "LICENSE").read_text() == "LICENSE"
    excluded = json.loads((out / "config.json").read_text())["quantization_config"]["exclude"]
    assert {"lm_head", "mtp.proj", "model.layers.0.self_attn.q_proj"} <= set(excluded)
    assert f"{UP}  " in f4gemm("convert", source, out.with_name("again")).out


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, f"lacks {UP}.weight"),
        (torch.ones(96, 32), "[96, 32] in the checkpoint"),
        (torch.ones(96, 64).byte(), "is U8"),
        (torch.full((96, 64), torch.inf), f"{UP}.weight holds NaN or infinity"),
    ],
)
def test_a_bad_tensor_is_named_and_leaves_nothing(folders, value, message):
    source, out = folders
    rewrite(source, lambda tensors: tensors | {f"{UP}.weight": value})
    ran = f4gemm("convert", source, out)
    assert ran.status == 2 and message in ran.err
    assert os.listdir(out.parent) == ["floats"]


@pytest.mark.parametrize(("name", "status"), [(f"{UP}.bias", 2), ("draft.weight", 0)])
def test_a_tensor_that_the_model_has_no_use_for_is_named(folders, name, status):
    source, out = folders
    rewrite(source, lambda tensors: tensors | {"embeddings.position_ids": torch.arange(8)})
    assert "no use" not in f4gemm("convert", source, out.with_name("harmless")).err
    rewrite(source, lambda tensors: tensors | {name: torch.ones(96)})
    ran = f4gemm("convert", source, out)
    assert ran.status == status and f"such as {name!r}" in " ".join(ran.err.split())
    assert out.exists() == (status == 0)


@pytest.mark.parametrize(
    ("old", "new", "message"), [("{", "\ufeff{", "byte order mark"), ("silu", "sulu", "'sulu'")]
)
def test_a_config_that_transformers_cannot_use(folders, old, new, message):
    config = folders[0] / "config.json"
    config.write_text(config.read_text().replace(old, new, 1), encoding="utf-8")
    ran = f4gemm("convert", *folders)
    assert ran.status == 2 and message in ran.err


def test_bad_arguments(folders):
    source, out = folders
    packed = Path(__file__).parents[1] / "serving/exported/quark/w4a16"
    for options, paths, message in [
        ("--precision fp8", folders, "w4a16"),
        ("--precision w4a4 --precision w4a8", folders, "given twice"),
        ("--exclude *", folders, "no linear layer"),
        ("--device abacus", folders, "torch cannot use"),
        ("--device meta", folders, "holds no values"),
        ("", ("~no-such-user/model", out), "is no folder"),
        ("", (source, source), "which exists"),
        ("", (source / "config.json", out), "pass the folder"),
        ("", (source / "absent", out), "is no folder"),
        ("", (source.parent, out), "config.json"),
        ("", (packed, out), "pass a float checkpoint"),
    ]:
        ran = f4gemm(f"convert {options}", *paths)
        assert ran.status == 2 and message in ran.err
    assert not out.exists()


KILLED_AFTER_A_SHARD = """
import os, signal, sys
from f4gemm.serving import convert_files, folder
from f4gemm.tools.cli import main
save, convert_files.SHARD_BYTES = folder.save_file, 20_000
folder.save_file = lambda *a, **k: (save(*a, **k), os.kill(os.getpid(), signal.SIGKILL))
main(["convert", *sys.argv[1:]])
"""


def test_a_kill_leaves_no_checkpoint_and_the_next_run_names_the_draft(folders):
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_A_SHARD, *folders])
    assert killed.returncode == -signal.SIGKILL and not folders[1].exists()
    ran = f4gemm("convert", *folders)
    assert ran.status == 0 and "left from an unfinished save" in ran.err


@pytest.mark.downloads
@pytest.mark.parametrize("precision", ["w4a16", "w4a8", "w4a4", "w4a4 --precision 1=w4a8"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt_oss"])
def test_quark_reads_the_result(tmp_path, kind, precision):
    """In float32, since Quark quantizes bfloat16 activations only on a GPU."""
    from quark.torch import import_model_from_safetensors
    from quark.torch.utils.llm import preprocess_for_quantization

    out = tmp_path / "out"
    build(kind, initializer_range=0.1).save_pretrained(tmp_path / "floats")
    options = f"--precision {precision} --exclude k_proj"
    assert f4gemm(f"convert {options}", tmp_path / "floats", out).status == 0
    theirs, ours = build(kind), from_pretrained(out)  # theirs starts with other weights
    preprocess_for_quantization(theirs, reload=True)
    expected = import_model_from_safetensors(theirs, str(out))(TOKENS).logits
    errors = (ours(TOKENS).logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < (0.01 if precision == "w4a16" else 1e-5)  # W4A16 rounds to bfloat16
