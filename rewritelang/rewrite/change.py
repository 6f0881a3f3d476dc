"""An edit, with the rule that asks for it."""

from dataclasses import dataclass, field

from rewritelang.ir import Node
from rewritelang.ir.edit import Edit
from rewritelang.lang.compile.rule import Rule

# The names of the steps that the engine takes by itself.
FOLDING = "constant folding"
MERGING = "common subexpressions"
SHARING = "duplicate weights"
BRANCHING = "constant branches"
RESPELLING = "other spellings for the target"
CHECKS = "checks that the target lacks"
DEAD_CODE = "dead code"


@dataclass(eq=False, slots=True)
class Change(Edit):
    rule: Rule | None = None
    hoisted: dict[Node, int] = field(default_factory=dict)  # nodes that move up, to a position
