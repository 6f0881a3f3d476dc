"""Models of onnx_ir, the ONNXProgram that holds one, and rules as one of its passes."""

import tracemalloc

import numpy as np
import onnx
import pytest

import rewritelang
from rewritelang.backends.onnx.io import running
from rewritelang.backends.onnx.io.storage import Store
from tests.onnx_backend.helpers import assert_same_results, floats, op_types, parsed, run

ir = pytest.importorskip("onnx_ir")
STD = rewritelang.load("std")
GRAPH = """(float[n, 128] x) => (float[n, 128] y) <float two = {2}> {
    a = MatMul(x, scaled)
    b = Mul(a, two)
    c = Relu(b)
    d = MatMul(c, kept)
    e = Neg(d)
    y = Neg(e)
}"""


def with_weights(graph=GRAPH, **arrays):
    proto = parsed(graph, opset=21)
    arrays = arrays or {"scaled": floats(128, 128), "kept": floats(128, 128).T * 0.5}
    for name, array in arrays.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    model = ir.from_proto(proto)
    for name, array in arrays.items():
        model.graph.initializers[name].const_value = ir.tensor(array, name=name)
    return model


def weight(model, name):
    return model.graph.initializers[name].const_value


def test_the_result_shares_its_weights_and_the_model_stays_as_it_was():
    model = with_weights()
    before = ir.to_proto(model)
    result = STD.apply(model)
    after = ir.to_proto(result.model)
    assert op_types(after.graph) == ["MatMul", "Relu", "MatMul"]
    assert result.verification.complete
    assert weight(result.model, "kept") is weight(model, "kept")
    assert ir.to_proto(model) == before
    assert_same_results(before, after, floats(2, 128) * 0.01)


def test_no_weight_is_copied():
    graph = "(float[n, 2048] x) => (float[n, 2048] y) { a = MatMul(x, w)\nb = Neg(a)\ny = Neg(b) }"
    model = with_weights(graph, w=(w := floats(2048, 2048)))
    STD.apply(with_weights(), verify=False)  # imports
    tracemalloc.start()
    try:
        result = STD.apply(model, verify=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.counts
    assert peak < w.nbytes / 4


def test_a_wrong_rule_is_caught():
    wrong = rewritelang.parse("rule wrong(x: float):\n    relu(x) -> abs(x)\n")
    with pytest.raises(rewritelang.Mismatch):
        wrong.apply(with_weights())


def test_weights_too_large_to_serialize_are_verified_too(monkeypatch):
    monkeypatch.setattr(running, "_MOST_INLINE", 0)
    monkeypatch.setattr(Store, "inline", None)
    verification = STD.apply(with_weights()).verification
    assert verification.runs and verification.complete


def test_external_weights_stay_in_their_file_which_saving_spares(tmp_path):
    ir.save(with_weights(), tmp_path / "in.onnx", external_data="out.onnx.data")
    data = (tmp_path / "out.onnx.data").read_bytes()
    result = STD.apply(ir.load(tmp_path / "in.onnx"))
    assert isinstance(weight(result.model, "kept"), ir.ExternalTensor)
    result.save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").read_bytes() == data
    x = floats(2, 128) * 0.01
    got, want = (run(str(tmp_path / name), x)[0] for name in ("out.onnx", "in.onnx"))
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def test_packed_weights_and_those_of_constant_nodes_in_branches():
    graph = """(float[256, 256] x, bool c) => (float[256, 256] y) <float s = {0.5}> {
        w = DequantizeLinear(packed, s)
        y = If(c) <
            then_branch = t () => (float[256, 256] r) { k = Constant<value = float {1}>()
                                                        a = Neg(k)\n b = Neg(a)\n r = Add(b, x) },
            else_branch = e () => (float[256, 256] r) { a = Neg(w)\n b = Neg(a)\n r = Add(b, x) }
        >
    }"""
    packed = (np.arange(256 * 256).reshape(256, 256) % 15 - 7).astype(ir.DataType.INT4.numpy())
    model = with_weights(graph, packed=packed)
    constant = next(node for node in model.graph.all_nodes() if node.op_type == "Constant")
    constant.attributes["value"] = ir.AttrTensor("value", ir.tensor(floats(256, 256)))
    result = STD.apply(model)
    assert "onnx.Neg" not in result.operators
    for c in (True, False):
        assert_same_results(*map(ir.to_proto, (model, result.model)), floats(256, 256), np.array(c))


def test_the_pass_runs_among_others_and_says_when_it_changed_something():
    from onnx_ir.passes import common

    rewriting = STD.onnx_ir_pass(opset=22)
    first = ir.passes.Sequential(common.TopologicalSortPass(), rewriting, common.CheckerPass(True))(
        with_weights()
    )
    assert first.modified
    assert first.model.opset_imports[""] == 22
    assert rewriting.result.nodes_after == 3
    assert not STD.onnx_ir_pass()(first.model).modified
    with pytest.raises(TypeError, match="opsett"):
        STD.onnx_ir_pass(opsett=22)


def test_border_edits_and_an_older_opset_keep_the_weights_shared():
    model = with_weights()
    rules = STD + rewritelang.parse("target old:\n    opset 17\n")
    result = rules.apply(model, sizes={"n": 2}, rename={"y": "z"}, target="old").model
    assert result.opset_imports[""] == 17
    assert (result.graph.outputs[0].name, result.graph.outputs[0].shape) == ("z", [2, 128])
    assert weight(result, "kept") is weight(model, "kept")


def test_an_onnx_program_comes_back_as_one():
    pytest.importorskip("onnxscript")
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.SiLU()).eval()
    x = torch.randn(2, 128)
    program = torch.onnx.export(model, (x,), verbose=False)
    rule = "rule tanh_form(x: float):\n    sigmoid(x) -> tanh(x / 2) / 2 + 0.5\n    assume rounding"
    result = rewritelang.parse(rule).apply(program)
    assert result.counts == {"tanh_form": 1}
    assert isinstance(result.model, torch.onnx.ONNXProgram)
    assert weight(result.model.model, "0.weight") is weight(program.model, "0.weight")
    torch.testing.assert_close(result.model(x)[0], model(x).detach())
