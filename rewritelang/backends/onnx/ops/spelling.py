"""The cheapest safe way to hand symbolic sizes to ONNX operators.

Every choice depends only on the sizes and on which tensors hold them, never on how they happened
to be spelt before, so that spelling a result again changes nothing.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import chain, repeat
from typing import Any

import numpy as np

from rewritelang.backends.forms import OPEN_END
from rewritelang.backends.onnx.ops.emission import Emission
from rewritelang.backends.onnx.types.emptiness import least_in, may_be_zero
from rewritelang.ir import Dim, Node, Refused, Shape, Sym, Value, dims
from rewritelang.ir.ops.analysis import sizes_in
from rewritelang.ir.ops.layout import with_size


def scalar(b: Emission, size: Dim) -> Value:
    if not isinstance(size, Sym):
        return b.ints(size)
    if found := b.builder.with_contents(size):
        return found
    if b.opset < 15 and (holder := _holder(b, size)) and holder[0].rank > 1:
        return b.node("Gather", b.node("Shape", holder[0]), b.ints(holder[1]))
    return b.with_list("Squeeze", vector(b, [size]), "axes", (0,))


def vector(b: Emission, sizes: Sequence[Dim]) -> Value:
    if dims.is_static(sizes):
        return b.ints(sizes)
    if found := _at_hand(b, sizes) or _axes_of_one_tensor(b, sizes):
        return found
    if len(sizes) == 1:
        return _holding(b, _computed(b, sizes[0]), sizes)
    pieces, start = [], 0
    while start < len(sizes):
        stop = start + 1
        while stop < len(sizes) and _is_one_piece(b, sizes[start : stop + 1]):
            stop += 1
        pieces.append(vector(b, sizes[start:stop]))
        start = stop
    return _holding(b, b.node("Concat", *pieces, axis=0), sizes)


def reshape(b: Emission, x: Value, shape: Shape) -> Value:
    """In a constant shape 0 copies a size and -1 takes the rest."""
    have, root = x.shape or (), _replaced_reshape(b, x, shape)
    shape = _with_quotient_inferred(have, shape)
    copied = [axis < len(have) and have[axis] == size for axis, size in enumerate(shape)]
    spelt = [0 if copy and isinstance(size, Sym) else size for copy, size in zip(copied, shape)]
    free = [axis for axis, size in enumerate(spelt) if isinstance(size, Sym) or size == -1]
    least = least_in(b.builder.graph)
    misread = any(may_be_zero(least, *pair) for pair in zip(shape, chain(have, repeat(1))))
    if not free and not misread:
        return b.node("Reshape", x, b.ints(spelt))
    others = [size for axis, size in enumerate(shape) if axis not in free]
    can_infer = len(free) == 1 and not any(may_be_zero(least, size) for size in others)
    inferred = [-1 if axis in free else size for axis, size in enumerate(spelt)]
    if -1 in shape:
        if dims.is_static(spelt) and 0 not in shape:
            return b.node("Reshape", x, b.ints(spelt))
    elif can_infer and x.shape and dims.product(have) // dims.product(others) == shape[free[0]]:
        return b.node("Reshape", x, b.ints(inferred))
    if root:  # it may be right only since it fails elsewhere, or give a size that it doesn't name
        named = zip(sizes_in(root.operands()[1]), root.outputs[0].dims)
        if (misread and not root.attrs) or any(isinstance(a, Sym) and a != c for a, c in named):
            return root.outputs[0]
    if not misread:
        return b.node("Reshape", x, vector(b, shape))
    if b.opset < 14 and can_infer:
        return b.node("Reshape", x, b.ints(inferred))
    b.needs(14, "a Reshape to a size that may be 0")
    return b.node("Reshape", x, vector(b, shape), allowzero=1)


def expansion(b: Emission, x: Value, shape: Shape) -> Value:
    """The shape operand of an Expand, where 1 stands for a size that `x` has."""
    added = len(shape) - x.rank
    least = [*shape[:added], *map(_beyond, x.dims, shape[added:])]
    if dims.is_static(least):
        return b.ints(least)
    while not added and least[0] == 1:
        del least[0]
    return _at_hand(b, shape) or vector(b, least)


def slice_bound(bound: Dim, size: Dim | None) -> Dim:
    """A bound at or near the end of a dynamic axis is counted from there."""
    if not isinstance(bound, Sym) or size is None:
        return bound
    offset = bound - size
    if isinstance(offset, Sym):
        return bound
    if offset >= 0:
        return OPEN_END
    return offset if offset == -1 or dims.at_most(0, bound) else bound


def _at_hand(b: Emission, sizes: Sequence[Dim]) -> Value | None:
    """A vector of these sizes. One that a root reads serves even if the pattern matched it."""
    inputs = [v for node in b.builder.matched for v in node.operands() if v.producer is None]
    for value in (*(v for root in b.builder.roots[:1] for v in root.operands()), *inputs):
        held = value.contents
        if held is not None and value.type == ("i64", (len(sizes),)) and [*held] == [*sizes]:
            return value
    return b.builder.with_contents(sizes)


def _with_quotient_inferred(have: Shape, shape: Shape) -> Shape:
    """A size that only a division by the other sizes gives is -1, so nothing divides by 0."""
    for axis, size in enumerate(shape):
        if isinstance(size, Sym) and size.atom and size.atom.kind == "floordiv":
            others = dims.product((*shape[:axis], *shape[axis + 1 :]))
            if isinstance(others, Sym) and size.atom.operands == (dims.product(have), others):
                return with_size(shape, axis, -1)
    return shape


def _beyond(have: Dim, wanted: Dim) -> Dim:
    """What `have` must be broadcast with to give `wanted`."""
    if have == wanted:
        return 1
    atom = wanted.atom if isinstance(wanted, Sym) else None
    parts = atom.operands if atom and atom.kind == "broadcast" else ()
    return next((part for part in parts if dims.broadcast(have, part) == wanted), wanted)


def _replaced_reshape(b: Emission, x: Value, shape: Shape) -> Node | None:
    """The root, if it is this Reshape."""
    calls = (root for root in b.builder.roots if root.kind == "onnx.Reshape" and root.op)
    return next((n for n in calls if n.args[0] is x and n.outputs[0].shape == shape), None)


def _holder(b: Emission, size: Sym) -> tuple[Value, int] | None:
    """One operation on the inputs' sizes is preferred to reading an inner tensor's shape, which
    would keep that tensor from being fused away."""
    holder = b.builder.holder_of(size)
    if holder is None or holder[0].producer is None or size.atom:
        return holder
    atoms = [atom for monomial, _ in size.terms for atom in monomial]
    operands = len(atoms) + sum(k != 1 or not monomial for monomial, k in size.terms)
    sources = [b.builder.holder_of(dims.from_atom(atom)) for atom in atoms]
    from_inputs = all(source and source[0].producer is None for source in sources)
    return None if operands <= 2 and from_inputs else holder


def _run(b: Emission, sizes: Sequence[Dim]) -> tuple[Value, int] | None:
    """A tensor that has these sizes on neighbouring axes, and the first of those."""
    for size in sizes:
        if isinstance(size, Sym) and (holder := _holder(b, size)):
            have = holder[0].dims
            for start in range(len(have) - len(sizes) + 1):
                if have[start : start + len(sizes)] == tuple(sizes):
                    return holder[0], start
    return None


def _is_one_piece(b: Emission, sizes: Sequence[Dim]) -> bool:
    symbolic = [isinstance(size, Sym) for size in sizes]
    return not any(symbolic) or (all(symbolic) and _run(b, sizes) is not None)


def _axes_of_one_tensor(b: Emission, sizes: Sequence[Dim]) -> Value | None:
    if (found := _run(b, sizes)) is None:
        return None
    x, start = found
    stop = start + len(sizes)
    if b.opset >= 15 or len(sizes) == x.rank:
        return b.node("Shape", x, start=start or None, end=stop if stop < x.rank else None)
    return b.node("Gather", b.node("Shape", x), b.ints(range(start, stop)))


def _computed(b: Emission, size: Any) -> Value:
    """A one-element vector for a size that no tensor has."""
    atom = size.atom
    if atom is None:
        return _polynomial(b, size)
    exact = atom.kind != "floordiv" or all(dims.at_most(0, part) for part in atom.operands)
    if atom.kind in _FUNCTIONS and exact:
        return b.node(_FUNCTIONS[atom.kind], *(vector(b, [part]) for part in atom.operands))
    if found := b.builder.with_contents(size):
        return b.with_list("Unsqueeze", found, "axes", (0,))
    raise Refused(f"no tensor here has the size {size}")


_FUNCTIONS = {"floordiv": "Div", "min": "Min", "max": "Max"}


def _polynomial(b: Emission, size: Sym) -> Value:
    if len(size.terms) == 1:
        atoms, factor = size.terms[0]
        factors: list[Dim] = [*map(dims.from_atom, atoms), *([factor] if factor != 1 else [])]
        return reduce(lambda x, y: b.node("Mul", x, y), (vector(b, [each]) for each in factors))
    # The last term is one that is subtracted, if there is any.
    atoms, factor = min(size.terms, key=lambda term: term[1] > 0)
    term = dims.product(map(dims.from_atom, atoms)) * abs(factor)
    op_type, rest = ("Add", size - term) if factor > 0 else ("Sub", size + term)
    return b.node(op_type, vector(b, [rest]), vector(b, [term]))


def _holding(b: Emission, value: Value, sizes: Sequence[Dim]) -> Value:
    if value.producer in b.builder.nodes:
        value.contents = np.array(sizes, object)
    return value
