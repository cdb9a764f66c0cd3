import csv
import os
import random
import re

import pytest

from f4gemm._errors import ArgumentError
from f4gemm.plan.config import Config
from f4gemm.tables import records
from f4gemm.tables.lookup import DATA
from f4gemm.tables.reader import read_table
from f4gemm.tables.writer import write_table
from support.aiter_files import tuned_table
from support.table_rows import row, table, unplaced

SYMBOL = "_ZN5aiter42f4gemm_bf16_per1x32Fp4_BpreShuffle_256x256E"
HEADER = "cu_num,M,N,K,kernelId,splitK,us,kernelName"
AITERS = f"{HEADER}\n256,3,16384,512,7,2,1008.25,{SYMBOL}\n256,5,256,512,7,0,8.599,{SYMBOL}\n"
# Version 1 as users hold it. This text must stay readable.
OURS = """schema,arch,compute_units,card,op,M,N,K,kernel,splits,us,error,origin,by
1,sm90,132,NVIDIA H100,quant_gemm,3,16384,512,any_name,7,1008.25,0.001,measured,f4gemm 0.1.0
1,gfx950,256,,gemm,5,256,512,32x128,1,8.599,,modelled,f4gemm 0.1.0
"""
SCHEMA_2 = """\
schema,arch,compute_units,card,op,precision,experts,top_k,M,N,K,kernel,splits,us,error,origin,by
2,sm90,132,NVIDIA H100,quant_gemm,w4a8,,,3,16384,512,any_name,7,1008.25,0.001,measured,f4gemm 0.1.0
2,gfx950,256,,gemm,w4a4,,,5,256,512,32x128,1,8.599,,modelled,f4gemm 0.1.0
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "t.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return unplaced(read_table(path).rows)

    return read


def test_our_schema(read, tmp_path):
    hopper, modelled = read(OURS)
    assert hopper.key == ("sm90", 132, "quant_gemm", 3, 16384, 512, "w4a4", 0, 0)
    assert (hopper.config, hopper.us, hopper.error) == (Config("any_name", 7), 1008.25, 0.001)
    assert (modelled.origin, modelled.error, modelled.by) == ("modelled", None, "f4gemm 0.1.0")
    written = table(tmp_path / "out.csv", hopper._replace(precision="w4a8"), modelled).read_text()
    assert sorted(written.splitlines()) == sorted(SCHEMA_2.splitlines())
    assert read(SCHEMA_2) == [hopper._replace(precision="w4a8"), modelled]


def test_aiters_three_schemas_even_in_one_file(read):
    rows = read(
        f"{HEADER}\n256,1,256,512,7,3,8.5,{SYMBOL}\n"
        "256,1,512,512,0,0,9,a4w4_blockscale_256x64x128x128_16x16\n"
        f"\ufeff{HEADER},tflops,bw,errRatio\n256,2,256,512,7,0,-1,{SYMBOL},1,2,0.25\n"
        f"gfx,{HEADER},tflops,bw,errRatio\ngfx1250,96,3,256,512,7,0,inf,_ZN3new,1,2,\n"
    )
    assert [(r.arch, r.op, r.m, r.config, r.us, r.error) for r in rows] == [
        ("gfx950", "gemm", 1, Config("256x256", 8), 8.5, None),
        ("gfx950", "gemm", 2, Config("256x256", 1), None, 0.25),
        ("gfx1250", "gemm", 3, Config("_ZN3new", 1), None, None),
    ]


def european(text):
    return re.sub(r"(?<=;)(\d+)\.(\d+)(?=;)", r"\1,\2", text.replace(",", ";"))


def on_header(change):
    return lambda text: change(text.split("\n", 1)[0]) + "\n" + text.split("\n", 1)[1]


SAVED_AS = {
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "Windows-1252 title": lambda text: f"Zeiten in µs\n{text}".encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "decimal commas": european,
    "grouped digits": lambda t: european(t).replace("16384", "16.384").replace("1008", "1.008"),
    "quoted groups": lambda t: t.replace("16384", '"16,384"').replace("1008.25", '"1,008.25"'),
    "separator hint": lambda text: "sep=;\n" + european(text),
    "upper case": on_header(str.upper),
    "spaced titles": on_header(lambda header: header.replace("_", " ")),
    "spaces": lambda text: text.replace(",", " , "),
    "empty rows": lambda text: text.replace("\n", "\n\n,,,\n"),
    "title": lambda text: f'Tuned "today, by me\n\n{text}',
    "comments": lambda text: text.replace("\n", '\n# a "note\n'),
    "floats": lambda text: text.replace(",3,", ",3.0,").replace(",512,", ",5.12E+02,"),
    "three decimals": lambda text: text.replace(",3,", ",3.000,"),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0").replace(",5,", ",5\u00a0,"),
    "pasted from a chat": lambda text: f"```csv\n{text}```\n",
    "all quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "trailing commas": lambda text: text.replace("\n", ",,\n"),
    "index column": lambda text: "," + text.rstrip().replace("\n", "\n0,"),
}


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize("clean", [AITERS, OURS, SCHEMA_2], ids=["aiter's", "1", "2"])
def test_a_file_as_people_save_it(read, clean, how):
    assert read(SAVED_AS[how](clean)) == read(clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "1: no header"),
        ("M,N,K\n1,2,32\n", "2: the header lacks .*kernelName"),
        (AITERS.replace(",5,", ",five,"), "3: M is 'five'"),
        (AITERS.replace(",5,", ",5.5,"), "3: M is '5.5'; expected a whole number"),
        (AITERS.replace(",5,", ",0,"), "3: M is '0'"),
        (european(AITERS).replace(";5;", ";4.000;"), "3: M is '4.000', which can be read two ways"),
        (AITERS.replace("8.599", '"8,599"'), "3: us is '8,599', which can be read two ways"),
        (AITERS.replace("8.599", "8,599"), "3: 9 fields, but the header has 8"),
        (AITERS.replace(",7,0,", ",7,99,"), "3: splitk is '99'"),
        (AITERS + "256,1,2\n", "4: 3 fields"),
        (AITERS.replace("kernelId", "m"), "1: the header has column 'm' twice"),
        (AITERS.replace(",7,2,", ',"7,2,'), "2: "),
        (AITERS.replace("1008.25,", '1008.25,"'), "2: an unclosed quote"),
        (OURS.replace("\n1,gfx", "\nx,gfx"), "3: schema is 'x'"),
        (OURS.replace("quant_gemm", ""), "2: op is ''; expected quant_gemm or gemm"),
    ],
)
def test_a_broken_file_gets_file_line_and_cause(read, content, message):
    with pytest.raises(ArgumentError, match=rf"t\.csv:{message}"):
        read(content)


def test_fuzzed_tables_are_read_or_refused(read):
    generator = random.Random(0)
    pieces = [*',;\t\n\r"\0#.-e', "9" * 5000, "1e999", "nan", "²", "٣", "\x1b[2J", "M,N,K\n", ""]
    refused = 0
    for _ in range(2000):
        content = bytearray(generator.choice([AITERS, OURS, SCHEMA_2, european(OURS)]).encode())
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(content))
            piece = generator.choice([generator.choice(pieces).encode(), generator.randbytes(2)])
            content[at : at + generator.randint(0, 3)] = piece
        try:
            rows = read(bytes(content))
        except ArgumentError as error:
            refused += 1
            assert re.search(r"t\.csv:\d+: ", str(error))
            assert str(error).isprintable()
        else:
            assert all(min(r.m, r.n, r.k, r.config.splits) >= 1 for r in rows)
            assert all((r.card + r.by + r.arch + r.config.kernel).isprintable() for r in rows)
    assert 500 < refused < 1900


def test_what_is_no_small_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(records.MAX_FILE_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.csv")
    for name, cause in [("huge.csv", "64 MiB"), ("pipe.csv", "regular"), ("none.csv", "No such")]:
        with pytest.raises(ArgumentError, match=cause):
            read_table(tmp_path / name)


def test_a_long_table_is_read_whole(read):
    lines = "".join(f"256,{m},256,512,7,0,8.5,{SYMBOL}\n" for m in range(1, 5001))
    assert [row.m for row in read(f"{HEADER}\n{lines}")] == list(range(1, 5001))


def test_the_shipped_table_is_amds():
    with tuned_table().open() as file:
        theirs = [line for line in csv.DictReader(file) if line["kernelName"].startswith("_ZN")]
    ours = {(r.m, r.n, r.k): r for r in read_table(DATA / "gfx950.csv").rows}
    assert len(ours) == len(theirs) == 796
    for line in theirs:
        found = ours[int(line["M"]), int(line["N"]), int(line["K"])]
        assert line["kernelName"].endswith(f"_BpreShuffle_{found.config.kernel}E")
        assert (found.us, found.op, found.by[:3]) == (float(line["us"]), "gemm", "AMD")


def test_written_text_stays_text(tmp_path):
    path = table(tmp_path / "t.csv", row(card="=SUM(A1)", by="me, \x1b[31m\nyou"))
    _, cells = csv.reader(path.read_text().splitlines())
    assert (cells[3], cells[-1]) == ("'=SUM(A1)", "me, ?[31m?you")
    assert read_table(path).rows[0].card == "=SUM(A1)"


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = table(tmp_path / "t.csv", row())
    before = path.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ArgumentError, match="No space"):
        write_table(path, [row(1)])
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
