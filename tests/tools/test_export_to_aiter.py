"""`table export`, read back by the Python of the amd-aiter wheel."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from f4gemm.tables.lookup import DATA, rows_in_use
from support.aiter_files import tuned_table
from support.table_rows import row, table

from .cli import f4gemm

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
