"""`table export`, read back by the Python of the amd-aiter wheel."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from f4gemm import explain
from f4gemm.hsaco.catalog import symbol_of
from f4gemm.tables.lookup import DATA, rows_in_use
from f4gemm.tools.tune import command as tune
from support.aiter_files import tuned_table
from support.serving import assert_rounded, fake_quant, randn
from support.table_rows import row, table

from .cli import f4gemm
from .scripted_gpu import ScriptedGpu

SCRIPT = Path(__file__).with_name("aiter_lookup.py")
SYMBOL_256X256 = "_ZN5aiter42f4gemm_bf16_per1x32Fp4_BpreShuffle_256x256E"
SYMBOL_96X128 = "_ZN5aiter41f4gemm_bf16_per1x32Fp4_BpreShuffle_96x128E"


@pytest.fixture
def aiter_launches(tmp_path):
    tuned_table()
    if metadata.version("amd-aiter") != "0.1.7.post2.dev18":
        pytest.skip("the stand-ins for aiter's GPU modules fit 0.1.7.post2.dev18")

    def launches(tables, shapes):
        variables = {
            "AITER_CONFIG_GEMM_A4W4": os.pathsep.join(map(str, tables)),
            "AITER_JIT_DIR": str(tmp_path / "jit"),
        }
        ran = subprocess.run(
            [sys.executable, "-B", SCRIPT],
            input=json.dumps(shapes),
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)

    return launches


def test_aiter_launches_the_same_from_an_export_as_from_its_own_table(tmp_path, aiter_launches):
    shapes = [(row.m, row.n, row.k) for row in rows_in_use(DATA / "gfx950.csv")]
    assert f4gemm("table export", DATA / "gfx950.csv", "-o", tmp_path / "out.csv").status == 0
    launches = aiter_launches([tmp_path / "out.csv"], shapes)
    assert launches == aiter_launches([tuned_table()], shapes)
    assert [symbol[:3] for symbol, _ in launches] == ["_ZN"] * 784


def test_aiter_joins_an_export_with_its_own_table(tmp_path, aiter_launches):
    rows = [
        row(64, "256x256", splits=2),
        row(64, "32x128", op="quant_gemm"),  # aiter's reader fails on a repeated shape
        row(65, "96x128", us=None, error=None),
        row(66, "packed_16x32"),
    ]
    out = tmp_path / "out.csv"
    assert f4gemm("table export", table(tmp_path / "t.csv", *rows), "-o", out).status == 0
    shapes = [(64, 4096, 1024), (65, 4096, 1024), (66, 4096, 1024), (16384, 16384, 16384)]
    launches = aiter_launches([out, tuned_table()], shapes)
    theirs = ["Composable Kernel", 0]
    assert launches == [[SYMBOL_256X256, 1], [SYMBOL_96X128, 0], ["", 0], theirs]


def test_from_aiter_to_f4gemm_and_back(tmp_path, monkeypatch, pytestconfig, hip, aiter_launches):
    """Change the imports, tune a model from its config, use the rows, and hand them to aiter."""
    from f4gemm.aiter import QuantType, gemm_a4w4, get_hip_quant
    from f4gemm.aiter.ops.shuffle import shuffle_weight

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    shapes = [(8, 384, 256), (8, 256, 128), (8, 512, 256), (8, 256, 256)]
    ours, theirs, updated = (tmp_path / f"{name}.csv" for name in ("ours", "theirs", "updated"))
    theirs.write_text(tuned_table().read_text() + "256,8,512,256,0,0,9,a4w4_blockscale,0,0,0\n")

    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    monkeypatch.setenv("F4GEMM_KERNELS", "aiter")
    winners = {shape: explain(*shape, op="gemm")["ranking"][1] for shape in shapes}
    assert len(set(winners.values())) == 1, "the script needs one winner that is no default"
    (winner,) = set(winners.values())
    monkeypatch.setattr(tune, "partial", lambda *_: ScriptedGpu(tmp_path / "log", {winner: 1}))
    brief = "--max-candidates 2 --warmup 0 --iters 2 --cold-mib 1"
    ran = f4gemm(f"tune --op gemm --tp 2 -m 8 {brief} --config", tmp_path, "-o", ours)
    assert ran.status == 0 and "qkv_proj: gemm 8x384x256" in ran.err
    assert f4gemm("table check --json", ours).json == {"rows": 4, "faults": 0, "findings": []}

    monkeypatch.setenv("F4GEMM_TABLES", str(ours))
    monkeypatch.setenv("F4GEMM_MISS_LOG", str(tmp_path / "misses.csv"))
    quantize = get_hip_quant(QuantType.per_1x32)
    for m, n, k in shapes:
        x, weight = randn(m, k), randn(n, k, seed=1)
        (x_q, x_scale), (w_q, w_scale) = quantize(x, shuffle=True), quantize(weight, shuffle=True)
        y = gemm_a4w4(x_q, shuffle_weight(w_q), x_scale, w_scale)
        assert hip.launches[-1].symbol == symbol_of(winner)
        assert_rounded(y, fake_quant(x, "up") @ fake_quant(weight, "up").T)
    assert not (tmp_path / "misses.csv").exists()

    ran = f4gemm("table export --json", ours, "--update", theirs, "-o", updated)
    assert ran.json["left_out"] == {"it is unsafe without f4gemm's padding": 1}  # K = 128
    old, new = (path.read_text().splitlines() for path in (theirs, updated))
    assert (new[:923], len(new)) == (old[:923], 1 + 922 + 3)
    del shapes[1]
    launches = aiter_launches([updated], [*shapes, (16384, 16384, 16384)])
    assert launches == [[symbol_of(winner), 0]] * 3 + [["Composable Kernel", 0]]
