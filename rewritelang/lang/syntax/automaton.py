"""Runs the LALR tables that Lark made of `grammar.lark`.

Lark could run them too, but importing it takes longer than parsing a whole library of rules.
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from rewritelang.lang.syntax.builder import TreeBuilder
from rewritelang.lang.syntax.tokens import Token

TABLES = json.loads(Path(__file__).with_name("tables.json").read_text(encoding="utf-8"))
# Lark's name for each keyword and sign of the grammar.
TERMINALS: dict[str, str] = TABLES["terminals"]
END = "$END"

# For each symbol, the state to go to, or else a rule to reduce by: (origin, size, builder).
State = dict[str, Any]


def _linked_states() -> list[State]:
    """The tables give a state as its number, and rule n as `~n`."""
    builder = TreeBuilder()
    rules = [(name, size, how and getattr(builder, how)) for name, size, how in TABLES["rules"]]
    states: list[State] = [{} for _ in TABLES["states"]]
    targets = [*states, *reversed(rules)]
    for state, actions in zip(states, TABLES["states"]):
        state.update(zip(actions, map(targets.__getitem__, actions.values())))
    return states


_STATES = _linked_states()


class Automaton:
    """The parse of one logical line, which the grammar knows as `start`."""

    def __init__(self, start: str) -> None:
        first, final = TABLES["starts"][start]
        self._states, self._final = [_STATES[first]], _STATES[final]
        # An inlined rule stands for several values, so each state notes where its own begin.
        self._offsets = [0]
        self._values: list[Any] = []

    @property
    def result(self) -> Any:
        return self._values[0]

    @property
    def possible(self) -> Container[str]:
        """The types of token that may come next, and some that a reduction would rule out."""
        return self._states[-1]

    def feed(self, tokens: Iterable[Token]) -> Token | None:
        """Takes tokens up to the first that the grammar doesn't allow, and gives that."""
        states, offsets, values = self._states, self._offsets, self._values
        state = states[-1]
        for token in tokens:
            symbol = token.type
            while type(action := state.get(symbol)) is tuple:
                origin, size, build = action
                if size > 1:
                    del states[1 - size :], offsets[1 - size :]
                state = states[-1] = states[-2][origin]
                if build:
                    values[offsets[-1] :] = [build(values[offsets[-1] :])]
            if action is None:
                return None if symbol == END and state is self._final else token
            states.append(state := action)
            offsets.append(len(values))
            values.append(token)
        return None

    def accepted(self) -> set[str]:
        """Exactly the types of token that may come next."""
        return set(filter(self._accepts, self._states[-1]))

    def _accepts(self, symbol: str) -> bool:
        states = self._states.copy()
        while type(action := states[-1].get(symbol)) is tuple:
            origin, size, _ = action
            states[-size:] = [states[-size - 1][origin]]
        return action is not None or (symbol == END and states[-1] is self._final)
