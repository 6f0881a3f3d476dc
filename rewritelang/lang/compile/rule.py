"""A checked rule, as the matcher, the engine and the fuzzer use it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from rewritelang.errors import Source, Span
from rewritelang.ir.ops import Kind, Op
from rewritelang.lang.compile.declarations import Declared
from rewritelang.lang.compile.patterns import Each, Listing, Pattern
from rewritelang.lang.compile.scope import Expression
from rewritelang.lang.compile.target import Target
from rewritelang.lang.sources import is_in_library
from rewritelang.lang.syntax import tree

# Each runs until none of its rules applies. Rules of the default phase stay on in all later ones.
PHASES = (
    "first",
    "simplify",
    "fuse",
    "tune",
    "target",
    "approximate",
    "settle",
    "lower",
    "legalize",
)
# Under a target, these fire only where it lacks something. The last doesn't run without one.
LOWERING_PHASES = PHASES[-2:]
DEFAULT_PHASE = "simplify"
# The first only offers forms for an error budget to choose from. The second runs if it took any.
OFFERING_PHASE, SETTLING_PHASE = BUDGET_PHASES = "approximate", "settle"
ASSUMPTIONS = ("rounding", "finite", "close", "trusted")
PERMISSIONS = ("growth",)


@dataclass(eq=False)
class Variable:
    """A header entry. `kind` is None where the header leaves it to the variable's place.

    `shape` is a pattern over the tensor's sizes. `default` is used when the operand is absent or
    the alternative that matched doesn't bind the variable.
    """

    span: Span
    name: str
    kind: Kind | None = None
    const: bool = False
    each: bool = False  # stands for one item inside an `each` pattern, and for their list outside
    dtypes: tuple[str, ...] | None = None
    shape: Listing | None = None
    default: Expression | None = None
    operators: tuple[Op, ...] = ()  # what an operator variable may stand for


class ExampleTensor(NamedTuple):
    """A size given as a name is dynamic. `data` is a number, nested tuples, or None for any."""

    const: bool
    dtype: str
    shape: tuple[int | str, ...]
    data: Any


class Example(NamedTuple):
    """An `example` line, or a `reject` line. `values` has parameters and `ExampleTensor`s."""

    span: Span
    fires: bool
    values: dict[str, Any]
    opset: int | None


@dataclass(eq=False)
class Rule:
    syntax: tree.RuleDefinition
    name: str
    variables: dict[str, Variable]
    roots: tuple[Pattern, ...]
    written_roots: tuple[Pattern, ...]  # before chains were regrouped
    replacements: tuple[Expression, ...] = ()
    guards: tuple[Expression, ...] = ()
    lazy: dict[str, Expression] = field(default_factory=dict)  # lets and defaults
    assumptions: frozenset[str] = frozenset()
    close: float | None = None  # the error that `assume close` allows
    grows: bool = False  # its new constants may outweigh the old
    examples: tuple[Example, ...] = ()
    description: str = ""
    phase: str = DEFAULT_PHASE
    priority: int = 0
    size: int = 0
    depth: int = 1
    emits: dict[str, Span] = field(default_factory=dict)  # operators outside the pattern
    functions: dict[str, Span] = field(default_factory=dict)  # built-in ones, except on a dtype
    literals: tuple[Any, ...] = ()  # the numbers, strings and dtypes that it names
    native_calls: dict[tree.Call, str] = field(default_factory=dict)  # each with its name
    on_constants: bool = False  # its root is a constant
    edits_border: bool = False  # it changes the model's inputs or outputs
    operators: Operators = field(default_factory=dict)  # those that its rule set declares
    declared: Declared | None = None  # the declaration that this rule is the lowering of
    sources: tuple[Source, ...] = ()  # every file that was loaded with it, imports too

    @property
    def span(self) -> Span:
        return self.syntax.name.span

    @property
    def definition(self) -> Span:
        return self.syntax.span

    @property
    def rewrite(self) -> tree.Rewrite:
        return next(each for each in self.syntax.clauses if isinstance(each, tree.Rewrite))

    @property
    def rank(self) -> tuple[int, int, int]:
        """Of two rules that match at a node, the lower rank wins, and else the earlier name."""
        return PHASES.index(self.phase), -self.priority, -self.size

    @property
    def precedence(self) -> tuple[int, int, int, str]:
        return *self.rank, self.name

    @cached_property
    def is_standard(self) -> bool:
        """Whether it is one of the library's."""
        return is_in_library(self.span.source.name)

    @property
    def has_several_roots(self) -> bool:
        return len(self.roots) > 1 or isinstance(self.roots[0], Each)

    @property
    def regroups(self) -> bool:
        """Whether its chains match in any grouping, which changes how they round."""
        return self.is_inexact or "trusted" in self.assumptions

    @property
    def is_inexact(self) -> bool:
        """Whether it says that its results may be a little off."""
        return "rounding" in self.assumptions or self.close is not None

    @property
    def levels(self) -> list[str]:
        """Its assumptions as they are written."""
        names = (level for level in ASSUMPTIONS if level in self.assumptions)
        return [f"close({self.close:g})" if name == "close" else name for name in names]

    @property
    def approximates(self) -> bool:
        """Whether it may move the outputs, and so counts against an error budget."""
        return bool(self.assumptions & {"close", "trusted"}) or self.phase == OFFERING_PHASE

    def __repr__(self) -> str:
        return f"<rule {self.name}>"


Operators = Mapping[str, Sequence[Rule]]  # by native name, the lowerings in the order declared


class RuleSet(list[Rule]):
    """Rules by precedence, with the operators and the targets that their files declare."""

    def __init__(
        self,
        rules: Iterable[Rule],
        operators: Operators,
        targets: Mapping[str, Target] | None = None,
    ) -> None:
        told = (r if r.operators == operators else replace(r, operators=operators) for r in rules)
        super().__init__(sorted(told, key=lambda rule: rule.precedence))
        self.operators = operators
        self.targets = dict(targets or {})

    @property
    def declarations(self) -> RuleSet:
        lowerings = (rule for declared in self.operators.values() for rule in declared)
        return RuleSet(lowerings, self.operators)
