"""Small models from text, and a few rules, right and wrong."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

RIGHT = """
rule double_negation(x):
    -(-x) -> x

rule merge_scales(x: float, a: const, b: const):
    x * a * b -> x * (a * b)
    assume rounding
"""
# Wrong by one part in a hundred.
WRONG = """
rule sloppy_half(x: float):
    x / 2 -> x * 0.505
    assume rounding
"""


def model(signature, body, opset=20, **weights):
    imports = f'"": {opset}, "my.domain": 1'
    proto = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> g {signature} {{ {body} }}"
    )
    for name, data in weights.items():
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def weight(*shape):
    return np.random.default_rng(shape).normal(0, shape[0] ** -0.5, shape)


def simple():
    """Each of the rules above fires once."""
    return model(
        "(float[n, 4] x) => (float[n, 4] y)",
        "a = Neg(x) b = Neg(a) c = Mul(b, p) d = Mul(c, q) [halve] e = Div(d, two) y = Tanh(e)",
        p=0.3,
        q=0.7,
        two=2.0,
    )
