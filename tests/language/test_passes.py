"""Passes that other compilers ship, each as a file of rules with `example` lines.

A pass has to fire and keep the results on both backends, unless its file has a line such as
`# Only on onnx: the reason`. `rewritelang fuzz tests/language/passes/NAME.rw` tests one at length.
"""

import re
from pathlib import Path

import pytest

import rewritelang
from rewritelang.check.fuzz import Status, check_example

PASSES = sorted(Path(__file__).with_name("passes").glob("*.rw"))


def backends_of(path):
    only = re.findall(r"^# Only on (onnx|fx): \S", path.read_text(encoding="utf-8"), re.MULTILINE)
    return only or ["onnx", "fx"]


@pytest.mark.parametrize(
    ("path", "backend"),
    [pytest.param(path, b, id=f"{path.stem}-{b}") for path in PASSES for b in backends_of(path)],
)
def test_a_pass_fires_and_keeps_the_results(path, backend):
    rules, fired = rewritelang.load(path), False
    number = re.compile(rf"\bpass 0?{int(path.name[:2])}\b", re.IGNORECASE)
    assert any(number.search(rule.description) for rule in rules)
    for rule in rules:
        for example in rule.examples:
            result = check_example(rule, example, backend)
            assert result.status is not Status.REFUTED, f"{example.span}: {result}"
            fired |= example.fires and result.status is Status.PASSED
    assert fired
