"""Tests a rule that changes the border. Its adapter is a definition, so what can go wrong is the
model that is written: it has to run, and to give what its operators are defined to."""

import numpy as np

from rewritelang.check.fuzz.generate.left_side import LeftSide
from rewritelang.check.fuzz.interpreter import Interpreter, Undefined
from rewritelang.check.verify.compare import compare
from rewritelang.ir import Sym, dims
from rewritelang.ir.backend import Backend
from rewritelang.ir.semantics import CannotRun
from rewritelang.lang.compile.border import INPUT, OUTPUT
from rewritelang.rewrite.border import BorderEditor


def edited(left: LeftSide, backend: Backend) -> BorderEditor:
    """The case's model after its rule, which sees the names that the case drew."""
    editor, graph = BorderEditor(backend), left.sketch.graph
    names = {node.args[0]: node.args[1] for node in graph.nodes if node.op is INPUT}
    names |= {node.outputs[0]: node.args[1] for node in graph.nodes if node.op is OUTPUT}
    editor.rename(list(map(names.get, graph.inputs)), list(map(names.get, graph.outputs)))
    editor.apply_all([left.rule])
    return editor


def adapter_fault(left: LeftSide, model: Interpreter) -> tuple[str | None, int]:
    """What is wrong, and how many elements were compared. Raises `Undefined`."""
    rng, inputs = left.choices.rng("border"), model.graph.inputs
    symbols = dict.fromkeys(n for value in inputs for n in value.dims if isinstance(n, Sym))
    sizes = {symbol: int(max(symbol.low, 2 + place)) for place, symbol in enumerate(symbols)}
    arrays = []
    for value in inputs:
        shape = tuple(dims.evaluate(size, sizes) for size in value.dims)
        data = left.palette.tensor(rng, value.dtype or "f32", shape, "plain")
        arrays.append(np.asarray(data % 2) if data.dtype.kind in "iu" else data)  # a valid index
    try:
        expected = model.as_typed(arrays)
    except CannotRun as reason:
        raise Undefined(str(reason)) from None
    try:
        found = model.backend.runner(original=True)(arrays)
    except CannotRun as reason:
        return f"the rewritten model doesn't run: {reason}", 0
    if not all(np.isfinite(each).all() for each in expected):
        raise Undefined("which of infinity and NaN comes out depends on the kernel")
    difference = compare(expected, found)
    return None if difference.agrees else difference.detail, sum(each.size for each in found)
