"""A neutral form is reused for like nodes, and only for them."""

import torch

import rewritelang
from rewritelang.backends import open_model
from rewritelang.rewrite.sites import simplified_nodes
from tests.fx_backend.helpers import Model, exported
from tests.models import model


def nodes_of(graph, kind):
    return [node for _, node in simplified_nodes(open_model(graph)) if node.kind == kind]


def test_like_calls_keep_their_own_operands():
    graph = model(
        "(float[N,3] a, float[N,3] b) => (float[N,3] y, float[N,3] z)",
        "y = Softmax<axis=0>(a) z = Softmax<axis=0>(b)",
    )
    forms = [(node.args[0].name, node.args[1]) for node in nodes_of(graph, "onnx.Softmax")]
    assert forms == [("a", 0), ("b", 0)]


def test_results_of_tensors_of_unknown_shape_share_no_size():
    def function(a, b):
        return a.reshape(-1, 2), b.reshape(-1, 2)

    first, second = nodes_of(torch.fx.symbolic_trace(function), "torch.Tensor.reshape")
    assert first.outputs[0].shape[1] == second.outputs[0].shape[1] == 2
    assert first.outputs[0].shape[0] != second.outputs[0].shape[0]


def test_attention_is_read_by_what_each_mask_may_hold():
    graph = model(
        "(float[1,1,2,4] x, float[2,2] any) => (float[1,1,2,4] y, float[1,1,2,4] z)",
        "k = Sin(x) v = Cos(x) mild = Tanh(any)"
        " y = Attention(x, k, v, mild) z = Attention(x, k, v, any)",
        opset=23,
    )
    assert [node.op is not None for node in nodes_of(graph, "onnx.Attention")] == [True, False]


def test_a_move_to_another_device_is_no_cast():
    class Moves(torch.nn.Module):
        def forward(self, here, there):
            return here.to("meta"), there.to("meta")

    program = torch.export.export(Moves(), (torch.ones(3, device="meta"), torch.ones(3)))
    moves = nodes_of(program, "aten.to.dtype_layout")
    assert [node.op is not None for node in moves] == [True, False]


def test_a_call_on_the_literal_that_it_names_says_nothing_of_the_order_in_others():
    def function(m, y):
        return 1.0 - torch.where(m.yes, 1.0, y), 1.0 - torch.where(m.yes, m.three, y)

    module, y = Model(function, yes=torch.tensor(True), three=torch.tensor(3.0)), torch.tensor(5.0)
    result = rewritelang.load("std").apply(exported(module, y, dynamic=False), verify=False)
    assert result.model.module()(y) == (0, -2)
