"""Readings that no emitted node shows, result types, native calls and the spelling of sizes."""

from contextlib import nullcontext

import numpy as np
import pytest

from rewritelang.backends.onnx import OnnxBackend, known_operators, parameter_names
from rewritelang.ir import Constant, Refused, TensorType, Value, dims
from rewritelang.ir.backend import NeedsOpset
from rewritelang.ir.builder import Builder
from rewritelang.ir.lifting import lift
from tests.onnx_backend.helpers import (
    assert_same_results,
    floats,
    op_types,
    parsed,
    rewritten,
    run,
)

X = floats(2, 4, 6, 6)
W, M = (", ".join(map(str, floats(count))) for count in (96, 36))
CONSTANTS = (
    f"<float[4, 4, 3, 2] w = {{{W}}}, float[6, 6] m = {{{M}}},"
    + """
    float[6] v = {1, 2, 3, 4, 5, 6}, float[4] scales = {1, 1, 2, 0.5}, float zero = {0},
    int64 two = {2}, int64[1] one = {1}, int64[1] last = {-1}, int64[1] far = {-99},
    int64[1] most = {9223372036854775807},
    int64[2] pair = {1, 2}, int64[3] copy = {0, -1, 6}, int64[1, 2] at = {1, 2}>"""
)


def last_node(body, opset, batch="2"):
    model = parsed(f"(float[{batch}, 4, 6, 6] x) => (float y) {CONSTANTS} {{ {body} }}", opset)
    model.graph.output[0].ClearField("type")
    backend = OnnxBackend.open(model)
    graph = backend.graphs[0]
    for node in graph.nodes:
        lift(backend, graph, node)
    return model, graph, node


@pytest.mark.parametrize(
    ("opset", "body", "name"),
    [
        (11, "y = Softmax<axis = 3>(x)", "softmax"),
        (11, "y = Softmax<axis = 2>(x)", None),
        (11, "a = GlobalAveragePool(x) y = Softmax(a)", "softmax"),
        (11, "y = GlobalMaxPool(x)", "amax"),
        (11, "y = Flatten<axis = -1>(x)", "reshape"),
        (13, "y = Reshape(x, copy)", "reshape"),
        (13, "y = Sum(x, v)", "add"),
        (13, "y = Max(x, v, m)", None),
        (15, "y = Pow(x, two)", "pow"),
        (15, "y = CastLike(x, two)", "cast"),
        (13, "y = Dropout(x)", "identity"),
        (13, "a = Div(x, zero) y = Clip(a, zero)", "clip"),
        (13, "y = Gemm<transB = 1>(m, m, v)", "linear"),
        (13, "y = Gemm<transA = 1>(m, m, v)", None),
        (13, "y = Gemm(m, m)", "matmul"),
        (13, 'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 1]>(x, w)', "conv"),
        (13, 'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 1]>(x, w)', "conv"),
        (13, 'y = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [2, 3]>(x)', "max_pool"),
        (13, 'y = AveragePool<auto_pad = "VALID", kernel_shape = [2, 3]>(x)', "avg_pool"),
        (13, "y = Slice(x, last, far, last, last)", "slice"),
        (13, "y = Slice(x, far, far, last, last)", None),
        (13, "y = Slice(x, one, last, last, most)", None),
        (18, "a, b, y = Split<axis = 2, num_outputs = 3>(x)", "split"),
        (18, 'y = Pad(x, pair, "", last)', "pad"),
        (18, "y = ReduceMean<noop_with_empty_axes = 1>(x)", "identity"),
        (13, "a = GlobalMaxPool(x) y = Squeeze(a)", "squeeze"),
        (13, "y = ArgMax<select_last_index = 1>(x)", None),
        (13, "y = Relu<surprise = 1>(x)", None),
        (23, "y = Attention<softcap = 2.0>(x, x, x)", "attention"),
        (23, "y = Attention(x, x, x, m)", "attention"),
        (23, "y = Attention(x, x, x, x)", None),
        (24, "y = Swish<alpha = 2.0>(x)", None),
    ],
)
def test_a_reading_means_what_the_runtime_does(opset, body, name):
    model, _, node = last_node(body, opset)
    assert (node.op and node.op.name) == name
    if node.op is not None:
        names = [arg.name for arg in node.args if isinstance(arg, Value) and not arg.const]
        for each in names:
            model.graph.output.add(name=each)
        expected, *operands = run(model, X)
        given = dict(zip(names, map(Constant.of, operands)))
        args = [(a.const or given[a.name]) if isinstance(a, Value) else a for a in node.args]
        result = node.op.compute(args, node.outputs[0].dtype)[-1]
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('y = Resize(x, "", scales)', "f32[N, 4, 12, 3]"),
        ('s = Shape(x) y = Resize(x, "", "", s)', "f32[N, 4, 6, 6]"),
        ("y = GatherND(x, at)", "f32[1, 6, 6]"),
        (
            "a = Constant<value_float = 0.3>() b = Constant<value_float = 2.4>() "
            "y = Range(a, b, a)",
            "f32[?]",
        ),
        (
            "a = Constant<value_float = 0.5>() b = Constant<value_float = 2.4>() "
            "y = Range(a, b, a)",
            "f32[4]",
        ),
        ("y = NonZero(x)", "i64[4, ?]"),
        ("a, y = TopK(x, one)", "i64[N, 4, 6, 1]"),
        ("y = DepthToSpace<blocksize = 2>(x)", "f32[N, 1, 12, 12]"),
        ("q, s, z = DynamicQuantizeLinear(x) y = MatMulInteger(q, q)", "i32[N, 4, 6, 6]"),
        ("s = SplitToSequence<axis = 2>(x, two) y = SequenceAt(s, two)", "f32[N, 4, 2, 6]"),
        (
            "a = Reshape(x, copy) y = Attention<q_num_heads = 2, kv_num_heads = 2>(a, a, a)",
            "f32[N, 24, 6]",
        ),
    ],
)
def test_types_keep_their_symbols_through_operators_outside_the_table(body, expected):
    model, graph, _ = last_node(body, 23, batch="N")
    assert str(graph.outputs[0].type) == expected
    shape = run(model, X)[0].shape
    spelt = expected.replace("N", "2").replace("?", str(shape[-1]))
    assert spelt.endswith(str(list(shape)))


def building(opset, **inputs):
    backend = OnnxBackend.blank({k: TensorType(*v) for k, v in inputs.items()}, opset=opset)
    return backend, Builder(backend, backend.graphs[0]), *backend.graphs[0].inputs


B, S = dims.symbol("B"), dims.symbol("S")


@pytest.mark.parametrize(
    ("opset", "name", "argument", "nodes"),
    [
        (11, "reshape", (B, S, 2, 3), ["Reshape"]),
        (11, "reshape", (B * S, 6), ["Reshape"]),
        (18, "reshape", (B, S * 2, 3), ["Shape", "Shape", "Mul", "Concat", "Reshape"]),
        (18, "reshape", (S, B, 6), ["Shape", "Shape", "Concat", "Reshape"]),
        (18, "expand", (2, B, S, 6), ["Expand"]),
        (18, "tile", (B, S, 1), ["Shape", "Concat", "Tile"]),
        (11, "tile", (B, S, 1), ["Shape", "Gather", "Concat", "Tile"]),
        (11, "tile", (B, S, 6), ["Shape", "Tile"]),
        (18, "tile", (1, (S + 1) // 2, 1), ["Shape", "Add", "Div", "Concat", "Tile"]),
    ],
)
def test_sizes_are_spelt_cheaply_and_hold_at_zero(opset, name, argument, nodes):
    backend, builder, x = building(opset, x=("f32", (B, S, 6)))
    result = builder.apply(name, x, argument)
    builder.finish([result])
    assert op_types(backend.export().graph) == nodes
    for batch, length in [(2, 3), (0, 3), (2, 0)]:
        shape = tuple(dims.evaluate(size, {B: batch, S: length}) for size in result.shape)
        assert backend.runner()([floats(batch, length, 6)])[0].shape == shape


RESPELL = """
rule respell(x, s: sizes):
    reshape(x, s) -> reshape(x, s)
"""


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    ("order", "most"), [("b, s, two, three", 1), ("b, rest, three", 1), ("s, b, two, three", 5)]
)
def test_respelling_sizes_reaches_a_fixed_point(opset, order, most):
    model = parsed(
        f"""(float[B, S, 6] x) => (float[{", ".join("?" * len(order.split()))}] y)
        <int64[1] first = {{0}}, int64[1] second = {{1}}, int64[1] two = {{2}},
         int64[1] three = {{3}}, int64[1] rest = {{-1}}> {{
            all = Shape(x)
            b = Gather(all, first)
            s = Gather(all, second)
            shape = Concat<axis = 0>({order})
            y = Reshape(x, shape)
        }}""",
        opset,
    )
    once = rewritten(model, RESPELL).export()
    assert len(op_types(once.graph)) <= most
    assert rewritten(once, RESPELL).export() == once
    assert_same_results(model, once, floats(2, 5, 6))


@pytest.mark.parametrize(
    ("opset", "dtype", "call", "needed"),
    [
        (13, "f32", ("gelu",), 20),
        (23, "f32", ("silu",), 24),
        (13, "f32", ("layer_norm",), 17),
        (13, "f32", ("shape", 1), 15),
        (13, "i32", ("relu",), 14),
        (11, "f32", ("reshape", (S, B, 6)), 14),
        (23, "f64", ("gelu",), None),
    ],
)
def test_a_refusal_names_the_opset_that_would_do(opset, dtype, call, needed):
    _, builder, x = building(opset, x=(dtype, (B, S, 6)))
    with pytest.raises(Refused) as refusal:
        builder.apply(call[0], x, *call[1:])
    assert (refusal.value.opset if isinstance(refusal.value, NeedsOpset) else None) == needed


def test_native_calls_are_matched_and_emitted_by_the_schemas_names():
    model = parsed("(float[N, 4] x) => (int64[N, 1] y) { a = Selu(x) y = Cast<to = 7>(a) }")
    rules = """
rule swap(x, g: number):
    onnx.Cast(onnx.Selu(x, gamma=g), to=7)
        -> onnx.Cast(onnx.Clip(onnx.Selu(x, gamma=g), None, 9), to="i64")
    assume trusted
"""
    result = rewritten(model, rules).export()
    assert op_types(result.graph) == ["Selu", "Clip", "Cast"]
    np.testing.assert_array_equal(run(result, floats(3, 4)), run(model, floats(3, 4)))
    assert {"onnx.Add", "com.microsoft.BiasGelu"} <= known_operators()
    assert parameter_names("onnx.Squeeze") == ("data", "axes")


@pytest.mark.parametrize(
    ("name", "operands", "keywords", "count"),
    [
        ("com.microsoft.SkipLayerNormalization", "xxww", {"epsilon": 1e-5}, 4),
        ("com.microsoft.SkipSimplifiedLayerNormalization", "xxw", {}, 4),
        ("onnx.SimplifiedLayerNormalization", "xw", {"axis": -1}, 1),
        ("com.microsoft.BiasGelu", "xw", {}, 1),
        ("com.microsoft.FastGelu", "x", {}, 1),
        ("com.microsoft.QuickGelu", "x", {"alpha": 1}, 1),
        ("com.microsoft.MultiHeadAttention", "xxx", {"num_heads": 2}, 1),
        ("com.microsoft.FusedMatMul", "xx", {"transB": True, "alpha": 0.5}, 1),
    ],
)
def test_onnxruntimes_own_operators_are_typed_and_run(name, operands, keywords, count):
    backend, builder, x, w = building(17, x=("f32", (B, S, 6)), w=("f32", (6,)))
    args = [{"x": x, "w": w}[each] for each in operands]
    results = backend.emit_native(builder, name, args, keywords, count)[::3]
    builder.finish(results)
    for value, output in zip(results, backend.runner()([floats(2, 3, 6), floats(6)])):
        assert tuple(dims.evaluate(size, {B: 2, S: 3}) for size in value.shape) == output.shape
    backend, builder, x = building(17, x=("i32", (B, S, 6)))
    with pytest.raises(Refused, match="can't run"):
        backend.emit_native(builder, name, [x] * len(operands), keywords, count)


def test_a_custom_operator_brings_its_import():
    model = parsed("(float[N] x) => (float[N] y) { y = Sin(x) }")
    rule = (
        'rule mine(x):\n    sin(x) -> call("vendor.Sin", x, level=2, gain=0.5)\n    assume trusted'
    )
    result = rewritten(model, rule).export()
    (node,) = result.graph.node
    assert (node.domain, node.op_type, node.attribute[0].f, node.attribute[1].i) == (
        "vendor",
        "Sin",
        0.5,
        2,
    )
    assert [(each.domain, each.version) for each in result.opset_import] == [
        ("", 18),
        ("vendor", 1),
    ]


@pytest.mark.parametrize(
    ("dtype", "eps", "fits"),
    [("f32", 1e-5, True), ("f32", 1e-44, False), ("f64", 2**-20, True), ("f64", 1e-5, False)],
)
def test_an_attribute_rounds_no_more_than_the_call_does(dtype, eps, fits):
    _, builder, x = building(23, x=(dtype, (B, 6)))
    with nullcontext() if fits else pytest.raises(Refused, match="float32 attribute can't hold"):
        builder.apply("layer_norm", x, eps=eps)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_an_output_that_the_runtime_needs_is_written(count):
    backend, builder, ids, table, w = building(
        17, ids=("i32", (1, 3)), table=("f32", (9, 4)), w=("f32", (4,))
    )
    args = [ids, None, table, table, None, w, w]
    results = backend.emit_native(builder, "com.microsoft.EmbedLayerNormalization", args, {}, count)
    builder.finish(results[:1])
    (result,) = backend.runner()([np.int32([[0, 1, 2]]), floats(9, 4), floats(4)])
    assert result.shape == (1, 3, 4)
