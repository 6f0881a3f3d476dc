"""Finds misspelt native operators and parameters, which the loader can't without a backend."""

from collections.abc import Collection, Iterator
from functools import cache

from rewritelang.backends import backend_named, backend_of
from rewritelang.errors import Diagnostic, suggestion
from rewritelang.lang.compile.rule import Rule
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
