"""Loading graphs and writing them back: what is kept, named, refused and run."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from rewritelang.backends.onnx import OnnxBackend
from rewritelang.errors import InputError
from rewritelang.ir.semantics import CannotRun
from tests.onnx_backend.helpers import (
    DROP_NO_OPS,
    assert_same_results,
    floats,
    op_types,
    parsed,
    rewritten,
    without_shapes,
)

SWAP = "rule swap(x):\n    abs(x) -> maximum(x, -x)\n"


def unusual_model():
    model = parsed(
        """(float[N, 2] x, seq(float[]) s, map(int64, float) m, float[2] bias)
        => (float[N, 2] y, seq(float[]) t, string[1] words, bfloat16[1] half, float[2] z)
        <float[2] bias = {1, 2}, string[1] words = {"a"}, float scale = {0.5}, float[2] w = {3, 4},
         float[7, 7] a> {
            k = Constant<value_floats = [1.0, 2.0]>()
            a = Add(x, k)
            b = vendor.Thing<mode = "fast", sizes = [1, 2]>(a, "", m, nibbles, eights)
            c = local.Twice(b)
            y = Add(c, bias)
            t = SequenceInsert(s, y)
            z = Mul(sparse, w)
        }
        <domain: "local", opset_import: ["" : 21]>
        Twice (v) => (out) { out = Add(v, v) }""",
        opset=21,
        imports=', "vendor" : 3, "local" : 1',
    )
    graph = model.graph
    for name, code in [("half", "BFLOAT16"), ("nibbles", "INT4"), ("eights", "FLOAT8E5M2")]:
        graph.initializer.append(helper.make_tensor(name, getattr(TensorProto, code), [1], [1]))
    parts = numpy_helper.from_array(floats(1), "sparse"), numpy_helper.from_array(np.array([1]))
    graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    note = graph.quantization_annotation.add(tensor_name="a")
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    model.training_info.add().update_binding.add(key="w", value="new_w")
    for part in (model, graph, graph.node[1], graph.initializer[0], model.functions[0]):
        part.doc_string = "kept"
        part.metadata_props.add(key="key", value="value")
    return model


def test_an_untouched_model_leaves_byte_for_byte():
    model = unusual_model()
    before = model.SerializeToString()
    backend = rewritten(model, DROP_NO_OPS)
    assert backend.export().SerializeToString() == before == model.SerializeToString()
    assert [value.name for value in backend.graphs[0].inputs] == ["x", "s", "m"]


@pytest.mark.parametrize("ir", [8, 10])
def test_new_nodes_record_their_origin_and_rule(ir):
    model = parsed("(float[N] x) => (float[N] y) <float[N] a> { a = Abs(x) y = Sin(a) }", ir=ir)
    model.graph.node[0].doc_string = "source"
    result = rewritten(model, SWAP).export()
    assert op_types(result.graph) == ["Neg", "Max", "Sin"]
    node = result.graph.node[1]
    notes = {each.key: each.value for each in node.metadata_props}
    if ir == 10:
        assert (notes, node.doc_string) == ({"rewritelang.rule": "swap"}, "source")
    else:
        assert (notes, node.doc_string) == ({}, "source\nrewritelang.rule: swap")
    assert node.output == ["a"] and result.graph.value_info[:1] == model.graph.value_info[:]
    assert result.SerializeToString() == rewritten(model, SWAP).export().SerializeToString()


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Sin(x) y = Identity(a) z = Cos(a)", ["Sin", "Cos"]),
        ("y = Identity(x) z = Sin(x)", ["Identity", "Sin"]),
        ("a = Neg(x) y = Neg(a) z = Sin(x)", ["Sin", "Identity"]),
        ("y = Sin(x) z = Sin(x)", ["Sin", "Identity"]),
        ("y = Sin(x) z = Identity(y)", ["Sin", "Identity"]),
        ("c = Constant<value_floats = [1.0, 2.0]>() y = Neg(c) z = Neg(c)", []),
    ],
)
def test_outputs_keep_their_names_with_the_fewest_identities(body, left):
    model = parsed(f"(float[2] x) => (float[2] y, float[2] z) <float[2] a> {{ {body} }}")
    backend = rewritten(model, DROP_NO_OPS)
    result = backend.export()
    assert op_types(result.graph) == left and backend.node_count() == len(left)
    assert result.graph.output == model.graph.output
    assert_same_results(model, result, floats(2))


def test_initializers_are_constant_before_ir_4_and_overridable_after():
    text = (
        "(float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> {a = Neg(w) y = Add(x, a)}"
    )
    old, new = parsed(text, opset=8, ir=3), parsed(text, opset=8, ir=4)
    result = rewritten(old).export()
    assert op_types(result.graph) == ["Add"]
    assert_same_results(old, result, floats(2))
    assert without_shapes(rewritten(new).export()) == new


def test_an_unsorted_graph_is_sorted():
    model = parsed("(float[2] x) => (float[2] y) { y = Add(a, b) b = Cos(a) a = Sin(x) }")
    assert op_types(rewritten(model).export().graph) == ["Sin", "Cos", "Add"]


def test_declared_shapes_are_not_trusted():
    model = parsed(
        "(float[N, ?, ?] x) => (int64[3] y) <float[4, 5, 6] a> { a = Sin(x) y = Shape(a) }"
    )
    backend = rewritten(model)
    assert len(set(backend.graphs[0].inputs[0].shape)) == 3
    assert "Shape" in op_types(backend.export().graph)


def test_a_long_chain_needs_no_recursion():
    nodes = [helper.make_node("Sin", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(3000))]
    model = parsed("(float[2] v0) => (float[2] v3000) {}")
    model.graph.node.extend(nodes)
    assert rewritten(model).export().graph.node[0].input == ["v0"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, a) a = Sin(y)", "cycle"),
        ("y = Add(x, nothing)", "'nothing' is used but never defined"),
        ("y = Sin(x) y = Cos(x)", "'y' is defined twice"),
        ("a = Sin(x)", "'y' is used but never defined"),
        ("y = Constant()", "malformed"),
    ],
)
def test_a_broken_graph_gets_one_clear_error(body, message):
    with pytest.raises(InputError, match=message):
        OnnxBackend.open(parsed(f"(float[2] x) => (float[2] y) {{ {body} }}"))


BRANCHES = """(float[N] x, bool flag) => (float[N] y) <bool yes = {1}> {
    n = Neg(x)
    a = If(%s) <
        then_branch = first () => (float[N] r) <float k = {2}> { t = Mul(n, k) r = Abs(t) },
        else_branch = second () => (float[N] r) { t = Neg(n) u = Neg(t) r = Identity(u) }>
    b = If(%s) <
        then_branch = third () => (float[N] r) <float k = {3}> { t = Mul(a, k) r = Sin(t) },
        else_branch = fourth () => (float[N] r) { t = Cos(a) r = Add(t, x) }>
    y = Add(a, b)
}"""


@pytest.mark.parametrize("conditions", [("flag", "flag"), ("yes", "flag"), ("yes", "yes")])
def test_branches_are_rewritten_or_inlined_under_unique_names(conditions):
    model = parsed(BRANCHES % conditions)
    backend = rewritten(model, DROP_NO_OPS + SWAP)
    result = backend.export()
    assert op_types(result.graph).count("If") == conditions.count("flag")
    assert "Abs" not in onnx.printer.to_text(result)
    assert backend.graphs[0].outputs[0].shape == backend.graphs[0].inputs[0].shape
    for flag in (True, False):
        assert_same_results(model, result, floats(3), np.array(flag))


def test_a_loop_whose_carried_value_grows():
    model = parsed("""(float[1] x, int64 n) => (float[M] y, int64[K, 1] sizes) {
        y, sizes = Loop(n, "", x) <body = step (int64 i, bool go, float[1] v)
            => (bool more, float[L] longer, int64[1] size) {
            more = Identity(go)
            a = Abs(v)
            longer = Concat<axis = 0>(a, x)
            size = Shape(v)
        }>
    }""")
    backend = rewritten(model, DROP_NO_OPS + SWAP)
    (loop,) = backend.export().graph.node
    assert op_types(loop.attribute[0].g) == ["Identity", "Neg", "Max", "Concat", "Shape"]
    assert [(v.dtype, v.rank) for v in backend.graphs[0].outputs] == [("f32", 1), ("i64", 2)]
    assert_same_results(model, backend.export(), floats(1), np.array(3))


def test_a_scan_body_is_typed_and_rewritten():
    model = parsed("""(float[2] start, float[2, T] x) => (float[2] end, float[T, 2] all) {
        end, all = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
            body = step (float[2] s, float[2] v) => (float[2] next, float[2] out) {
            next = Add(s, v)
            out = Abs(next)
        }>
    }""")
    backend = rewritten(model, SWAP)
    assert [value.shape for value in next(iter(backend.graphs[0].nodes)).bodies[0].inputs] == [
        (2,)
    ] * 2
    assert "Abs" not in onnx.printer.to_text(backend.export())
    assert_same_results(model, backend.export(), floats(2), floats(2, 3))


@pytest.mark.parametrize(("dtype", "left"), [("float", ["Add"]), ("double", ["Cast", "Add"])])
def test_a_function_is_rewritten_for_what_all_its_calls_share(dtype, left):
    model = parsed(
        f"""(float[N] a, {dtype}[3] b) => (float[N] y, float[3] z) {{
            y = local.Outer(a)
            z = local.Inner(b)
        }}
        <domain: "local", opset_import: ["" : 18]>
        Inner (v) => (out) {{
            one = Constant<value_float = 1.0>()
            k = Neg(one)
            f = Cast<to = 1>(v)
            out = Add(f, k)
        }}
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer (v) => (out) {{ out = local.Inner(v) }}""",
        imports=', "local" : 1',
    )
    result = rewritten(
        model, "rule same(x, d: dtype):\n    cast(x, d) -> x\n    where x.dtype == d"
    ).export()
    assert op_types(result.functions[0]) == left
    assert_same_results(model, result, floats(2), floats(3).astype(dtype[0]))


@pytest.mark.parametrize(
    "call",
    [
        "RandomNormalLike(c)",
        "Dropout(c, half, yes)",
        "local.Noise(c)",
        "vendor.Thing(c)",
        "DequantizeLinear(q, half)",
        "If(flag) <then_branch = a () => (float[2] r) { r = RandomUniformLike(c) },"
        " else_branch = b () => (float[2] r) { r = Neg(c) }>",
    ],
)
def test_random_unknown_and_quantized_nodes_are_neither_folded_nor_merged(call):
    model = parsed(
        f"""(bool flag) => (float[2] y)
        <float[2] c = {{1, 2}}, int8[2] q = {{1, 2}}, float half = {{0.5}}, bool yes = {{1}}> {{
            u = {call}
            v = {call}
            y = Sub(u, v)
        }}
        <domain: "local", opset_import: ["" : 18]>
        Noise (v) => (out) {{ out = RandomNormalLike(v) }}""",
        imports=', "local" : 1, "vendor" : 1',
    )
    assert op_types(rewritten(model).export().graph) == op_types(model.graph)


def test_operators_outside_the_table_are_folded_by_the_runtime():
    model = parsed("(float[2] x) => (float[2] y) <float[2] c = {1, 2}> {a = Atan(c) y = Add(x, a)}")
    result = rewritten(model).export()
    assert op_types(result.graph) == ["Add"]
    assert_same_results(model, result, floats(2))


def test_random_draws_repeat_and_agree_between_the_runs():
    model = parsed(
        "(float[9] x) => (float[9] y) {a = Identity(x) r = RandomNormalLike(a) y = Identity(r)}"
    )
    backend = rewritten(model, DROP_NO_OPS)
    before, after = backend.runner(original=True), backend.runner()
    draws = [each([floats(9)])[0].tolist() for each in (before, after, after)]
    assert draws[0] == draws[1] == draws[2] and len(set(draws[0])) == 9


def test_a_fragment_runs_removed_nodes():
    model = parsed(
        "(float[N] x) => (float[N] y) <float k = {2}> {s = Sin(x) a = Mul(s, k) y = Abs(a)}"
    )
    backend = rewritten(model)
    sin, mul, last = backend.graphs[0].nodes
    backend.graphs[0].remove(last)
    (result,) = backend.fragment(sin.outputs, [last, mul], last.outputs)([floats(3)])
    np.testing.assert_array_equal(result, abs(floats(3) * 2))
    with pytest.raises(CannotRun, match="neither given nor computed"):
        backend.fragment([], [mul], mul.outputs)
    with pytest.raises(CannotRun, match="data type"):
        backend.runner(original=True)([np.zeros(3, np.int8)])


@pytest.mark.parametrize(
    ("step", "expected"),
    [("Neg(v)", "f32[N, 3]"), ("Concat<axis = 0>(v, v)", "f32[?, 3]"), ("Unsqueeze(v, at)", "f32")],
)
def test_a_carried_value_has_the_sizes_that_every_step_keeps(step, expected):
    model = parsed(f"""(float[N, 3] x, int64 n) => (float[] y) <int64[1] at = {{0}}> {{
        y = Loop(n, "", x) <body = step (int64 i, bool go, float[N, 3] v)
            => (bool more, float[] next) {{ more = Identity(go)  next = {step} }}>
    }}""")
    (loop,) = rewritten(model).graphs[0].nodes
    assert str(loop.bodies[0].inputs[2].type) == str(loop.outputs[0].type) == expected


@pytest.mark.parametrize(
    ("result", "call"),
    [
        ("seq(map(int64, float))", "ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x)"),
        ("int4[N, 2]", "Cast<to = 22>(x)"),
    ],
)
def test_outputs_that_identity_cannot_copy_are_not_merged(result, call):
    text = f"(float[N, 2] x) => ({result} p, {result} q) {{ p = {call}  q = {call} }}"
    model = parsed(text, 21, imports=', "ai.onnx.ml" : 3')
    assert rewritten(model).export() == model


@pytest.mark.parametrize("other", ["", ", value = 0.0"])
def test_an_attribute_of_minus_zero_is_not_zero(other):
    model = parsed(
        f"""(float[2] x) => (float[3] a, float[3] b) {{
            p = Pad<pads = [1, 0]{other}>(x)  q = Pad<pads = [1, 0], value = -0.0>(x)
            a = Reciprocal(p)  b = Reciprocal(q)
        }}""",
        opset=10,
    )
    assert_same_results(model, rewritten(model).export(), floats(2))


def test_a_branch_gets_its_integers_from_the_main_graph_before_opset_9():
    model = parsed(
        """(float[2, 3] x, bool flag) => (float[6, 1] y, int64[2] s) { y, s = If(flag) <
            then_branch = t () => (float[6, 1] a, int64[2] b) {
                a = Flatten<axis = 2>(x) b = Shape(x) },
            else_branch = e () => (float[6, 1] c, int64[2] d) {
                c = Flatten<axis = 2>(x) d = Shape(c) }>
        }""",
        opset=8,
        ir=3,
    )
    result = rewritten(
        model, "rule again(x, s: sizes):\n    reshape(x, s) -> reshape(x, s)"
    ).export()
    assert "Flatten" not in onnx.printer.to_text(result)
    for flag in (True, False):
        assert_same_results(model, result, floats(2, 3), np.array(flag))


def test_a_backward_slice_to_an_open_end_loads_once_its_input_has_a_plain_shape():
    model = parsed("""(float[3] x) => (float[?] y)
        <int64[1] last = {-1}, int64[1] most = {9223372036854775807}, int64[2] parts = {1, 2}> {
        s = Shape(x)  t = Abs(s)  zeros = ConstantOfShape(t)  a = Exp(zeros)  b = Add(a, x)
        r = Reshape(b, t)  back = Slice(r, last, most, last, last)  first, y = Split(back, parts)
    }""")
    assert_same_results(model, rewritten(model).export(), floats(3))


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(("width", "pad", "step"), [(1, 0, 2), (2, 1, 2), (2, 0, 3), (3, 1, 3)])
@pytest.mark.parametrize("size", range(3, 8))
def test_onnx_infers_the_true_size_of_a_written_pool(kind, width, pad, step, size):
    window = f"ceil_mode = 1, kernel_shape = [{width}], pads = [{pad}, {pad}], strides = [{step}]"
    window += ", count_include_pad = 1" * (kind == "AveragePool")
    body = f"y = {kind}<{window}>(x)"
    model, x = (
        parsed(f"(float[1, 2, {size}] x) => (float[1, 2, ?] y) {{{body}}}"),
        floats(1, 2, size),
    )
    model.opset_import[0].version = 19
    backend = rewritten(model)
    assert_same_results(model, backend.export(), x)
    (y,) = backend.runner(original=True)([x])
    inferred = onnx.shape_inference.infer_shapes(backend.export()).graph.output[0]
    assert inferred.type.tensor_type.shape.dim[2].dim_value == y.shape[2]
    onnx.checker.check_model(rewritten(onnx.shape_inference.infer_shapes(model)).export(), True)


def test_a_size_that_onnx_forbids_as_a_constant_stays_computed():
    model = parsed("""(float[3] x, float[0] none) => (float[?] y, int64[?] at) {
        k = Shape(none)  y, at = TopK(x, k)
    }""")
    assert_same_results(model, rewritten(model).export(), floats(3), floats(0))


@pytest.mark.parametrize("last, names", [("LayerNormalization(s, w)", ""), ("Mul(s, w)", "N")])
def test_recorded_sizes_do_not_lead_onnxruntime_to_its_slow_norm(last, names):
    body = f"a = Relu(x) s = Add(a, x) y = {last}"
    model = parsed(f"(float[N, 3, 4] x, float[4] w) => (float[N, 3, 4] y) {{ {body} }}")
    a, _ = rewritten(model).export().graph.value_info
    sizes = [dim.dim_value or dim.dim_param for dim in a.type.tensor_type.shape.dim]
    assert sizes == [names, 3, 4]
