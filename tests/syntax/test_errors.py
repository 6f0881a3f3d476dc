import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rewritelang.lang.syntax import limits
from rewritelang.lang.syntax.formatter import format_source
from tests.syntax.helpers import EVERYTHING, mangle, parse, parsed, randoms, rule_files


def only_error(text):
    (diagnostic,) = parse(text)[1]
    return diagnostic


def test_an_error_shows_file_line_column_and_caret():
    assert str(only_error("rule r(x):\n    x -> x\n    wehre x > 0\n")) == (
        "test.rw:3:5: unknown clause 'wehre'; did you mean 'where'?\n"
        "        wehre x > 0\n"
        "        ^^^^^"
    )


@pytest.mark.parametrize(
    ("clause", "column", "message"),
    [
        ("asume rounding", 1, "did you mean 'assume'?"),
        ("x => x", 3, "did you mean '->'?"),
        ("f(x) = x", 6, "did you mean '->'?"),
        ("s = 1", 3, "did you mean 'let s = ...'?"),
        ("where x = 1", 9, "did you mean '=='?"),
        ("where a adn b", 9, "did you mean 'and'?"),
        ("example a: cnst f32", 17, "did you mean 'const'?"),
        ("where x in (1, 2)", 14, "a list is written in square brackets"),
        ("f(g(x) -> x", 2, "this '(' is never closed"),
        ("f(x] -> x", 2, "this '(' is closed by ']'; expected ')'"),
        ("x) -> x", 2, "this ')' closes nothing"),
        ("x + -> x", 5, "expected an expression, found '->'"),
        ("f(a b) -> x", 5, "expected an operator, ',' or ')', found 'b'"),
        ("x", 2, "expected '->', found the end of the line"),
        ("x -> $", 6, "unexpected character '$'"),
        ("x -> ~x", 6, "'~' goes directly before a number"),
        ("x -> 1x", 6, "'1x' is not a number"),
        ("x -> 1e999", 6, "too large for a float"),
        ("x -> a + not b", 10, "in parentheses"),
        ("x -> f(k=1, x)", 13, "can't follow a named one"),
        ("x -> f(**k, x)", 13, "no argument can follow '**k'"),
        ('"Words.', 1, "not closed"),
        ('"""Words."""', 1, "not three"),
        (r'"a\q"', 3, r"unknown escape '\q'"),
        ("priority 1.5", 10, "whole number"),
        ("rule s(x):", 1, "must start at the left margin"),
    ],
)
def test_bad_clauses(clause, column, message):
    error = only_error(f"rule r(x):\n    {clause}\n")
    assert (error.span.line, error.span.column - 4) == (2, column)
    assert message in error.message


@pytest.mark.parametrize(
    ("text", "place", "message"),
    [
        ("rul r(x):\n    x -> x", "1:1", "did you mean 'rule'?"),
        ("rule r(x)\n    x -> x", "1:10", "expected ':'"),
        ("rule r(x): x -> x", "1:12", "an indented line of its own"),
        ("rule r(x):\nx -> x", "2:1", "must be indented"),
        ("rule r(x):\n    x -> x\n  where a", "3:3", "indented less"),
        ("rule r(x):\n    x -> x\n     where a", "3:6", "continues the one before it"),
        (" rule r(x):\n    x -> x", "1:2", "left margin"),
        ("phase a\noptional", "2:1", "must come first"),
    ],
)
def test_bad_items(text, place, message):
    error = only_error(text)
    assert str(error.span) == f"test.rw:{place}"
    assert message in error.message


def test_all_errors_come_at_once_with_the_items_that_parsed():
    file, diagnostics = parse(
        "rule unclosed(x):\n    f(x -> x\n"
        "rule good(x):\n    x -> x\n"
        "rule two_errors(x):\n    x => x\n    asume rounding\n"
        "pattern fine(x) = x\n"
    )
    assert [diagnostic.span.line for diagnostic in diagnostics] == [2, 6, 7]
    assert [item.name.id for item in file.items] == ["good", "fine"]


NESTINGS = [
    lambda n: "f(" * n + "x" + ")" * n,
    lambda n: "[" * n + "x" + " for x in y]" * n,
    lambda n: "-" * n + "x",
    lambda n: "x + " * n + "x",
    lambda n: "x ** " * n + "x",
    lambda n: "x < (" * n + "x" + ")" * n,
    lambda n: "x if c else " * n + "x",
    lambda n: "x" + ".a" * n,
]


@pytest.mark.parametrize("nested", NESTINGS)
def test_depth_limit(nested):
    deepest = parsed(f"pattern p() = {nested(limits.MAX_DEPTH - 1)}")
    assert parsed(format_source(deepest.source)).items
    for depth in (limits.MAX_DEPTH, 2000):
        assert only_error(f"pattern p() = {nested(depth)}").message == limits.TOO_DEEP


def test_size_limits():
    assert "characters" in only_error("#" * (limits.MAX_CHARACTERS + 1)).message
    assert "digits" in only_error("pattern p() = " + "9" * (limits.MAX_DIGITS + 1)).message
    assert "signs" in only_error("pattern p() = " + "(" * limits.MAX_LINE_TOKENS).message
    diagnostics = parse("?\n" * 2 * limits.MAX_ERRORS)[1]
    assert len(diagnostics) == limits.MAX_ERRORS + 1
    assert "the rest of the file was not read" in diagnostics[-1].message


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.just(EVERYTHING) | rule_files | st.text(), randoms)
def test_mangled_text_gives_only_diagnostics(text, random):
    file, diagnostics = parse(mangle(text, random))
    for diagnostic in diagnostics:
        assert 0 <= diagnostic.span.start <= diagnostic.span.end <= len(file.source.text)
        assert "^" in str(diagnostic)
        assert not re.search(r"\$END|__ANON|[LR](PAR|SQB)|NAME", diagnostic.message)
