"""Has Lark compile `grammar.lark`. Run this module to renew `tables.json`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from lark import Lark
from lark.grammar import Rule
from lark.parsers.lalr_analysis import Shift

GRAMMAR = Path(__file__).with_name("grammar.lark")
STARTS = ["item", "clause", "search"]


def tables() -> dict[str, Any]:
    """Lark's LALR tables in the form that `automaton.py` runs."""
    lark = Lark(GRAMMAR.read_text(encoding="utf-8"), parser="lalr", lexer="basic", start=STARTS)
    table = lark.parse_interactive(start=STARTS[0]).parser_state.parse_conf.parse_table
    # Lark numbers states differently in each run; in order of discovery they are reproducible.
    order = [table.start_states[start] for start in STARTS]
    states = []
    for state in order:
        actions = {}
        for symbol, (action, target) in sorted(table.states[state].items()):
            if action is Shift and target not in order:
                order.append(target)
            actions[symbol] = order.index(target) if action is Shift else ~lark.rules.index(target)
        states.append(actions)
    return {
        "terminals": dict(sorted((each.pattern.value, each.name) for each in lark.terminals)),
        "starts": {
            start: [order.index(table.start_states[start]), order.index(table.end_states[start])]
            for start in STARTS
        },
        "rules": [[rule.origin.name, len(rule.expansion), _method(rule)] for rule in lark.rules],
        "states": states,
    }


def _method(rule: Rule) -> str | None:
    """The builder's method for a rule. A `_rule` or `?rule` leaves its parts to its parent."""
    is_inlined = rule.options.expand1 or rule.origin.name.startswith("_")
    return rule.alias or (None if is_inlined else rule.origin.name)


if __name__ == "__main__":
    text = json.dumps(tables(), separators=(",", ":"))
    GRAMMAR.with_name("tables.json").write_text(text + "\n", encoding="utf-8")
