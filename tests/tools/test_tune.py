import fcntl
import json
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import f4gemm
from f4gemm._errors import LaunchError
from f4gemm.gpus import GFX950, HOPPER
from f4gemm.gpus.hopper.program import Program
from f4gemm.plan.config import Config
from f4gemm.quant.constants import PRECISIONS
from f4gemm.tables.reader import read_table
from f4gemm.tables.shapes import Shape
from f4gemm.tools import cli
from f4gemm.tools.tune import command, search
from f4gemm.tools.tune.messages import Outcome
from f4gemm.tools.tune.search import Result
from f4gemm.tools.tune.store import Journal, store_rows
from support.aiter_files import object_path
from support.table_rows import row, table, unplaced

from .scripted_gpu import QUICK, ScriptedGpu, tune_all

QUICK_FLAGS = ["--warmup", "0", "--iters", "2", "--replays", "5", "--cold-mib", "1"]


@pytest.fixture(autouse=True)
def importable_in_workers(monkeypatch, pytestconfig):
    """A worker unpickles a ScriptedGpu by its module's name, which starts at the root."""
    monkeypatch.syspath_prepend(pytestconfig.rootpath)


@pytest.fixture
def scripted(tmp_path, monkeypatch, hip):
    """Makes a GPU from a script, on which only aiter's objects are candidates."""
    object_path()
    monkeypatch.setenv("F4GEMM_KERNELS", "aiter")
    return lambda script: ScriptedGpu(tmp_path / "log", script)


def ranking(m, n, k):
    return f4gemm.explain(m, n, k, op="gemm", tables=[])["ranking"]


def run(capsys, *arguments):
    status = cli.main(["tune", *map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_the_fastest_right_candidate_wins_and_faults_cost_only_themselves(tmp_path, scripted):
    faults = ["store nothing", "error", "crash", "hang", "fail in capture", "overwrite B"]
    names = ranking(8, 128, 512)[:9]
    gpu = scripted(dict(zip(names, [*faults, 10.5, 10, 12], strict=True)))
    settings = QUICK._replace(max_candidates=9, timeout=8)
    (result,) = search.tune([Shape("gemm", 8, 128, 512)], tmp_path / "t.csv", settings, gpu)

    outcomes = [result.outcomes[Config(name)] for name in names]
    assert [o.status for o in outcomes] == ["wrong", *["failed"] * 4, "wrong", *["timed"] * 3]
    assert "hipErrorLaunchFailure" in outcomes[1].detail
    assert "status -9" in outcomes[2].detail
    assert "no answer" in outcomes[3].detail
    near, best, loser = names[6:]
    screened, timed = [f"{near}:3", f"{best}:3", f"{loser}:3"], [f"{best}:5", f"{near}:5"]
    assert gpu.log.read_text().split() == ["start"] * 4 + screened + timed
    (written,) = read_table(tmp_path / "t.csv").rows
    assert written.key == ("gfx950", 256, "gemm", 8, 128, 512, "w4a4", 0, 0)
    assert (written.config.kernel, written.us, written.error) == (best, 10, 0)
    assert (written.card, written.origin) == ("=Test card", "measured")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "t.csv"]


def test_a_killed_run_resumes_with_nothing_lost(tmp_path, scripted):
    shapes, path = [Shape("gemm", 8, 128, 512), Shape("gemm", 40, 128, 512)], tmp_path / "t.csv"
    first, second = ranking(40, 128, 512)[:2]
    store_rows(path, [row(8, "96x128", n=128, k=512), row(40, n=128, k=512, origin="modelled")])
    gpu = scripted({first: 20, second: "kill the tuner"})
    tuner = multiprocessing.get_context("spawn").Process(
        target=tune_all, args=(shapes, path, QUICK, gpu)
    )
    tuner.start()
    tuner.join()
    assert tuner.exitcode == -9

    kept, tuned = tune_all(shapes, path, QUICK, scripted({first: 20, second: 30}))
    log = ["start", f"{first}:3", "start", f"{second}:3", f"{first}:5"]
    assert gpu.log.read_text().split() == log
    assert (kept.row.config.kernel, kept.outcomes) == ("96x128", {})
    assert unplaced(read_table(path).rows) == unplaced([kept.row, tuned.row])


def test_the_command_on_one_of_two_ranks(tmp_path, scripted, monkeypatch, capsys):
    """aiter's split-K is the fastest here, and is dropped for its error."""
    gpu = scripted({"128x512": 1})
    monkeypatch.setattr(command, "partial", lambda *_: gpu)
    for name, value in (("RANK", "1"), ("WORLD_SIZE", "2"), ("LOCAL_RANK", "0")):
        monkeypatch.setenv(name, value)
    configs = [Config("32x128"), Config("128x512", 4)]
    offered = search._candidates
    monkeypatch.setattr(
        search, "_candidates", lambda *all: [c for c in offered(*all) if c in configs]
    )
    (tmp_path / "in.csv").write_text("M, N, K\n2, 512, 2048\n4, 512, 2048\n2, 512, 2048\n")
    files = "-i", tmp_path / "in.csv", "-o", tmp_path / "t.csv"
    status, report = run(capsys, *files, "-k", "--errRatio", "0.02", *QUICK_FLAGS)
    (shape,) = report["shapes"]
    assert (status, shape["m"], shape["row"]["op"]) == (0, 4, "quant_gemm")
    assert [c["status"] for c in shape["candidates"]] == ["timed", "inaccurate"]
    chosen = f4gemm.explain(4, 512, 2048, tables=[tmp_path / "t.csv"])
    assert (chosen["kernel"], chosen["origin"]) == ("32x128", "table")


def test_our_kernels_pass_the_tuners_check_on_a_ragged_shape(tmp_path, hip):
    shapes = [Shape("quant_gemm", 3, 24, 1056, precision) for precision in PRECISIONS]
    results = tune_all(shapes, tmp_path / "t.csv", QUICK, ScriptedGpu(tmp_path / "log", {}))
    assert sorted(result.row.precision for result in results) == sorted(PRECISIONS)
    for shape, written, outcomes in results:
        assert [outcome.status for outcome in outcomes.values()] == ["timed", "timed"]
        chosen = f4gemm.explain(3, 24, 1056, tables=[tmp_path / "t.csv"], precision=shape.precision)
        assert (chosen["kernel"], chosen["origin"]) == (written.config.kernel, "table")


def test_few_candidates_include_each_familys_best():
    object_path()
    modelled = f4gemm.explain(64, 1280, 8192, tables=[])["modelled"]
    first, fastest = modelled[0], min(modelled, key=lambda entry: entry["us"])
    configs = search._candidates(Shape("quant_gemm", 64, 1280, 8192), GFX950.device, QUICK)
    assert [GFX950.family(config).source for config in configs] == ["aiter", "f4gemm"]
    assert configs == [(entry["kernel"], entry["splits"]) for entry in (first, fastest)]


def test_tune_says_which_calls_will_use_its_rows(tmp_path, capsys):
    def notes(*flags):
        shape = ["-m", "64,65", "-n", "1280", "-k", "8192", "--modelled", "gfx950"]
        cli.main(["tune", *shape, "-o", str(tmp_path / f"{len(flags)}.csv"), *flags])
        return capsys.readouterr().err

    assert "f4gemm.aiter will use none: tune with --op gemm" in notes()
    said = notes("--op", "gemm")
    assert "2 rows are for gemm_a4w4" in said and "will use none" not in said
    assert said.count("no call will use this row") == 1  # AMD measured M = 64


def test_ranks_that_write_at_once_lose_no_row(tmp_path):
    with ThreadPoolExecutor(4) as pool:  # flock is held by an open file, so threads contend too
        list(pool.map(lambda m: store_rows(tmp_path / "t.csv", [row(m)]), range(1, 101)))
    assert [row.m for row in read_table(tmp_path / "t.csv").rows] == list(range(1, 101))


def test_a_journal_survives_a_cut_line_and_another_number_of_ranks(tmp_path):
    path, outcome = tmp_path / "t.csv", Outcome("timed", 1.5, 0.0)
    with closing(Journal(path, 3, 4)) as journal:
        journal.add("a", outcome)
    with (tmp_path / "t.csv.journal3").open("a") as file:
        file.write('\n["b", ["tim')
    with closing(Journal(path, 3, 4)) as journal:
        journal.add("c", outcome)
    with closing(Journal(path, 0, 1)) as resumed:
        assert [resumed.get(trial) for trial in "abc"] == [outcome, None, outcome]
        resumed.discard()
    assert not list(tmp_path.iterdir())


def test_a_failing_rank_outlasts_the_others(tmp_path, monkeypatch, capsys):
    """torchrun would kill them if it exited first."""
    for name, value in (("RANK", "0"), ("WORLD_SIZE", "2"), ("LOCAL_RANK", "0")):
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(search, "tune", lambda shapes, *_: [Result(shapes[0], None, {})])
    path = tmp_path / "t.csv"
    waiting, flock = threading.Event(), fcntl.flock
    with ThreadPoolExecutor(1) as pool:
        with closing(Journal(path, 1, 2)):
            monkeypatch.setattr(fcntl, "flock", lambda *lock: (waiting.set(), flock(*lock)))
            failing = pool.submit(run, capsys, "-m", 1, "-n", 128, "-k", 256, "-o", path)
            failing.add_done_callback(lambda _: waiting.set())
            waiting.wait()
            assert not failing.done()
        assert failing.result()[0] == 1


def test_hoppers_kernels_are_compiled_once_each_before_any_trial(monkeypatch):
    compiled, shapes = [], [Shape("quant_gemm", m, 1024, 1024) for m in (3, 4, 600)]

    def image(program):
        compiled.append(program)
        raise LaunchError("a kernel that does not compile stops no other")

    monkeypatch.setattr(Program, "image", image)
    work = [(shape, search._candidates(shape, HOPPER.device, QUICK)) for shape in shapes]
    search._compile(work, HOPPER.device, lambda _: None)
    assert len(compiled) == len(set(compiled)) >= 4


@pytest.mark.parametrize("arch", ["gfx950", "sm90"])
def test_modelled_rows_are_marked_and_replace_no_measurement(tmp_path, capsys, arch):
    units = 256 if arch == "gfx950" else 132
    measured = row(16, op="quant_gemm", arch=arch, compute_units=units)
    path = table(tmp_path / "t.csv", measured)
    shape = "-m", "16,300", "-n", 4096, "-k", 1024
    assert run(capsys, *shape, "--modelled", arch, "-o", path)[0] == 0
    kept, modelled = unplaced(read_table(path).rows)
    assert (kept, modelled.origin, modelled.card) == (measured, "modelled", "")
    assert modelled.config.kernel == f4gemm.explain(300, 4096, 1024, arch=arch, tables=[])["kernel"]


def test_no_option_about_shapes_is_dropped(tmp_path, capsys):
    (tmp_path / "in.csv").write_text("op,M,N,K\nquant_gemm,5,128,256\n")
    arguments = "-i", tmp_path / "in.csv", "-m", "1,2", "-m", 3, "-n", 128, "-k256", "--op", "gemm"
    _, report = run(capsys, *arguments, "--modelled", "sm90", "-o", tmp_path / "t.csv")
    assert [(s["op"], s["m"]) for s in report["shapes"]] == [("gemm", m) for m in (1, 2, 3, 5)]


def test_each_shape_is_tuned_at_each_precision_asked_for(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(search, "tune", lambda shapes, *_: [Result(s, None, {}) for s in shapes])
    (tmp_path / "in.csv").write_text("M,N,K,precision\n5,128,256,w4a8\n")
    arguments = "-i", tmp_path / "in.csv", "-m", 1, "-n", 128, "-k256", "-o", tmp_path / "t.csv"

    def tuned(*flags):
        return [(s["m"], s["precision"]) for s in run(capsys, *arguments, *flags)[1]["shapes"]]

    assert tuned() == [(5, "w4a8"), (1, "w4a4")]
    both = tuned("--precision", "w4a4", "--precision", "w4a16")
    assert both == [(5, "w4a4"), (5, "w4a16"), (1, "w4a4"), (1, "w4a16")]


def test_without_a_gpu_nothing_is_measured(tmp_path, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("F4GEMM_BACKEND", "emulator")
    command = [sys.executable, "-m", "f4gemm", "tune", "-m", "1", "-n", "128", "-k", "256"]
    done = subprocess.run([*command, "-o", tmp_path / "t.csv"], capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "--modelled" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "no shape to tune"),
        ("-m 1 -n 128", "a shape needs -n and -k"),
        ("-m 1,x -n 128 -k 256", "-m is '1,x'"),
        ("-m 1 -n 128 -k", "a shape needs -n and -k"),
        ("-i in.csv -m 4", "a CSV gives its own M"),
        ("-i in.csv --tp 2", "--tp needs --config"),
        ("-i in.csv -o in.csv", "never rewritten"),
        ("-i in.csv -o aiter.csv", "would lose"),
        ("-i in.csv -o nowhere/t.csv", "folder does not exist"),
        ("-i in.csv --errRatio nan", "--errRatio is nan"),
        ("-i in.csv --modelled sm90 --iters 5", "times nothing"),
        ("-i in.csv --op gemm --precision w4a8", "in.csv:2: op 'gemm' takes A as MXFP4"),
        ("-i ragged.csv", "ragged.csv:3: k is 100"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, monkeypatch, capsys, arguments, message):
    files = {
        "in.csv": "M,N,K\n1,128,256\n",
        "ragged.csv": "M,N,K\n1,128,256\n1,128,100\n",
        "aiter.csv": "cu_num,M,N,K,splitK,kernelName\n256,1,128,256,0,a4w4_blockscale\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    status, report = run(capsys, *arguments.split())
    assert status == 2
    assert message in report["error"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


@pytest.mark.hopper
def test_on_a_hopper_gpu(tmp_path, capsys):
    shape = "-m", "4,600", "-n", 1024, "-k", 1024
    status, report = run(capsys, *shape, "--max-candidates", 2, "-o", tmp_path / "t.csv")
    assert status == 0
    assert {c["status"] for shape in report["shapes"] for c in shape["candidates"]} == {"timed"}
    for written in read_table(tmp_path / "t.csv").rows:
        assert (written.arch, written.origin) == ("sm90", "measured")
        assert 0.5 < written.us < 500
