"""A named pattern's argument is compiled once, but the limits count every use."""

import pytest

import rewritelang
from rewritelang.errors import RuleError

DEEP = "relu(" * 50 + "x" + ")" * 50


@pytest.mark.parametrize(
    ("body", "times"), [(f"x if x.rank else {DEEP}", 3), ("x + x + x + x", 9)], ids=["deep", "wide"]
)
@pytest.mark.parametrize("side", ["pattern", "replacement"])
def test_later_uses_count_too(body, times, side):
    def rule(count):
        nested = "p(" * count + "y" + ")" * count
        if side == "replacement":
            return f"pattern p(x) = {body}\nrule r(y):\n  -y -> {nested}"
        return f"pattern p(x) = {body.replace('if x.rank else', '|')}\nrule r(y):\n  -{nested} -> y"

    assert rewritelang.parse(rule(2)).names == ["r"]
    with pytest.raises(RuleError, match="parts or 120 levels"):
        rewritelang.parse(rule(times))
