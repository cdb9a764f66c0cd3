"""What all commands share: help, start-up, errors, inert text and atomic saves."""

import os
import subprocess
import sys

import pytest

from f4gemm._errors import ArgumentError
from f4gemm._files import check_writable, replacing
from support.aiter_files import need_aiter

from .cli import f4gemm

cli = pytest.importorskip("f4gemm.tools.cli")


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_has_help(name):
    ran = f4gemm(f"{name} --help")
    assert ran.status == 0
    assert f"Usage: f4gemm {name}" in ran.out
    assert cli.COMMANDS[name] in " ".join(f4gemm("").out.split())


def test_quick_commands_import_no_torch():
    need_aiter()
    lines = ["--version", "list", "dump 32x128 --asm", "explain -m 1 -n 64 -k 64"]
    lines += [f"{name} --help" for name in cli.COMMANDS]
    script = f"""
import sys
from f4gemm.tools.cli import main
for line in {lines}:
    assert main(line.split()) == 0 and "torch" not in sys.modules, line
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_module_exits_with_the_status_and_json_holds_the_error():
    arguments = ["explain", "-m", "1", "-n", "1", "-k", "33", "--json"]
    ran = subprocess.run([sys.executable, "-m", "f4gemm", *arguments], capture_output=True)
    assert ran.returncode == 2
    assert ran.stderr == b"error: k is 33; pass a multiple of 32\n"
    assert b'"error": "k is 33' in ran.stdout


@pytest.mark.parametrize("line", ["lunch", "list --bogus", "explain -m x", "dump", "-- list"])
def test_usage_mistakes_exit_with_2(line):
    ran = f4gemm(line)
    assert (ran.status, ran.out) == (2, "")
    assert "rror" in ran.err


@pytest.mark.parametrize(
    "line", ["list", "launch", "explain", "bench", "tune", "doctor", "table show"]
)
def test_an_unknown_precision_gets_a_list_of_the_three(line):
    ran = f4gemm(f"{line} --precision w4a6")
    assert ran.status == 2
    assert "'w4a6' is not one of 'w4a4', 'w4a8', 'w4a16'" in ran.err


def test_text_stays_text(capsys):
    from f4gemm.tools import output

    ran = f4gemm("list", "--\x1b[2J")
    assert ran.status == 2
    assert "\x1b" not in ran.err
    output.print_table(["[b]name"], [["[red]x[/red] :smile: \x1b[2J\nnext"]])
    output.say("\x1b]0;title\x07")
    assert capsys.readouterr().out == "[b]name\n[red]x[/red] :smile: ?[2J?next\n?]0;title?\n"


def test_tables_align(capsys):
    from f4gemm.tools import output

    output.print_table(["card", "us"], [["显卡显", 1.5], ["H100", None], ["x", 120]])
    assert capsys.readouterr().out == "card      us\n显卡显  1.50\nH100\nx        120\n"


def test_an_ascii_locale_and_a_full_disk_give_no_traceback():
    line = [sys.executable, "-m", "f4gemm", "explain", "-m", "64", "-n", "256", "-k", "256"]
    plain = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONUNBUFFERED": ""}
    ran = subprocess.run(line, env=plain, capture_output=True)
    assert (ran.returncode, b"Launch 1" in ran.stdout) == (0, True)
    with open("/dev/full", "w") as full:
        ran = subprocess.run([*line, "--json"], env=plain, stdout=full, stderr=subprocess.PIPE)
    assert ran.returncode == 1
    assert ran.stderr.endswith(b"No space left on device\n") and b"Exception" not in ran.stderr


def test_ctrl_c_while_a_command_loads_is_quiet(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cli, "_application", interrupt)
    assert f4gemm("list") == (130, "", "")


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "kept").touch()
    monkeypatch.setattr(os, "access", lambda path, _: path.is_dir())  # root may write anything
    with pytest.raises(ArgumentError, match="it is read-only"):
        check_writable(tmp_path / "kept")


def test_an_interrupted_save_keeps_the_old_file(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("result", "old")]


def test_a_save_names_what_a_killed_one_left(tmp_path):
    for name in (".result.0123abcd.tmp", ".result.v2.0123abcd.tmp"):
        (tmp_path / name).touch()
    with (
        pytest.warns(UserWarning, match=r"result\.0123abcd") as caught,
        replacing(tmp_path / "result"),
    ):
        pass
    assert len(caught) == 1
