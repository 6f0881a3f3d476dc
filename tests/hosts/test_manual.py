"""The examples in docs/hosts.md work, and a host that can't be served is refused."""

import re
import runpy
import shutil
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
from torch._inductor import config

import rewritelang

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/hosts.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"^## ([^\n]*)$.*?^```python\n(.*?)^```", PAGE, re.M | re.S))
PASSES = {"torch": "inductor_pass", "executorch": "executorch_pass", "onnx_ir": "onnx_ir_pass"}
RULES = rewritelang.parse("rule double_negation(x):\n    -(-x) -> x\n")


@pytest.mark.parametrize("heading", EXAMPLES)
def test_example(heading, tmp_path, monkeypatch):
    for package in re.findall(r"^(?:from|import) (\w+)", EXAMPLES[heading], re.M):
        if not find_spec(package):
            pytest.skip(f"{package} isn't installed")
    monkeypatch.setenv("CI", "1")  # or Olive may send telemetry
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    Path("example.py").write_text(EXAMPLES[heading], encoding="utf-8")
    with config.patch({"cpp.vec_isa_ok": False, "compile_threads": 1}):
        runpy.run_path("example.py")


@pytest.mark.parametrize("package", PASSES)
def test_a_missing_host_is_an_error_of_one_line(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(rewritelang.InputError, match=rf"\Athis needs {package} .*pip install.*\Z"):
        getattr(RULES, PASSES[package])()


@pytest.mark.parametrize("version", ["2.12.1", "2.15.0a0+git1234"])
def test_so_is_a_version_that_is_not_served(version, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: version)
    with pytest.raises(rewritelang.InputError, match=r"\Atorch \S+ isn't supported: .*>=2.13.*\Z"):
        RULES.backend("inductor")
