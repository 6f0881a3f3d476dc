"""Runs the LALR tables that Lark made of `grammar.lark`.

Lark could run them too, but importing it takes longer than parsing a whole library of rules.
"""

from __future__ import annotations

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

from rewritelang.syntax.builder import TreeBuilder
from rewritelang.syntax.tokens import Token

TABLES = json.loads(Path(__file__).with_name("tables.json").read_text(encoding="utf-8"))
# Lark's name for each keyword and sign of the grammar.
TERMINALS: dict[str, str] = TABLES["terminals"]
END = "$END"

# For each state and symbol, the state to go to, or else `~n` to reduce by rule n.
_STATES: list[dict[str, int]] = TABLES["states"]
_RULES = [
    (origin, size, method and getattr(TreeBuilder(), method))
    for origin, size, method in TABLES["rules"]
]


class Automaton:
    """The parse of one logical line, which the grammar knows as `start`."""

    def __init__(self, start: str) -> None:
        first, self._final = TABLES["starts"][start]
        self._states = [first]
        # An inlined rule stands for several values, so each state notes where its own begin.
        self._offsets = [0]
        self._values: list[Any] = []

    @property
    def result(self) -> Any:
        return self._values[0]

    @property
    def possible(self) -> Container[str]:
        """The types of token that may come next, and some that a reduction would rule out."""
        return _STATES[self._states[-1]]

    def feed(self, token: Token) -> bool:
        """Takes the next token, and says whether the grammar allows it."""
        states, offsets, values, symbol = self._states, self._offsets, self._values, token.type
        while (action := _STATES[states[-1]].get(symbol)) is not None:
            if action >= 0:
                states.append(action)
                offsets.append(len(values))
                values.append(token)
                return True
            origin, size, build = _RULES[~action]
            if size > 1:
                del states[1 - size :], offsets[1 - size :]
            states[-1] = _STATES[states[-2]][origin]
            if build:
                values[offsets[-1] :] = [build(values[offsets[-1] :])]
        return symbol == END and states[-1] == self._final

    def accepted(self) -> set[str]:
        """Exactly the types of token that may come next."""
        return set(filter(self._accepts, _STATES[self._states[-1]]))

    def _accepts(self, symbol: str) -> bool:
        states = self._states.copy()
        while (action := _STATES[states[-1]].get(symbol)) is not None and action < 0:
            origin, size, _ = _RULES[~action]
            states[-size:] = [_STATES[states[-size - 1]][origin]]
        return action is not None or (symbol == END and states[-1] == self._final)
