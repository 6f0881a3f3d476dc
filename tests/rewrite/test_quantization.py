"""`quantize` and `dequantize` in rules: what folds, what stays, and 4-bit weights."""

import numpy as np
import onnx
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from onnx import numpy_helper

import rewritelang
from tests.models import model, rules
from tests.onnx_backend.helpers import floats, run

DECOMPOSED = torch.ops.quantized_decomposed
FOUR_BITS = """
rule four_bits(x, w: const f32[N, K]):
    let s = amax(abs(reshape(w, [N, K // 8, 8])), [2]) / 7
    linear(x, w) -> linear(x, dequantize(quantize(w, s, {0}, {1}, 1, 8), s, {0}, 1, 8))
    assume trusted
"""


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def in_four_bits(w):
    blocks = w.reshape(len(w), -1, 8)
    step = abs(blocks).max(2, keepdims=True) / 7
    return (np.rint(blocks / step) * step).reshape(w.shape)


@pytest.mark.parametrize(("zero", "dtype"), [(0, "i4"), (8, "u4")])
@pytest.mark.parametrize("rows", [3, 4099])
def test_onnx_stores_two_weights_in_a_byte(tmp_path, zero, dtype, rows):
    graph = model("(float[2,32] x) => (float[2,R] y)", "y = Gemm<transB = 1>(x, w)")
    graph.opset_import[0].version, graph.ir_version = 21, 10
    w, x = floats(rows, 32), floats(2, 32)
    graph.graph.initializer.append(numpy_helper.from_array(w, "w"))
    rules(FOUR_BITS.format(zero, dtype)).apply(graph).save(tmp_path / "small.onnx")
    result = onnx.load(tmp_path / "small.onnx")
    assert [node.op_type for node in result.graph.node] == ["DequantizeLinear", "Gemm"]
    (stored,) = (each for each in result.graph.initializer if each.dims == [rows, 32])
    assert len(stored.raw_data) == rows * 16
    np.testing.assert_allclose(run(result, x)[0], x @ in_four_bits(w).T, atol=1e-4)


@pytest.mark.parametrize(("zero", "dtype"), [(0, "i4"), (8, "u4")])
def test_torch_keeps_four_bit_weights_in_bytes(zero, dtype):
    layer, x = torch.nn.Linear(32, 3, bias=False), torch.from_numpy(floats(2, 32))
    layer.weight.data = torch.from_numpy(floats(3, 32))
    result = rules(FOUR_BITS.format(zero, dtype)).apply(torch.export.export(layer, (x,)))
    assert "quantized_decomposed.dequantize_per_channel_group" in str(result.model.graph)
    wanted = x.numpy() @ in_four_bits(layer.weight.detach().numpy()).T
    np.testing.assert_allclose(result.model.module()(x).detach(), wanted, atol=1e-4)


def test_a_model_s_own_quantizers_of_weights_are_not_folded():
    body = "q = QuantizeLinear(w, step) v = DequantizeLinear(q, step) y = Mul(x, v)"
    graph = model("(float[2] x) => (float[2] y)", body, "float[2] w = {1, 2}, float step = {0.3}")
    result = rewritelang.load("std").apply(graph).model
    assert [node.op_type for node in result.graph.node] == [
        "QuantizeLinear",
        "DequantizeLinear",
        "Mul",
    ]


def per_tensor(x):
    q = DECOMPOSED.quantize_per_tensor(x, 0.1, 3, -127, 127, torch.int8)
    return DECOMPOSED.dequantize_per_tensor(q, 0.1, 3, -127, 127, torch.int8) * 2


def per_channel(x):
    given = torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, -127, 127, torch.int8
    q = DECOMPOSED.quantize_per_channel(x, *given)
    return DECOMPOSED.dequantize_per_channel(q, *given) * 2


@pytest.mark.parametrize("function", [per_tensor, per_channel])
def test_a_rewritten_torch_call_keeps_its_range(function):
    scaled = rules(
        "rule r(q, s: const, z = 0, c: number):\n"
        "  dequantize(q, s, z, **rest) * c -> dequantize(q, s * c, z, **rest)\n  assume rounding"
    )
    result = scaled.apply(torch.export.export(Calling(function), (torch.ones(2, 3),)))
    assert result.counts == {"r": 1}
    (call,) = (node for node in result.model.graph.nodes if "dequantize" in str(node.target))
    assert call.args[-3:] == (-127, 127, torch.int8)
