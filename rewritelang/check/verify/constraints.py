"""What a graph demands of its dynamic sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import NamedTuple

from rewritelang.ir import Dim, Node, Shape, Sym, Value, dims, tensors_in
from rewritelang.ir.constant import KEPT_BYTES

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
    if op is None or not (shapes := [value.shape or () for value in tensors_in(args)]):
        return
    name, (first, *others) = op.name, shapes
    if op.elementwise or name == "expand":
        for shape in (first, *others):
            yield from _broadcasting(shape, node.outputs[0].shape or ())
    elif not first:
        return
    elif name == "reshape" and -1 not in args[1]:
        yield Constraint(dims.product(first), dims.product(args[1]))
    elif name == "split":
        yield Constraint(first[args[2]], sum(args[1]))
    elif name == "squeeze":
        yield from (Constraint(first[axis], 1) for axis in args[1])
    elif name == "concat":
        for other in others:
            pairs = enumerate(zip(first, other))
            yield from (Constraint(*pair) for axis, pair in pairs if axis != args[1])
    elif name in ("take", "take_along_axis"):
        if (highest := _highest(args[1], _DEEPEST_INDEX)) is not None:
            yield Constraint(highest + 1, first[args[2]], False)
    elif others and others[0]:
        yield from _of_weights(name, first, others, args[-1])


def _of_weights(name: str, x: Shape, others: list[Shape], groups: int) -> Iterator[Constraint]:
    weight = others[0]
    if name == "matmul":
        yield Constraint(x[-1], weight[-2:][0])
        yield from _broadcasting(x[:-2], weight[:-2])
    elif name == "addmm" and others[1]:
        yield Constraint(weight[-1], others[1][0])
    elif name in ("linear", "layer_norm", "rms_norm"):
        yield Constraint(x[-1], weight[-1])
    elif name == "conv" and x[1:] and weight[1:]:
        yield Constraint(x[1], weight[1] * groups)
    elif name in ("conv_transpose", "batch_norm", "group_norm") and x[1:]:
        yield Constraint(x[1], weight[0])
    elif name == "attention" and len(x) == len(weight) == len(others[1]) == 4:
        yield from _broadcasting((x[0], 1, weight[2], 1), others[1])
        yield from _broadcasting((x[0], 1, 1, x[3]), weight)
        for mask in others[2:]:
            yield from _broadcasting((*x[:3], weight[2]), mask)


def _broadcasting(a: Shape, b: Shape) -> Iterator[Constraint]:
    return (Constraint(*pair) for pair in zip(a[::-1], b[::-1]) if 1 not in pair)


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
    keeps_all = op.name in ("cast", "identity", "reshape", "unsqueeze", "squeeze", "expand")
    return _highest(node.args[0], depth - 1) if keeps_all else None
