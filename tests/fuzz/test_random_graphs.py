"""Graphs grown from the library's own patterns, each built on the results of earlier ones."""

import random
from collections import Counter

import numpy as np
import pytest

from rewritelang.backends import BACKENDS
from rewritelang.check.fuzz.generate import data
from rewritelang.check.fuzz.generate.choices import Choices
from rewritelang.check.fuzz.generate.left_side import LeftSide
from rewritelang.check.fuzz.generate.sketch import Sketch
from rewritelang.check.fuzz.interpreter import Interpreter, Undefined
from rewritelang.check.fuzz.judge import Judge
from rewritelang.check.fuzz.trial import interpreter_of
from rewritelang.ir import Refused, Sym, Unknown
from rewritelang.ir.ops import OPS, Kind
from rewritelang.ir.semantics import CannotRun
from rewritelang.lang.compile.loader import load_rules
from rewritelang.rewrite.driver import rewrite

RULES = load_rules(["std"])
PIECES = 6


def grow(sketch, rng, values):
    """Add one pattern that reads an earlier value, most often the last."""
    rule, count = rng.choice(RULES), len(sketch.graph.inputs)
    # Without long axes, whose constants use up the growth that each run allows afresh.
    left = LeftSide(rule, {}, sketch, Choices(rng.randrange, {"long": 0}))
    free = [v for v in rule.variables.values() if v.kind in (None, Kind.TENSOR) and not v.const]
    try:
        if values and free:
            earlier = values[-1] if rng.random() < 0.7 else rng.choice(values)
            left.bindings[free[0].name] = earlier
            if free[0].shape:
                left.parameters.value(free[0].shape, earlier.dims, "earlier")
        left.build()
        nodes = sketch.builder.needed_for(left.roots)
        if any(value.shape is None for value in left.roots):
            raise Unknown
    except (Refused, Unknown, LookupError, ValueError, TypeError, ZeroDivisionError):
        del sketch.graph.inputs[count:]
        return None
    for index, value in enumerate(sketch.graph.inputs):
        value.name = f"input{index}"
    inner = [node.outputs[0] for node in nodes if node.outputs[0].shape is not None]
    return [value for value in inner if value.is_tensor and value not in values], left.roots


def random_sketch(target, rng):
    sketch, values, roots = Sketch(target, rng.choice(target.variants[:6]), {}), [], []
    for _ in range(8 * PIECES):
        if len(roots) < PIECES and (grown := grow(sketch, rng, values)):
            values += grown[0]
            roots += grown[1]
    read = {value for node in sketch.builder.needed_for(roots) for value in node.operands()}
    outputs = [value for value in roots if value not in read or rng.random() < 0.15]
    sketch.builder.finish(list(dict.fromkeys(outputs)))
    return sketch


def inputs_for(sketch, rng, size):
    generator, palette = np.random.default_rng(rng.randrange(1000)), data.Palette(RULES[0])
    arrays = []
    for value in sketch.graph.inputs:
        shape = tuple(size if isinstance(n, Sym) else n for n in value.dims)
        if places := sketch.feeds[value].indices:
            arrays.append(data.indices(generator, value.dtype, shape, places, "plain"))
        else:
            arrays.append(palette.tensor(generator, value.dtype, shape, "plain"))
    return arrays


def steps(backend):
    """Copies aside: on FX a view and an output may each get one of the same tensor."""
    nodes = interpreter_of(backend, {}).nodes
    return sum(node.op is not OPS["identity"] for node in nodes)


def check_graph(target, seed):
    """The rules that fired, or None if the draw gave no model that runs."""
    rng = random.Random(seed)
    sketch = random_sketch(target, rng)
    if not sketch.is_small({}):
        return None
    original = Interpreter(sketch.backend, sketch.graph, {})
    runs = [inputs_for(sketch, rng, size) for size in (3, 2)]
    try:
        for inputs in runs:
            original.as_typed(inputs)
        backend = sketch.open(sketch.model())
        expected = list(map(backend.runner(original=True), runs))
    except (Refused, Unknown, Undefined, CannotRun):
        return None
    counts = rewrite(backend, RULES).counts
    result = sketch.open(backend.export())
    judge, run = (
        Judge(original, interpreter_of(result, {}), True, sketch.slack, lambda: original),
        result.runner(True),
    )
    for inputs, before in zip(runs, expected):
        try:
            assert judge.difference(inputs, before, run(inputs)) is None, (seed, counts)
        except Undefined:
            return None
    nodes = steps(result)
    assert rewrite(result, RULES).counts == {}, (seed, counts)
    assert steps(result) == nodes, (seed, counts)
    return counts


@pytest.mark.parametrize("backend, draws", [("onnx", 400), ("fx", 40)])
def test_the_library_keeps_results_and_settles(backend, draws):
    outcomes = [check_graph(BACKENDS[backend], seed) for seed in range(draws)]
    checked = [counts for counts in outcomes if counts is not None]
    assert len(checked) >= draws / 4
    assert len(sum(checked, Counter())) >= draws / 4
