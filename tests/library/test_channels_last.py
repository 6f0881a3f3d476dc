"""Models with a transpose on both sides of each convolution keep only the two at their border."""

import numpy as np
import pytest

from tests.library.test_small_graphs import rewritten
from tests.verify.helpers import model, weight

FIRST, LAST = "Transpose<perm=[0, 3, 1, 2]>", "Transpose<perm=[0, 2, 3, 1]>"
CONSTANTS = {
    "w": weight(4, 4, 1, 1),
    "dense": weight(4, 4),
    "slopes": weight(4),
    "border": [0, 1, 1, 0, 0, 1, 2, 0],
    "space": [1, 2],
    "ends": [3, 4],
    "gate": [-1, 1, 1, 4],
    "halves": [2, 2],
    "none": np.zeros(0),
    "twice": [1.0, 2.0, 2.0, 1.0],
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "root": 2**0.5,
    "three": 3.0,
    "six": 6.0,
}


def conv(source, result):
    steps = f"{result}0 = {FIRST}({source}) {result}1 = Conv({result}0, w)"
    return f"{steps} {result} = {LAST}({result}1)"


# Each makes `b` of `a`.
BLOCKS = {
    "pad": "b = Pad(a, border)",
    "slice": "b = Slice(a, space, ends, space)",
    "residual": f"{conv('a', 'c')} d = Add(c, a) b = Relu(d)",
    "residual from the input": "b = Add(a, x)",
    "constant on the left": "b = Sub(slopes, a)",
    "two padded branches": f"p = Pad(a, border) {conv('p', 'c')} q = Pad(a, border, one)"
    f" {conv('q', 'd')} b = Mul(c, d)",
    "gate": f"m = ReduceMean<axes=[1, 2]>(a) {conv('m', 'g')} s = Sigmoid(g) b = Mul(a, s)",
    "dense gate": "m = ReduceMean<axes=[1, 2], keepdims=0>(a) g = MatMul(m, dense) s = Sigmoid(g)"
    " r = Reshape(s, gate) b = Mul(r, a)",
    "concat": f"{conv('a', 'c')} r = Relu(c) b = Concat<axis=1>(a, r, a)",
    "concat with the input": "b = Concat<axis=2>(x, a)",
    "split": "p, q = Split<axis=3>(a, halves) r = Relu(q) b = Concat<axis=3>(r, p)",
    "softmax": "b = Softmax(a)",
    "hardswish": "p = Add(a, three) c = Clip(p, zero, six) m = Mul(a, c) b = Div(m, six)",
    "mish": "p = Softplus(a) t = Tanh(p) b = Mul(a, t)",
    "gelu": "h = Mul(a, half) d = Div(a, root) e = Erf(d) p = Add(e, one) b = Mul(h, p)",
}


@pytest.mark.parametrize("block", BLOCKS)
def test_two_transposes_are_left(block):
    body = f"{conv('x', 'a')} {BLOCKS[block]} {conv('b', 'y')}"
    before = model("(float[N, 5, 6, 4] x) => (float[N, ?, ?, 4] y)", body, 13, **CONSTANTS)
    assert rewritten(before).operators["onnx.Transpose"] == 2
