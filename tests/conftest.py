"""In every test, a graph checks itself after each change that is made to it."""

import pytest

from rewritelang.rewrite.rewriter import Rewriter

_SMALL = 200  # a larger graph is checked now and then, or its tests would take quadratic time


@pytest.fixture(autouse=True)
def verified_graphs(monkeypatch):
    swap_in = Rewriter._swap_in

    def checked(rewriter, change):
        swap_in(rewriter, change)
        graph = rewriter.graph
        if rewriter.run.outcome.steps % (len(graph.nodes) // _SMALL + 1) ** 2 == 0:
            graph.verify()

    monkeypatch.setattr(Rewriter, "_swap_in", checked)
