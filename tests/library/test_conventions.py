"""What every rule of the library has. `rewritelang check` runs the examples themselves."""

import rewritelang
from tests.models import model

LIBRARY = list(rewritelang.load("std", optional=True))


def test_every_rule_is_described():
    assert [rule.name for rule in LIBRARY if not rule.description] == []


def test_every_guarded_rule_has_a_reject():
    guarded = [rule for rule in LIBRARY if rule.guards]
    without = [rule.name for rule in guarded if all(each.fires for each in rule.examples)]
    # No example can give a second user, or control the spelling of a shape; see test_sizes.py.
    # Nor the range of a wildcard's values, which the narrowing rules ask; see test_lowering.py.
    by_range = [rule.name for rule in guarded if "any_tensor()" in rule.definition.text]
    assert sorted(without) == sorted(["merge_concats", "merge_reshapes", *by_range])


def test_a_concatenation_that_others_read_is_not_merged():
    body = "z = Concat<axis=0>(x, x) y = Concat<axis=0>(z, x)"
    merge = rewritelang.load("std").select("merge_concats")
    assert merge.apply(model("(float[2] x) => (float[6] y)", body)).counts == {"merge_concats": 1}
    assert merge.apply(model("(float[2] x) => (float[6] y, float[4] z)", body)).counts == {}


def test_default_rules_assume_at_most_rounding():
    assert {level for rule in rewritelang.load("std") for level in rule.assumptions} == {"rounding"}
