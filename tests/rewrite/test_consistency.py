"""A graph notices when it is broken, and no cache changes a result."""

import random
import sys

import pytest

from rewritelang.backends import BACKENDS, open_model
from rewritelang.ir import Refused, Unknown, lifting
from rewritelang.ir.semantics import CannotRun
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.match.tree import DecisionTree
from tests.fuzz.test_random_graphs import RULES, random_sketch
from tests.models import model


@pytest.mark.parametrize(
    "damage, complaint",
    [
        (lambda graph, relu, neg: relu.outputs[0].users.clear(), "lacks its user"),
        (lambda graph, relu, neg: graph.remove(relu), "reads a removed node"),
        (lambda graph, relu, neg: setattr(relu, "position", 9), "runs too early"),
        (lambda graph, relu, neg: setattr(neg.outputs[0], "dtype", "i64"), "ill-typed"),
        (lambda graph, relu, neg: setattr(neg, "live", False), "has a removed user"),
    ],
)
def test_a_broken_graph_says_so(damage, complaint):
    backend = open_model(model("(float[N] x) => (float[N] y)", "r = Relu(x) y = Neg(r)"))
    rewrite(backend, [])
    (graph,) = backend.graphs
    graph.verify()
    damage(graph, *graph.nodes)
    with pytest.raises(AssertionError, match=complaint):
        graph.verify()


def switch_caches_off(monkeypatch):
    """Every node is lifted afresh, every rule tried at it, and no function remembers."""
    monkeypatch.setattr(lifting, "_is_plain", lambda *_: False)
    monkeypatch.setattr(DecisionTree, "candidates", lambda tree, *_: tree._start.rules)
    monkeypatch.setattr(DecisionTree, "starts", lambda _, nodes, __: list(nodes))
    engine = ("rewritelang.ir", "rewritelang.rewrite")
    for name, module in list(sys.modules.items()):
        for attribute, function in vars(module).items() if name.startswith(engine) else ():
            if callable(getattr(function, "cache_clear", None)):
                monkeypatch.setattr(module, attribute, function.__wrapped__)


def rewritten(sketch, written):
    backend = sketch.open(written)
    counts = rewrite(backend, RULES).counts
    return counts, [(node.kind, node.attrs) for node in backend.graphs[0].ordered()]


@pytest.mark.parametrize("backend, draws", [("onnx", 25), ("fx", 8)])
def test_results_are_the_same_without_caches(backend, draws, monkeypatch):
    models = []
    for seed in range(draws):
        sketch = random_sketch(BACKENDS[backend], random.Random(seed))
        try:
            models.append((sketch, sketch.model()))
        except (Refused, Unknown, CannotRun):
            continue
    with_caches = [rewritten(*each) for each in models]
    assert sum(counts.total() for counts, _ in with_caches) >= draws
    switch_caches_off(monkeypatch)
    assert [rewritten(*each) for each in models] == with_caches
