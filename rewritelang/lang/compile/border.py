"""The model's inputs and outputs, as patterns and replacements name them."""

from dataclasses import dataclass

from rewritelang.ir import Value
from rewritelang.ir.op import same_shape
from rewritelang.ir.ops import Cost, Kind, Op, Param
from rewritelang.lang.compile import patterns as p


def _marker(name: str) -> Op:
    """The operator of a node that passes a value on, and gives a pattern something to match."""
    params = Param("x"), Param("name", Kind.STRING)
    return Op(name, "", params, same_shape, lambda x, _: x, cost=Cost.SIZES, rearranges=True)


INPUT, OUTPUT = _marker("input"), _marker("output")
MARKERS = {"input": INPUT, "output": OUTPUT}


@dataclass(frozen=True)
class Output:
    """What `output(name, x)` gives in a replacement."""

    name: str
    value: Value


def is_marker(pattern: p.Pattern) -> bool:
    return isinstance(pattern, p.Call) and pattern.op in (INPUT, OUTPUT)
