"""Each form of the library, chosen and verified on a small model."""

import numpy as np
import onnx
import pytest
import torch

import rewritelang
from tests.budget.helpers import WIDTH, error_of, layers, rows
from tests.verify.helpers import model

FORMS = rewritelang.load("std/int8", "std/int4", "std/half")


@pytest.mark.parametrize(
    "backend, lacking",
    [
        ("onnx", ["bf16_*", "*_torch", "widen_after_gate"]),
        ("fx", ["int8_product", "offset_in_*", "int?_weights"]),
    ],
)
def test_the_fuzzer_holds_each_form_to_its_bound(backend, lacking):
    report = FORMS.ignore(*lacking).fuzz(
        backends=[backend], examples=3, seed=0, jobs=1, remember=False
    )
    assert {each.status for each in report.results} == {"passed"}, report


def signed_weights(proto):
    found = (each for each in proto.graph.initializer if each.data_type == onnx.TensorProto.INT8)
    return [onnx.numpy_helper.to_array(each) for each in found if len(each.dims) > 1]


@pytest.mark.parametrize(
    "name, error",
    [
        ("int8_product", 0.03),
        ("int8_rows", 0.03),
        ("int8_centred", 0.03),
        ("int8_outliers", 0.03),
        ("int8_static_product", 0.04),
        ("int8_weights", 0.02),
        ("int4_weights", 0.2),
        ("f16_product", 0.001),
    ],
)
def test_products_on_onnx(name, error):
    source = layers(2)
    result = FORMS.select(name).apply(source, inputs=rows(), max_error=error)
    assert result.counts == {name: 2}
    assert 0 < error_of(source, result.model, rows(seed=2)) < error
    onnx.checker.check_model(result.model, full_check=True)
    assert not any(node.domain for node in result.model.graph.node)


@pytest.mark.parametrize("depth", [1, 7, 64])
@pytest.mark.parametrize("name", ["int8_product", "int8_centred", "int8_static_product"])
@pytest.mark.parametrize("lean", [0, 2, -4])
def test_two_neighbouring_products_fit_in_16_bits(name, depth, lean):
    """That is how a CPU without VNNI adds them."""
    signature = f"(float[n, {depth}] h0) => (float[n, 64] y)"
    source = model(signature, "y = MatMul(h0, w)", w=rows(depth, 3)["h0"] + lean)
    inputs = {"h0": rows()["h0"][:, :depth]}
    result = FORMS.select(name).apply(source, inputs=inputs, max_error=0.5)
    (levels,) = (each.astype(int) for each in signed_weights(result.model))
    pairs = np.add.reduceat(levels, range(0, depth, 2))
    assert 63 <= abs(pairs).max() <= (2**15 - 1) // 255


def test_an_old_opset_gets_the_forms_that_it_has_and_a_hint_at_the_rest():
    result = FORMS.select("int*").apply(layers(1, opset=11), inputs=rows(), max_error=0.1)
    assert result.counts and "with --opset 21, int4_weights would offer" in str(result)
    assert "torch" not in str(result)


def test_large_channels_and_large_rows_do_not_flatten_the_others():
    def inputs(seed):
        data = rows(seed=seed)["h0"]
        data[:, :2] *= 100
        data[0] *= 1000
        return {"h0": data}

    weight = rows(WIDTH, 7)["h0"] / 8
    weight[:2] /= 100
    body = "p = MatMul(h0, w) y = LpNormalization(p)"
    source = model("(float[n, 64] h0) => (float[n, 64] y)", body, w=weight)
    result = FORMS.select("int8_rows", "int8_product").apply(
        source, inputs=inputs(1), max_error=0.2
    )
    assert result.counts == {"int8_rows": 1}
    assert error_of(source, result.model, inputs(2)) < 0.15


def test_an_offset_in_each_channel_costs_the_centred_form_nothing():
    def inputs(seed):
        return {"h0": rows(seed=seed)["h0"] + 50 * rows(1, 9)["h0"]}

    weight = rows(WIDTH, 7)["h0"] / 8
    bias = -(50 * rows(1, 9)["h0"] @ weight)[0]
    source = model("(float[n, 64] h0) => (float[n, 64] y)", "y = Gemm(h0, w, b)", w=weight, b=bias)
    rules = FORMS.select("int8_product", "int8_rows", "int8_centred")
    result = rules.apply(source, inputs=inputs(1), max_error=0.03)
    assert result.counts == {"int8_centred": 1}
    assert error_of(source, result.model, inputs(2)) < 0.03


def test_loud_channels_in_f32_leave_the_rest_finer_steps():
    def inputs(seed):
        return {"h0": rows(seed=seed)["h0"] * np.where(np.arange(WIDTH) % 8, 1, 300).astype("f")}

    weight = rows(WIDTH, 7)["h0"] / 8
    source = model("(float[n, 64] h0) => (float[n, 64] y)", "y = MatMul(h0, w)", w=weight)
    centred, outliers = (
        error_of(source, FORMS.select(name).apply(source, **settings).model, inputs(2))
        for name in ("int8_centred", "int8_outliers")
        for settings in [{"inputs": inputs(1), "max_error": 0.1, "smallest": True}]
    )
    assert 0 < outliers < centred / 10


def test_zeros_stay_finite():
    source = layers(1)
    result = FORMS.select("int8_rows").apply(source, inputs=rows(), max_error=0.1)
    feeds = rows()
    feeds["h0"][:3] = 0
    assert result.counts and error_of(source, result.model, feeds) < 0.03


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(200, WIDTH)
        self.up, self.down = torch.nn.Linear(WIDTH, 128), torch.nn.Linear(128, WIDTH)

    def forward(self, ids):
        return self.down(torch.nn.functional.gelu(self.up(self.table(ids)))).softmax(-1)


@pytest.fixture(scope="module")
def program():
    example, shapes = (torch.zeros(2, 5, dtype=torch.long),), ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(Network().eval(), example, dynamic_shapes=shapes)


IDS = np.random.default_rng(0).integers(0, 200, (6, 5))


@pytest.mark.parametrize(
    "name, count",
    [
        ("int8_rows", 2),
        ("int8_weights_torch", 2),
        ("int4_weights_torch", 2),
        ("int8_embedding", 1),
        ("int4_embedding", 1),
    ],
)
def test_forms_on_torch(program, name, count):
    result = FORMS.select(name).apply(program, inputs={"ids": IDS}, max_error=0.1, smallest=True)
    assert result.counts == {name: count}
    ids = torch.arange(35).reshape(7, 5)
    before, after = program.module()(ids), result.model.module()(ids)
    assert 0 < (after - before).norm() / before.norm() < 0.1


def test_neighbours_in_half_precision_need_no_casts_and_softmax_stays_wide(program):
    rules = rewritelang.load("std") + FORMS.select("bf16_product", "widen_*")
    result = rules.apply(program, inputs={"ids": IDS}, max_error=0.1)
    assert result.operators["aten.to.dtype"] == 2
    calls = (node for node in result.model.graph.nodes if node.op == "call_function")
    kinds = {str(node.target).split(".")[1]: node.meta["val"].dtype for node in calls}
    assert (kinds["softmax"], kinds["gelu"]) == (torch.float32, torch.bfloat16)


def test_a_head_that_shares_the_embedding_table_is_a_site():
    body = "e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t)"
    source = model("(int64[n] ids) => (float[n, 200] y)", body, table=rows(200)["h0"])
    result = FORMS.select("int8_rows").apply(source, inputs={"ids": IDS[0]}, max_error=0.1)
    assert result.counts == {"int8_rows": 1}


def test_a_target_of_quantize_and_dequantize_gets_the_static_form():
    operators = "onnx.MatMul, onnx.Tanh, onnx.QuantizeLinear, onnx.DequantizeLinear"
    rules = rewritelang.load("std/int8") + rewritelang.parse(
        f"target npu:\n    opset 13\n    operators {operators}\n"
    )
    result = rules.apply(layers(2, 13), target="npu", inputs=rows(), max_error=0.1, smallest=True)
    assert result.counts == {"int8_static_product": 2}


def test_static_groups_keep_their_operator_and_take_in_a_relu():
    random = np.random.default_rng(0)
    shapes = {"k": (32, 8, 3, 3), "m": (32, 32, 1, 1), "w": (64, 32), "v": (64, 64), "b": (64,)}
    body = """a = Conv(x, k) r = Relu(a) c = Conv(r, m) s = Relu(c) f = Flatten(s)
        g = Gemm<transB=1>(f, w, b) y = Gemm(g, v, b)"""
    weights = {name: random.normal(0, 0.1, shape) for name, shape in shapes.items()}
    source = model("(float[n, 8, 3, 3] x) => (float[n, 64] y)", body, 13, **weights)
    operators = ", ".join(f"onnx.{node.op_type}" for node in source.graph.node)
    rules = rewritelang.load("std/int8") + rewritelang.parse(
        f"target npu:\n    operators {operators}, onnx.QuantizeLinear, onnx.DequantizeLinear\n"
    )
    inputs = {"x": random.normal(size=(60, 8, 3, 3)).astype(np.float32)}
    result = rules.apply(source, target="npu", inputs=inputs, max_error=0.2, smallest=True)
    assert result.counts == {"int8_static_conv": 2, "int8_static_product": 2}
    assert "onnx.Relu" not in result.operators and result.operators["onnx.Gemm"] == 2


def test_torchs_kernel_for_weights_gets_contiguous_rows():
    layer, x = torch.nn.Linear(64, 64), torch.randn(12, 64)
    rules = rewritelang.load("std") + FORMS.select("int8_weights_torch")
    result = rules.apply(torch.export.export(layer, (x,)), max_error=0.05, smallest=True)
    assert result.counts["int8_weights_torch"] == 1
    torch.testing.assert_close(
        result.model.module()(x.T.contiguous().T), layer(x), atol=0.05, rtol=0
    )
