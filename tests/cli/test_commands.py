import contextlib
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import rewritelang
from rewritelang.cli import terminal
from rewritelang.cli.commands import commands

ROOT = Path(__file__).parents[2]


def process(code, *arguments, environment=None, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (environment or {})
    code = f"import sys; from rewritelang.cli import main; status = main(); {code}"
    line = [sys.executable, "-c", code, *arguments]
    return subprocess.run(line, env=environment, stderr=subprocess.PIPE, text=True, **options)


def test_version_and_usage(command):
    assert command("--version").out == f"rewritelang {rewritelang.__version__}\n"
    ran = command("apply --no-verfy right.rw model.onnx")
    assert ran.status == 2 and "--no-verify" in ran.err


def test_the_manual_has_every_option():
    manual = (ROOT / "docs" / "commands.md").read_text()
    for name, each in commands.commands.items():
        options = [p.opts[-1] for p in each.params if not getattr(p, "hidden", True)]
        assert [word for word in (f"rewritelang {name}", *options) if word not in manual] == []


def test_find(command):
    assert command("find 'neg(x)' model.onnx --expect 2 --json").json["count"] == 2
    ran = command("find 'tanh(x)' model.onnx --expect 0 --json")
    assert (ran.status, ran.json["ok"], ran.json["count"]) == (1, False, 1)
    assert "expected 0, but found 1" in ran.err
    assert "pattern comes first" in command("find model.onnx 'neg(x)'").err
    assert command("find 'neg(' model.onnx").status == 2


def test_what_show_prints_is_a_rule(command):
    assert "onnx.Neg" in command("show model.onnx").out
    Path("shown.rw").write_text(command("show model.onnx mul --nth 2 --depth 2").out)
    assert len(command("rules shown.rw --json").json["rules"]) == 1


def test_explain(command):
    assert "fired 1 time" in command("explain right.rw model.onnx --rule merge_scales").out
    assert command("explain right.rw model.onnx --rule merge").status == 2


def test_rules_and_optional_files(command):
    Path("extra").mkdir()
    Path("extra/more.rw").write_text("optional\n\nrule more(x):\n    abs(abs(x)) -> abs(x)\n")
    assert "3 rules in 2 files" in command("rules .").out
    assert "4 rules in 3 files" in command("rules . --all").out


def test_check(command):
    assert command("check right.rw --backend onnx --json").json["ok"]
    Path("typo.rw").write_text("rule a(x):\n    onnx.Rleu(x) -> x\n")
    assert command("check typo.rw --backend onnx").status == 1
    Path("broken.rw").write_text("rule a(x):\n    rleu(x) -> x\n")
    ran = command("check broken.rw")
    assert ran.status == 2 and ran.err.startswith("broken.rw:2:5:")


def test_fuzz(command):
    options = "--backend onnx --examples 10 --seed 1 --jobs 1"
    ran = command(f"fuzz right.rw --select double_negation {options}")
    assert ran.status == 0 and "1 passed" in ran.out and "--seed 1" in ran.out
    ran = command(f"fuzz wrong.rw {options} --json")
    assert (ran.status, ran.json["results"][0]["status"]) == (1, "refuted")


def test_fmt(command):
    untidy = b"rule a(x):\r\n\tx*1->x"
    Path("a.rw").write_bytes(untidy)
    Path("link.rw").symlink_to("a.rw")
    ran = command("fmt . --check --json")
    assert (ran.status, ran.json["changed"]) == (1, ["a.rw"])
    Path("broken.rw").write_text("rule a(:")
    assert command("fmt .").status == 2
    assert Path("a.rw").read_bytes() == untidy
    assert command("fmt link.rw")[::3] == (0, [])
    assert Path("a.rw").read_bytes() == b"rule a(x):\n    x * 1 -> x\n"
    assert command("fmt a.rw --check")[:2] == (0, "")


@pytest.mark.parametrize("arguments", [["--help"], ["fmt", "right.rw"]])
def test_quick_commands_import_nothing_heavy(command, arguments):
    code = "assert not status and not {'numpy', 'onnx', 'rich'} & set(sys.modules)"
    process(code, *arguments, stdout=subprocess.DEVNULL, check=True)


def test_a_closed_pipe_is_quiet(command):
    reading, writing = os.pipe()
    os.close(reading)
    ran = process("sys.exit(status)", "fmt", "right.rw", "--json", stdout=writing)
    os.close(writing)
    assert ran.returncode == 141 and not ran.stderr


def test_shell_completion():
    environment = {
        "_REWRITELANG_COMPLETE": "bash_complete",
        "COMP_WORDS": "rewritelang apply --json --no",
        "COMP_CWORD": "3",
    }
    assert "--no-verify" in process("", environment=environment, stdout=subprocess.PIPE).stdout


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_and_progress_on_a_terminal(command, monkeypatch, no_color):
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", 0)
    assert "\x1b" not in "".join(command("apply right.rw model.onnx")[1:3])
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    screen, device = pty.openpty()
    with open(device, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        command("apply right.rw model.onnx")
    shown = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while chunk := file.read(1 << 16):
            shown += chunk
    assert b"running the original" in shown
    assert (b"\x1b[32mVerified" in shown) == (not no_color)
