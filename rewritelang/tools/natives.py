"""Finds misspelt native operators and parameters, which the loader can't without a backend."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cache

from rewritelang.backends import backend_named, backend_of
from rewritelang.errors import Diagnostic, Span, suggestion
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.names import is_native, parts_of
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.syntax import tree
from rewritelang.lang.syntax.parser import parse_file


def misspelt_natives(rules: Collection[Rule], backends: Collection[str]) -> Iterator[Diagnostic]:
    """In the rules' own text, and in the named patterns that they use."""
    definitions = [rule.definition for rule in rules if rule.definition]
    used = {part.span for rule in rules for part in p.walk(*rule.written_roots)}
    used |= {span for rule in rules for span in rule.emits.values()}
    for source in dict.fromkeys(span.source for span in (*definitions, *sorted(used, key=str))):
        for item in parse_file(source)[0].items:
            calls = [c for c in parts_of(item) if isinstance(c, tree.Call) and is_native(c)]
            if item.span in definitions or any(_is_used(call, used) for call in calls):
                for call in calls:
                    yield from _mistakes(call, backends)


def _is_used(call: tree.Call, used: Collection[Span]) -> bool:
    """A pattern's span takes in a `[0]` after the call."""
    return any(span[:2] == call.span[:2] for span in used)


def _mistakes(call: tree.Call, backends: Collection[str]) -> Iterator[Diagnostic]:
    spelt = call.arguments[0] if isinstance(call.function, tree.Name) else call.function
    name = str(spelt.value) if isinstance(spelt, tree.Literal) else "".join(spelt.span.text.split())
    backend = backend_of(name)
    if backend not in backends:
        return
    parameters = native_parameters(backend, name)
    if parameters is None:
        # The common prefix would make every name look close.
        prefix, _, stem = name.rpartition(".")
        stems = [
            k.removeprefix(f"{prefix}.") for k in native_operators(backend) if k.startswith(prefix)
        ]
        hint = suggestion(stem, sorted(stems))
        yield Diagnostic(spelt.span, f"there is no native operator '{name}'{hint}")
        return
    for keyword in call.keywords:
        if parameters and keyword.name not in (*parameters, "outputs"):
            hint = suggestion(keyword.name, parameters) or f"; it has {', '.join(parameters)}"
            yield Diagnostic(keyword.span, f"{name} has no parameter '{keyword.name}'{hint}")


@cache
def native_operators(backend: str) -> Collection[str]:
    return backend_named(backend).module().known_operators()


def native_parameters(backend: str, name: str) -> list[str] | None:
    """None if there is no such operator."""
    found = backend_named(backend).module().parameter_names(name)
    return list(found) if found or name in native_operators(backend) else None
