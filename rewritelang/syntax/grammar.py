"""Lark's parser for `grammar.lark`. Run this module to renew `tables.json`."""

from __future__ import annotations

import json
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import lark
from lark.grammar import Rule
from lark.lexer import TerminalDef

from rewritelang.syntax.builder import TreeBuilder

GRAMMAR = Path(__file__).with_name("grammar.lark")
TABLES = Path(__file__).with_name("tables.json")


@cache
def line_parser() -> lark.Lark:
    """The parser, from the stored tables unless they are another grammar's or another Lark's."""
    tables = json.loads(TABLES.read_text(encoding="utf-8"), object_hook=_with_integer_keys)
    if (tables["grammar"], tables["lark"]) != (grammar_checksum(), lark.__version__):
        return _compile(TreeBuilder())
    tables["data"]["options"]["transformer"] = TreeBuilder()
    return lark.Lark.load(tables)


@cache
def terminals() -> dict[str, str]:
    """Lark's name for each keyword and sign of the grammar."""
    return {terminal.pattern.value: terminal.name for terminal in line_parser().terminals}


def grammar_checksum() -> int:
    return zlib.crc32(GRAMMAR.read_text(encoding="utf-8").encode())


def serialized_tables() -> str:
    data, memo = _compile(None).memo_serialize([TerminalDef, Rule])
    tables = {"grammar": grammar_checksum(), "lark": lark.__version__, "data": data, "memo": memo}
    return json.dumps(tables, separators=(",", ":")) + "\n"


def _compile(builder: TreeBuilder | None) -> lark.Lark:
    return lark.Lark(
        GRAMMAR.read_text(encoding="utf-8"),
        parser="lalr",
        lexer="basic",
        start=["item", "clause", "search"],
        keep_all_tokens=True,
        transformer=builder,
    )


def _with_integer_keys(mapping: dict[str, Any]) -> dict[Any, Any]:
    return {int(key) if key.isdigit() else key: value for key, value in mapping.items()}


if __name__ == "__main__":
    TABLES.write_text(serialized_tables(), encoding="utf-8")
