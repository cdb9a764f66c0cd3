"""`bench` without a GPU: real kernels on the emulator, with stand-ins for graphs and Humming."""

import copy
import importlib.machinery
import itertools
import json
import os
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from f4gemm import dequantize, use_backend
from f4gemm.quant import reference
from f4gemm.tools import timing
from f4gemm.tools.bench import command, host, rows, untidy
from f4gemm.tools.operands import random_inputs

from .cli import f4gemm

SHAPE = "-m 3 -n 32 -k 128 --cold-mib 1"


class HummingLayer(torch.nn.Module):
    """The calls of humming-kernels 0.1.21 that `bench` makes. Dependent launch saves 1 µs."""

    error = 0.0

    def __init__(self, shape_n, shape_k, weight_config, input_config, torch_dtype, **_):
        super().__init__()
        self.us = 8 if input_config else 10

    def load_from_tensors(self, tensors):
        for name, tensor in tensors.items():
            setattr(self, name, torch.nn.Parameter(tensor, requires_grad=False))

    def transform(self):
        self.humming_config = object()

    def forward(self, inputs, tuning_config, use_pdl):
        ((low, high, config),) = json.loads(tuning_config)
        assert (low, high, config) == (2, 8, {"tile": 8, "use_pdl": use_pdl})
        out = reference.matmul(inputs.float(), self.weight, self.weight_scale)
        out *= 1 + self.error * (not use_pdl)
        out.us = self.us - use_pdl
        return out


@pytest.fixture
def writes(monkeypatch, emulated):
    """Makes `bench` run here. Lists, for each graph, whether its call wrote A first."""
    choices = [[0, 2, {"tile": 2}], [2, 8, {"tile": 8}], [8, 1 << 30, {"tile": 64}]]
    humming = types.SimpleNamespace(
        __spec__=importlib.machinery.ModuleSpec("humming", None),
        HummingLayer=HummingLayer,
        get_heuristics_config=lambda _: copy.deepcopy(choices),
    )
    for name in ("humming", "humming.layer", "humming.tune"):
        monkeypatch.setitem(sys.modules, name, humming)
    wrote = []

    def capture(call, copies, min_calls):
        wrote.append(call.__name__ == "write_then_call")
        return call(copies - 1), min_calls

    def replay_us(graphs, replays=None):
        return [getattr(out, "us", 20.0) for out, _ in graphs]

    monkeypatch.setattr(timing, "capture", capture)
    monkeypatch.setattr(timing, "replay_us", replay_us)
    monkeypatch.setattr(timing, "copy_count", lambda *_, **__: 2)
    monkeypatch.setattr(host, "burst_us", lambda burst, _: [5.0] * len(burst))
    monkeypatch.setattr(command, "_gpu", lambda: (torch.device("cpu"), "Test card"))
    return wrote


@pytest.mark.parametrize("flag", ["", "--back-to-back"])
def test_every_contender_is_timed_by_one_method(writes, flag):
    ran = f4gemm(f"bench {SHAPE} --json {flag}")
    (result,) = ran.json["results"]
    assert (ran.status, writes) == (0, [not flag] * 6)
    assert result["us"] == {"f4gemm": 20, "bf16": 20, "humming_a16": 9, "humming_a8": 7}
    assert ran.json["summary"]["given"]["vs_peer"] == pytest.approx(7 / 20)
    assert 0 < result["error"]["f4gemm"] < 2**-8
    assert "f4gemm 20.00, bf16 20.00, humming_a16 9.00, humming_a8 7.00 µs" in ran.err


def test_a_wrong_variant_fails_the_run_even_if_it_is_the_slower(writes, monkeypatch):
    monkeypatch.setattr(HummingLayer, "error", 0.03)
    ran = f4gemm(f"bench {SHAPE} --json")
    assert (ran.status, ran.json["results"][0]["wrong"]) == (1, ["humming_a16"])


def test_hummings_default_is_timed_where_it_is_neither_all_on_nor_all_off(writes, monkeypatch):
    seen, forward = set(), HummingLayer.forward

    def noting(layer, inputs, tuning_config, use_pdl):
        seen.add((layer.us, json.loads(tuning_config)[0][2]["use_pdl"], use_pdl))
        return forward(layer, inputs, '[[2, 8, {"tile": 8, "use_pdl": true}]]', True)

    monkeypatch.setattr(HummingLayer, "forward", noting)
    sys.modules["humming"].get_heuristics_config = lambda _: [[0, 8, {"use_pdl": True}]]
    assert f4gemm(f"bench {SHAPE}").status == 0
    assert {us for us, gemm, quantizer in seen if gemm and not quantizer} == {8}  # fp8 only
    assert len(seen) == 5


def test_precisions_share_the_peers_and_w4a16_meets_no_fp8(writes, tmp_path):
    pytest.importorskip("matplotlib")
    files = "--save", tmp_path / "r.json", "--plot", tmp_path / "r.svg"
    ran = f4gemm(f"bench {SHAPE} --precision w4a16 --precision w4a8 --precision w4a4", *files)
    saved = json.loads((tmp_path / "r.json").read_text())
    assert (ran.status, len(writes)) == (0, 3 + 5)
    leads = {label: round(20 * means["vs_peer"]) for label, means in saved["summary"].items()}
    assert leads == {"given w4a16": 9, "given w4a8": 7, "given": 7}
    assert "given w4a16" in ran.out and "given w4a16" in (tmp_path / "r.svg").read_text()


def test_untidy_data_is_checked_and_timed_beside_gaussian(writes, monkeypatch):
    monkeypatch.setattr(timing, "replay_us", lambda graphs: [10.0, *[25.0] * (len(graphs) - 1)])
    ran = f4gemm("bench untidy -m 3 -n 256 -k 256 --precision w4a16")
    assert ran.status == 0 and all(writes)
    assert re.findall(r"^(\S.*?) +2\.50?$", ran.out, re.MULTILINE) == list(untidy.CASES)[1:]


@pytest.mark.parametrize(
    ("case", "weight_blocks", "activation_blocks"),
    [
        ("gaussian", 0, 0),
        ("tiny weight block", 1 / 1024, 0),
        ("tiny weight columns", 1 / 4, 0),
        ("tiny activation columns", 0, 1 / 4),
        ("stale padding token", 0, 0.8 / 64),
        ("30% zero weight blocks", 0.3, 0),
        ("random weight scales", 0.85, 0),
        ("random scales in both", 0.8, 0.8),
    ],
)
def test_untidy_cases_put_that_share_of_blocks_far_from_1(case, weight_blocks, activation_blocks):
    a, _, codes, scales = inputs = random_inputs(64, 64, 512, torch.device("cpu"))
    draw = torch.Generator().manual_seed(0)
    untidy.CASES[case](untidy.Operands(a, [(codes, scales)], 108, draw))
    for values, share in (dequantize(codes, scales), weight_blocks), (a, activation_blocks):
        binades = values.view(-1, 32).abs().amax(1).log2().abs()
        assert (binades > 20).float().mean() == pytest.approx(share, rel=0.25)
    assert inputs.product("w4a16").float().isfinite().all()


def test_an_expert_layer_is_checked_under_both_routings(writes, monkeypatch):
    monkeypatch.setattr(rows, "_layer_peers", dict)  # they need a GPU or Triton's interpreter
    ran = f4gemm("bench -m 3 -n 32 -k 64 --experts 4 --top-k 2 --json")
    seen = {(r["group"], r["precision"]): r["error"]["f4gemm"] for r in ran.json["results"]}
    assert set(seen) == set(itertools.product(("uniform 3", "skewed 3"), ("w4a16", "w4a8")))
    assert ran.status == 0 and all(0 < error < 6e-3 for error in seen.values())


def test_tuned_checks_and_times_a_candidate(writes):
    (result,) = f4gemm(f"bench {SHAPE} --tuned --json").json["results"]
    assert result["tuned_config"] and result["error"]["tuned"] < 2**-8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
def test_a_chained_call_finds_a_written_anew(dtype):
    a = torch.arange(256).to(dtype)
    call = timing.chained(lambda copy: a.clone(), a)
    a.zero_()
    assert torch.equal(call(0), torch.arange(256).to(dtype))


def test_host_time_gives_each_sequence_the_same_shapes(hip, monkeypatch):
    monkeypatch.setattr(host, "HOST_WEIGHTS", [(32, 128), (64, 256)])
    monkeypatch.setattr(host, "LARGEST_M", 300)
    monkeypatch.setattr(
        host, "time", types.SimpleNamespace(perf_counter=itertools.count().__next__)
    )
    monkeypatch.setattr(command, "_gpu", lambda: (torch.device("cpu"), "Test card"))
    monkeypatch.setattr(host.changing_m_us, "__defaults__", ("w4a4", 40))
    shapes, burst_us = [], host.burst_us

    def noting(burst, device):
        shapes.append([call.args[0].shape for call in burst])
        return burst_us(burst, device)

    monkeypatch.setattr(host, "burst_us", noting)
    hip.on_launch = lambda launch: 0
    ran = f4gemm("bench --host-time --json")
    tick = {"median": 1e6, "mean": 1e6}
    names = "random_m", "repeated_m", "later_random_m", "bf16"
    assert ran.json["host_time"] == {"w4a4": dict.fromkeys(names, tick)}
    bursts = len(shapes) // len(names)
    paired, later, bf16 = shapes[: 2 * bursts], shapes[2 * bursts : -bursts], shapes[-bursts:]
    assert paired[0::2] == paired[1::2] == bf16 != later
    assert len({shape for burst in shapes for shape in burst}) > 30
    assert ran.json["results"] == [] and "repeated_m" in f4gemm("bench --host-time").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--precision w4a6", "'w4a4', 'w4a8', 'w4a16'"), ("--host-time --tuned", "need a set")],
)
def test_bad_input_needs_no_gpu(arguments, message):
    ran = f4gemm(f"bench {arguments}")
    assert ran.status == 2 and message in ran.err


@pytest.mark.hopper
def test_on_a_hopper_gpu():
    ran = f4gemm("bench -m 16 -n 2048 -k 1024 --cold-mib 64 --json")
    assert ran.status == 0
    assert {"f4gemm", "serial", "bf16", "floor"} <= ran.json["results"][0]["us"].keys()


def test_a_peer_that_raises_is_reported_and_the_rest_are_timed(writes, monkeypatch, tmp_path):
    monkeypatch.setattr(HummingLayer, "transform", lambda _: 1 / 0)
    ran = f4gemm(f"bench {SHAPE} -m 4 --peer bf16 --peer humming_a8 --save", tmp_path / "r.json")
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert ran.status == 1 and "humming_a8 failed: ZeroDivisionError" in ran.err
    assert [list(result["us"]) for result in results] == [["f4gemm", "bf16"]] * 2


def test_the_decode_example_checks_and_compares_every_stack(writes, monkeypatch, capsys):
    def forward(layer, inputs, tuning_config, use_pdl):
        return reference.matmul(inputs.float(), layer.weight, layer.weight_scale) * (
            1 + layer.error
        )

    monkeypatch.setattr(HummingLayer, "forward", forward)
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/decode_graphs.py"))["main"]
    sizes = "--device cpu --layers 2 --hidden 64 --batch 3 --repeats 1"
    arguments = f"{sizes} --peer humming --peer bf16 --precision w4a4 w4a16".split()
    with use_backend("reference"):
        main(arguments)
        lines = {
            row.split()[1]: row.split()[2:] for row in capsys.readouterr().out.splitlines()[2:]
        }
        assert list(lines) == ["read", "w4a4", "w4a16", "bf16", "humming_a16", "humming_a8"]
        fastest = min(float(lines[name][0]) for name in ("bf16", "humming_a16"))
        assert float(lines["w4a16"][2]) == pytest.approx(
            fastest / float(lines["w4a16"][0]), abs=0.02
        )
        monkeypatch.setattr(HummingLayer, "error", 0.03)
        with pytest.raises(SystemExit, match="humming_a16 is wrong at batch 3"):
            main(arguments)


def test_the_peers_expert_layers_are_right():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("interpreted_peers.py")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    ran = subprocess.run(
        [sys.executable, script], env=environment, stdout=subprocess.PIPE, check=True
    )
    errors = json.loads(ran.stdout)  # larger than on a GPU: the interpreter truncates to bf16
    assert len(errors) == 13 and all(error < 2e-2 for error in errors.values()), errors
