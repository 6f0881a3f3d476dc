"""Asks onnx and onnxruntime whether they would take a few nodes, without running them."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from rewritelang.backends.onnx.io import protos
from rewritelang.backends.onnx.model import steering_data
from rewritelang.interrupts import imported
from rewritelang.ir import Value


def model_of(nodes: Sequence[NodeProto], inputs: Mapping[str, Value], opset: int) -> ModelProto:
    graph = GraphProto(name="probe", node=nodes)
    for name, value in inputs.items():
        if value.const is not None and steering_data(value) is not None:
            graph.initializer.append(numpy_helper.from_array(value.const.array(), name))
        else:
            graph.input.add(name=name, type=protos.type_proto(value.type))
    for name in filter(None, nodes[-1].output):
        graph.output.add(name=name)
    imports = [helper.make_opsetid("", opset)]
    ir_version = max(helper.find_min_ir_version_for(imports), 4)
    return ModelProto(ir_version=ir_version, opset_import=imports, graph=graph)


def is_well_typed(model: ModelProto) -> bool:
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return False
    return True


def loads(model: ModelProto) -> bool:
    ort = imported("onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception:  # its errors have no common base
        return False
    return True
