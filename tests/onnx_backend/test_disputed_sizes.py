"""Sizes that ONNX's inference gets wrong, and that a written model mustn't depend on."""

import numpy as np
import onnx

import rewritelang
from tests.onnx_backend.helpers import DROP_NO_OPS, assert_same_results, parsed

RULES = rewritelang.parse(DROP_NO_OPS)


def test_an_einsum_that_broadcasts_passes_the_checker():
    # As an output, `b` has no sizes for the inference.
    model = parsed("""(float[1, 2, 4] a, float[3, 2, 4] b)
        => (float[?, ?, ?] y, float[?, ?, ?] b) {
        product = Einsum <equation = "...ij,...kj->...ik"> (a, b)
        same = Identity(product)
        y = Relu(same)
    }""")
    after = RULES.apply(model, verify=False).model
    assert_same_results(model, after, np.ones((1, 2, 4), "f"), np.ones((3, 2, 4), "f"))


def test_a_slice_at_opset_10_is_not_taken_for_as_long_as_its_source():
    model = parsed(
        """(float[N] x) => (float[?] y) <int64[1] start = {1}, int64[1] stop = {3}> {
        part = Slice(x, start, stop)
        same = Identity(part)
        negated = Neg(same)
        y = Relu(negated)
    }""",
        opset=10,
    )
    after = RULES.apply(model, verify=False).model
    records = onnx.shape_inference.infer_shapes(after).graph.value_info
    names = {each.name: each.type.tensor_type.shape.dim[0].dim_param for each in records}
    assert names["part"] == names["negated"] != "N"
    assert_same_results(model, after, np.arange(5, dtype="f"))
