"""Files that the last release wrote give that release's results. See make_stored_files.py."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import f4gemm
from f4gemm import Linear

STORED = Path(__file__).with_name("stored")
RECORDED = json.loads((STORED / "recorded.json").read_text())
RESULTS = load_file(STORED / "results.safetensors")


def check(layer, name, k, backend):
    """Sums this short are exact in float32, so every backend gives the same bits."""
    result = layer.to(backend.device)(RESULTS["x"][:, :k].to(backend.device))
    torch.testing.assert_close(result.cpu(), RESULTS[name], rtol=0, atol=0)


def float_model():
    return nn.Sequential(nn.Linear(50, 64), nn.ReLU(), nn.Linear(64, 20))


def test_a_state_dict(backend):
    layer, state = Linear(64, 32, dtype=torch.bfloat16), torch.load(STORED / "state_dict.pt")
    layer.load_state_dict(state)
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)
    check(layer, "plain", 64, backend)


def test_a_layer_saved_whole(backend):
    layer = torch.load(STORED / "linear.pt", weights_only=False)
    assert type(layer) is Linear
    check(layer, "plain", 64, backend)


def test_a_pickled_layer_with_a_ragged_k_and_options(backend):
    layer = pickle.loads((STORED / "ragged_linear.pickle").read_bytes())
    assert (layer.precision, layer.rounding, layer.batch_invariant) == ("w4a4", "floor", True)
    assert layer.packed_weight.shape == (25, 50)
    check(layer, "ragged", 50, backend)
    check(layer.row_shard(0, 1), "ragged", 50, backend)


def test_a_checkpoint(backend):
    check(f4gemm.load_checkpoint(STORED / "checkpoint", float_model()), "model", 50, backend)


def test_a_checkpoint_is_saved_again_as_it_was(tmp_path):
    f4gemm.save_checkpoint(f4gemm.load_checkpoint(STORED / "checkpoint", float_model()), tmp_path)
    old, new = STORED / "checkpoint", tmp_path
    assert (new / "config.json").read_text() == (old / "config.json").read_text()
    tensors = (load_file(folder / "model.safetensors") for folder in (new, old))
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize("row", RECORDED["choices"], ids=lambda r: f"{r['arch']}-{r['shape'][0]}")
def test_a_table(row):
    choice = f4gemm.explain(*row["shape"], arch=row["arch"], tables=[STORED / "table.csv"])
    assert {key: choice[key] for key in row["choice"]} == row["choice"]


@pytest.mark.parametrize("name", RECORDED["operators"])
def test_operators_still_take_the_calls_in_exported_programs(name):
    released = torch._C.parse_schema(RECORDED["operators"][name])
    assert getattr(torch.ops.f4gemm, name).default._schema.is_backward_compatible_with(released)
