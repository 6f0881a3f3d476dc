"""The inputs on which a rule is held to anything."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from rewritelang.check.fuzz.interpreter import (
    ArrayOf,
    Arrays,
    Interpreter,
    Undefined,
    reference_errors,
)
from rewritelang.ir import Node, tensors_in
from rewritelang.ir.semantics import CannotRun
from rewritelang.ir.traits import Trait
from rewritelang.lang.compile.rule import Rule


def require_in_domain(rule: Rule, original: Interpreter, inputs: Arrays) -> None:
    """Raises `Undefined` for other inputs."""
    requirements = [
        lambda node, arrays: original.require(node, node.op and node.op.specified, arrays)
    ]
    if original.backend.name == "onnx":
        requirements += [_ordering_is_specified, _items_fit, _total_fits_float64]
    requirements += [_operands_are_finite] * ("finite" in rule.assumptions)
    results = original.as_typed(inputs, *requirements)
    if "finite" in rule.assumptions:
        _require_finite(results, "a result")


def attends_to_non_finite(graph: Interpreter, inputs: Arrays) -> bool:
    """Whether a fused attention meets queries, keys or values that aren't finite.

    Kernels differ in which masked products they compute.
    """
    fused = [n for n in graph.nodes if "attention" in (n.op.name if n.op else n.kind).lower()]
    operands: list[np.ndarray] = []

    def note(node: Node, array_of: ArrayOf) -> None:
        operands.extend(map(array_of, node.operands()[:3] if node in fused else ()))

    with contextlib.suppress(Undefined, CannotRun):
        graph.as_typed(inputs, note)
    return not all(np.isfinite(each).all() for each in operands)


def _ordering_is_specified(node: Node, array_of: ArrayOf) -> None:
    """onnxruntime skips some NaNs, depending on the layout, and pools -inf to a finite number."""
    if node.op and Trait.ORDERS in node.op.traits:
        x = array_of(node.args[0])
        if (x != x).any() or (node.op.name == "max_pool" and (x == -np.inf).any()):
            raise Undefined(f"nothing says what {node.op.name} does with these values")


def _total_fits_float64(node: Node, array_of: ArrayOf) -> None:
    """onnxruntime sums and multiplies integers in float64, so the order decides how they round."""
    if node.op and node.op.name in ("sum", "prod") and node.outputs[0].dtype in ("i64", "u64"):
        sizes = np.maximum(abs(array_of(node.args[0]).astype(np.float64)), 1)
        with np.errstate(all="ignore"):
            if np.max(node.op.reference(sizes, *node.args[1:]), initial=0) > 2**53:
                raise Undefined(f"onnxruntime rounds a {node.op.name} of integers this large")


def _items_fit(node: Node, array_of: ArrayOf) -> None:
    """onnxruntime joins an empty tensor of any shape, and leaves its part of the result unset."""
    maker = node.operands()[0].producer if node.kind == "onnx.ConcatFromSequence" else None
    if maker and maker.kind == "onnx.SequenceConstruct":
        attributes: dict[str, Any] = dict(node.attrs)
        join = np.stack if attributes.get("new_axis") else np.concatenate
        with reference_errors():
            join(list(map(array_of, maker.operands())), attributes["axis"])


def _operands_are_finite(node: Node, array_of: ArrayOf) -> None:
    tensors = tensors_in(node.args) if node.op else node.operands()
    _require_finite([array_of(value) for value in tensors if value.dtype], "a value")


def _require_finite(arrays: Arrays, what: str) -> None:
    if not all(np.isfinite(each).all() for each in arrays):
        raise Undefined(f"{what} isn't finite")
