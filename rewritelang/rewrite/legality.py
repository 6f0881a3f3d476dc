"""Builds a match's replacement, and refuses it unless it keeps the engine's guarantees."""

from collections.abc import Collection, Hashable
from functools import partial
from typing import Any

from rewritelang.ir import Effect, Node, Number, Refused, Sym, TensorType, Value, dims, tensors_in
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.ir.folding import FREE_BYTES
from rewritelang.ir.graph import ancestors
from rewritelang.ir.op import REQUIRED, same_shape
from rewritelang.ir.ops import Cost, Kind
from rewritelang.ir.traits import Trait
from rewritelang.ir.transposes import cancels_out, order_of
from rewritelang.rewrite.change import Change
from rewritelang.rewrite.declared import require_meaning
from rewritelang.rewrite.emptiness import require_elements
from rewritelang.rewrite.match.matcher import Match
from rewritelang.rewrite.match.transparency import is_no_op
from rewritelang.rewrite.overflow import require_range

_FIXED = Effect.NO_MERGE | Effect.NO_REMOVE | Effect.NO_MATCH  # such a node keeps its place


class Unchanged(Refused):
    """The graph has the replacement's form already."""


class OtherUser(Refused):
    """A matched value is needed elsewhere; that may end when other rules have run."""


class Growth(Refused):
    """The new constants outweigh those that go by more than the model may grow."""


def legal_change(backend: Backend, match: Match, may_add_work: bool = False) -> Change:
    """Raises `Refused` or `Unknown`. Growth in size is left to the caller's allowance."""
    builder, rule = match.scope.builder, match.rule
    old, new = _results(match)
    added, is_trusted = builder.needed_for(new), "trusted" in rule.assumptions
    change = Change(rule.name, builder.graph, old, new, match.nodes, added, is_trusted, rule)
    for before, after in zip(old, new):
        check_type(change, before, after)
    check_order(change, builder)
    if not may_add_work:
        _check_work(backend, change)
    for before, after in zip(old, new):
        if objection := backend.objection(builder.graph, before, after):
            raise Refused(objection)
    if objection := backend.review(change):
        raise Refused(objection)
    if "rounding" in rule.assumptions:
        require_range(backend, change, builder)
    require_elements(backend, change)
    require_meaning(backend, () if is_trusted else added)
    return change


def growth_reason(change: Change) -> str:
    growth = sum(change.gained_bytes()) - sum(change.freed_bytes())
    weights = (value for node in change.dying for value in node.operands())
    stay = any(
        value.const.nbytes > FREE_BYTES and not value.users.keys() <= change.dying.keys()
        for value in weights
        if value.const and value not in change.used
    )
    cause = ", as other nodes still read the old ones" if stay else ""
    return f"the new constants would enlarge the model by {growth:,} bytes{cause}"


def replacements(match: Match) -> list[Value]:
    """All results, for a match at a node that is in no graph yet and so has no users."""
    results = _evaluated(match, len(match.outputs))
    return list(map(partial(as_tensor, match.scope.builder), results, match.outputs))


def _evaluated(match: Match, count: int) -> list[Any]:
    match.scope.outputs = count
    results: list[Any] = []
    for replacement in match.rule.replacements:
        result = replacement.evaluate(match.scope)
        several = isinstance(result, tuple) and result and isinstance(result[0], Value)
        results += result if several else [result]
    return results


def _results(match: Match) -> tuple[list[Value], list[Value]]:
    scope, old = match.scope, match.outputs
    results = _evaluated(match, max((i + 1 for i, v in enumerate(old) if v.users), default=1))
    if len(results) < scope.outputs:
        raise OtherUser(f"{scope.outputs} results are read, but the replacement has {len(results)}")
    if len(match.rule.replacements) > len(old):
        raise Refused(f"the replacement has {len(results)} results for {len(old)}")
    changed: dict[Value, Value] = {}
    for before, result in zip(old, results):
        if before.users and (after := as_tensor(scope.builder, result, before)) is not before:
            changed[before] = after
    if match.rule.on_constants:
        changed = {k: v for k, v in changed.items() if k.producer not in v.users}
    if not changed:
        raise Unchanged("the replacement is what the graph has already")
    return list(changed), list(changed.values())


def as_tensor(builder: Builder, result: Any, old: Value) -> Value:
    """A number fills the replaced value's shape; a size or a list of them becomes an i64 tensor."""
    if isinstance(result, Value):
        return result
    if isinstance(result, Number):
        builder.literal(result, old.dtype)
        return builder.apply("full", old.dims, result, old.dtype)
    if all(
        isinstance(size, int | Sym) for size in (result if isinstance(result, tuple) else [result])
    ):
        return builder.apply("sizes", result)
    raise Refused(f"the replacement is {result!r}, which is no tensor")


def check_type(change: Change, old: Value, new: Value) -> None:
    is_known = old.dtype and old.shape is not None
    if is_known and (old.is_tensor, old.dtype, old.shape) == (new.is_tensor, new.dtype, new.shape):
        return
    # torch records `x[-1:]` with one element, where the operator's own type allows for none.
    if is_known and old.is_tensor and new.is_tensor and new.type == _derived_type(old):
        return
    mismatch = Refused(f"the replacement is {new.type}, but what it replaces is {old.type}")
    if old.is_tensor != new.is_tensor or (old.dtype and new.dtype and old.dtype != new.dtype):
        raise mismatch
    if old.shape is not None and new.shape is not None:
        pairs = zip(old.shape, new.shape)
        if old.rank != new.rank or any(dims.equal(a, b) is False for a, b in pairs):
            raise mismatch
    of_unknown_operator = any(node is new.producer and not node.op for node in change.added)
    # Only the rule can say what shape a custom operator gives, or an item of a sequence has.
    if (root := old.producer) and not root.op:
        reads_sequence = any(value.dtype is None for value in root.operands())
        of_unknown_operator |= reads_sequence or Effect.OPAQUE in root.effects
    if of_unknown_operator or change.is_deliberate:
        return
    region = {*change.matched, *change.added}
    if old.dtype != new.dtype or _shape_origin(old, region) != _shape_origin(new, region):
        raise mismatch


def _derived_type(value: Value) -> TensorType | None:
    node = value.producer
    if node is None or node.op is None or (value is not node.outputs[0] and not node.op.multiple):
        return None
    return node.op.result_types(node.args)[node.outputs.index(value)]


def _shape_origin(value: Value, region: Collection[Node]) -> frozenset[Hashable]:
    """What a shape is the broadcast of. Equal origins prove shapes equal without knowing them."""
    node = value.producer
    if value.shape is not None and dims.is_static(value.shape):
        return frozenset([value.shape] if value.shape else [])
    if node is None or node not in region or (op := node.op) is None:
        return frozenset([value])
    if op.elementwise:
        return frozenset().union(*(_shape_origin(v, region) for v in tensors_in(node.args)))
    if op.shape is same_shape or Trait.KEEPS_SHAPE in op.traits:
        return _shape_origin(node.args[0], region)
    parts = tuple(
        _shape_origin(arg, region) if param.kind is Kind.TENSOR else arg
        for arg, param in zip(node.args, op.params)
        if param.kind is not Kind.TENSOR or param.default is REQUIRED
    )
    return frozenset([(op, parts, node.outputs.index(value))])


def check_order(change: Change, builder: Builder) -> None:
    """Where a root is read before the replacement's inputs exist, their nodes have to move up."""
    reused = (value for value in change.used if value.producer not in builder.nodes)
    needed = ancestors(reused, builder.position)
    if any(old.producer in needed for old in change.old) or _reads_twin_of_root(change):
        raise Refused("the replacement reads what it replaces")
    for old, new in zip(change.old, change.new):
        ready = new.producer.position if new.producer else 0
        if ready > builder.position and any(
            user.position < ready and user not in change.dying for user in old.users
        ):
            late = ancestors(change.new, builder.position + 1)
            if any(node.effects & _FIXED for node in late if node not in builder.nodes):
                raise Refused("a root is read before the replacement's inputs exist")
            change.hoisted = dict.fromkeys(late, builder.position)
            return


def _reads_twin_of_root(change: Change) -> bool:
    """Such a rule would fire only on calls that are spelled otherwise than the fuzzer's."""
    if change.is_deliberate or len(change.added) < 2:
        return False
    roots = {(node.op, node.args) for old in change.old if (node := old.producer) and node.op}
    last = {value.producer for value in change.new}
    return any(node not in last and (node.op, node.args) in roots for node in change.added)


def _check_work(backend: Backend, change: Change) -> None:
    """Where a matched node stays for another user, the rewrite may not add work."""
    for node in change.matched:
        if node in change.dying or is_no_op(node):
            continue
        outside = (r for v in node.outputs for r in v.users if r not in change.matched)
        kept = not any(value in change.used for value in node.outputs)
        if kept and (user := next(outside, None)):
            costliest = max(_cost(each, Cost.PRODUCT) for each in change.matched)
            added = sum(_cost(each, costliest) for each in change.added)
            saved = sum(_cost(each, Cost.PRODUCT) for each in change.dying)
            if added > saved and order_of(node) and cancels_out(backend, node.outputs[0]):
                added -= sum(_cost(each, costliest) for each in change.added if order_of(each))
            if added > saved or (node.effects & Effect.NO_MERGE and change.added):
                other = (
                    "is an output"
                    if user is change.graph.result
                    else f"is also read by {user.kind}"
                )
                raise OtherUser(
                    f"the result of {node.kind} {other}, so its work would be done twice"
                )


def _cost(node: Node, if_unknown: int) -> int:
    if node.outputs and node.outputs[0].contents is not None:
        return Cost.SIZES
    return if_unknown if node.op is None else node.op.cost
