"""Every table operator against onnxruntime, at each opset where its ONNX form changes."""

import numpy as np
import onnx
import pytest

from rewritelang.backends.onnx import OnnxBackend
from rewritelang.backends.onnx.ops.schemas import signature
from rewritelang.ir import Refused, Sym, Unknown, Value, dims
from rewritelang.ir.lifting import lift
from rewritelang.ir.ops import OPS
from tests.operator_cases import cases

OPSETS = range(7, 26)
# Operators that read back as others.
SPELT_OTHERWISE = {
    "rsqrt",
    "ne",
    "sizes",
    "floor_divide",
    "quantize",
    "atan2",
    "flip",
    "roll",
    "var",
}
SPELT_OTHERWISE |= {"vector_norm", "max_with_indices", "min_with_indices", "put", "slice_scatter"}
SPELT_OTHERWISE |= {"adaptive_avg_pool", "adaptive_max_pool"}


def built(case, opset, dynamic):
    try:
        return case.build(OnnxBackend, dynamic, opset=opset)
    except (Refused, Unknown):
        return None


def opsets_of(case):
    """The first opset that takes the call, and each at which one of its nodes has a new version."""
    kinds, seen = set(), []
    for opset in (OPSETS[-1], *OPSETS):
        state = [known and known.since for known in (signature(kind, opset) for kind in kinds)]
        if state not in seen and (found := built(case, opset, True)):
            kinds |= {node.kind for node in found[0].graphs[0].nodes}
            seen.append([known and known.since for known in (signature(k, opset) for k in kinds)])
            yield opset


def size_values(graph, case):
    pairs = (pair for v, a in zip(graph.inputs, case.arrays) for pair in zip(v.shape, a.shape))
    return {size: actual for size, actual in pairs if isinstance(size, Sym)}


def concrete(arg, sizes):
    """An argument with its symbolic sizes at their values and its tensors by name."""
    if isinstance(arg, tuple):
        return tuple(concrete(each, sizes) for each in arg)
    if isinstance(arg, Sym):
        return dims.evaluate(arg, sizes) if set(dims.symbols_in(arg)) <= set(sizes) else None
    if isinstance(arg, Value):
        return arg.name
    return float(np.float32(arg)) if isinstance(arg, float) else arg


def check_reads_back(case, backend, args):
    """The last node of the written model is the same call."""
    reopened = OnnxBackend.open(backend.export())
    graph = reopened.graphs[0]
    for node in graph.nodes:
        lift(reopened, graph, node)
    node = graph.outputs[0].producer
    assert node.op is not None, case
    if case.name not in SPELT_OTHERWISE:
        assert node.op.name == case.name, case
        sizes, given = size_values(graph, case), size_values(backend.graphs[0], case)
        for param, got, want in zip(node.op.params, node.args, args):
            filled = want is None and isinstance(got, Value) and got.const is not None
            if not filled and not same_meaning(case, param.name):
                assert concrete(got, sizes) == concrete(want, given), (str(case), param.name)


def same_meaning(case, parameter):
    """Parameters that may come back spelt differently, which the run has checked."""
    return (case.name, parameter) in {
        ("attention", "mask"),
        ("avg_pool", "count_padding"),
        ("max_pool_with_indices", "flat"),
        ("prelu", "axis"),
        ("prelu", "slope"),
        ("scatter", "updates"),
        ("scatter_nd", "updates"),
        ("slice", "starts"),
        ("slice", "stops"),
    }


@pytest.mark.parametrize("name", OPS)
def test_operator_runs_as_the_table_says(name):
    runs = 0
    for index, case in enumerate(cases(name, count=12)):
        for opset in opsets_of(case):
            dynamic = (index + opset) % 2 == 0
            if (found := built(case, opset, dynamic)) is None:
                continue
            backend, args, results = found
            outputs = backend.runner()(case.arrays)
            case.check(outputs)
            sizes = size_values(backend.graphs[0], case)
            for result, output in zip(results, outputs):
                derived = concrete(result.shape, sizes)
                assert all(a in (b, None) for a, b in zip(derived, output.shape, strict=True)), case
            if backend.graphs[0].nodes:
                onnx.checker.check_model(backend.export(), full_check=opset >= 9)
                check_reads_back(case, backend, args)
            runs += 1
    assert runs >= 1
