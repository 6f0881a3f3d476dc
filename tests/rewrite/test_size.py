"""Graphs far deeper and wider than Python's stack, and weights past the small paths."""

import onnx
import pytest

import rewritelang
from tests.benchmarks import graphs


@pytest.mark.parametrize("form", graphs.FORMS)
def test_the_library_gets_through_a_large_graph_and_keeps_its_results(form):
    result = rewritelang.load("std").apply(graphs.generated(form, 1500))
    assert result.counts or result.cleanups
    assert result.nodes_after <= result.nodes_before
    assert result.verification.complete


def test_a_transpose_sinks_further_than_a_loop_of_rules_may_go():
    result = rewritelang.load("std").apply(graphs.generated(graphs.deep_chain, 6000), verify=False)
    assert "onnx.Transpose" not in result.operators


def test_a_large_transposed_weight_is_saved_in_order(tmp_path):
    b = graphs.Builder()
    weight = b.weight(70, 300)
    widened = b.MatMul("x", b.weight(graphs.WIDTH, 300))
    model = b.model(b.MatMul(b.Relu(widened), b.Transpose(weight)))
    rewritelang.load("std").apply(model, verify=False).save(tmp_path / "out.onnx")
    saved = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "out.onnx").graph.initializer)
    (transposed,) = (array for array in saved if array.shape == (300, 70))
    assert (transposed == weight.T).all()
