import numpy as np
import pytest
import torch
from onnx import numpy_helper

import rewritelang

ADD_ZERO = rewritelang.parse("rule add_zero(x):\n    x + 0 -> x")
NESTED = rewritelang.parse("""rule nested(x: float, a: const float[], b: const float[]):
    maximum(maximum(x, a), b) -> maximum(x, b)
    where a <= b
    assume finite
""")


def fuzzed(rules, transform, backend="onnx", examples=30):
    options = {"seed": 0, "jobs": 1, "remember": False, "examples": examples}
    return rules.fuzz(backends=[backend], transform=transform, **options).results[0]


def applying(text):
    rules = rewritelang.parse(text)
    return lambda model: rules.apply(model, verify=False).model


def dropping_additions_below(tolerance):
    def transform(model):
        arrays = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        small = {k for k, x in arrays.items() if not x.ndim and abs(float(x)) <= tolerance}
        for node in model.graph.node:
            if (
                node.op_type == "Add"
                and (kept := [x for x in node.input if x not in small]) != node.input
            ):
                node.op_type, node.input[:] = "Identity", kept

    return transform


def test_a_right_pass_passes():
    result = fuzzed(ADD_ZERO, dropping_additions_below(0))
    assert (result.status, result.fired) == ("passed", 60)


def test_a_literal_that_is_slightly_off_is_found_and_shrunk():
    found = fuzzed(ADD_ZERO, dropping_additions_below(1e-8)).counterexample
    assert 0 < abs(float(found.before[0].split("= ")[1].strip("[]"))) < 1e-8
    assert found.inputs["x"] in ("f32[1] = 0.0", "f32[] = 0.0")
    assert found.transformed[0] == "t0 = identity(x)"
    assert "add to the rule" not in str(found)


def test_onnxscript_drops_a_small_addend():
    optimizer = pytest.importorskip("onnxscript.optimizer")
    found = fuzzed(ADD_ZERO, optimizer.optimize, examples=60).counterexample
    assert "e-" in found.graph[0]


@pytest.mark.parametrize("backend", ["onnx", "fx"])
def test_a_pass_that_forgets_a_guard_is_refuted(backend):
    text = next(iter(NESTED)).definition.text
    assert fuzzed(NESTED, applying(text), backend, 5).status == "passed"
    assert fuzzed(NESTED, applying(text.replace("a <= b", "True")), backend).status == "refuted"


def test_inputs_go_by_name():
    def reverse(model):
        inputs = list(model.graph.input)[::-1]
        model.graph.ClearField("input")
        model.graph.input.extend(inputs)

    rules = rewritelang.parse("rule turn(a: float, b: float):\n    -a - b -> -(a + b)")
    assert fuzzed(rules, reverse, examples=5).status == "passed"


def test_a_graph_module_may_come_back():
    def relu_as_abs(program):
        module = program.module()
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target = torch.ops.aten.abs.default
        module.recompile()
        return module

    rules = rewritelang.parse("rule twice(x: f32):\n    relu(relu(x)) -> relu(x)")
    assert fuzzed(rules, lambda program: program.module(), "fx", 3).status == "passed"
    found = fuzzed(rules, relu_as_abs, "fx").counterexample
    assert "was 0.0 and is" in found.reason


def test_a_pass_that_raises_or_breaks_the_model_is_refuted():
    def unplug(model):
        model.graph.node[0].input[0] = "nothing"

    assert "raised ZeroDivisionError" in fuzzed(ADD_ZERO, lambda _: 1 / 0).counterexample.reason
    assert "nothing" in fuzzed(ADD_ZERO, unplug).counterexample.reason


@pytest.mark.parametrize(
    "options, message",
    [
        ({"transform": np.negative}, "say which models"),
        ({"transform": "optimize", "backends": ["onnx"]}, "a function"),
        ({"transform": lambda model: (model, True), "backends": ["onnx"]}, "not tuple"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(rewritelang.InputError, match=message):
        ADD_ZERO.fuzz(jobs=1, remember=False, **options)
