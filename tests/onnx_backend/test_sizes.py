"""Sizes at which operators behave differently: 0, -1, and less than a window."""

import contextlib
import itertools
import random

import numpy as np
import pytest

from rewritelang.backends.onnx import OnnxBackend
from rewritelang.lang.compile.loader import rules_from_text
from rewritelang.rewrite.driver import rewrite
from tests.onnx_backend.helpers import floats, op_types, parsed, session
from tests.onnx_backend.test_runtime import assert_holds, std

SIZES = """(float[A] za, float[B] zb, float[C] zc, %s) => (%s)
    <int64[1] rest = {-1}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}> {
    a = Shape(za)  b = Shape(zb)  c = Shape(zc)
    ab = Mul(a, b)  twice = Add(c, c)  less = Sub(c, one)  half = Div(a, two)  sum = Add(a, c)
    %s
}"""
# Tensors that don't fit together leave memory unwritten, so only the shape is compared.
JOINED = " j = Concat<axis = 0>(x, t)  sizes = Shape(j)  y = ConstantOfShape(sizes)"


def check_at_all_sizes(inputs, body, opset=18, outputs="y", sizes=range(4)):
    """Gives the result of the library, and how many sizes the original runs for."""
    declared = ", ".join(f"float[{', '.join(shape)}] {name}" for name, shape in inputs.items())
    typed = ", ".join(f"float[] {name}" for name in outputs)
    model = parsed(SIZES % (declared, f"{typed}, int64[] s", f"{body} s = Shape(y)"), opset)
    backend = OnnxBackend.open(model)
    backend.type_graphs()
    graph, result = backend.graphs[0], std().apply(model, verify=False).model
    before, after, runs = session(model), session(result), 0
    for a, b, c in itertools.product(sizes, repeat=3):
        named = {"A": a, "B": b, "C": c, "1": 1, "2": 2}
        shapes = {"za": "A", "zb": "B", "zc": "C"} | inputs
        feed = {name: floats(*(named[n] for n in shape)) for name, shape in shapes.items()}
        expected = None
        with contextlib.suppress(Exception):
            expected = before.run(None, feed)
        if expected is not None:
            runs += 1
            assert_holds([*zip(graph.inputs, feed.values()), *zip(graph.outputs, expected)])
            for got, want in zip(after.run(None, feed), expected):
                np.testing.assert_allclose(got, want, 1e-5, strict=True, err_msg=f"{body} {named}")
    return result, runs


def reshape(source, target, result, allowzero=0):
    option = "<allowzero = 1>" * allowzero
    return (
        f"{result}t = Concat<axis = 0>({target}) {result} = Reshape{option}({source}, {result}t) "
    )


@pytest.mark.parametrize("opset", [13, 18])
def test_computed_targets_may_hold_zero_or_minus_one(opset):
    draw, runs = random.Random(opset), 0
    parts = ["a", "b", "c", "rest"] * 3 + [
        "zero",
        "one",
        "two",
        "ab",
        "twice",
        "less",
        "half",
        "sum",
    ]
    for _ in range(80):
        shape = draw.choices("AABBC12", k=draw.randint(1, 3))
        body = ""
        for source, result in draw.choice([["xy"], ["xv", "vy"]]):
            own = [
                {"1": "one", "2": "two"}.get(n, n.lower()) for n in draw.sample(shape, len(shape))
            ]
            target = [draw.choice([n, n, draw.choice(parts)]) for n in own]
            target += draw.choice([[], [], ["one"], [draw.choice(parts)]])
            if target.count("rest") < 2:
                body += reshape(
                    source, ", ".join(target), result, opset > 13 and draw.randint(0, 1)
                )
            else:
                body += f"{result} = Neg({source}) "
        runs += check_at_all_sizes({"x": shape}, body, opset)[1]
    assert runs > 1000


@pytest.mark.parametrize(
    ("shape", "body", "expected"),
    [
        # Each 0 copies a 0, or the Reshape fails.
        ("AB2", reshape("x", "b, a, two", "y"), "[B, A, 2]"),
        ("AB2", reshape("x", "ab, two", "y"), "[A * B, 2]"),
        ("AB2", reshape("x", "a, rest", "y"), "[A, 2 * B]"),
        # With both empty, 2 is copied.
        ("A2B", reshape("x", "a, b, two", "y"), "[A, ?, 2]"),
        # Another node fails for that, even a later one.
        ("A2B", reshape("x", "a, b, two", "y") + reshape("x", "a, rest", "z"), "[A, B, 2]"),
        ("A2B", reshape("x", "a, b, two", "y") + "q = Div(b, a) z = Tile(za, q)", "[A, B, 2]"),
        (
            "A2B",
            reshape("x", "a, b, two", "y") + "t = Transpose<perm = [0, 2, 1]>(x) z = Add(y, t)",
            "[A, B, 2]",
        ),
        ("AB", reshape("x", "a, rest", "y", allowzero=1), "[A, ?]"),
        ("AB2", reshape("x", "a, b, rest", "y", allowzero=1), "[A, B, 2]"),
        ("A2", reshape("x", "less, two", "y"), "[A, 2]"),
        ("AB", "y = Concat<axis = 0>(x, x)", "[2 * A, B]"),
        ("AB", "t = Transpose(x)" + JOINED, "[A + B, B]"),
        ("AB", "t = Unsqueeze(zc, zero)" + JOINED, "[A + 1, ?]"),
    ],
)
def test_a_size_is_known_wherever_it_is_certain(shape, body, expected):
    outputs = "yz" if " z = " in body else "y"
    assert check_at_all_sizes({"x": shape}, body, outputs=outputs)[1]
    backend = OnnxBackend.open(parsed(SIZES % (f"float[{', '.join(shape)}] x", "float[] y", body)))
    backend.type_graphs()
    found = str(backend.graphs[0].outputs[0].type)
    assert found.replace("B * A", "A * B").replace("B + A", "A + B") == f"f32{expected}"


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("width", "step"), [(2, 1), (2, 2), (4, 2), (4, 3)])
def test_a_pool_of_less_than_its_window(pool, width, step):
    body = f"""p = {pool}<kernel_shape = [{width}], strides = [{step}]>(x)
        pads = Constant<value_ints = [0, 0, 1, 0, 0, 1]>()  q = Pad(p, pads)
        y = AveragePool<kernel_shape = [2]>(q)"""
    assert check_at_all_sizes({"x": "A1B"}, body)[1]


@pytest.mark.parametrize("opset", [18, 19])
def test_a_border_keeps_the_mean_of_less_than_a_window(opset):
    body = """w = Constant<value = float[1, 1, 1] {2}>()  v = Conv(x, w)
        pads = Constant<value_ints = [0, 0, 1, 0, 0, 1]>()  q = Pad(v, pads)
        y = AveragePool<kernel_shape = [4], strides = [2]>(q)"""
    result, runs = check_at_all_sizes({"x": "A1B"}, body, opset)
    assert runs and ("Pad" in op_types(result.graph)) == (opset < 19)


def test_a_norm_is_fused_only_over_sizes_that_cannot_be_zero():
    model = parsed(
        """(float[N, D] x, float[D] w) => (float[N, D] y)
        <float eps = {0.125}, int64[1] last = {-1}> {
            a = Mul(x, x)  m = ReduceMean(a, last)  b = Add(m, eps)  r = Sqrt(b)
            n = Div(x, r)  y = Mul(n, w)
        }""",
        opset=23,
    )
    rule = """rule fuse(x, w, eps: number):
    x / sqrt(mean(x * x, [-1], True) + eps) * w -> rms_norm(x, w, -1, eps)
    assume rounding"""
    for sizes, is_fused in [({}, False), ({"D": (1, None)}, True)]:
        backend = OnnxBackend.open(model, sizes=sizes)
        rewrite(backend, rules_from_text(rule))
        assert (op_types(backend.export().graph) == ["RMSNormalization"]) == is_fused


@pytest.mark.parametrize(
    ("declared", "axis", "nodes"), [("A, 2, 3", 1, 4), ("A, B, C", 1, 7), ("A, B, C", 0, 7)]
)
def test_a_softmax_converted_to_opset_13_runs_on_empty_tensors(declared, axis, nodes):
    text = f"(float[{declared}] x) => (float[{declared}] y) {{ y = Softmax<axis = {axis}>(x) }}"
    model = parsed(text, 11)
    result = OnnxBackend.open(model, 13).export()
    assert len(op_types(result.graph)) == nodes
    before, after = session(model), session(std().apply(result, verify=False).model)
    axes = [(0, 2) if size.isalpha() else [int(size)] for size in declared.split(", ")]
    for shape in itertools.product(*axes):
        feed = {"x": floats(*shape)}
        np.testing.assert_allclose(after.run(None, feed), before.run(None, feed), 1e-6, strict=True)
