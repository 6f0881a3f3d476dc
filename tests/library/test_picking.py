"""A head that reads one token doesn't make the last layer compute the others."""

import io

import onnx
import pytest
import torch
from torch import nn

import rewritelang
from tests.models import model

LENGTH = 5
PICKS = {"first": lambda y: y[:, 0], "last": lambda y: y[:, -1:]}


class Classifier(nn.Module):
    def __init__(self, pick, shows_all=False):
        super().__init__()
        torch.manual_seed(0)
        self.pick, self.shows_all = pick, shows_all
        self.out, self.gate, self.up, self.down = (nn.Linear(8, 8) for _ in range(4))
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        h = x + self.out(x.cumsum(1))
        normed = self.norm(h)
        y = h + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))
        return (self.pick(y), y) if self.shows_all else self.pick(y)


def exported(module, backend):
    x = torch.randn(2, LENGTH, 8)
    if backend == "fx":
        return torch.export.export(module.eval(), (x,))
    file = io.BytesIO()
    torch.onnx.export(module.eval(), (x,), file, dynamo=False, opset_version=18)
    return onnx.load_from_string(file.getvalue())


def products_on_all_tokens(result):
    nodes = result._backend.graphs[0].nodes
    products = [n for n in nodes if n.op and n.op.name in ("matmul", "linear", "addmm")]
    assert len(products) == 4
    return sum(LENGTH in node.outputs[0].shape for node in products)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", ["onnx", "fx"])
@pytest.mark.parametrize("pick", PICKS)
def test_products_are_computed_for_the_picked_token_alone(backend, pick):
    std = rewritelang.load("std")
    assert products_on_all_tokens(std.apply(exported(Classifier(PICKS[pick]), backend))) == 0
    whole = std.apply(exported(Classifier(PICKS[pick], shows_all=True), backend))
    assert products_on_all_tokens(whole) == 4


@pytest.mark.parametrize(
    ("body", "moves"),
    [
        ("h = MatMul(x, narrow) y = Slice(h, one, end, one)", False),
        ("h = MatMul(x, narrow) y = Slice(h, last, end, one)", True),
        ("p = MatMul(x, w) q = Add(p, t) h = Add(q, x) y = Gather<axis = 1>(h, zero)", False),
        ("p = MatMul(t, w) q = Add(p, x) h = Mul(q, x) y = Gather<axis = 1>(h, zero)", False),
    ],
)
def test_a_pick_moves_only_where_it_spares_work(body, moves):
    graph = model(
        "(float[2,S,4] x, float[2,1,4] t, float[4,4] w, float[4,2] narrow) => (y)",
        body,
        "int64 zero = {0}, int64[1] one = {1}, int64[1] last = {-1}, int64[1] end = {9999999999}",
    )
    assert bool(rewritelang.load("std").apply(graph, verify=False).counts) == moves
