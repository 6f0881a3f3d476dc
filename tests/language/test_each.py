"""Any number of roots, every item of a list, and folds."""

import numpy as np
import pytest
import torch

import rewritelang
from rewritelang.rewrite.match.search import Search
from tests.models import model, op_types, rules
from tests.verify import helpers

RELU_LAST = """
rule r(xs: each, d: axis):
    concat([each relu(xs)], d) -> relu(concat(xs, d))
"""
BATCH = """
rule r(xs: each float[_]):
    each tanh(xs) -> split(tanh(concat(xs)), [x.shape[0] for x in xs])
    assume rounding
"""


def applied(rule, body, outputs="float[n] y", inputs="float[2] x", constants=""):
    return rules(rule).apply(model(f"({inputs}) => ({outputs})", body, constants))


def test_every_item_has_to_match():
    body = "n = Neg(x) a = Relu(x) b = Relu(n) y = Concat<axis=0>(a, b, {})"
    assert op_types(applied(RELU_LAST, body.format("a"))) == ["Neg", "Concat", "Relu"]
    assert applied(RELU_LAST, body.format("n")).counts == {}


@pytest.mark.parametrize(("second", "count"), [("two", 1), ("three", 0)])
def test_items_agree_on_what_is_not_declared_each(second, count):
    rule = "rule r(xs: each, c: number):\n  concat([each xs * c]) -> concat(xs) * c"
    body = f"n = Neg(x) a = Mul(two, x) b = Mul(n, {second}) y = Concat<axis=0>(a, b)"
    result = applied(rule, body, constants="float two = {2}, float three = {3}")
    assert sum(result.counts.values()) == count


def test_the_first_item_is_tried_both_ways_round():
    rule = "rule r(xs: each, s):\n  concat([each xs * s]) -> concat(xs) * concat([s] * len(xs))"
    body = "n = Neg(x) m = Abs(x) a = Mul(x, n) b = Mul(m, x) y = Concat<axis=0>(a, b)"
    assert applied(rule, body).counts == {"r": 1}


def test_items_have_their_own_defaults_and_sizes():
    rule = """
    rule r(xs: each float[ns], ns: each size, cs: each number = 1):
        concat([each xs * cs | xs]) -> concat(xs) * [*([c] * n) for c, n in zip(cs, ns)]
    """
    body = "a = Mul(x, two) y = Concat<axis=0>(z, a)"
    result = applied(rule, body, inputs="float[2] x, float[3] z", constants="float two = {2}")
    assert op_types(result) == ["Concat", "Mul"]


@pytest.mark.parametrize(("strides", "count"), [("2, 2", 1), ("2, 1", 0)])
def test_each_in_a_list_of_integers(strides, count):
    pool = f"y = MaxPool<kernel_shape=[1, 1], strides=[{strides}]>(x)"
    graph = model("(float[1, 1, 4, 4] x) => (float[1, 1, h, w] y)", pool)
    assert rewritelang.find("max_pool(x, [each 1], [each s])", graph).count == count


def test_roots_that_feed_each_other_go_into_different_groups():
    body = "a = Tanh(x) b = Tanh(a) n = Neg(x) c = Tanh(n) d = Tanh(c) e = Tanh(d) y = Add(b, e)"
    result = applied(BATCH, body)
    assert result.counts == {"r": 2} and op_types(result).count("Tanh") == 3


def test_one_root_is_no_group():
    assert applied(BATCH, "a = Tanh(x) y = Tanh(a)").counts == {}


def test_a_condition_leaves_a_root_out_and_a_guard_refuses_all():
    body = "a = Tanh(x) b = Tanh(z) c = Tanh(w) y = Concat<axis=0>(a, b, c)"
    inputs = "float[2] x, float[3] z, float[2] w"
    chosen = BATCH.replace("tanh(xs) ->", "tanh(xs) if xs.size == 2 ->")
    assert op_types(applied(chosen, body, inputs=inputs)).count("Tanh") == 2
    guarded = BATCH + "    where all(x.size == 2 for x in xs)"
    assert applied(guarded, body, inputs=inputs).counts == {}


class Towers(torch.nn.Module):
    def __init__(self, between):
        super().__init__()
        self.between = between

    def forward(self, x, y):
        first = torch.tanh(x).sin()
        return first + torch.tanh(self.between(y.sigmoid()))


@pytest.mark.parametrize(
    "rule",
    [
        BATCH,
        "rule r(a: f32[3], b: f32[3]):\n  tanh(a), tanh(b) -> split(tanh(concat([a, b])), [3, 3])",
    ],
)
@pytest.mark.parametrize(("between", "counts"), [(torch.exp, {"r": 1}), (torch.bernoulli, {})])
def test_inputs_that_come_late_move_up_unless_they_have_effects(rule, between, counts):
    program = torch.export.export(Towers(between), (torch.randn(3), torch.randn(3)))
    assert rules(rule).apply(program, verify=bool(counts)).counts == counts


def projections(count):
    weights = {f"w{i}": helpers.weight(4, 2) + i for i in range(count)}
    weights |= {f"b{i}": helpers.weight(2) + i for i in range(count)}
    body = " ".join(f"p{i} = MatMul(x, w{i}) v{i} = Add(b{i}, p{i})" for i in range(count))
    terms = ", ".join(f"v{i}" for i in range(count))
    return helpers.model(
        "(float[n, 4] x) => (float[n, 2] y)", f"{body} y = Sum({terms})", **weights
    )


def wide(count, item):
    body = " ".join(item.format(i=i, j=i + 1) for i in range(count))
    terms = ", ".join(f"v{i}" for i in range(count))
    inputs = ", ".join(f"float[2] x{i}, float[0] e{i}, float[{i + 1}] z{i}" for i in range(count))
    return model(f"({inputs}) => (float[n] y)", f"t0 = Neg(x0) {body} y = Concat<axis=0>({terms})")


LIBRARY = rewritelang.load("std", optional=True)
MERGING = LIBRARY.select("merge_projection*", "merge_concats", "drop_empty_part")
EQUAL = BATCH.replace("[_]", "[N]")


def test_projections_and_their_biases_merge_in_one_step_each():
    result = MERGING.apply(projections(5))
    assert result.counts == {"merge_projections": 1, "merge_projection_biases": 1}
    assert op_types(result) == ["MatMul", "Add", "Split", "Sum"]


@pytest.mark.parametrize(
    ("rule", "make", "steps"),
    [
        (None, projections, 2),
        (None, lambda n: wide(n, "v{i} = Concat<axis=0>(x{i}, x0)"), 1),
        (None, lambda n: wide(n, "v{i} = Neg(e{i})"), 1),
        (BATCH, lambda n: wide(n, "a{i} = Neg(x{i}) b{i} = Tanh(a{i}) v{i} = Abs(b{i})"), 1),
        (BATCH + "    where len(xs) < 2", lambda n: wide(n, "v{i} = Tanh(x{i})"), 0),
        (EQUAL, lambda n: wide(n, "v{i} = Tanh(z{i})"), 0),
        (BATCH, lambda n: wide(n, "t{j} = Tanh(t{i}) v{i} = Abs(t{j})"), 0),
    ],
    ids=["projections", "concats", "empty", "towers", "refused", "all unlike", "chain"],
)
def test_the_work_is_linear(rule, make, steps, monkeypatch):
    work = []

    def meet(search, goal, real=Search.meet):
        work[-1] += 1
        return real(search, goal)

    monkeypatch.setattr(Search, "meet", meet)
    for count in (40, 400):
        work.append(0)
        result = (rules(rule) if rule else MERGING).apply(make(count), verify=False)
        assert sum(result.counts.values()) == steps and not result.cut_short
    assert work[1] <= 11 * work[0]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("[fold(n * 10 + d for d in [1, 2, 3], n=0)]", [123]),
        ("[fold(n + d for d in [], n=7)]", [7]),
        ("scan(n + d for d in [1, 2, 3, 4] if d != 2, n=10)", [11, 14, 18]),
        ("fold([b, a + b] for i in range(5), a=0, b=1)", [5, 8]),
        ("[fold(fold(m + k for k in row, m=n) for row in [[1, 2], [3]], n=0)]", [6]),
        ("[*row for row in [[1, 2], [], [3]]]", [1, 2, 3]),
    ],
)
def test_folds(expression, value):
    rule = f"rule r(x):\n  -x -> abs(x)\n  where {expression} == {value}"
    assert (
        rules(rule).apply(model("(float[2] x) => (float[2] y)", "y = Neg(x)"), verify=False).counts
    )


def test_an_argument_of_a_named_pattern_is_computed_once_in_each_call():
    rule = """
    pattern total(xs) = sum([xs[i] for i in range(len(xs))])
    rule r(x):
        -x -> abs(x)
        where [total(range(n)) for n in [3, 2000]] == [3, 1999000]
    """
    assert (
        rules(rule).apply(model("(float[2] x) => (float[2] y)", "y = Neg(x)"), verify=False).counts
    )


@pytest.mark.parametrize(("exponent", "count"), [(3, 1), (2.5, 0), (-0.0, 0), (np.inf, 0)])
def test_an_integer_matches_a_whole_float(exponent, count):
    rule = """
    rule r(x: float, n: integer):
        x ** n -> fold(y * x for i in range(n - 1), y=x)
        assume rounding
    """
    graph = helpers.model("(float[2] x) => (float[2] y)", "y = Pow(x, n)", n=np.float32(exponent))
    assert sum(rules(rule).apply(graph).counts.values()) == count


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(RELU_LAST, RELU_LAST.replace("concat(xs,", "concat([*xs[:2], *xs[:1:-1]],")),
     (EQUAL, EQUAL.replace("concat(xs)", "concat([*xs[:2], *xs[:1:-1]])"))],
)  # fmt: skip
def test_the_fuzzer_makes_long_lists_of_different_items(right, wrong):
    settings = {"backends": ["onnx"], "examples": 30, "seed": 1, "jobs": 1, "remember": False}
    assert rules(right).fuzz(**settings).ok
    assert rules(wrong).fuzz(**settings).results[0].counterexample
