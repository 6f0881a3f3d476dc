"""The names that mean something at a place in a rule file, each with its documentation."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from rewritelang.errors import InputError, Source
from rewritelang.ir.ops import GROUPS, OPS, REQUIRED, Kind, Op, Param
from rewritelang.lang.compile import builtins, target
from rewritelang.lang.compile.declarations import Declared
from rewritelang.lang.compile.loader import patterns_in
from rewritelang.lang.compile.names import Macro
from rewritelang.lang.compile.rule import ASSUMPTIONS, DEFAULT_PHASE, PERMISSIONS, PHASES
from rewritelang.lang.compile.rule_compiler import PARAMETER_TYPES, TENSOR_TYPES
from rewritelang.lang.syntax.lexer import BRACKETS, Line, logical_lines
from rewritelang.lang.syntax.tokens import Token, between
from rewritelang.rewrite.wording import described


class Entry(NamedTuple):
    """`kind` is the protocol's name for a kind of completion, and `doc` is Markdown."""

    name: str
    kind: str
    signature: str = ""
    doc: str = ""
    parameters: tuple[Entry, ...] = ()  # of a declared operator


Entries = dict[str, Entry]


def by_name(entries: Iterable[Entry]) -> Entries:
    return {entry.name: entry for entry in entries}


def parameter_text(param: Param) -> str:
    kind = "" if param.kind is Kind.TENSOR else f": {param.kind.value}"
    default = "" if param.default is REQUIRED else f" = {described(param.default)}"
    return f"{param.name}{kind}{default}"


def _operator(op: Op) -> Entry:
    order = " Its operands match in either order." if op.commutative else ""
    signature = f"{op.name}({', '.join(map(parameter_text, op.params))})"
    return Entry(op.name, "Function", signature, op.doc + order)


def _function(name: str, function: Callable) -> Entry:
    _, *parameters = inspect.signature(function).parameters.values()
    names = ("*" * (each.kind is each.VAR_POSITIONAL) + each.name for each in parameters)
    return Entry(name, "Function", f"{name}({', '.join(names)})", function.__doc__ or "")


def _documented(kind: str, definitions: Mapping[str, Callable]) -> Entries:
    return by_name(Entry(name, kind, "", each.__doc__ or "") for name, each in definitions.items())


def _words(kind: str, names: Iterable[str], docs: Mapping[str, str]) -> Entries:
    return by_name(Entry(name, kind, "", docs.get(name, "")) for name in names)


_KEYWORD_DOCS = {
    "rule": "Starts a rule. The header declares every variable.",
    "pattern": "Names a pattern, which other files can import.",
    "operator": "Declares what a custom operator computes: `operator my.Silu(x) = x * sigmoid(x)`.",
    "return": "The results of the operator that is being declared.",
    "target": "Says what a chip or a runtime has; `--target NAME` lowers a model to that.",
    "from": 'Imports patterns and operators: `from "std/patterns.rw" import squared`.',
    "optional": "This file is used only when it or its own folder is named.",
    "phase": f"When rules run: {', '.join(PHASES)}. The default is {DEFAULT_PHASE}.",
    "priority": "Among rules that match at one node in one phase, the higher priority wins.",
    "let": "Names an expression for the guards and the replacement.",
    "where": "A guard: true, false or unknown. The rule fires only if it is true.",
    "assume": f"How the result may differ from the original: {', '.join(ASSUMPTIONS)}.",
    "allow": "Lifts a limit of the engine's for this rule: `allow growth`.",
    "example": "A case in which the rule must fire and be right; `check` runs it.",
    "reject": "A case in which the rule must not fire; `check` runs it.",
}
_ASSUMPTION_DOCS = {
    "rounding": "Equal up to rounding. Chains of sums or products match in any grouping.",
    "finite": "Equal for finite values only.",
    "close": "An approximation within a relative error, as in `close(1e-3)`; `fuzz` measures it.",
    "trusted": "A deliberate change, or a call that can't be run; it isn't checked.",
}
_TYPE_DOCS = {
    "const": "A tensor whose data is known while rewriting.",
    "each": (
        "`each pattern` matches any number of roots, or every item of a list. A variable that is "
        "declared `each` is one item there, and the list of them elsewhere."
    ),
    "tensor": "A tensor of any dtype.",
    "tensors": "A list of tensors.",
    "number": "A number, or a constant that a scalar can stand for.",
    "size": "An integer that may be dynamic.",
    "sizes": "A list of integers that may be dynamic.",
    "axis": "An axis, counted from the front.",
    "axes": "A sorted list of axes, counted from the front.",
    **{name: f"One of {', '.join(each)}." for name, each in builtins.DTYPE_CLASSES.items()},
    **{name: f"An operator: one of {', '.join(map(str, ops))}." for name, ops in GROUPS.items()},
    "operator": "Any neutral operator with one result; a call gives its first tensors.",
}

KEYWORDS = _words("Keyword", _KEYWORD_DOCS, _KEYWORD_DOCS)
LEVELS = _words("EnumMember", ASSUMPTIONS, _ASSUMPTION_DOCS)
ALLOWED = _words("EnumMember", PERMISSIONS, {"growth": "New constants may outweigh the old."})
PHASE_NAMES = _words("EnumMember", PHASES, dict.fromkeys(PHASES, _KEYWORD_DOCS["phase"]))
TYPES = _words("Class", ["each", "const", *TENSOR_TYPES, *PARAMETER_TYPES, *GROUPS], _TYPE_DOCS)
SETTINGS = _documented("Keyword", target.SETTINGS)
ATTRIBUTES = _documented("Property", builtins.ATTRIBUTES)
CALLABLES = by_name(
    [
        *map(_operator, OPS.values()),
        *(_function(*each) for each in builtins.FUNCTIONS.items()),
        Entry("call", "Function", 'call("name", ...)', "Any other operator, callable or module."),
    ]
)
VALUES = {
    **_documented("Constant", builtins.SETTINGS),
    **_words("Constant", [*builtins.CONSTANTS, "True", "False", "None"], _TYPE_DOCS),
    **_words("Keyword", ["each"], _TYPE_DOCS),
    **_words("Module", ["aten", "onnx"], {"aten": "PyTorch's operators.", "onnx": "ONNX's."}),
}


def named_patterns(source: Source, path: Path | None) -> Entries:
    try:
        macros = patterns_in(source, path)
    except InputError:  # an import can't be read, which the diagnostics say
        return {}
    return by_name(
        Entry(name, "Method", each.definition.span.text, parameters=_declared_parameters(each))
        for name, each in macros.items()
    )


def _declared_parameters(definition: Macro | Declared) -> tuple[Entry, ...]:
    header = definition.definition.header if isinstance(definition, Declared) else ()
    return tuple(Entry(f"{each.name.id}=", "Field", each.span.text) for each in header)


def variables(source: Source, offset: int) -> Entries:
    """Those of the rule or pattern around the offset. From tokens, as it may be half written."""
    item: list[Line] = []
    for line in logical_lines(source):
        if not line.indent:
            if line.tokens[0].span.start > offset:
                break
            item = []
        item.append(line)
    if not item or item[0].tokens[0].text not in ("rule", "pattern", "operator"):
        return {}
    header = dropwhile(lambda token: token.text != "(", item[0].tokens)
    found = _declared(list(header)[1:])
    for tokens in (line.tokens for line in item):
        for before, token, after in zip([None, *tokens], tokens, [*tokens[1:], None]):
            if token.type != "NAME" or token.text in found:
                continue
            if before is tokens[0] and before.text == "let":
                found[token.text] = _variable(token, tokens)
            elif (after and after.text == ":=") or (before and before.text in ("**", "for")):
                found[token.text] = _variable(token, [token])
    return found


def _declared(header: Sequence[Token]) -> Entries:
    """The variables, and the sizes in their shapes, of the tokens after a header's bracket."""
    declarations: list[list[Token]] = [[]]
    sizes, depth = [], 0
    for token in header:
        depth += (token.text in BRACKETS) - (token.text in BRACKETS.values())
        if depth < 0:
            break
        if token.text == "," and not depth:
            declarations.append([])
            continue
        declarations[-1].append(token)
        if depth and token.type == "NAME" and token.text != "_":
            sizes.append(
                Entry(token.text, "Variable", doc=f"A size of `{declarations[-1][0].text}`.")
            )
    return by_name([*sizes, *(_variable(tokens[0], tokens) for tokens in declarations if tokens)])


def _variable(name: Token, definition: Sequence[Token]) -> Entry:
    return Entry(name.text, "Variable", between(definition[0].span, definition[-1].span).text)
