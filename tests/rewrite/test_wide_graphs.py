"""Work is counted, not timed: ten times the width may take about ten times the tries."""

import numpy as np
import pytest

import rewritelang
from rewritelang.rewrite.match import roots
from rewritelang.rewrite.match.search import Search
from tests.verify.helpers import model, weight

PAIRS = """
rule pair(x, u: const float[K, A], v: const float[K, B]):
    x @ u, x @ v -> split(x @ concat([u, v], 1), [A, B], -1)
    assume rounding
"""


def fanned_out(count, body="v{0} = MatMul(x, w{0})", more=""):
    weights = {f"w{i}": weight(8, 128) + i for i in range(count)}
    nodes = " ".join(body.format(i) for i in range(count))
    terms = ", ".join(f"v{i}" for i in range(count))
    signature = "(float[n, 8] x) => (float[n, 128] y)"
    return model(signature, f"{nodes} y = Sum({terms}) {more}", **weights)


@pytest.fixture
def tries(monkeypatch):
    seen = []

    def may_head(search, pattern, node, real=roots.may_head):
        seen.append(node)
        return real(search, pattern, node)

    monkeypatch.setattr(roots, "may_head", may_head)
    return seen


def test_all_siblings_merge_as_a_balanced_tree():
    result = rewritelang.parse(PAIRS).apply(fanned_out(300))
    assert result.operators["onnx.MatMul"] == 1 and not result.cut_short
    depth = {}
    for node in result.model.graph.node:
        level = max(depth.get(name, 0) for name in node.input) + (node.op_type == "Split")
        depth |= dict.fromkeys(node.output, level)
    assert depth["y"] < 30


def test_a_search_that_cannot_end_is_linear_and_says_so(tries):
    rules, counts = rewritelang.parse(PAIRS + "    where A != B"), []
    for width in (100, 1000):
        result = rules.apply(fanned_out(width), verify=False)
        counts.append(len(tries) - sum(counts))
        assert result.cut_short["pair"] > width / 2 and "matches may be missed" in str(result)
    assert counts[1] < 12 * counts[0]


def test_a_sibling_is_found_behind_many_other_readers():
    rules = rewritelang.parse("rule both(x):\n    sin(x), cos(x) -> x, x\n    assume trusted")
    proto = fanned_out(500, more="s = Sin(x) c = Cos(x) z = Add(s, c)")
    proto.graph.output.add(name="z")
    assert rules.apply(proto, verify=False).counts == {"both": 1}
    assert rewritelang.find("sin(x), cos(x)", proto).count == 1


def test_an_item_is_found_at_the_end_of_a_long_list():
    rules = rewritelang.parse("""
rule last(a: tensors, x, b: tensors, d: axis):
    concat([*a, relu(x), *b], d) -> concat([*a, x, *b], d)
    assume trusted
""")
    body = f"r = Relu(x) y = Concat<axis = 0>({'x, ' * 3000} r)"
    result = rules.apply(model("(float[1] x) => (float[3001] y)", body), verify=False)
    assert result.counts == {"last": 1}


def test_a_list_that_shrinks_item_by_item_is_no_loop():
    rules = rewritelang.parse("""
rule first(x, rest: tensors):
    concat([x, *rest]) -> concat(rest)
    where x.shape[0] == 0
""")
    body = f"y = Concat<axis = 0>({'none, ' * 600} x)"
    proto = model("(float[0] none, float[1] x) => (float[1] y)", body)
    assert rules.apply(proto, verify=False).counts == {"first": 600}


def test_small_weights_pay_for_their_merge():
    weights = {f"w{i}": weight(8, 8) + i for i in range(81)}
    body = " ".join(f"v{i} = MatMul(x, w{i})" for i in range(81))
    terms = ", ".join(f"v{i}" for i in range(81))
    proto = model("(float[n, 8] x) => (float[n, 8] y)", f"{body} y = Sum({terms})", **weights)
    assert rewritelang.load("std", "std/compact").apply(proto).operators["onnx.MatMul"] == 1


@pytest.mark.parametrize(
    ("rule", "read"),
    [("slice_of_concat", "Slice(whole, at{0}, at{1})"), ("take_of_concat", "Gather(whole, i{0})")],
)
def test_each_part_of_a_wide_concatenation_is_found_at_once(monkeypatch, rule, read):
    count, guards = 200, []

    def holds(*args, real=Search.holds):
        guards.append(None)
        return real(*args)

    monkeypatch.setattr(Search, "holds", holds)
    places = {f"at{i}": np.array([i]) for i in range(count + 1)}
    places |= {f"i{i}": np.array(i - count * (i % 2)) for i in range(count)}
    weights = {f"w{i}": weight(1, 8) + i for i in range(count)}
    parts, rows = (", ".join(f"{name}{i}" for i in range(count)) for name in "pr")
    body = " ".join(f"p{i} = Add(x, w{i})" for i in range(count))
    body += f" whole = Concat<axis = 0>({parts}) "
    body += " ".join(f"r{i} = {read.format(i, i + 1)}" for i in range(count))
    body += f" y = Concat<axis = -1>({rows}, r0)"
    shape = "1, n" if "Slice" in read else "n"
    proto = model(f"(float[1, 8] x) => (float[{shape}] y)", body, **places, **weights)
    result = rewritelang.load("std").select(rule).apply(proto)
    assert result.counts == {rule: count} and result.verification.complete
    assert len(guards) < 5 * count
