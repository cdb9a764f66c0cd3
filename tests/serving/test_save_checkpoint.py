"""What `save_checkpoint` writes, and what it leaves when it fails."""

import copy
import json
import os
import re
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

import f4gemm
from f4gemm import ArgumentError, Linear, load_checkpoint, save_checkpoint
from f4gemm.serving import folder
from support.checkpoints import FLOAT_LAYERS, QUARK, QUARK_LAYER, UP, write
from support.serving import TOKENS, Tiny


@pytest.mark.parametrize("shard_bytes", [folder.SHARD_BYTES, 8000])
def test_what_we_save_loads_to_the_same_bits(tmp_path, monkeypatch, shard_bytes):
    monkeypatch.setattr(folder, "SHARD_BYTES", shard_bytes)
    model = f4gemm.quantize_model(Tiny(), ["lm_head", "gate"], rounding="up")
    model.layers[1]["down_proj"].rounding = "floor"
    for name, precision in ((UP, "w4a8"), ("layers.1.up_proj", "w4a16")):
        model.get_submodule(name).rounding, model.get_submodule(name).precision = "even", precision
    with pytest.warns(f4gemm.F4gemmWarning, match="only f4gemm can load"):
        save_checkpoint(model, tmp_path / "a" / "b")
    files = list((tmp_path / "a" / "b").glob("*.safetensors"))
    assert (len(files) > 1) == (shard_bytes == 8000)
    loaded = load_checkpoint(tmp_path / "a" / "b", Tiny(7))
    assert torch.equal(loaded(TOKENS), model(TOKENS))
    assert repr(loaded) == repr(model)


def test_what_we_save_is_what_quark_would(tmp_path):
    theirs = write(tmp_path, QUARK)
    save_checkpoint(f4gemm.quantize_model(Tiny(), ["lm_head", "gate"]), tmp_path / "ours")
    torch.testing.assert_close(
        load_file(tmp_path / "ours/model.safetensors"),
        load_file(theirs / "model-0.safetensors"),
        rtol=0,
        atol=0,
    )
    config = json.loads((tmp_path / "ours/config.json").read_text())["quantization_config"]
    assert sorted(config["exclude"]) == sorted(FLOAT_LAYERS)
    for name, spec in QUARK_LAYER.items():
        assert config["global_quant_config"][name].items() >= spec.items()


def test_a_shared_layer_and_a_k_off_the_block(tmp_path):
    layer = torch.nn.Linear(50, 50)
    floats = torch.nn.Sequential(layer, layer)
    model, x = f4gemm.quantize_model(copy.deepcopy(floats)), torch.ones(2, 50)
    save_checkpoint(model, tmp_path)
    assert torch.equal(load_checkpoint(tmp_path, floats)(x), model(x))


def test_a_compiled_model_keeps_the_names_of_the_plain_one(tmp_path):
    model = f4gemm.quantize_model(torch.compile(Tiny(), backend="eager"), "re:lm_head")
    assert type(model.lm_head) is torch.nn.Linear
    save_checkpoint(model, tmp_path)
    assert "embed.weight" in load_file(tmp_path / "model.safetensors")
    plain, compiled = Tiny(7), torch.compile(Tiny(8), backend="eager")
    assert load_checkpoint(tmp_path, compiled) is compiled
    torch.testing.assert_close(compiled.state_dict(), model.state_dict())
    assert torch.equal(load_checkpoint(tmp_path, plain)(TOKENS), model._orig_mod(TOKENS))


def test_an_empty_folder_is_filled_in_place_with_files_as_readable_as_any(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_checkpoint(torch.nn.Sequential(Linear(32, 32)), ".")
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]
    (tmp_path / "usual").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_saving_never_overwrites_or_leaves_half(tmp_path, monkeypatch):
    model = torch.nn.Sequential(Linear(32, 32))
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ArgumentError, match="new or empty folder"):
        save_checkpoint(model, tmp_path)

    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(folder, "save_file", full_disk)
    with pytest.raises(ArgumentError, match="No space left"):
        save_checkpoint(model, tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    (tmp_path / "empty").mkdir()
    with pytest.raises(ArgumentError, match="No space left"):
        save_checkpoint(model, tmp_path / "empty")
    assert not list((tmp_path / "empty").iterdir())


@pytest.mark.parametrize("existing", [False, True])
def test_the_next_save_names_what_a_killed_one_left(tmp_path, monkeypatch, existing):
    model, path = torch.nn.Sequential(Linear(32, 32)), tmp_path / "model[1]"
    if existing:
        path.mkdir()
    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(folder.shutil, "rmtree", lambda *_, **__: None)  # as SIGKILL skips it
        killed.setattr(folder.shutil, "copymode", Mock(side_effect=KeyboardInterrupt))
        save_checkpoint(model, path)
    (left,) = tmp_path.rglob("*.tmp")
    refusal = pytest.raises(ArgumentError, match="new or empty") if existing else nullcontext()
    with pytest.warns(f4gemm.F4gemmWarning, match=re.escape(str(left))), refusal:
        save_checkpoint(model, path)
