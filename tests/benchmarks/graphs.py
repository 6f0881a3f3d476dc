"""Generated ONNX models of any size, each of a form that tends to make a rewriter quadratic."""

import os

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 8


class Builder:
    """`b.Relu(x)` adds a node and gives its result's name. An array operand becomes a weight."""

    def __init__(self):
        self.nodes, self.weights = [], []
        self.random = np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*operands, **attributes):
            names = [each if isinstance(each, str) else self.constant(each) for each in operands]
            result = f"v{len(self.nodes)}"
            self.nodes.append(helper.make_node(operator, names, [result], **attributes))
            return result

        return add

    def constant(self, data):
        array = np.asarray(data, np.float32 if isinstance(data, float) else None)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def model(self, result, width=WIDTH):
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "length", width])
        y = helper.make_tensor_value_info(result, TensorProto.FLOAT, [None] * 3)
        graph = helper.make_graph(self.nodes, "generated", [x], [y], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=11)


def deep_chain(b, size):
    """A transpose has to sink through the first tenth to cancel."""
    x = b.Transpose("x", perm=[1, 0, 2])
    while len(b.nodes) < size // 10:
        x = b.Tanh(x)
    x = b.Transpose(x, perm=[1, 0, 2])
    while len(b.nodes) < size:
        x = b.Neg(b.Neg(b.Sin(b.Relu(b.Cos(x)))))
    return x


def wide_fan_out(b, size):
    shared = b.Identity(b.Tanh("x"))
    branches = [b.Sin(b.Add(shared, float(index))) for index in range(size // 2)]
    return b.Concat(*branches, axis=2)


def stacked_layers(b, size):
    x = "x"
    while len(b.nodes) < size:
        mean_square = b.ReduceMean(b.Pow(x, 2.0), [-1])
        normed = b.Mul(b.Div(x, b.Sqrt(b.Add(mean_square, 1e-5))), b.weight(WIDTH))
        gate, up = (b.MatMul(normed, b.weight(WIDTH, WIDTH)) for _ in range(2))
        hidden = b.Mul(b.Mul(gate, b.Sigmoid(gate)), up)
        x = b.Add(x, b.MatMul(b.Reshape(hidden, b.Shape(x)), b.weight(WIDTH, WIDTH)))
    return x


def shared_constant(b, size):
    x, shift = "x", b.Identity(b.weight(WIDTH))
    while len(b.nodes) < size:
        x = b.Tanh(b.Add(x, shift))
    return x


def commutative_chain(b, size):
    x, terms = "x", [b.Sigmoid("x"), b.Tanh("x"), b.Erf("x")]
    for operator in (b.Mul, b.Add):
        for index in range(size // 2):
            x = operator(*(x, terms[index % 3])[:: 1 if index % 2 else -1])
    return x


FORMS = (deep_chain, wide_fan_out, stacked_layers, shared_constant, commutative_chain)


def generated(form, size):
    builder = Builder()
    return builder.model(form(builder, size))


def save_heavy(path, layers, width=4096):
    """Layers with 64 MiB of external weights each. Every eighth has a scale to fold into them."""
    b, x = Builder(), "x"
    data = path.with_suffix(".data")
    weight = b.weight(width, width)
    with data.open("wb") as file:
        for layer in range(layers):
            weight[0] = b.weight(width)  # or they would be duplicates
            tensor = TensorProto(name=f"w{len(b.weights)}", dims=weight.shape)
            tensor.data_type, tensor.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
            place = {"location": data.name, "offset": file.tell(), "length": weight.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(weight.data)
            b.weights.append(tensor)
            x = b.MatMul(x, tensor.name)
            x = x if layer % 8 else b.Mul(x, 0.125)
            x = b.Mul(x, b.Sigmoid(x))
        file.flush()
        os.fsync(file.fileno())  # or the measured process would wait for this write
    onnx.save(b.model(x, width), path)
