"""The library's targets against the real things. OpenVINO is tested where it is installed."""

import numpy as np
import pytest
import torch

import rewritelang
from rewritelang.backends.fx.ops.names import operators_named
from tests.models import model, op_types, rules
from tests.onnx_backend.cases import Case
from tests.onnx_backend.helpers import floats, run

STD = rewritelang.load("std")


def listed(name):
    return STD.aimed_at(name).target.operators


def test_core_aten_lists_just_what_torch_tags_as_core():
    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names())
    packets = {".".join(name.split(".")[:2]) for name in names if name.startswith("aten.")}
    tagged = {s.kind for name in packets for s in operators_named(name) if "core" in s.tags}
    assert {s.kind for name in listed("core_aten") for s in operators_named(name)} == tagged


def test_onnxruntime_gets_a_custom_operators_meaning():
    declared = rules("operator my.Twice(x: float) = x + x")
    before = model("(float[4] x) => (float[4] y)", "y = my.Twice(x)")
    result = (STD + declared).apply(before, target="onnxruntime")
    np.testing.assert_array_equal(run(result.model, floats(4))[0], floats(4) * 2)


def test_openvino_runs_what_it_could_not_read():
    core = pytest.importorskip("openvino").Core()
    before = model(
        "(float[2,6] x) => (float[2,3] y)",
        "pieces = SplitToSequence<axis=1>(x, three) a = SequenceAt(pieces, one) y = Gelu(a)",
        "int64 three = {3}, int64 one = {1}",
        opset=20,
    )
    result = STD.apply(before, target="openvino")
    assert "SequenceAt" not in op_types(result)
    read = core.read_model(result.model.SerializeToString())
    compiled = core.compile_model(read, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(compiled(floats(2, 6))[0], run(before, floats(2, 6))[0], atol=1e-6)


def test_openvino_reads_some_call_of_every_listed_operator():
    core = pytest.importorskip("openvino").Core()

    def reads(case):
        try:
            return not case.model.functions and core.read_model(case.model.SerializeToString())
        except RuntimeError:
            return False

    kinds = listed("openvino")
    assert [kind for kind in kinds if not any(reads(Case(kind, n)) for n in range(25))] == []
