"""How numbers, tensors and nodes are put into words. A model's own names always stay text."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from rewritelang.errors import printable
from rewritelang.ir import Node, Number, Sym, Value, dtypes
from rewritelang.rewrite.match.literals import matches_element, matches_parameter, precision_of

SHORT_LIST = 8


class Result:
    """A dataclass of plain data."""

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)  # type: ignore[call-overload]


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def table(rows: Sequence[Sequence[object]]) -> str:
    """Columns side by side; those that end in a number are aligned to the right."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    aligns = [str.rjust if isinstance(cell, int) else str.ljust for cell in rows[-1]]
    lines = ("  ".join(f(str(c), w) for f, c, w in zip(aligns, row, widths)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def parameter_literal(number: Number) -> str:
    return _shortest(number, lambda short: matches_parameter(short, 0, number))


def constant_literal(value: Value) -> str | None:
    """A constant of one number, or a short vector of integers, as a pattern would write it."""
    if value.const is None or value.dtype not in dtypes.COMPUTABLE:
        return None
    if value.dtype in dtypes.INTEGERS and value.rank == 1 and value.const.size <= SHORT_LIST:
        return str(value.const.array().tolist())
    return number_literal(value) if value.const.size == 1 else None


def number_literal(value: Value) -> str | None:
    """The number that fills a constant."""
    number = value.const.uniform() if value.const else None
    if number is None:
        return None
    return _shortest(number, lambda short: matches_element(short, 0, number, precision_of(value)))


def _shortest(number: Number, matches: Callable[[float], bool]) -> str:
    """The fewest digits that still match: 1e-05 and not float32's 9.999999747378752e-06."""
    if not isinstance(number, float) or not math.isfinite(number):
        return str(number)
    rounded = (float(f"{number:.{digits}g}") for digits in range(1, 17))
    short = next(filter(matches, rounded), number)
    return repr(short).removesuffix(".0") if short or math.copysign(1, short) > 0 else "-0.0"


def type_text(value: Value) -> str:
    if not value.is_tensor:
        return (
            "no tensor" if value.contents is None else f"the size {described(value.contents[()])}"
        )
    return printable(f"{'const ' if value.const else ''}{value.type}")


def described(found: Any) -> str:
    """Anything that a variable may be bound to."""
    if isinstance(found, Value):
        if literal := constant_literal(found):
            return f"{type_text(found)} = {literal}"
        return f"{type_text(found)} '{printable(found.name)}'" if found.name else type_text(found)
    if isinstance(found, tuple):
        items = [described(item) for item in found[: 2 * SHORT_LIST]]
        return f"[{', '.join(items + ['...'] * (len(found) > len(items)))}]"
    if isinstance(found, dict):
        return ", ".join(f"{printable(name)}={described(item)}" for name, item in found.items())
    if isinstance(found, Number):
        return parameter_literal(found)
    if isinstance(found, str) and found not in dtypes.NAMED:
        return f'"{printable(found)}"'
    return printable(str(found) if isinstance(found, str | Sym) else repr(found))


def operator_name(node: Node) -> str:
    """The neutral name if there is one, else the native one."""
    return node.op.name if node.op else printable(node.kind)


def node_name(node: Node) -> str:
    """A new node goes by the loaded one that it descends from, and a nameless one by its result."""
    origin = node.origin
    return origin.name or next((value.name for value in origin.outputs if value.name), "")
