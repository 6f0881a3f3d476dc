"""The layout of each kind of node.

A comment goes to the first break after it, so breaks have to be made in the order of the source.
"""

from __future__ import annotations

from collections.abc import Sequence

from rewritelang.lang.syntax import tree
from rewritelang.lang.syntax.layout import Break, Group, IfBroken, Indented, Layout
from rewritelang.lang.syntax.written import Written

# The grammar's levels of precedence, which say where parentheses are needed.
(NAMED, CONDITIONAL, OR, AND, NOT, COMPARISON, ALTERNATIVE, BIT_AND, SUM, PRODUCT, NEGATION, POWER,
 ATOM) = range(13)  # fmt: skip
INFIX = {"or": OR, "and": AND, "&": BIT_AND, "+": SUM, "-": SUM, "**": POWER}
INFIX |= dict.fromkeys(["*", "/", "//", "%", "@"], PRODUCT)

Entry = tree.Expr | tree.Keyword | tree.Declaration | tree.ListedTensor


class Printer:
    def __init__(self, written: Written) -> None:
        self._written = written

    def header(
        self, item: tree.RuleDefinition | tree.OperatorDefinition | tree.TargetDefinition, end: int
    ) -> Layout:
        """Up to the closing bracket, which ends at `end`."""
        if isinstance(item, tree.TargetDefinition):
            return f"target {item.name.id}"
        keyword = "rule" if isinstance(item, tree.RuleDefinition) else "operator"
        return [f"{keyword} {item.name.id}", self._bracketed("()", item.header, end)]

    def line(
        self,
        node: tree.OperatorDefinition
        | tree.PatternDefinition
        | tree.Import
        | tree.Clause
        | tree.Setting,
    ) -> Layout:
        match node:
            case tree.OperatorDefinition():
                sign = self._written.within(node.span.start, node.body[0].span.start)[-1]
                header = self.header(node, sign.span.start)
                results = Indented([self._break(" ", node.body[0]), self._filled(node.body)])
                return [header, " =", Group(results)]
            case tree.Return():
                return ["return ", self._filled(node.values)]
            case tree.PatternDefinition():
                tokens = self._written.within(node.span.start, node.body.span.start)
                end = next(token.span.end for token in tokens if token.text == ")")
                parameters = self._bracketed("()", node.parameters, end)
                body = Indented([self._break(" ", node.body), self._alone(node.body)])
                return [f"pattern {node.name.id}", parameters, " =", Group(body)]
            case tree.Import():
                path = self._written.within(node.span.start, node.span.end)[1]
                return [f"from {path.text} import ", self._filled(node.names)]
            case tree.Description():
                return node.span.text
            case tree.Setting():
                return [node.name.id, [" ", self._filled(node.values)] if node.values else ""]
            case tree.Phase():
                return f"phase {node.name.id}"
            case tree.Priority():
                tokens = self._written.within(node.span.start, node.span.end)
                return "priority " + "".join(token.text for token in tokens[1:])
            case tree.Let():
                return [f"let {node.name.id} = ", self._operand(node.value, CONDITIONAL)]
            case tree.Rewrite():
                patterns = self._filled(node.patterns)
                arrow: Layout = [self._break(" ", node.replacements[0]), "-> "]
                return Group(patterns, Indented([arrow, self._filled(node.replacements)]))
            case tree.Where():
                return ["where ", self._operand(node.condition, CONDITIONAL)]
            case tree.Assume():
                return ["assume ", self._filled(node.levels)]
            case tree.Allow():
                return ["allow ", self._filled(node.permissions)]
            case tree.Example():
                keyword = "example" if node.fires else "reject"
                if not node.declarations:
                    return keyword
                return [f"{keyword} ", self._filled(node.declarations)]

    def _entry(self, node: Entry) -> Layout:
        match node:
            case tree.Keyword():
                return [f"{node.name}=", self._operand(node.value, CONDITIONAL)]
            case tree.Declaration():
                annotation = [": ", self._annotation(node.annotation)] if node.annotation else ""
                return [node.name.id, annotation, self._given(node.value)]
            case tree.ListedTensor():
                return [self._annotation(node.annotation), self._given(node.value)]
            case tree.Name():
                return node.id
            case tree.Literal():
                return self._written.spelling(node.span)
            case tree.Dots():
                return "..."
            case tree.Attribute():
                return [self._primary(node.value), f".{node.name}"]
            case tree.Subscript():
                return [self._primary(node.value), "[", self._operand(node.item, CONDITIONAL), "]"]
            case tree.Slice():
                bounds = [node.start, node.stop, *([node.step] if node.step else [])]
                parts = [self._operand(bound, CONDITIONAL) if bound else "" for bound in bounds]
                return [parts[0], *([":", part] for part in parts[1:])]
            case tree.Call():
                return [self._primary(node.function), self._arguments(node)]
            case tree.ListOf():
                return self._bracketed("[]", node.items, node.span.end)
            case tree.Comprehension():
                return self._comprehension("[]", node, node.span.end)
            case tree.Starred():
                return ["*", self._operand(node.value, ATOM)]
            case tree.Named():
                return [f"{node.name.id} := ", self._operand(node.value, CONDITIONAL)]
            case tree.Each():
                return self._each(node)
            case tree.Unary(operator="not"):
                return ["not ", self._operand(node.operand, NOT)]
            case tree.Unary():
                return ["-", self._primary(node.operand)]
            case tree.Binary(operator="**"):
                return [self._operand(node.left, ATOM), " ** ", self._operand(node.right, NEGATION)]
            case _:
                first, *others = self._chain(node)
                return Group(first, Indented(others))

    def _each(self, node: tree.Each) -> Layout:
        parts: list[Layout] = ["each "]
        if isinstance(value := node.value, tree.Named):
            parts.append(f"{value.name.id} := ")
            value = value.value
        parts.append(self._operand(value, OR))
        if node.condition:
            condition = [self._break(" ", node.condition), "if ", self._operand(node.condition, OR)]
            parts.append(Indented(condition))
        return Group(*parts)

    def _chain(self, node: tree.Expr) -> list[Layout]:
        """Operands of one precedence, with a break before each operator."""
        (_, first, lowest), *others = _links(node)
        parts = [self._operand(first, lowest)]
        for operator, operand, lowest in others:
            parts += [self._break(" ", operand), f"{operator} ", self._operand(operand, lowest)]
        return parts

    def _alone(self, node: tree.Expr) -> Layout:
        """An expression that has its lines to itself, so that its operators need no indentation."""
        return Group(self._chain(node)) if _links(node) else self._entry(node)

    def _operand(self, node: tree.Expr, lowest: int) -> Layout:
        return self._entry(node) if self._level(node) >= lowest else self._parenthesized(node)

    def _primary(self, node: tree.Expr) -> Layout:
        """A number needs parentheses here: `-(1)` is not the literal `-1`, nor `(1).x` a number."""
        is_number = isinstance(node, tree.Literal) and type(node.value) in (int, float)
        if is_number or self._level(node) < ATOM:
            return self._parenthesized(node)
        return self._entry(node)

    def _parenthesized(self, node: tree.Expr) -> Layout:
        content = [self._break("", node), self._alone(node)]
        return Group("(", Indented(content), self._closing(node.span.end), ")")

    def _arguments(self, call: tree.Call) -> Layout:
        entries: list[Entry] = [*call.arguments, *call.keywords]
        match call.arguments:
            case [tree.Comprehension() as only] if only.span.start == only.element.span.start:
                return self._comprehension("()", only, call.span.end, call.keywords)
        if call.rest:
            entries.append(call.rest._replace(id=f"**{call.rest.id}"))
        return self._bracketed("()", entries, call.span.end)

    def _given(self, value: tree.Expr | None) -> Layout:
        return [" = ", self._operand(value, CONDITIONAL)] if value else ""

    def _annotation(self, node: tree.Annotation | tree.TensorList) -> Layout:
        if isinstance(node, tree.TensorList):
            return self._bracketed("[]", node.items, node.span.end)
        words = (
            ["each"] * node.each + ["const"] * node.const + ([node.name.id] if node.name else [])
        )
        shape = "" if node.shape is None else self._bracketed("[]", node.shape, node.span.end)
        return [" ".join(words), shape]

    def _comprehension(
        self, brackets: str, node: tree.Comprehension, end: int, keywords: Sequence[Entry] = ()
    ) -> Layout:
        opening = self._break("", node.element)
        targets = ", ".join(target.id for target in node.targets)
        parts = [self._entry(node.element), self._break(" ", node.targets[0])]
        parts += [f"for {targets} in ", self._operand(node.iterable, OR)]
        if node.condition:
            parts += [self._break(" ", node.condition), "if ", self._operand(node.condition, OR)]
        given = [[",", self._break(" ", each), self._entry(each)] for each in keywords]
        content = Indented([opening, Group(Group(parts), *given)])
        return Group(brackets[0], content, self._closing(end), brackets[1])

    def _bracketed(self, brackets: str, entries: Sequence[Entry], end: int) -> Layout:
        """On the same line, or else on one line of their own, or else on a line each."""
        if not entries:
            return brackets
        opening = self._break("", entries[0])
        # A line for each number would make a table of data very long.
        is_data = brackets == "[]" and all(isinstance(entry, tree.Literal) for entry in entries)
        parts = [self._entry(entries[0])]
        for entry in entries[1:]:
            part = [self._break(" ", entry), self._entry(entry)]
            parts += [",", Group(part) if is_data else part]
        if len(entries) > 1:
            parts.append(IfBroken(","))
        closing = self._closing(end)
        # A comment on the first or last entry must not end up beside all of them.
        content = parts if opening.comments or closing.comments else Group(parts)
        return Group(brackets[0], Indented([opening, content]), closing, brackets[1])

    def _filled(self, entries: Sequence[Entry]) -> Layout:
        """As many entries on each line as fit."""
        parts = [self._entry(entries[0])]
        for entry in entries[1:]:
            parts += [",", Group(Indented([self._break(" ", entry), self._entry(entry)]))]
        return parts

    def _break(self, flat: str, before: Entry) -> Break:
        return Break(flat, self._written.take_comments(self._written.start(before.span)))

    def _closing(self, end: int) -> Break:
        return Break("", self._written.take_comments(end), before_closer=True)

    def _level(self, node: tree.Expr) -> int:
        match node:
            case tree.Named():
                return NAMED
            case tree.Conditional():
                return CONDITIONAL
            case tree.Compare():
                return COMPARISON
            case tree.Alternatives():
                return ALTERNATIVE
            case tree.Binary():
                return INFIX[node.operator]
            case tree.Unary():
                return NOT if node.operator == "not" else NEGATION
            case tree.Literal() if self._written.spelling(node.span).startswith(("-", "~-")):
                return NEGATION
        return ATOM


def _links(node: tree.Expr) -> list[tuple[str, tree.Expr, int]]:
    """Each operand of a chain, with the operator before it and the lowest level it may have."""
    match node:
        case tree.Conditional():
            then, condition = ("", node.then, OR), ("if", node.condition, OR)
            return [then, condition, ("else", node.otherwise, CONDITIONAL)]
        case tree.Compare():
            pairs = zip(("", *node.operators), node.operands)
            return [(operator, operand, COMPARISON + 1) for operator, operand in pairs]
        case tree.Alternatives():
            return [("|", option, ALTERNATIVE + 1) for option in node.options]
        case tree.Binary() if (level := INFIX[node.operator]) != POWER:
            left = node.left
            continues = isinstance(left, tree.Binary) and INFIX[left.operator] == level
            start = _links(left) if continues else [("", left, level)]
            return [*start, (node.operator, node.right, level + 1)]
    return []
