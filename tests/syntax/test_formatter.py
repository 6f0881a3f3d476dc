import re

import pytest
from hypothesis import given, settings

from rewritelang.errors import RuleError
from rewritelang.lang.syntax.formatter import format_source
from rewritelang.lang.syntax.text import make_source
from tests.syntax.helpers import EVERYTHING, parsed, rule_files, shape


def formatted(text):
    return format_source(make_source("test.rw", text))


def test_the_canonical_layout_is_left_alone():
    assert formatted(EVERYTHING) == EVERYTHING


def test_spacing_and_blank_lines():
    text = "\n\nrule  r( x ,c:const=0, ) :\n\n\tx*c→x#why  \n\n\n\npattern p(x)=\n  |x\n  |-x"
    expected = "rule r(x, c: const = 0):\n    x * c -> x  #why\n\npattern p(x) = x | -x\n"
    assert formatted(text) == expected
    assert formatted("\n \n") == ""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("((a * b)) + (c)", "a * b + c"),
        ("(a - b) - (c - d)", "a - b - (c - d)"),
        ("--x", "-(-x)"),
        ("-x**2", "-(x ** 2)"),
        ("(-2)**(-x)", "(-2) ** -x"),
        ("-(1) + - 1", "-(1) + -1"),
        ("(a | b) | c", "(a | b) | c"),
        ("f((y:=x),k=y:=x)", "f(y := x, k=(y := x))"),
        ("[1E-5,0x1f,~ -.50,'a']", "[1E-5, 0x1f, ~-.50, 'a']"),
        ("all([a for a in b]) or all(a for a in b)", "all([a for a in b]) or all(a for a in b)"),
    ],
)
def test_expressions(text, expected):
    assert formatted(f"pattern p() = {text}") == f"pattern p() = {expected}\n"


def test_long_lines_break_from_the_outside_in():
    a, b = "a" * 42, "b" * 42
    assert formatted(f"rule a_long_name({a}, {b}):\n f({a}, {b}) -> g({a}, {b}, {a})") == (
        f"rule a_long_name(\n    {a}, {b}\n):\n"
        f"    f({a}, {b})\n"
        f"        -> g(\n            {a},\n            {b},\n            {a},\n        )\n"
    )


def test_lists_of_numbers_fill_their_lines():
    lines = formatted(f"rule r():\n example w = {list(range(100, 160))}").splitlines()
    assert len(lines) == 7
    assert max(map(len, lines)) <= 100


def test_comments_stay_with_what_they_describe():
    text = "rule r():\n  where (\n # why\n a or  # first\n b  # last\n)\n  f(a, b  # b\n) -> x"
    assert formatted(text) == (
        "rule r():\n    # why\n    where a  # first\n        or b  # last\n"
        "    f(\n        a,\n        b,  # b\n    )\n        -> x\n"
    )


def test_syntax_errors_are_raised():
    with pytest.raises(RuleError, match="test.rw:1:7: expected '\\('"):
        formatted("rule r:")


@settings(max_examples=200, derandomize=True, deadline=None)
@given(rule_files)
def test_formatting_keeps_tree_and_comments_and_is_idempotent(text):
    once = formatted(text)
    assert shape(parsed(once)) == shape(parsed(text))
    assert sorted(re.findall(r"# note \d+", once)) == sorted(re.findall(r"# note \d+", text))
    assert not re.search(r" $|\t|\n\n\n", once, re.MULTILINE)
    assert formatted(once) == once
