"""Lark's LALR parser for `grammar.lark`."""

from contextlib import suppress
from pathlib import Path

from lark import Lark

from rewritelang.lang.syntax.builder import TreeBuilder

_GRAMMAR = Path(__file__).with_name("grammar.lark")
# Lark's cache is a pickle, so it lies beside the bytecode: who can write there can run code anyway.
# Lark renews it when the grammar changes, and does without it if the folder is read-only.
_CACHE = _GRAMMAR.with_name("__pycache__") / "grammar.cache"
with suppress(OSError):
    _CACHE.parent.mkdir(exist_ok=True)

PARSER = Lark(
    _GRAMMAR.read_text(encoding="utf-8"),
    parser="lalr",
    lexer="basic",
    start=["item", "clause", "setting", "search"],
    keep_all_tokens=True,
    transformer=TreeBuilder(),
    cache=str(_CACHE),
)
# Lark's name for each keyword and sign of the grammar.
TERMINALS = {terminal.pattern.value: terminal.name for terminal in PARSER.terminals}
END = "$END"
