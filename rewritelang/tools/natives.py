"""Finds misspelt native operators and parameters, which the loader can't without a backend."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cache

from rewritelang.backends import backend_named, backend_of
from rewritelang.errors import Diagnostic, Span, suggestion
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.compile.target import Target
from rewritelang.lang.syntax import tree


def misspelt_natives(rules: Collection[Rule], backends: Collection[str]) -> Iterator[Diagnostic]:
    """In the rules' own text, and in the named patterns that they use."""
    calls = {call: name for rule in rules for call, name in rule.native_calls.items()}
    for call in sorted(calls, key=lambda call: (call.span.source.name, call.span.start)):
        yield from _mistakes(call, calls[call], backends)


def _mistakes(call: tree.Call, name: str, backends: Collection[str]) -> Iterator[Diagnostic]:
    spelt = call.arguments[0] if isinstance(call.function, tree.Name) else call.function
    backend = backend_of(name)
    if backend not in backends:
        return
    parameters = native_parameters(backend, name)
    if parameters is None:
        yield _unknown(spelt.span, name, backend)
        return
    for keyword in call.keywords:
        if parameters and keyword.name not in (*parameters, "outputs"):
            hint = suggestion(keyword.name, parameters) or f"; it has {', '.join(parameters)}"
            yield Diagnostic(keyword.span, f"{name} has no parameter '{keyword.name}'{hint}")


def misspelt_operators(
    targets: Iterable[Target], backends: Collection[str]
) -> Iterator[Diagnostic]:
    for name, span in (each for target in targets for each in (target.operators or {}).items()):
        backend = backend_of(name)
        if backend in backends and name[-1] != "*" and native_parameters(backend, name) is None:
            yield _unknown(span, name, backend)


def _unknown(span: Span, name: str, backend: str) -> Diagnostic:
    # The common prefix would make every name look close.
    prefix, _, stem = name.rpartition(".")
    known = (each for each in native_operators(backend) if each.startswith(prefix))
    hint = suggestion(stem, sorted(each.removeprefix(f"{prefix}.") for each in known))
    return Diagnostic(span, f"there is no native operator '{name}'{hint}")


@cache
def native_operators(backend: str) -> Collection[str]:
    return backend_named(backend).module().known_operators()


def native_parameters(backend: str, name: str) -> list[str] | None:
    """None if there is no such operator."""
    found = backend_named(backend).module().parameter_names(name)
    return list(found) if found or name in native_operators(backend) else None
