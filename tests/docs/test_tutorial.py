"""The tutorial's commands print what the page shows."""

import re
import shlex
import shutil
from pathlib import Path

from rewritelang.cli import run

ROOT = Path(__file__).parents[2]


def test_tutorial(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    statuses = []
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "rw":
            Path("norm.rw").write_text(text, encoding="utf-8")
            continue
        line, _, shown = text.partition("\n")
        statuses.append(run(shlex.split(line.removeprefix("$ rewritelang "))))
        printed = "".join(capsys.readouterr())
        pattern = ".*".join(map(re.escape, shown.split("...")))
        assert re.fullmatch(pattern, printed, re.DOTALL), f"{line}\n{printed}"
    assert statuses == [0, 0, 1, 0, 1, 0, 0, 0, 0]
    assert Path("build.rewritten.pt2").exists()
    assert "RMSNormalization" in Path("examples/block.rewritten.onnxtxt").read_text()
