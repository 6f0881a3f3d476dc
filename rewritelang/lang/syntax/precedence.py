"""Python's precedence, and the grouping of a flat run of operators and operands by it."""

from __future__ import annotations

from rewritelang.lang.syntax import tree
from rewritelang.lang.syntax.limits import MAX_DEPTH, TOO_DEEP
from rewritelang.lang.syntax.tokens import Token, between, error_at, number_value

(NAMED, CONDITIONAL, OR, AND, NOT, COMPARISON, ALTERNATIVE, BIT_AND, SUM, PRODUCT, NEGATION, POWER,
 ATOM) = range(13)  # fmt: skip

INFIX = {
    "or": OR,
    "and": AND,
    **dict.fromkeys(["==", "!=", "<", "<=", ">", ">=", "in", "not", "is"], COMPARISON),
    "|": ALTERNATIVE,
    "&": BIT_AND,
    **dict.fromkeys(["+", "-"], SUM),
    **dict.fromkeys(["*", "/", "//", "%", "@"], PRODUCT),
    "**": POWER,
}


class Chain:
    """Operators and numbers, still as tokens, mixed with finished operands."""

    def __init__(self, parts: list[Token | tree.Expr]) -> None:
        self._parts = parts
        self._texts = [part.text if type(part) is Token else "" for part in parts] + ["", ""]
        self._next = 0

    def group(self, lowest: int = OR, depth: int = 0) -> tree.Expr:
        """Takes the longest expression whose operators bind at least as tightly as `lowest`."""
        if depth > MAX_DEPTH:
            raise error_at(self._parts[self._next].span, TOO_DEEP)
        left = self._operand(lowest, depth)
        while (level := self._level()) >= lowest:
            if level in (COMPARISON, ALTERNATIVE):
                left = self._run(left, level, depth)
            else:
                operator = self._operator()
                right = self.group(NEGATION if level == POWER else level + 1, depth + 1)
                left = tree.Binary(between(left.span, right.span), operator, left, right)
        return left

    def _run(self, first: tree.Expr, level: int, depth: int) -> tree.Expr:
        operands, operators = [first], []
        while self._level() == level:
            operators.append(self._operator())
            operands.append(self.group(level + 1, depth + 1))
        span = between(first.span, operands[-1].span)
        if level == ALTERNATIVE:
            return tree.Alternatives(span, tuple(operands))
        return tree.Compare(span, tuple(operands), tuple(operators))

    def _operand(self, lowest: int, depth: int) -> tree.Expr:
        if number := self._number():
            return number
        part = self._parts[self._next]
        self._next += 1
        if not isinstance(part, Token):
            return part
        if part.text == "~":
            raise error_at(part.span, "'~' goes directly before a number, as in '~0.7979'")
        if part.text == "not" and lowest > NOT:
            raise error_at(part.span, "put this 'not' and its operand in parentheses")
        operand = self.group(NOT if part.text == "not" else NEGATION, depth + 1)
        return tree.Unary(between(part.span, operand.span), part.text, operand)

    def _number(self) -> tree.Literal | None:
        """Takes a number with its signs. The minus of `-2 ** 2` is not the number's."""
        signs = ""
        while (sign := self._texts[self._next + len(signs)]) in ("-", "~") and sign not in signs:
            signs += sign
        token = self._parts[self._next + len(signs)]
        if not isinstance(token, Token) or token.type != "NUMBER":
            return None
        if signs.startswith("-") and self._texts[self._next + len(signs) + 1] == "**":
            return None
        span = between(self._parts[self._next].span, token.span)
        self._next += len(signs) + 1
        value = number_value(token)
        return tree.Literal(span, -value if "-" in signs else value, "~" in signs)

    def _operator(self) -> str:
        pair = self._texts[self._next : self._next + 2]
        words = pair if pair in (["not", "in"], ["is", "not"]) else pair[:1]
        self._next += len(words)
        return " ".join(words)

    def _level(self) -> int:
        return INFIX.get(self._texts[self._next], -1)
