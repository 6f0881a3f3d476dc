"""Bounds on the dynamic sizes of the inputs."""

import pytest

from rewritelang.backends.onnx import OnnxBackend
from rewritelang.errors import InputError
from rewritelang.ir import dims
from rewritelang.rewrite.driver import rewrite
from tests.onnx_backend.helpers import assert_same_results, floats, op_types, parsed

MODEL = parsed(
    """(float[batch, ?] x, float[batch, length] z)
    => (float[batch, ?] y, int64[2] s, float[?, ?] c) <float[batch, ?] a> {
        a = Sin(x)  y = Cos(a)  s = Shape(x)  c = Concat<axis = 0>(z, z)
    }"""
)


def declared(infos):
    return [[d.dim_param or d.dim_value for d in i.type.tensor_type.shape.dim] for i in infos]


def test_bounds_reach_the_symbols_and_survive_reopening():
    backend = OnnxBackend.open(MODEL, opset=20, sizes={"batch": (1, None), "x:1": (2, 8)})
    for each in (backend, backend.reopen()):
        x, z = each.graphs[0].inputs
        assert str(x.type) == "f32[batch, x:1]" and x.shape[0] is z.shape[0]
        assert list(map(dims.bounds, x.shape)) == [(1, dims.LARGEST_SIZE), (2, 8)]
    assert backend.export().graph.input == MODEL.graph.input


def test_pinned_sizes_are_folded_and_declared():
    backend = OnnxBackend.open(MODEL, sizes={"z:0": (2, 2), "x:1": (3, 3)})
    rewrite(backend, [])
    result = backend.export()
    assert op_types(result.graph) == ["Sin", "Cos", "Concat"]
    assert declared(result.graph.input) == [[2, 3], [2, "length"]]
    assert declared(result.graph.output) == [[2, 3], [2], [4, 0]]
    assert declared(result.graph.value_info) == [[2, 3]]
    assert_same_results(MODEL, result, floats(2, 3), floats(2, 5))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"bach": (1, 1)}, "no input has a dynamic size 'bach'; did you mean 'batch'"),
        ({"q": (1, 1)}, "there are batch, x:1, length"),
        ({"batch": (3, 2)}, "leave it no size"),
        ({"batch": (1, 1), "x:0": (2, None)}, "leave it no size"),
    ],
)
def test_unusable_bounds_are_refused(sizes, message):
    with pytest.raises(InputError, match=message):
        OnnxBackend.open(MODEL, sizes=sizes)
