import csv
import json

import pytest

from f4gemm.tables.lookup import DATA
from f4gemm.tables.reader import read_table
from f4gemm.tools import cli
from support.aiter_files import aiter_file, tuned_table
from support.table_rows import row, table


@pytest.fixture
def run(capsys):
    def run(*arguments):
        """Runs as text and then as JSON, and gives the status, the text and the JSON."""
        command = ["table", *map(str, arguments)]
        status, text = cli.main(command), capsys.readouterr().out
        assert cli.main([*command, "--json"]) == status
        return status, text, json.loads(capsys.readouterr().out)

    return run


def lines_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_show_filters_the_tables_in_use(run):
    status, text, rows = run("show", "-m", 1, "-n", 2112, "-k", 7168, "--arch", "gfx950")
    assert (status, [(r["kernel"], r["op"]) for r in rows]) == (0, [("32x128", "gemm")])
    assert "AMD" in text


def test_each_precision_has_its_own_rows(run, tmp_path):
    rows = [row(op="quant_gemm", precision=each) for each in ("w4a4", "w4a8", "w4a16")]
    path, out = table(tmp_path / "t.csv", *rows), tmp_path / "out.csv"
    assert [r["precision"] for r in run("show", path, "--precision", "w4a8")[2]] == ["w4a8"]
    assert run("merge", path, "-o", out)[2]["rows"] == 3
    assert run("export", path, "-o", out)[2]["left_out"] == {"aiter's table is for w4a4 only": 2}
    changes = run("diff", path, table(out, *rows[:2]))[2]
    assert [(c["old"]["precision"], c["new"]) for c in changes] == [("w4a16", None)]
    assert "at w4a8: it runs only w4a4, not w4a8" in run("check", path)[1]


def test_the_tables_that_we_ship_pass_check(run):
    status, _, report = run("check")
    assert (status, report["findings"]) == (0, [])
    assert report["rows"] >= 784


def test_check_names_each_fault(run, tmp_path):
    rows = {
        row(1): None,
        row(1, "32x128", us=9.0): "duplicate",
        row(2, "256x256", n=2880): "unsafe",
        row(3, "32x128", splits=2): "unsafe",
        row(4, "noBpreShuffle_256x256"): "unsafe",
        row(5, k=100): "unsafe",
        row(6, "33x128"): "unknown",
        row(7, arch="sm90"): "unknown",
        row(8, arch="gfx1250"): "other GPU",
        row(9, "packed_16x32", splits=2): None,
    }
    status, text, report = run("check", table(tmp_path / "t.csv", *rows))
    found = {finding["row"]["M"]: finding["kind"] for finding in report["findings"]}
    assert (status, found) == (1, {row.m: kind for row, kind in rows.items() if kind})
    assert "10 rows checked, 6 unsafe or unknown" in text


def test_check_finds_amds_ragged_rows(run):
    _, _, report = run("check", tuned_table())
    assert [f["row"]["N"] for f in report["findings"]].count(800) == 10
    assert report["faults"] == 12


def test_merge(run, tmp_path):
    first = table(tmp_path / "a.csv", row(1, "a", us=9.0), row(2, "a", origin="modelled"))
    second = table(tmp_path / "b.csv", row(1, "b"), row(2, "b", us=99.0), row(3, "b"))
    out = tmp_path / "out.csv"
    for flags, expected in (([], "abb"), (["--fastest"], "bbb")):
        status, _, report = run("merge", first, second, "-o", out, *flags)
        assert (status, report["rows"]) == (0, 3)
        assert "".join(line["kernel"] for line in lines_of(out)) == expected


def test_merge_reports_unsafe_rows_and_can_drop_them(run, tmp_path, capsys):
    safe = table(tmp_path / "safe.csv", row(16384, "96x128", n=800, k=5120))
    files, out = [tuned_table(), safe], tmp_path / "out.csv"
    cli.main(["table", "merge", *map(str, files), "-o", str(out)])
    notes = capsys.readouterr().err
    assert (notes.count(": unsafe: "), "--drop-unsafe" in notes) == (12, True)
    report = run("merge", *files, "-o", out, "--drop-unsafe")[2]
    left_out = {"it names no code object": 126, "it is unsafe or unknown": 12}
    assert (report["rows"], report["left_out"]) == (785, left_out)
    assert run("check", out)[0] == 0


def test_check_names_the_rows_that_no_call_will_use(run, tmp_path):
    """AMD measured the GEMM alone at M = 1 and 64. That says nothing of a fused kernel."""
    guess = {"n": 1280, "k": 8192, "origin": "modelled"}
    first = table(tmp_path / "a.csv", row(5), row(6, "256x256", n=2880))
    rows = (
        row(5),
        row(6, n=2880),
        row(1, **guess),
        *(row(m, op="quant_gemm", **guess) for m in (1, 64)),
    )
    findings = run("check", first, table(tmp_path / "b.csv", *rows))[2]["findings"]
    unused = [(f["row"]["op"], f["row"]["M"]) for f in findings if f["kind"] == "duplicate"]
    assert sorted(unused) == [("gemm", 1), ("gemm", 5), ("quant_gemm", 64)]


def test_an_update_keeps_aiters_columns_order_and_other_rows(run, tmp_path):
    theirs, out = tmp_path / "theirs.csv", tmp_path / "out.csv"
    header = "gfx,cu_num,M,N,K,kernelId,splitK,us,kernelName,libtype\n"
    kept = "gfx950,256,1,4096,1024,-1,0,-1,a4w4_blockscale,ck\n"
    kept += "gfx942,256,64,4096,1024,3,0,2.50,x,ck\n"
    replaced = "gfx950,256,64,4096,1024,7,0,9.0,a4w4_blockscale,ck\n"
    theirs.write_text(header + replaced + kept + replaced)
    ours = table(tmp_path / "ours.csv", row(64), row(65))
    assert run("export", ours, "--update", theirs, "-o", out)[2]["rows"] == 4
    lines = out.read_text().splitlines(keepends=True)
    assert (lines[0], "".join(lines[2:4])) == (header, kept)
    assert [(row.m, row.config.kernel) for row in read_table(out).rows] == [
        (64, "64x128"),
        (65, "64x128"),
    ]
    for mistake in (["--update", ours], ["--update", out], ["--update", theirs, "--gfx"]):
        assert run("export", ours, "-o", out, *mistake)[0] == 2


@pytest.mark.parametrize("command", ["merge", "export"])
def test_an_input_is_never_rewritten(run, tmp_path, command):
    path = table(tmp_path / "t.csv", row())
    before = path.read_bytes()
    (tmp_path / "link.csv").symlink_to(path)
    assert run(command, path, "-o", tmp_path / "link.csv")[0] == 2
    assert path.read_bytes() == before


def test_diff(run, tmp_path):
    old = table(tmp_path / "old.csv", row(1), row(2), row(3))
    new = table(tmp_path / "new.csv", row(2, us=1.0), row(3, "96x128"), row(4))
    _, text, changes = run("diff", old, new)
    sides = [[side and side["M"] for side in change.values()] for change in changes]
    assert sides == [[1, None], [3, 3], [None, 4]]
    assert "3 shapes differ" in text
    assert run("diff", tuned_table(), DATA / "gfx950.csv")[2] == []


def test_export_gives_aiter_back_its_own_rows(run, tmp_path):
    theirs = {(line["M"], line["N"], line["K"]): line for line in lines_of(tuned_table())}
    run("export", DATA / "gfx950.csv", "-o", tmp_path / "out.csv")
    exported = lines_of(tmp_path / "out.csv")
    assert len(exported) == 784
    for line in exported:
        original = theirs[line["M"], line["N"], line["K"]]
        assert list(line) == list(original)  # aiter refuses to join files whose columns differ
        assert all(line[key] == original[key] for key in ("cu_num", "splitK", "kernelName"))
        for key in ("us", "tflops", "bw"):
            assert float(line[key]) == pytest.approx(float(original[key]), rel=1e-3, abs=0.011)


def test_export_leaves_out_what_aiter_cannot_run(run, tmp_path):
    rows = [
        row(64, "256x256", splits=2),
        row(64, "32x128", op="quant_gemm"),
        row(2, "packed_16x32"),
        row(3, origin="modelled"),
        row(4, k=320),
        row(5, "192x256", n=2880),
    ]
    out = tmp_path / "out.csv"
    _, _, report = run("export", table(tmp_path / "t.csv", *rows), "-o", out, "--gfx")
    assert (report["rows"], sum(report["left_out"].values())) == (1, 5)
    (line,) = lines_of(out)
    catalog = lines_of(aiter_file("aiter_meta/hsa/gfx950/f4gemm/f4gemm_bf16_per1x32Fp4.csv"))
    assert line["kernelName"] in [entry["knl_name"] for entry in catalog]
    assert (line["gfx"], line["splitK"]) == ("gfx950", "1")
    assert read_table(out).rows[0].config == rows[0].config
