"""Rows from a later f4gemm: never applied, reported once, and kept when a table is rewritten."""

import csv

import pytest

from f4gemm._errors import F4gemmWarning
from f4gemm.tables.lookup import lookup
from f4gemm.tables.reader import read_table
from f4gemm.tools.cli import main
from f4gemm.tools.tune.store import store_rows
from support.table_rows import row

LATER = """\
schema,arch,compute_units,op,precision,experts,top_k,M,N,K,kernel,splits,origin,us,Block Size
2,gfx950,256,gemm,w4a4,,,64,4096,1024,32x128,1,measured,9.5,
2,gfx950,256,attention,w4a4,32,4,64,4096,1024,new,1,measured,1.5,
2,gfx950,256,attention,w4a4,32,4,65,4096,1024,new,1,measured,1.5,
2,gfx950,256,gemm,w4a6,,,64,4096,1024,new,1,measured,1.5,
2,gfx950,256,gemm,w4a4,32,4,64,4096,1024,new,1,measured,1.5,
2,gfx950,256,gemm,w4a4,,,64,4096,1024,32x128,1,measured,1.125,16
3,gfx950,any,gemm,w4a4,,,1..64,4096,1024,new,auto,guessed,1.5,
"""


def cells(text):
    lines = csv.DictReader(text.splitlines())
    return [{title: cell for title, cell in line.items() if cell} for line in lines]


def test_each_cause_is_one_warning_and_the_other_rows_apply(tmp_path):
    (tmp_path / "t.csv").write_text(LATER)
    with pytest.warns(F4gemmWarning) as given:
        for m in (64, 63):
            matches = lookup("gfx950", 256, "gemm", m, 4096, 1024, [tmp_path / "t.csv"])
            assert [match.row.us for match in matches] == [9.5]
    causes = ["3: this row and 1 more", "'w4a6'", "gemm is dense", "'Block Size'", "schema is 3"]
    for warning, cause in zip(given, causes, strict=True):
        assert cause in str(warning.message)


@pytest.mark.filterwarnings("ignore::f4gemm.F4gemmWarning")
@pytest.mark.parametrize("semicolons", [False, True])
def test_tune_and_merge_keep_them(tmp_path, semicolons):
    path, merged = tmp_path / "t.csv", tmp_path / "merged.csv"
    european = LATER.replace(",", ";").replace(".5", ",5").replace(".125", ",125")
    path.write_text(european if semicolons else LATER)
    (tmp_path / "copy.csv").write_text(LATER)
    assert main(["table", "merge", str(path), str(tmp_path / "copy.csv"), "-o", str(merged)]) == 0
    assert cells(merged.read_text()) == cells(LATER)
    for m in (1, 2):
        store_rows(path, [row(m)])
    assert cells(path.read_text())[2:] == cells(LATER)


def test_schema_1_still_ignores_further_columns(tmp_path):
    (tmp_path / "t.csv").write_text(
        "schema,arch,compute_units,op,M,N,K,kernel,splits,origin,precision,experts,note\n"
        "1,gfx950,256,gemm,64,4096,1024,32x128,1,measured,w4a8,8,mine\n"
    )
    table = read_table(tmp_path / "t.csv")
    assert [row.key[-3:] for row in table.rows] == [("w4a4", 0, 0)]
    assert table.has_extra_values and not table.skipped


def test_a_later_schema_may_have_other_columns(tmp_path):
    (tmp_path / "t.csv").write_text("schema,gpu,M,N,K\n3,x,1,2,32\n")
    assert [row.cells["gpu"] for row in read_table(tmp_path / "t.csv").skipped] == ["x"]


def test_a_column_of_notes_changes_no_meaning(tmp_path):
    (tmp_path / "t.csv").write_text(LATER.replace("Block Size", "Notes"))
    table = read_table(tmp_path / "t.csv")
    assert ([row.us for row in table.rows], table.has_extra_values) == ([9.5, 1.125], True)
