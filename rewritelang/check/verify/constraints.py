"""What a graph demands of its dynamic sizes."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import NamedTuple

from rewritelang.ir import Dim, Node, Shape, Sym, Value, dims
from rewritelang.ir.constant import KEPT_BYTES
from rewritelang.ir.ops import Cost
from rewritelang.ir.ops.indexing import indexed_axis
from rewritelang.ir.traits import Trait

_DEEPEST_INDEX = 10


class Constraint(NamedTuple):
    """`left` is at most `right`, or if `is_equation` just that."""

    left: Dim
    right: Dim
    is_equation: bool = True


def constraints_of(nodes: Iterable[Node]) -> list[Constraint]:
    """Equations first. Sizes that broadcast count as equal, and no result should be empty."""
    found = dict.fromkeys(each for node in nodes for each in _demands(node))
    equations: list[Constraint] = []
    for left, right, _ in (each for each in found if each.is_equation):
        parts = [*_broadcast_parts(left), *_broadcast_parts(right)]
        equations += map(Constraint, parts, parts[1:])
    return [*dict.fromkeys(equations), *(each for each in found if not each.is_equation)]


def _demands(node: Node) -> Iterator[Constraint]:
    op, args = node.op, node.args
    for value in node.outputs:
        for size in value.shape or ():
            if isinstance(size, Sym) and size.low < 1 and not _is_symbol(size):
                yield Constraint(1, size, False)
    if op is None:
        return
    yield from (Constraint(*pair) for pair in op.demands(args))
    for size in indexed_axis(op, args):
        if (highest := _highest(args[1], _DEEPEST_INDEX)) is not None:
            yield Constraint(highest + 1, size, False)


def _broadcast_parts(size: Dim) -> Shape:
    atom = size.atom if isinstance(size, Sym) else None
    return atom.operands if atom and atom.kind == "broadcast" else (size,)


def _is_symbol(size: Sym) -> bool:
    return size.atom is not None and size.atom.kind == "symbol"


def _highest(indices: Value, depth: int) -> Dim | None:
    """The largest element of indices that are computed from sizes, taking none to be negative."""
    if indices.const is not None:
        is_small = 0 < indices.const.nbytes <= KEPT_BYTES
        return int(indices.const.array().max()) if is_small else None
    if indices.contents is not None:
        return reduce(dims.maximum, recorded) if (recorded := list(indices.contents.flat)) else None
    node = indices.producer
    if node is None or (op := node.op) is None or not depth:
        return None
    if op.name == "arange":
        return node.args[1] - 1 if node.args[2] == 1 else None
    if op.name in ("add", "mul"):
        a, b = (_highest(operand, depth - 1) for operand in node.args)
        return None if a is None or b is None else a + b if op.name == "add" else a * b
    keeps_all = op.cost is Cost.VIEW or Trait.CONVERTS in op.traits or op.name == "expand"
    return _highest(node.args[0], depth - 1) if keeps_all else None
