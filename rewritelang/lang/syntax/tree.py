"""The syntax tree of a rule file: what was written, before any name is resolved."""

from __future__ import annotations

from typing import NamedTuple

from rewritelang.errors import Source, Span


class Name(NamedTuple):
    span: Span
    id: str


class Literal(NamedTuple):
    """A number, a string, `True`, `False` or `None`. `~0.5` is approximate."""

    span: Span
    value: int | float | str | bool | None
    approximate: bool = False


class Attribute(NamedTuple):
    span: Span
    value: Expr
    name: str


class Keyword(NamedTuple):
    span: Span
    name: str
    value: Expr


class Call(NamedTuple):
    """`function(*arguments, name=value, **rest)`; an argument may be `Starred`."""

    span: Span
    function: Expr
    arguments: tuple[Expr, ...]
    keywords: tuple[Keyword, ...] = ()
    rest: Name | None = None


class Unary(NamedTuple):
    """`-x` or `not x`."""

    span: Span
    operator: str
    operand: Expr


class Binary(NamedTuple):
    """One of `+ - * / // % ** @ &`, `and` or `or`."""

    span: Span
    operator: str
    left: Expr
    right: Expr


class Compare(NamedTuple):
    """A chain such as `a < b <= c`; the operators include `in`, `not in`, `is`, `is not`."""

    span: Span
    operands: tuple[Expr, ...]
    operators: tuple[str, ...]


class Conditional(NamedTuple):
    span: Span
    then: Expr
    condition: Expr
    otherwise: Expr


class Starred(NamedTuple):
    span: Span
    value: Expr


class ListOf(NamedTuple):
    span: Span
    items: tuple[Expr, ...]


class Comprehension(NamedTuple):
    """`[element for targets in iterable if condition]`, or the same as a call's only argument."""

    span: Span
    element: Expr
    targets: tuple[Name, ...]
    iterable: Expr
    condition: Expr | None


class Slice(NamedTuple):
    span: Span
    start: Expr | None
    stop: Expr | None
    step: Expr | None


class Subscript(NamedTuple):
    span: Span
    value: Expr
    item: Expr


class Named(NamedTuple):
    """`name := value`."""

    span: Span
    name: Name
    value: Expr


class Each(NamedTuple):
    """`each value if condition`, as a root or in a list."""

    span: Span
    value: Expr
    condition: Expr | None = None


class Alternatives(NamedTuple):
    """`a | b | c`."""

    span: Span
    options: tuple[Expr, ...]


class Dots(NamedTuple):
    """`...` in a shape."""

    span: Span


Expr = (
    Name | Literal | Attribute | Call | Unary | Binary | Compare | Conditional | Starred | ListOf
    | Comprehension | Slice | Subscript | Named | Each | Alternatives | Dots
)  # fmt: skip


class Annotation(NamedTuple):
    """`const float[K, N]`. A bare `const` has no name; `float` has no shape, `float[]` rank 0."""

    span: Span
    const: bool
    name: Name | None
    shape: tuple[Expr, ...] | None
    each: bool = False


class ListedTensor(NamedTuple):
    span: Span
    annotation: Annotation
    value: Expr | None = None


class TensorList(NamedTuple):
    """`[f32[2], const f32[1] = 0]`, which an example gives for a list of tensors."""

    span: Span
    items: tuple[ListedTensor, ...]


class Declaration(NamedTuple):
    """`name: annotation = value`, in a header or an example; both parts may be missing."""

    span: Span
    name: Name
    annotation: Annotation | TensorList | None
    value: Expr | None


class Description(NamedTuple):
    span: Span
    text: str


class Let(NamedTuple):
    span: Span
    name: Name
    value: Expr


class Rewrite(NamedTuple):
    span: Span
    patterns: tuple[Expr, ...]
    replacements: tuple[Expr, ...]


class Return(NamedTuple):
    span: Span
    values: tuple[Expr, ...]


class Where(NamedTuple):
    span: Span
    condition: Expr


class Assume(NamedTuple):
    span: Span
    levels: tuple[Name | Call, ...]


class Allow(NamedTuple):
    span: Span
    permissions: tuple[Name, ...]


class Example(NamedTuple):
    """An `example` line, or a `reject` line when `fires` is false."""

    span: Span
    fires: bool
    declarations: tuple[Declaration, ...]


class Phase(NamedTuple):
    span: Span
    name: Name


class Priority(NamedTuple):
    span: Span
    value: int


Clause = Description | Let | Rewrite | Return | Where | Assume | Allow | Example | Phase | Priority


class RuleDefinition(NamedTuple):
    span: Span
    name: Name
    header: tuple[Declaration, ...]
    clauses: tuple[Clause, ...]


class OperatorDefinition(NamedTuple):
    """`operator my.Op(header) = body`, or with clauses that end in a `return`."""

    span: Span
    name: Name
    header: tuple[Declaration, ...]
    body: tuple[Expr, ...]
    clauses: tuple[Clause, ...]


class Setting(NamedTuple):
    """A line of a target. A dotted name is one `Name`."""

    span: Span
    name: Name
    values: tuple[Name | Literal, ...]


class TargetDefinition(NamedTuple):
    span: Span
    name: Name
    clauses: tuple[Description | Setting, ...] = ()


class PatternDefinition(NamedTuple):
    span: Span
    name: Name
    parameters: tuple[Name, ...]
    body: Expr


class Import(NamedTuple):
    """`from "file.rw" import a, b`."""

    span: Span
    path: str
    names: tuple[Name, ...]


Item = RuleDefinition | OperatorDefinition | TargetDefinition | PatternDefinition | Import | Phase


class File(NamedTuple):
    source: Source
    optional: bool
    items: tuple[Item, ...]
