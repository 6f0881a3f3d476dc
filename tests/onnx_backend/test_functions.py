"""Local functions: the types of their calls, and inlining."""

import numpy as np
import onnx
import pytest

from rewritelang.backends.onnx import OnnxBackend
from rewritelang.errors import InputError
from tests.onnx_backend.helpers import assert_same_results, floats, op_types, parsed, run

X = floats(2, 3)


def with_functions(body, *functions, imports='"" : 18, "local" : 1'):
    header = f'<domain: "local", opset_import: [{imports}]>'
    graph = f"(float[N, 3] x) => (float[?, ?] y) {{ {body} }}"
    return parsed(graph + "".join(f"\n{header}\n{f}" for f in functions), imports=', "local" : 1')


BRANCH = """Pick (a) => (b) {
    yes = Constant<value = bool {1}>()  x = Neg(a)
    b = If(yes) <then_branch = t () => (float[N, 3] y) { t = local.Twice(x) y = Sin(t) },
                 else_branch = e () => (float[N, 3] y) <float k = {2}> { y = Mul(x, k) }>
}"""


@pytest.mark.parametrize(
    "parts",
    [
        ("t = local.Leak(x) y = local.Leak<slope = 0.25>(t)",
         "Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"),
        ("t = local.Outer(x) y = local.Outer<along = 1>(t)",
         "Outer <along> (a) => (b) { b = local.Inner<dim: int = @along>(a) }",
         "Inner <dim: int = 0> (a) => (b) { b = Softmax<axis: int = @dim>(a) }"),
        ("y = local.Low(x)", "Low (a, low) => (b) { b = Clip(a, low) }"),
        ('t, y = local.Two(x)', "Two (y) => (x, t) { x = Neg(y) t = Sin(x) }"),
        ("t = local.Pick(x) y = local.Pick(t)", BRANCH, "Twice (a) => (t) { t = Add(a, a) }"),
    ],
)  # fmt: skip
def test_inlining_keeps_the_results_and_the_names(parts):
    model = with_functions(*parts)
    result = OnnxBackend.open(model, inline=True).export()
    assert not result.functions and [each.domain for each in result.opset_import] == [""]
    given, kept = ({name for n in m.graph.node for name in n.output} for m in (model, result))
    assert given <= kept
    assert_same_results(model, result, X)


def test_a_body_given_as_an_attribute_reads_the_callers_values():
    model = with_functions(
        "t = Sin(x) y = local.Either<first = g () => (float[N, 3] r) { r = Neg(t) }>(x)",
        """Either <first> (a) => (b) {
            t = Cos(a)  yes = Constant<value = bool {1}>()
            b = If(yes) <then_branch: graph = @first,
                         else_branch = e () => (float[N, 3] r) { r = Abs(t) }>
        }""",
    )
    (result,) = run(OnnxBackend.open(model, inline=True).export(), X)
    np.testing.assert_allclose(result, -np.sin(X), 1e-6)


def test_an_output_that_is_an_input_or_another_output_is_copied():
    model = with_functions(
        "p, q, r = local.F(x) y = Sum(p, q, r)", "F (a) => (a, b, b) {b = Neg(a)}"
    )
    result = OnnxBackend.open(model, inline=True).export()
    onnx.checker.check_model(result, full_check=True)
    np.testing.assert_array_equal(run(result, X)[0], -X)


def test_inlining_brings_the_imports_of_functions_of_other_opsets():
    model = with_functions(
        "y = local.Outer(x)",
        "Outer (a) => (b) { c = local.Inner(a) b = Neg(c) }",
        "Inner (a) => (b) { b = com.microsoft.Gelu(a) }",
        imports='"" : 17, "local" : 1, "com.microsoft" : 1',
    )
    result = OnnxBackend.open(model, inline=True).export()
    assert op_types(result.graph) == ["Gelu", "Neg"]
    assert_same_results(model, result, X)


def test_inlined_random_nodes_draw_the_same_in_verification():
    noise = "Noise (a) => (b) { r = RandomNormalLike(a) b = Add(a, r) }"
    backend = OnnxBackend.open(
        with_functions("t = local.Noise(x) y = local.Noise(t)", noise), inline=True
    )
    np.testing.assert_array_equal(backend.runner()([X]), backend.runner(original=True)([X]))


def doubling(count):
    steps = (
        f"F{i} (a) => (b) {{ c = local.F{i + 1}(a) b = local.F{i + 1}(c) }}" for i in range(count)
    )
    return with_functions(
        "y = local.F0(x)", *steps, f"F{count} (a) => (b) {{ b = Concat<axis = 0>(a, a) }}"
    )


def test_what_cannot_be_inlined_is_refused():
    older = with_functions("y = local.F(x)", "F (a) => (b) { b = Softmax(a) }", imports='"" : 11')
    builtin = with_functions("y = Relu(x)", "Relu (a) => (b) { b = Neg(a) }")
    builtin.functions[0].domain = ""
    for model, message in [
        (older, "local.F: its onnx.Softmax is of opset 11, but the model's of opset 18"),
        (builtin, "its own operator of that name"),
        (doubling(40), "takes over 2,000,000 nodes"),
    ]:
        with pytest.raises(InputError, match=message):
            OnnxBackend.open(model, inline=True)


def test_each_call_has_its_own_shape_and_its_own_unknown_sizes():
    model = with_functions(
        """n = Neg(x)  p = local.Found(x)  q = local.Found(n)
        a = local.Join<along = 0>(x)  y = local.Join(x)""",
        "Found (a) => (b) { r = Relu(a) b = NonZero(r) }",
        "Join <along: int = 1> (a) => (b) { b = Concat<axis: int = @along>(a, a) }",
    )
    backend = OnnxBackend.open(model)
    backend.type_graphs()
    values = backend.graphs[0].native.values
    assert [str(values[n].type) for n in "pay"] == ["i64[2, ?]", "f32[2 * N, 3]", "f32[N, 6]"]
    assert values["p"].shape != values["q"].shape
