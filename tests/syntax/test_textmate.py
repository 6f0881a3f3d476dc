import json
import re
from pathlib import Path

import pytest

from rewritelang.lang.syntax.grammar import TERMINALS

EXTENSION = Path(__file__).parents[2] / "docs" / "editors" / "vscode"


def load(name):
    return json.loads((EXTENSION / name).read_text(encoding="utf-8"))


CONTRIBUTES = load("package.json")["contributes"]
TEXTMATE = load(CONTRIBUTES["grammars"][0]["path"])
LINES = {
    "optional": "optional",
    "rule": "rule r(x):",
    "pattern": "pattern p(x) = x",
    "operator": "operator my.Op(x) = x",
    "target": "target chip:",
    "from": 'from "a.rw" import p',
    "import": 'from "a.rw" import p',
    "const": "rule r(w: const f32):",
}


def scope_of(word, line):
    """As an editor decides it: the leftmost match wins, then the first pattern."""
    target, position = line.index(word), 0
    while True:
        found = [(re.compile(p["match"]).search(line, position), p) for p in TEXTMATE["patterns"]]
        hits = [(match, pattern) for match, pattern in found if match and match.start() <= target]
        if not hits:
            return ""
        match, pattern = min(hits, key=lambda hit: hit[0].start())
        position = match.end()
        if position > target:
            captures = pattern.get("captures", {}).items()
            names = [scope["name"] for group, scope in captures if match[int(group)] == word]
            return names[0] if names else pattern.get("name", "")


@pytest.mark.parametrize("keyword", sorted(filter(str.isalpha, TERMINALS)))
def test_every_keyword_is_highlighted(keyword):
    scope = scope_of(keyword, LINES.get(keyword, f"    {keyword} x"))
    assert scope.startswith(("keyword.", "storage.", "constant.language."))


def test_keywords_used_as_names_are_not():
    assert scope_of("where", "    where(c, a, b) -> a").startswith("entity.name.function")
    assert scope_of("where", "    aten.where.self(c, a, b) -> a") == ""
    assert scope_of("if", "    x -> x  # if it is").startswith("comment.")


def test_the_extension_is_consistent():
    (language,), (grammar,) = CONTRIBUTES["languages"], CONTRIBUTES["grammars"]
    assert (grammar["language"], grammar["scopeName"]) == (language["id"], TEXTMATE["scopeName"])
    assert load(language["configuration"])["comments"]["lineComment"] == "#"
