from rewritelang.compile.loader import load_rules
from rewritelang.fuzz import fuzz_rules


def test_no_rule_of_the_library_is_refuted_or_untested():
    rules = load_rules(["std"], everything=True)
    fuzz_rules(rules, ["onnx", "fx"], examples=12, seed=0, remember=False).raise_on_failure()
