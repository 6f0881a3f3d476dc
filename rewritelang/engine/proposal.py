"""Builds a match's replacement, and refuses it unless it keeps the engine's guarantees."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

from rewritelang.engine.change import Change
from rewritelang.engine.draft import Draft
from rewritelang.engine.emptiness import require_elements
from rewritelang.graph import Effect, Node, Number, Refused, Sym, Value, depends_on, dims
from rewritelang.match.matcher import Match
from rewritelang.match.transparency import is_no_op
from rewritelang.ops import Cost, Kind, tensors_in
from rewritelang.ops.definition import REQUIRED, same_shape


class Unchanged(Refused):
    """The graph has the replacement's form already."""


class OtherReader(Refused):
    """A matched value is needed elsewhere; that may end when other rules have run."""


def propose(match: Match) -> Change:
    """Raises `Refused` or `Unknown`. Growth in size is left to the caller's allowance."""
    draft, rule = match.scope.draft, match.rule
    old, new = _results(match)
    change = Change(rule.name, draft.graph, old, new, match.nodes, draft.needed_for(new), rule)
    for before, after in zip(old, new):
        _check_type(change, before, after)
    _check_order(change, draft)
    _check_work(change)
    for before, after in zip(old, new):
        if objection := draft.backend.objection(draft.graph, before, after):
            raise Refused(objection)
    if objection := draft.backend.review(change):
        raise Refused(objection)
    require_elements(draft.backend, change)
    return change


def _results(match: Match) -> tuple[list[Value], list[Value]]:
    scope, old = match.scope, match.outputs
    if len(old) > 1:
        scope.outputs = max((i + 1 for i, value in enumerate(old) if value.readers), default=1)
    results: list[Any] = []
    for replacement in match.rule.replacements:
        result = replacement.evaluate(scope)
        several = isinstance(result, tuple) and result and isinstance(result[0], Value)
        results += result if several else [result]
    if len(results) < scope.outputs:
        raise OtherReader(
            f"{scope.outputs} results are read, but the replacement has {len(results)}"
        )
    if len(match.rule.replacements) > len(old):
        raise Refused(f"the replacement has {len(results)} results for {len(old)}")
    changed: dict[Value, Value] = {}
    for before, result in zip(old, results):
        if before.readers and (after := _as_tensor(scope.draft, result, before)) is not before:
            changed[before] = after
    if not changed:
        raise Unchanged("the replacement is what the graph has already")
    return list(changed), list(changed.values())


def _as_tensor(draft: Draft, result: Any, old: Value) -> Value:
    """A number fills the replaced value's shape; a size or a list of them becomes an i64 tensor."""
    if isinstance(result, Value):
        return result
    if isinstance(result, Number):
        draft.literal(result, old.dtype)
        return draft.apply("full", old.dims, result, old.dtype)
    if all(
        isinstance(size, int | Sym) for size in (result if isinstance(result, tuple) else [result])
    ):
        return draft.apply("sizes", result)
    raise Refused(f"the replacement is {result!r}, which is no tensor")


def _check_type(change: Change, old: Value, new: Value) -> None:
    is_known = old.dtype and old.shape is not None
    if is_known and (old.is_tensor, old.dtype, old.shape) == (new.is_tensor, new.dtype, new.shape):
        return
    mismatch = Refused(f"the replacement is {new.type}, but what it replaces is {old.type}")
    if old.is_tensor != new.is_tensor or (old.dtype and new.dtype and old.dtype != new.dtype):
        raise mismatch
    if old.shape is not None and new.shape is not None:
        pairs = zip(old.shape, new.shape)
        if old.rank != new.rank or any(dims.equal(a, b) is False for a, b in pairs):
            raise mismatch
    assert change.rule is not None
    of_unknown_operator = any(node is new.producer and not node.op for node in change.added)
    # Only the rule can say what shape a custom operator gives.
    root = old.producer
    of_unknown_operator |= bool(root and not root.op and Effect.OPAQUE in root.effects)
    if of_unknown_operator or "trusted" in change.rule.assumptions:
        return
    region = {*change.matched, *change.added}
    if old.dtype != new.dtype or _shape_origin(old, region) != _shape_origin(new, region):
        raise mismatch


def _shape_origin(value: Value, region: Collection[Node]) -> frozenset[Hashable]:
    """What a shape is the broadcast of. Equal origins prove shapes equal without knowing them."""
    node = value.producer
    if value.shape is not None and dims.is_static(value.shape):
        return frozenset([value.shape] if value.shape else [])
    if node is None or node not in region or (op := node.op) is None:
        return frozenset([value])
    if op.elementwise:
        return frozenset().union(*(_shape_origin(v, region) for v in tensors_in(node.args)))
    if op.shape is same_shape or op.name.endswith("_norm"):
        return _shape_origin(node.args[0], region)
    parts = tuple(
        _shape_origin(arg, region) if param.kind is Kind.TENSOR else arg
        for arg, param in zip(node.args, op.params)
        if param.kind is not Kind.TENSOR or param.default is REQUIRED
    )
    return frozenset([(op, parts, node.outputs.index(value))])


def _check_order(change: Change, draft: Draft) -> None:
    for value in change.used:
        if value.producer is not None and value.producer not in draft.nodes:
            for old in change.old:
                if old.producer and depends_on(value, old.producer):
                    raise Refused("the replacement reads what it replaces")
    for old, new in zip(change.old, change.new):
        ready = new.producer.position if new.producer else 0
        if ready > draft.position and any(
            reader.position < ready and reader not in change.dying for reader in old.readers
        ):
            raise Refused("a root is read before the replacement's inputs exist")


def _check_work(change: Change) -> None:
    """Where a matched node stays for another reader, the rewrite may not add work."""
    for node in change.matched:
        if node in change.dying or is_no_op(node):
            continue
        outside = (r for v in node.outputs for r in v.readers if r not in change.matched)
        kept = not any(value in change.used for value in node.outputs)
        if kept and (reader := next(outside, None)):
            costliest = max(_cost(each, Cost.PRODUCT) for each in change.matched)
            added = sum(_cost(each, costliest) for each in change.added)
            saved = sum(_cost(each, Cost.PRODUCT) for each in change.dying)
            if added > saved or (node.effects & Effect.NO_MERGE and change.added):
                other = (
                    "is an output"
                    if reader is change.graph.result
                    else f"is also read by {reader.kind}"
                )
                raise OtherReader(
                    f"the result of {node.kind} {other}, so its work would be done twice"
                )


def _cost(node: Node, if_unknown: int) -> int:
    if node.outputs and node.outputs[0].contents is not None:
        return Cost.SIZES
    return if_unknown if node.op is None else node.op.cost
