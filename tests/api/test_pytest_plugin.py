import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
(PLUGIN,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
    "pytest11"
].values()
RULES = """rule right(x):
    -(-x) -> x
    example x: f32[2]

rule wrong(x: float):
    relu(x) -> x

rule bad_line(x):
    abs(abs(x)) -> abs(x)
    reject x: f32[2]

rule torch_only(x):
    aten.neg(x) -> 0 - x
"""


def python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def run(folder, *arguments):
    return python(folder, "-m", "pytest", "-p", PLUGIN, *arguments).stdout


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rules.rw").write_text(RULES)
    return tmp_path


def test_each_rule_is_a_test(folder):
    (folder / "patterns.rw").write_text("pattern twice(x) = x + x\n")
    options = "-v --rewritelang --rewritelang-backend onnx --rewritelang-examples 5"
    output = run(folder, *options.split())
    assert re.findall(r"^rules.rw::(\w+) (\w+)", output, re.MULTILINE) == [
        ("right", "PASSED"),
        ("wrong", "FAILED"),
        ("bad_line", "FAILED"),
        ("torch_only", "SKIPPED"),
    ]
    assert "wrong on onnx: refuted" in output
    assert "this reject of 'bad_line' fails" in output
    assert ".py:" not in output


def test_nothing_is_collected_or_imported_unless_asked(folder):
    (folder / "test_light.py").write_text("""import sys
def test_light():
    assert not {"numpy", "lark", "hypothesis"} & sys.modules.keys()
""")
    assert re.search(r"^1 passed in", run(folder, "-q"), re.MULTILINE)


def test_a_named_file_or_the_setting_asks_and_a_mistake_is_shown(folder):
    assert "1 test collected" in run(folder, "--collect-only", "rules.rw::right")
    (folder / "pytest.ini").write_text("[pytest]\nrewritelang = true\n")
    (folder / "broken.rw").write_text("rule r(x):\n    rellu(x) -> x\n")
    output = run(folder, "--collect-only")
    assert "4 tests collected, 1 error" in output
    assert "did you mean 'relu'" in output


def test_the_pre_commit_hooks_run(tmp_path):
    (tmp_path / "a.rw").write_text("rule a(x):\n    -(-x)->x\n")
    (tmp_path / "b.rw").write_text("rule b(x):\n    onnx.Rellu(x) -> x\n")
    entries = re.findall(r"entry: (.*)", (ROOT / ".pre-commit-hooks.yaml").read_text())
    fmt, check = (["-m", *shlex.split(entry), "a.rw", "b.rw"] for entry in entries)
    assert python(tmp_path, *fmt).returncode == 0
    assert "-(-x) -> x" in (tmp_path / "a.rw").read_text()
    assert python(tmp_path, *check, "--backend", "onnx").returncode == 1


def test_a_misspelt_operator_fails_and_is_not_skipped(tmp_path):
    (tmp_path / "typo.rw").write_text("rule r(x):\n    onnx.Rellu(x) -> x\n")
    output = run(tmp_path, "typo.rw", "--rewritelang-backend", "onnx")
    assert "1 failed" in output and "did you mean 'Relu'" in output
