"""Converting to another opset keeps the results and everything else in the model."""

import numpy as np
import pytest

from rewritelang.backends.onnx import OnnxBackend
from rewritelang.errors import InputError
from tests.onnx_backend.helpers import assert_same_results, floats, op_types, parsed

X = floats(2, 3, 4, 6)
SCALES = "s = Constant<value = float[4] {1, 1, %s, %s}>() "


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Clip<min = 0.1>(x)"),
        (7, "y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 1.5>(x)"),
        (7, "y = Slice<starts = [1], ends = [3], axes = [2]>(x)"),
        (7, "a, y = Split<axis = 3>(x)"),
        (7, "a, y = Split<axis = 3, split = [1, 5]>(x)"),
        (7, "a = Unsqueeze<axes = [0]>(x) y = Squeeze<axes = [0]>(a)"),
        (7, "a = ReduceSum<axes = [1]>(x) y = ReduceMean<axes = [2]>(a)"),
        (7, "y = Dropout<ratio = 0.3>(x)"),
        (7, "y, i = TopK<k = 2>(x)"),
        (7, "y = Upsample<scales = [1.0, 1.0, 1.5, 2.0]>(x)"),
        (9, SCALES % (2.5, 2) + 'y = Upsample<mode = "linear">(x, s)'),
        (10, SCALES % (0.75, 0.6) + "y = Resize(x, s)"),
        (9, "i = Constant<value = int64[1, 1, 1, 1] {1}>() u = Slice<starts = [0, 0, 0, 0],"
            " ends = [1, 1, 1, 1]>(x) y = Scatter(x, i, u)"),
        (7, "c = Constant<value = float[3] {1, 2, 3}>()"
            " y = BatchNormalization<spatial = 1>(x, c, c, c, c)"),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis = 3>(x)"),
        (11, "y = Hardmax<axis = 2>(x)"),
        (16, 'g = Constant<value = float[2, 1, 1, 2] {0.1, 0.2, 0.3, 0.4}>()'
             ' y = GridSample<mode = "bicubic">(x, g)'),
    ],
)  # fmt: skip
def test_results_stay_the_same(opset, body):
    model = parsed(f"(float[N, 3, 4, 6] x) => (float[A, B, C, D] y) {{ {body} }}", opset, ir=4)
    for target in (n for n in (10, 11, 13, 18, 23) if n > opset):
        backend = OnnxBackend.open(model, target)
        assert backend.opset == target
        assert_same_results(model, backend.export(), X)


def test_functions_bodies_and_metadata_are_converted_and_kept():
    model = parsed(
        """(float[N, 3] x, bool flag, float[3] w) => (float[N, 3] y) <float[3] w = {1, 2, 3}> {
            a = local.Mean(w)
            b = Softmax(x)
            y = If(flag) <then_branch = t () => (float[N, 3] r) { r = Clip<max = 0.5>(b) },
                          else_branch = e () => (float[N, 3] r) { r = Add(a, b) }>
        }
        <domain: "local", opset_import: ["" : 9]>
        Mean (v) => (out) { out = ReduceMean<axes = [0]>(v) }""",
        opset=9,
        ir=3,
        imports=', "local" : 1',
    )
    model.graph.node[1].doc_string = model.doc_string = "kept"
    backend = OnnxBackend.open(model, 20)
    result = backend.export()
    assert op_types(result.graph) == ["Mean", "Softmax", "If"]
    assert result.doc_string == result.graph.node[1].doc_string == "kept"
    assert [each.name for each in result.graph.input] == ["x", "flag"]
    for flag in (True, False):
        inputs = [floats(2, 3), np.array(flag)]
        assert_same_results(model, result, *inputs)
        np.testing.assert_allclose(backend.runner(original=True)(inputs), backend.runner()(inputs))


@pytest.mark.parametrize(
    ("opset", "target", "body", "message"),
    [
        (20, 17, "y = Gelu(x)", "needs opset 20"),
        (18, 21, "y = GroupNormalization<num_groups = 1>(x, x, x)", "meaning changed"),
        (7, 9, "y = BatchNormalization<spatial = 0>(x, x, x, x, x)", "'spatial' is gone"),
        (15, 23, "y = RandomNormalLike(x)", "can't run it beyond opset 21"),
        (9, 13, "a, m = Dropout(x) y = Mul(a, m)", "mask has another dtype"),
        (11, 13, "a, m = Dropout(x) y = Where(m, a, x)", "mask has other elements"),
        (16, 19, "d = Cast<to = 11>(x) y = LeakyRelu(d)", "can't run it on f64"),
        (18, 28, "i = Cast<to = 7>(x) y = ReduceLogSum(i)", "inputs aren't valid"),
        (
            11,
            19,
            "a = Unsqueeze<axes = [0, 1]>(x) y = AveragePool<kernel_shape = [3]>(a)",
            "below 3",
        ),
        (13, 99, "y = Sin(x)", "must be between"),
    ],
)
def test_what_cannot_be_converted_is_refused(opset, target, body, message):
    with pytest.raises(InputError, match=message):
        OnnxBackend.open(parsed(f"(float[2] x) => (float[2] y) {{ {body} }}", opset), target)


def in_both_branches(body):
    branch = f"b () => (float[N, 3, 4, 6] out) {{ {body} }}"
    text = f"""(float[N, 3, 4, 6] x) => (float[N, 3, 4, 6] y) <bool yes = {{1}}> {{
        y = If(yes) <then_branch = {branch}, else_branch = {branch}>
    }}"""
    return parsed(text, 9, ir=4)


def test_sibling_branches_may_use_the_same_names():
    model = in_both_branches("d = Neg(x) out = Clip<min = 0.1>(d)")
    assert_same_results(model, OnnxBackend.open(model, 13).export(), X)
    with pytest.raises(InputError, match="its mask"):
        OnnxBackend.open(in_both_branches("d, m = Dropout(x) out = Mul(d, m)"), 13)
