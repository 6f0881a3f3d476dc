"""The library's declarations of onnxruntime's operators, held against the real kernels."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import rewritelang
from rewritelang.check.error import output_error

STD = rewritelang.load("std")
RANDOM = np.random.default_rng(0)


def f(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def ints(dtype, low, high, *shape):
    return RANDOM.integers(low, high, shape).astype(dtype)


def u8(*shape):
    return ints(np.uint8, 0, 256, *shape)


def i32(high, *shape):
    return ints(np.int32, 0, high, *shape)


def i7(*shape):
    """Without VNNI, the kernels' sums of two products saturate at larger weights."""
    return ints(np.int8, -64, 64, *shape)


def int4(*shape):
    return ints(np.int8, -8, 8, *shape).astype(
        helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    )


def call(name, *operands, outputs=(0,), **attributes):
    return pytest.param(name, operands, outputs, attributes, id=name)


PADDING = np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]], np.int32)
QKV = f(2, 3, 8), f(2, 5, 8), f(2, 5, 12)
NBITS = {"K": 40, "N": 5, "block_size": 16}
POSITIONS = ints(np.int64, 0, 9, 2, 3)
CALLS = [
    call("Gelu", f(2, 5)),
    call("BiasGelu", f(2, 5), f(5)),
    call("FastGelu", f(2, 5)),
    call("FastGelu", f(2, 5), f(5)),
    call("QuickGelu", f(2, 5)),
    call("QuickGelu", f(2, 5), alpha=1.0),
    call("FusedMatMul", f(2, 3, 4), f(4, 5), alpha=0.5),
    call("FusedMatMul", f(2, 4, 3), f(2, 5, 4), transA=1, transB=1),
    call("FusedMatMul", f(3, 2, 6, 4), f(5, 2, 6, 4), transBatchA=1, transBatchB=1, transB=1),
    call("FusedMatMul", f(4), f(4, 5), transA=1),
    call("MatMulIntegerToFloat", u8(2, 3, 8), i7(8, 5), f(1), f(5)),
    call("MatMulIntegerToFloat", u8(3, 8), u8(8, 5), f(), f(5), u8(), u8(5), f(5)),
    call("DynamicQuantizeMatMul", f(2, 3, 8), i7(8, 5), f(5)),
    call("DynamicQuantizeMatMul", abs(f(3, 8)), u8(8, 5), f(), u8(), f(5)),
    call("DynamicQuantizeMatMul", 0 * f(3, 8), u8(8, 5), f(), u8(), f(5)),
    call("MatMulNBits", f(2, 3, 40), u8(5, 3, 8), f(15), **NBITS),
    call("MatMulNBits", f(3, 40), u8(5, 3, 8), f(5, 3), u8(5, 2), None, f(5), **NBITS),
    call("MatMulNBits", f(3, 40), u8(5, 3, 8), f(15), f(15), **NBITS),
    call("MatMulNBits", f(3, 40), u8(5, 3, 16), f(15), u8(15), bits=8, **NBITS),
    call("MatMulNBits", f(3, 40), u8(5, 3, 4), f(15), bits=2, **NBITS),
    call("GatherBlockQuantized", u8(6, 16), i32(6, 2, 3), f(6, 2), block_size=16),
    call("GatherBlockQuantized", u8(6, 24), i32(6, 3), f(6, 3), u8(6, 2), block_size=16),
    call("GatherBlockQuantized", u8(6, 32), i32(6, 3), f(6, 2), u8(6, 2), block_size=16, bits=8),
    call("SimplifiedLayerNormalization", f(2, 3, 8), f(8)),
    call("SimplifiedLayerNormalization", f(2, 3, 8), f(3, 8), axis=1, epsilon=0.1),
    call("SkipLayerNormalization", f(2, 3, 8), f(2, 3, 8), f(8)),
    call("SkipLayerNormalization", f(2, 3, 8), f(3, 8), f(8), f(8), f(8), outputs=(0, 3)),
    call("SkipSimplifiedLayerNormalization", f(2, 3, 8), f(2, 3, 8), f(8), epsilon=0.1),
    call("SkipSimplifiedLayerNormalization", f(3, 8), f(3, 8), f(8), f(8), outputs=(0, 3)),
    call(
        "EmbedLayerNormalization",
        i32(9, 2, 5),
        None,
        f(9, 8),
        f(7, 8),
        None,
        f(8),
        f(8),
        outputs=(0, 1),
    ),
    call(
        "EmbedLayerNormalization",
        *(i32(9, 2, 5), i32(2, 2, 5), f(9, 8), f(7, 8), f(2, 8), f(8), f(8), PADDING, i32(7, 1, 5)),
        outputs=(0, 1, 2),
    ),
    call("MultiHeadAttention", *QKV, num_heads=2),
    call("MultiHeadAttention", *QKV, f(28), PADDING, f(1, 2, 3, 5), num_heads=2, scale=0.3),
    call("MultiHeadAttention", *QKV, None, PADDING, num_heads=4, mask_filter_value=-1.0),
    call("MultiHeadAttention", f(2, 5, 8), f(2, 5, 8), f(2, 5, 8), num_heads=2, unidirectional=1),
    call(
        "MultiHeadAttention",
        *(f(2, 3, 8), f(2, 3, 8), f(2, 3, 8), None, None, None, f(2, 2, 4, 4), f(2, 2, 4, 4)),
        num_heads=2,
        unidirectional=1,
        outputs=(0, 1, 2),
    ),
    call("Attention", f(2, 5, 6), f(6, 24), f(24), PADDING, num_heads=2),
    call(
        "Attention",
        f(2, 5, 6),
        f(6, 20),
        f(20),
        PADDING.sum(1, np.int32),
        num_heads=2,
        qkv_hidden_sizes=[4, 4, 12],
    ),
    call("Attention", f(2, 5, 6), f(6, 24), f(24), num_heads=2, unidirectional=1, scale=0.2),
    call("RotaryEmbedding", f(2, 3, 8), POSITIONS, f(9, 2), f(9, 2)),
    call("RotaryEmbedding", f(2, 2, 3, 4), np.array([2]), f(9, 2), f(9, 2), interleaved=1),
    call(
        "RotaryEmbedding",
        f(2, 3, 12),
        POSITIONS,
        f(9, 2),
        f(9, 2),
        num_heads=2,
        rotary_embedding_dim=4,
    ),
]


def single_call(name, operands, outputs, attributes):
    """Its first operand is the input, and the others are stored."""
    names = ["" if array is None else f"x{index}" for index, array in enumerate(operands)]
    results = [f"y{index}" if index in outputs else "" for index in range(max(outputs) + 1)]
    domain = "" if name.startswith("Simplified") else "com.microsoft"
    code = helper.np_dtype_to_tensor_dtype(operands[0].dtype)
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        "g",
        [helper.make_tensor_value_info("x0", code, operands[0].shape)],
        [onnx.ValueInfoProto(name=result) for result in results if result],
        [numpy_helper.from_array(a, n) for a, n in zip(operands[1:], names[1:]) if n],
    )
    imports = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=11, opset_imports=imports)


def run(model, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x0": x})


@pytest.mark.parametrize(("name", "operands", "outputs", "attributes"), CALLS)
def test_a_declaration_computes_what_the_kernel_does(name, operands, outputs, attributes):
    model = single_call(name, operands, outputs, attributes)
    lowered = STD.lowerings.apply(model, verify=False)
    assert not [kind for kind in lowered.operators if kind.startswith("com.microsoft")], lowered
    assert lowered.counts
    assert output_error(run(model, operands[0]), run(lowered.model, operands[0])) < 2e-6


def test_every_declaration_with_a_kernel_is_tested():
    tested = {each.id for each in CALLS} | {"NhwcConv"}
    assert {name.rpartition(".")[2] for name in STD.lowerings.names} == tested


def test_nhwc_conv_which_has_no_cpu_kernel_is_a_conv_with_the_channels_last():
    operands = f(1, 9, 8, 4), f(6, 3, 2, 2), f(6)
    attributes = {"strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 2], "group": 2}
    lowered = STD.lowerings.apply(single_call("NhwcConv", operands, (0,), attributes))
    x, w = (np.moveaxis(each, 3, 1) for each in operands[:2])
    plain = single_call("Conv", (x, w, operands[2]), (0,), attributes)
    plain.graph.node[0].domain = ""
    (found,), (expected,) = run(lowered.model, operands[0]), run(plain, x)
    np.testing.assert_allclose(np.moveaxis(found, 3, 1), expected, atol=1e-5)


def test_a_norm_fuses_after_a_product_with_packed_weights():
    model = onnx.parser.parse_model("""
    <ir_version: 11, opset_import: ["": 23, "com.microsoft": 1]>
    g (float[n,32] x) => (float[n,32] y) <float two = {2}, float eps = {1e-6}, int64[1] last = {-1}>
    {
        h = com.microsoft.MatMulNBits<K=32, N=32, bits=4, block_size=32>(x, w, s)
        a = Pow(h, two)  b = ReduceMean(a, last)  c = Add(b, eps)  d = Sqrt(c)  y = Div(h, d)
    }""")
    stored = {"w": u8(32, 1, 16), "s": f(32)}
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in stored.items())
    result = STD.apply(model)
    assert result.operators == {"com.microsoft.MatMulNBits": 1, "onnx.RMSNormalization": 1}
    assert result.verification.complete


def test_attention_and_a_layer_norm_fuse_between_products_with_packed_weights():
    product = "com.microsoft.MatMulNBits<K=32, N=32, bits=4, block_size=32>"
    heads = "".join(
        f"{t}0 = {product}(x, {t}w, s)  {t}1 = Reshape({t}0, split)"
        f"  {t} = Transpose<perm={order}>({t}1)  "
        for t, order in [("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])]
    )
    model = onnx.parser.parse_model(f"""
    <ir_version: 11, opset_import: ["": 23, "com.microsoft": 1]>
    g (float[2,5,32] x) => (float[2,5,32] y)
    <int64[4] split = {{0, 0, 4, 8}}, int64[3] join = {{0, 0, 32}}, float root = {{2.828427}},
     float two = {{2}}, float eps = {{1e-5}}, int64[1] last = {{-1}}>
    {{
        {heads}
        a = MatMul(q, k)  b = Div(a, root)  p = Softmax(b)  c = MatMul(p, v)
        d = Transpose<perm=[0, 2, 1, 3]>(c)  e = Reshape(d, join)  h = {product}(e, ow, s)
        m = ReduceMean(h, last)  n = Sub(h, m)  n2 = Pow(n, two)  var = ReduceMean(n2, last)
        t = Add(var, eps)  r = Sqrt(t)  y = Div(n, r)
    }}""")
    stored = {f"{t}w": u8(32, 1, 16) for t in "qkvo"} | {"s": f(32) / 50}
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in stored.items())
    result = STD.apply(model)
    fused = {"onnx.Attention": 1, "onnx.LayerNormalization": 1}
    assert result.operators == {"com.microsoft.MatMulNBits": 4, **fused}
    assert result.verification.complete
