import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import f4gemm
from f4gemm._errors import ArgumentError, F4gemmWarning
from f4gemm.hsaco import search
from f4gemm.tables import misses
from f4gemm.tables.lookup import DATA, default_tables, lookup, tuned_sizes
from f4gemm.tables.shapes import read_shapes
from support.aiter_files import object_path
from support.table_rows import row, table


def found(m, tables, op="gemm", arch="gfx950"):
    matches = lookup(arch, 256, op, m, 4096, 1024, tables)
    return [(match.row.m, match.row.config.kernel, match.origin) for match in matches]


@pytest.mark.parametrize(
    ("m", "expected"),
    [
        (1, [1, 16]),
        (3, [16]),
        (17, []),
        (96, [96, 112, 128]),
        (97, [112, 128]),
        (128, [128]),
        (129, []),
        (5000, [8192]),
        (50_000, [8192]),
    ],
)
def test_exact_then_nearby(tmp_path, m, expected):
    path = table(tmp_path / "t.csv", *(row(m) for m in (1, 16, 96, 112, 128, 8192)))
    assert found(m, [path]) == [(x, "64x128", "table" if x == m else "nearby") for x in expected]


def test_a_decode_table_says_nothing_of_prefill(tmp_path):
    assert found(4096, [table(tmp_path / "t.csv", row(16), row(64))]) == []


def test_precedence(tmp_path):
    first = table(
        tmp_path / "first.csv",
        row(60, "slow", us=9.0),
        row(60, "fast", us=8.0),
        row(60, "guess", us=1.0, origin="modelled"),
        row(64, "near", us=1.0),
        row(60, "other card", compute_units=304),
        row(60, "other arch", arch="gfx942"),
        row(60, "other weight", k=2048),
    )
    second = table(tmp_path / "second.csv", row(60, "later", us=2.0))
    kernels = [kernel for _, kernel, _ in found(60, [first, second])]
    assert kernels == ["fast", "slow", "later", "guess", "near"]


def test_gemm_rows_inform_quant_gemm_on_gfx950_only(tmp_path):
    ops = ("gemm", "quant_gemm")
    rows = [row(64, op, op=op, arch=arch) for op in ops for arch in ("gfx950", "sm90")]
    tables = [table(tmp_path / "t.csv", *rows)]
    assert [k for _, k, _ in found(64, tables, "quant_gemm")] == ["quant_gemm", "gemm"]
    assert [k for _, k, _ in found(64, tables, "gemm")] == ["gemm"]
    assert [k for _, k, _ in found(64, tables, "quant_gemm", "sm90")] == ["quant_gemm"]


def test_a_row_serves_only_its_precision(tmp_path):
    rows = row(4096), row(8192, precision="w4a8"), row(4096, precision="w4a8"), row(5, k=2048)
    tables = [table(tmp_path / "t.csv", *rows)]
    for precision, expected in [("w4a4", [4096]), ("w4a8", [8192]), ("w4a16", [])]:
        matches = lookup("gfx950", 256, "gemm", 5000, 4096, 1024, tables, precision)
        assert [match.row.m for match in matches] == expected
    assert tuned_sizes("gfx950", 256, 4096, 1024, tables) == [4096, 8192]


def test_the_default_order(tmp_path, monkeypatch):
    configs = tmp_path / "aiter" / "configs"
    (configs / "model_configs").mkdir(parents=True)
    names = ["a.csv", "b.csv", "c.csv", configs / "a4w4_blockscale_tuned_gemm.csv"]
    names.append(configs / "model_configs" / "dsv3_a4w4_blockscale_tuned_gemm.csv")
    paths = [table(tmp_path / name, row(64, f"k{i}", us=9 - i)) for i, name in enumerate(names)]
    (configs / "model_configs" / "x_a4w4_blockscale_tuned_gemm.csv").write_text("broken")
    monkeypatch.setenv("F4GEMM_TABLES", f"{paths[0]}:{paths[1]}:")
    monkeypatch.setenv("AITER_CONFIG_GEMM_A4W4", str(paths[2]))
    monkeypatch.setattr(search, "aiter_root", lambda: tmp_path)
    with pytest.warns(F4gemmWarning, match="left out: .*x_a4w4"):
        assert default_tables("gfx950") == [*paths, DATA / "gfx950.csv"]
    assert [kernel for _, kernel, _ in found(64, None)] == ["k0", "k1", "k2", "k3", "k4"]
    assert paths[2] not in default_tables("sm90")


def test_missing_files(tmp_path, monkeypatch):
    monkeypatch.setenv("AITER_CONFIG_GEMM_A4W4", str(tmp_path / "gone.csv"))
    with pytest.warns(F4gemmWarning, match="AITER_CONFIG_GEMM_A4W4: no such file"):
        assert DATA / "gfx950.csv" in default_tables("gfx950")
    monkeypatch.setenv("F4GEMM_TABLES", str(tmp_path / "gone.csv"))
    with pytest.raises(ArgumentError, match=r"F4GEMM_TABLES: no such file: .*gone\.csv"):
        found(64, None)


def test_a_named_table_is_read_again_when_it_changes(tmp_path):
    for kernel in ("32x128", "96x128"):
        assert found(64, [table(tmp_path / "t.csv", row(64, kernel))]) == [(64, kernel, "table")]


def test_read_only_tables_that_share_a_key_load_untouched(tmp_path):
    object_path()
    paths = [table(tmp_path / f"{name}.csv", row(64, name)) for name in ("96x128", "32x128")]
    for path in paths:
        path.chmod(0o444)
    before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths]
    assert f4gemm.explain(64, 4096, 1024, op="gemm", tables=paths)["kernel"] == "96x128"
    assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths] == before


def test_an_unsafe_row_gives_way_to_the_next_with_a_warning(tmp_path):
    object_path()
    rows = row(64, "256x256", n=2880, us=1.0), row(64, "96x128", n=2880)
    with pytest.warns(F4gemmWarning, match=r"t\.csv:2: .*256x256"):
        plan = f4gemm.explain(64, 2880, 1024, op="gemm", tables=[table(tmp_path / "t.csv", *rows)])
    assert (plan["kernel"], plan["origin"]) == ("96x128", "table")


def test_amds_unsafe_rows_are_passed_over_quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert f4gemm.explain(16384, 800, 5120, op="gemm")["kernel"] != "128x512"


def test_the_miss_log_is_a_shape_list(tmp_path, monkeypatch):
    monkeypatch.setenv(misses.VARIABLE, str(tmp_path / "misses.csv"))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: misses.record_miss("gemm", m, 256, 512), range(1, 201)))
    misses.record_miss("gemm", 1, 256, 512)
    shapes = read_shapes(tmp_path / "misses.csv")
    assert sorted(shape[:4] for shape in shapes) == [("gemm", m, 256, 512) for m in range(1, 201)]


def test_a_log_without_precisions_can_be_continued(tmp_path, monkeypatch):
    (tmp_path / "misses.csv").write_text("op,M,N,K\ngemm,1,256,512\n")
    monkeypatch.setenv(misses.VARIABLE, str(tmp_path / "misses.csv"))
    misses.record_miss("quant_gemm", 2, 256, 512, "w4a16")
    misses.record_miss("quant_gemm", 3, 256, 512)
    shapes = read_shapes(tmp_path / "misses.csv")
    assert [(s.m, s.precision) for s in shapes] == [(1, "w4a4"), (2, "w4a16"), (3, "w4a4")]


def test_calls_log_their_misses_and_explain_does_not(tmp_path, monkeypatch, emulated):
    import torch

    monkeypatch.setenv(misses.VARIABLE, str(tmp_path / "misses.csv"))
    f4gemm.explain(5, 64, 512)
    b, b_scale = f4gemm.quantize(torch.randn(64, 512), shuffle=True)
    f4gemm.quant_gemm(torch.randn(3, 512).bfloat16(), f4gemm.shuffle_weight(b), b_scale)
    assert (
        tmp_path / "misses.csv"
    ).read_text() == "op,M,N,K,precision,experts,top_k\nquant_gemm,3,64,512,w4a4,,\n"


def test_a_modelled_row_is_still_a_miss(tmp_path, monkeypatch, emulated):
    import torch

    rows = (
        row(m, "fused_16x32", op="quant_gemm", n=64, k=512, origin=origin)
        for m, origin in ((3, "modelled"), (4, "measured"))
    )
    monkeypatch.setenv("F4GEMM_TABLES", str(table(tmp_path / "t.csv", *rows)))
    monkeypatch.setenv(misses.VARIABLE, str(tmp_path / "misses.csv"))
    for m in (3, 4):
        f4gemm.linear(torch.randn(m, 512).bfloat16(), f4gemm.pack(torch.randn(64, 512)))
    assert [shape.m for shape in read_shapes(tmp_path / "misses.csv")] == [3]


def test_a_miss_log_that_cannot_grow_only_warns(tmp_path, monkeypatch):
    (tmp_path / "full.csv").touch()
    os.truncate(tmp_path / "full.csv", misses.MAX_LOG_BYTES)
    for name, cause in [("no/folder.csv", "No such"), ("full.csv", "limit")]:
        monkeypatch.setenv(misses.VARIABLE, str(tmp_path / name))
        with pytest.warns(F4gemmWarning, match=cause):
            misses.record_miss("gemm", 1, 256, 512)
