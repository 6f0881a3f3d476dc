"""Mistakes in rule files that the grammar lets through."""

import pytest

import rewritelang
from rewritelang.errors import InputError, RuleError
from tests.models import rules

MISTAKES = [
    ("rule r(value):\n  relu(valeu) -> value", "valeu", "did you mean 'value'"),
    ("rule r(x):\n  rleu(x) -> x", "rleu", "did you mean 'relu'"),
    ("rule r(x):\n  relu(x) -> clamp(x)", "clamp", "did you mean 'clip'"),
    ("rule r(x):\n  atn.relu(x) -> x", "atn", "did you mean 'aten'"),
    ("rule r(x):\n  torch.ops.aten.relu(x) -> x", "torch", "write aten.relu(...)"),
    ("rule r(x):\n  torch.nn.functional.relu(x) -> x", "torch", "operator write relu(...)"),
    ("rule r(x):\n  relu(x).view([2]) -> x", "relu(x).view", "no methods; call 'reshape'"),
    ("rule r(x):\n  cast(x, float16) -> x", "float16", "did you mean 'f16'"),
    ("rule r(x):\n  -x -> x.T", "x.T", "write transpose(x, -2, -1)"),
    ("rule r(x):\n  x - max(x, 0) -> x", "max(x, 0)", "write maximum(a, b)"),
    ("rule r(x, d):\n  min(x, d)[1] -> x", "min(x, d)[1]", "or aten.min"),
    ("rule r(x):\n  softmax(x, dim=1) -> x", "dim=1", "did you mean 'axis'"),
    ("rule r(x):\n  softmax(x) -> x", "softmax(x)", "needs 'axis'"),
    ("rule r(x):\n  relu(x, 1) -> x", "1", "too many arguments"),
    ("rule r(x, y):\n  relu(x) -> x", "y", "doesn't occur in the pattern"),
    ("rule r(x, x):\n  relu(x) -> x", "x", "is taken"),
    ("rule r(x: flaot):\n  relu(x) -> x", "flaot", "did you mean 'float'"),
    ("rule r(x, d: int):\n  softmax(x, d) -> x", "d", "needs 'axis'"),
    ("rule r(x):\n  x -> x", "x", "needs an operator at its top"),
    ("rule r(xs: each):\n  relu(xs) -> xs", "xs", "is declared `each`, so it needs one"),
    ("rule r(x):\n  each relu(x) -> x", "each relu(x)", "as in `x: each tensor`"),
    ("rule r(xs: each):\n  relu(each -xs) -> xs", "each -xs", "or an item of a list"),
    ("rule r(xs: each):\n  each -xs -> each xs", "each xs", "'each' can't stand here"),
    ("rule r(xs: each):\n  each xs -> xs", "each xs", "an operator at its top"),
    ("rule r(x, ys: each):\n  -x, each x + ys -> ys", "each x + ys", "stands for all roots"),
    ("rule r(xs: each):\n  each -xs -> xs, xs", "each -xs -> xs, xs", "is one list"),
    ("rule r(xs: each):\n  concat([*_, each -xs]) -> 0", "[*_, each -xs]", "no second stretch"),
    ("rule r(xs: each):\n  each concat([each -xs]) -> xs", "each -xs", "inside another"),
    ("rule r(xs: each):\n  let n = len(xs)\n  each -xs if n > 1 -> xs", "n", "sees whole lists"),
    ("rule r(x, f: each unary):\n  each f(x) -> x", "each unary", "have one operator"),
    ("rule r(xs: each):\n  each -xs -> xs\n  example xs: f32[2]", "xs: f32[2]", "in brackets"),
    ("rule r(xs: eahc):\n  -xs -> xs", "eahc", "did you mean 'each'"),
    ("rule r(x, f: operator):\n  f(x, axis=1) -> x", "f(x, axis=1)", "first tensors"),
    ("rule r(x, i):\n  -relu(x)[i] -> x", "relu(x)[i]", "picks any result"),
    ("rule r(x, i):\n  split(x, _, 0)[i] -> x", "split(x, _, 0)[i]", "or a numbered one"),
    ("rule r(xs):\n  concat(xs) -> fold(x for x in xs)", "fold(x for x in xs)", "total=0"),
    ("rule r(x, y):\n  x + y | -x -> y", "y", "not every alternative binds"),
    ("rule r(x):\n  relu(x) -> x | x", "x | x", "belongs in a pattern"),
    ("rule r(x):\n  relu(x) -> x\n  where x.rnak == 1", "x.rnak", "did you mean 'rank'"),
    ("rule r(x):\n  relu(x) -> x\n  assume roundng", "roundng", "did you mean 'rounding'"),
    ("rule r(x):\n  relu(x) -> x\n  phase fuze", "fuze", "did you mean 'fuse'"),
    ("rule r(x):\n  relu(x) -> x\n  example y: f32[2]", "y", "isn't in the header"),
    ("rule r(x):\n  relu(x) -> x\n  example x: float[2]", "float[2]", "like f32[2, 3]"),
    ("rule r(x: f32):\n  relu(x) -> x\n  example x: [f32[2]]", "[f32[2]]", "no list of tensors"),
    ("rule r(x: [f32[2]]):\n  concat(x, 0) -> x[0]", "[f32[2]]", "only an example lists"),
    ("rule r(x):\n  where x.rank", "r", "has no `pattern -> replacement`"),
    ("rule r(x):\n  -x -> x\n  abs(x) -> x", "abs(x) -> x", "only one rewrite"),
    ("rule r(x):\n  let a = b\n  let b = 1\n  -x -> x", "b", "isn't declared"),
    ("pattern p(x) = p(x)\nrule r(x):\n  p(x) -> x", "p(x)", "in terms of itself"),
    ("pattern p(x) = -x\nrule r(x):\n  p(x, x) -> x", "p(x, x)", "takes (x)"),
    ("rule r(x):\n  -x -> x\nrule r(x):\n  -x -> x", "r", "also defined at <text>:1:6"),
    ('from "std/patterns.rw" import sqared\nrule r(x):\n  -x -> x', "sqared", "'squared'"),
]


@pytest.mark.parametrize(("text", "place", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named_and_pointed_at(text, place, message):
    with pytest.raises(RuleError) as caught:
        rules(text)
    [diagnostic] = caught.value.diagnostics
    assert diagnostic.span.text == place
    assert message in diagnostic.message


def test_all_errors_come_at_once_with_line_and_caret():
    with pytest.raises(RuleError) as caught:
        rules("rule a(x):\n    rleu(x) -> x\nrule b(x):\n    x + -> x\nrule c(x):\n    -x -> y\n")
    assert [each.span.line for each in caught.value.diagnostics] == [2, 4, 6]
    assert str(caught.value).splitlines()[1:3] == ["        rleu(x) -> x", "        ^^^^"]


def test_patterns_that_explode_are_refused():
    doubling = [f"pattern p{i + 1}(x) = p{i}(x) + p{i}(x)" for i in range(40)]
    with pytest.raises(RuleError, match="20,000 parts"):
        rules("\n".join(["pattern p0(x) = -x", *doubling, "rule r(x):\n  p40(x) -> x"]))


def write(folder, name, text):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)


def rule_named(name):
    return f"rule {name}(x):\n    -(-x) -> x\n"


def test_an_optional_file_is_used_when_it_or_its_folder_is_named(tmp_path):
    write(tmp_path, "main.rw", rule_named("always"))
    write(tmp_path, "extra/more.rw", "# Why.\n\noptional\n" + rule_named("on_request"))
    assert rewritelang.load(tmp_path).names == ["always"]
    assert rewritelang.load(tmp_path, tmp_path / "extra").names == ["always", "on_request"]
    assert rewritelang.load(tmp_path / "extra/more.rw").names == ["on_request"]


def test_an_import_brings_patterns_and_no_rules(tmp_path):
    write(tmp_path, "shared/a.rw", "pattern twice(x) = x + x\n" + rule_named("theirs"))
    write(tmp_path, "b.rw", 'from "shared/a.rw" import twice\nrule ours(x):\n    twice(x) -> x * 2')
    assert rewritelang.load(tmp_path / "b.rw").names == ["ours"]


def test_an_import_stays_in_its_folder(tmp_path):
    write(tmp_path, "outside.rw", "pattern p(x) = -x\n")
    for path in ("../outside.rw", tmp_path / "outside.rw"):
        write(tmp_path, "in/a.rw", f'from "{path}" import p\n' + rule_named("r"))
        with pytest.raises(RuleError, match="stays within"):
            rewritelang.load(tmp_path / "in")


def test_a_folder_without_rules_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no .rw file"):
        rewritelang.load(tmp_path)
    with pytest.raises(InputError, match="did you mean 'std/lower'"):
        rewritelang.load("std/lowr")
