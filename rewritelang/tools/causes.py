"""Puts one failed attempt of a rule into words."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from rewritelang.errors import Span
from rewritelang.ir import Node, Number, Refused, Sym, Unknown, Value, tensors_in
from rewritelang.ir.backend import Backend, NeedsOpset
from rewritelang.ir.ops.analysis import uniform_value
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.builtins import SETTINGS
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.compile.scope import Scope
from rewritelang.rewrite.driver import Attempt
from rewritelang.rewrite.legality import Growth, OtherUser, Unchanged
from rewritelang.rewrite.match.matcher import Match
from rewritelang.rewrite.match.search import Miss
from rewritelang.rewrite.match.steps import is_call_of
from rewritelang.rewrite.match.transparency import is_matchable
from rewritelang.rewrite.wording import (
    constant_literal,
    described,
    number_literal,
    operator_name,
    printable,
    type_text,
)

WHOLE_MATCH = math.inf
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")
_CLOSE = 1e-3


class Cause(NamedTuple):
    """`progress` says how far the rule got, and `message` what the graph has at `span`."""

    progress: float
    span: Span
    kind: str
    message: str


def cause_of(backend: Backend, rule: Rule, attempt: Attempt) -> Cause | None:
    """None if the rule would fire here, or if not even its first operator is here."""
    if attempt.match:
        return _refusal(backend, attempt.match, attempt.refusal) if attempt.refusal else None
    miss = attempt.miss
    if miss is None:
        return None
    if miss.found is attempt.node and not is_call_of(miss.pattern, miss.found, backend):
        return None
    return missed(backend, miss)


def missed(backend: Backend, miss: Miss) -> Cause:
    message = _message(backend, miss)
    unknown = "" if miss.cause in ("different", "alone") else _unknown_types(_involved(miss))
    if unknown and miss.cause == "parameter" and miss.found is None:  # a shape, or one of its sizes
        return Cause(miss.progress, miss.span, "type", unknown.removeprefix("; "))
    return Cause(miss.progress, miss.span, miss.cause, message + unknown)


def _involved(miss: Miss) -> list[Value]:
    """The tensors whose types the failed part may have needed."""
    if miss.cause == "operator":
        return miss.found.operands() if isinstance(miss.found, Node) and not miss.found.op else []
    if miss.cause in ("guard", "unknown"):
        assert miss.scope is not None
        read = _NAME.findall(miss.span.text)
        return tensors_in([miss.scope.bindings.get(name) for name in read])
    return tensors_in([miss.found]) or (miss.node.operands() if miss.node else [])


def _unknown_types(values: Iterable[Value]) -> str:
    """A clause on the first tensor that isn't fully typed, and on where its type was lost."""
    if (value := _first_untyped(values)) is None:
        return ""
    lacks = ["dtype"] * (value.dtype is None) + ["rank"] * (value.shape is None)
    source = value
    while source.producer and (earlier := _first_untyped(source.producer.operands())):
        source = earlier
    where = (
        f"the result of {printable(source.producer.kind)}"
        if source.producer
        else f"the input '{printable(source.name)}'"
    )
    unknown = " and ".join(lacks) + (" are" if lacks[1:] else " is")
    return f"; a tensor's {unknown} unknown here, as is the type of {where}"


def _first_untyped(values: Iterable[Value]) -> Value | None:
    return next((v for v in values if v.is_tensor and None in (v.dtype, v.shape)), None)


def _message(backend: Backend, miss: Miss) -> str:
    pattern, found = miss.pattern, miss.found
    match miss.cause:
        case "operator":
            return _other_operator(backend, pattern, found)
        case "guard":
            return f"this is false{_values_read(miss)}"
        case "unknown":
            return f"this can't be decided: {printable(str(found))}{_values_read(miss)}"
        case "alone" if isinstance(pattern, p.Each):
            return "it takes two nodes that agree on the shared variables and don't feed each other"
        case "alone":
            return "the roots before this one match, but no other node fits here"
        case "different":
            first, second = map(described, found)
            return f"'{miss.span.text}' is {first} elsewhere, but {second} here"
        case "type" if found is None:
            return "the graph leaves this operand out; give it a default in the header"
        case "type":
            return f"the graph has {_operand(found)} here"
    if isinstance(found, dict):
        return _parameters(pattern, found)
    if found is None:
        return "the graph has nothing to compare here"
    return _other_constant(_wanted(miss), found)


def _other_operator(backend: Backend, pattern: p.Call | p.Native, found: Any) -> str:
    if not isinstance(found, Node):
        return f"the graph has {_operand(found)} here, not an operator"
    name = operator_name(found)
    if is_call_of(pattern, found, backend):
        if not is_matchable(found):
            return f"this {name} has subgraphs or touches mutated memory, so no rule may match it"
        return f"the graph reads another result of this {name}, or matching took too many steps"
    native = f"({printable(found.kind)})" if found.op else "(which has no neutral form)"
    return f"the graph has {name} {native} here"


def _operand(found: Any) -> str:
    """A tensor without its name, so that the same miss in each layer reads the same."""
    if isinstance(found, Sym):
        return f"the dynamic size {described(found)}"
    if not isinstance(found, Value) or constant_literal(found):
        return described(found)
    if found.const:
        return type_text(found)
    source = f"from {operator_name(found.producer)}" if found.producer else "as an input"
    return f"{type_text(found)} {source}"


def _parameters(pattern: p.Call | p.Native, found: dict[str, Any]) -> str:
    if isinstance(pattern, p.Native) and found.keys() <= pattern.keywords.keys():
        return f"this node has no parameter '{min(found)}'"
    given = ", ".join(f"{printable(name)}={_operand(value)}" for name, value in found.items())
    return f"the graph has {given}, and the pattern leaves that out; name it, or add **rest"


def _wanted(miss: Miss) -> Any:
    if isinstance(miss.pattern, p.Computed) and miss.scope:
        return miss.pattern.expression.evaluate(miss.scope)
    return miss.pattern.value if isinstance(miss.pattern, p.Exact) else None


def _other_constant(wanted: Any, found: Any) -> str:
    number, text = found, _operand(found)
    if isinstance(found, Value):
        number = uniform_value(found) if isinstance(wanted, Number) else None
        if number is not None:
            text = number_literal(found) or described(number)
    message = f"the graph has {text} here"
    if wanted is None:
        return message
    if not isinstance(wanted, Number) or not isinstance(number, Number):
        return f"{message}, not {described(wanted)}"
    if text == described(wanted):
        return f"{message}, but as {type_text(found)}, which a scalar can't stand for"
    message += f", not {described(wanted)}"
    gap = abs(number - wanted)
    if isinstance(wanted, bool) or not 0 < gap < math.inf:
        return message
    if gap <= _CLOSE * abs(number):
        return f"{message} (off by {gap:.2g}); write {text}, or ~{number:.4g} for a tolerance"
    return f"{message} (off by {gap:.3g})" if isinstance(found, Value | float) else message


def _values_read(miss: Miss) -> str:
    assert miss.scope is not None
    known = {name: _value_of(name, miss.scope) for name in _NAME.findall(miss.span.text)}
    read = [f"{name} is {_operand(value)}" for name, value in known.items() if value is not None]
    return f", where {', '.join(read)}" if read else ""


def _value_of(name: str, scope: Scope) -> Any:
    try:
        if name in SETTINGS and name not in scope.bindings:
            return SETTINGS[name](scope)
    except Unknown:
        return None
    return scope.bindings.get(name)


def _refusal(backend: Backend, match: Match, refusal: Exception) -> Cause:
    span, kind, message = match.rule.replacements[0].span, "replacement", printable(str(refusal))
    if isinstance(refusal, NeedsOpset):
        kind = "opset"
        has = getattr(backend, "opset", None)
        message += f", and the model has {has}; --opset {refusal.opset} converts it first"
    elif isinstance(refusal, OtherUser):
        span, kind = _part_read_elsewhere(backend, match) or span, "reader"
    elif isinstance(refusal, Growth):
        kind = "growth"
    elif isinstance(refusal, Unchanged):
        kind = "unchanged"
    elif not isinstance(refusal, Refused):
        message = f"the replacement can't be built: {message}"
    if kind == "replacement":
        message += _unknown_types(value for node in match.nodes for value in node.operands())
    return Cause(WHOLE_MATCH, span, kind, message)


def _part_read_elsewhere(backend: Backend, match: Match) -> Span | None:
    parts = list(p.walk(*match.rule.written_roots))
    for node in match.nodes:
        inner = [value for value in node.outputs if value not in match.outputs]
        if any(user not in match.nodes for value in inner for user in value.users):
            # A match lists its nodes in the order of the pattern's parts.
            spans = [part.span for part in parts if is_call_of(part, node, backend)]
            alike = [
                other for other in match.nodes if (other.op or other.kind) == (node.op or node.kind)
            ]
            if spans:
                return spans[min(alike.index(node), len(spans) - 1)]
    return None
