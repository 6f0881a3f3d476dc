"""Evaluating a compiled expression against one match."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rewritelang.errors import Span
from rewritelang.ir import Refused, Sym
from rewritelang.ir.builder import Builder

Code = Callable[["Scope"], Any]
MOST_ITEMS = 1_000_000
_NONSENSE = (ArithmeticError, LookupError, TypeError, ValueError, AttributeError, RecursionError)


def check_length(length: int) -> None:
    if length > MOST_ITEMS:
        raise ValueError(f"a match may make and read at most {MOST_ITEMS:,} items of lists")


class Scope:
    """A match's bindings. A `let` or a default is computed when it is first read."""

    __slots__ = ("_builder", "_items", "arguments", "bindings", "lazy", "outputs")

    def __init__(
        self,
        bindings: dict[str, Any],
        lazy: Mapping[str, Expression] | None = None,
        builder: Builder | None = None,
    ) -> None:
        self.bindings = bindings
        self.arguments: dict[int, Any] = {}  # of named patterns, once computed; by identity
        self.lazy = lazy or {}
        self.outputs = 1  # how many values a replacement that is one native call has to give
        self._items = 0
        self._builder = builder

    @property
    def builder(self) -> Builder:
        if self._builder is None:
            raise Refused("there is no graph here to build a tensor in")
        return self._builder

    def lookup(self, name: str) -> Any:
        if name not in self.bindings:
            if name not in self.lazy:
                raise Refused(f"'{name}' isn't bound by the alternative that matched")
            self.bindings[name] = self.lazy[name].code(self)
        return self.bindings[name]

    def counted(self, value: Any) -> Any:
        """Gives the value, after charging the match for a list's items or a size's parts."""
        if type(value) is tuple:
            self._items += len(value)
            check_length(self._items)
            for item in value:
                if type(item) is tuple:
                    self.counted(item)
        elif type(value) is Sym:
            self._items += value.weight
            check_length(self._items)
        return value

    def note_comparison(self, symbol: str, a: Any, b: Any) -> None:
        """The fuzzer listens here, to solve a guard for its variables."""


class Expression(NamedTuple):
    span: Span
    code: Code

    def evaluate(self, scope: Scope) -> Any:
        """Raises `Unknown` for want of a fact, and `Refused` if it makes no sense here."""
        try:
            return self.code(scope)
        except _NONSENSE as error:
            raise Refused(f"`{self.span.text}` can't be evaluated here: {error}") from None
