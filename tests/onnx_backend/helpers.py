"""Small models from text, and ways to rewrite and compare them."""

import numpy as np
import onnx
import onnxruntime as ort

from rewritelang.backends.onnx import OnnxBackend
from rewritelang.lang.compile.loader import rules_from_text
from rewritelang.rewrite.driver import rewrite

DROP_NO_OPS = """
rule drop_identity(x):
    identity(x) -> x

rule double_negation(x):
    -(-x) -> x
"""


def parsed(graph, opset=18, ir=10, imports=""):
    header = f'<ir_version: {ir}, opset_import: ["" : {opset}{imports}]>'
    return onnx.parser.parse_model(f"{header}\nmain {graph}")


def rewritten(model, rules="", opset=None):
    backend = OnnxBackend.open(model, opset)
    rewrite(backend, rules_from_text(rules) if rules else [])
    return backend


def without_shapes(model):
    """Writing adds those that were inferred."""
    del model.graph.value_info[:]
    return model


def op_types(graph):
    return [node.op_type for node in graph.node if node.op_type != "Constant"]


def session(model):
    """On onnxruntime directly, so that the backend's runner isn't its own judge."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, enable_fallback=False)


def run(model, *inputs):
    loaded = session(model)
    return loaded.run(None, {i.name: x for i, x in zip(loaded.get_inputs(), inputs, strict=True)})


def assert_same_results(before, after, *inputs):
    onnx.checker.check_model(after, full_check=True)
    for got, want in zip(run(after, *inputs), run(before, *inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)
