"""Tests rules on generated models. Hypothesis and the backends are imported when first needed.

`search` finds a left side on which a rule fires, `trial` runs it before and after the rewrite,
`judge` compares the results, and `campaign` does all that many times.
"""

from rewritelang.backends import installed_backends
from rewritelang.check.fuzz.case import Transform
from rewritelang.check.fuzz.examples import check_example
from rewritelang.check.fuzz.interpreter import Operators
from rewritelang.check.fuzz.report import ExampleResult, FuzzReport, RuleResult, Status
from rewritelang.check.fuzz.run import LEAST_EXAMPLES, fuzz_rules

__all__ = [
    "LEAST_EXAMPLES",
    "ExampleResult",
    "FuzzReport",
    "Operators",
    "RuleResult",
    "Status",
    "Transform",
    "check_example",
    "fuzz_rules",
    "installed_backends",
]
