"""Reasoning about sizes that may be 0, at which several operators behave differently."""

import itertools
from collections.abc import Iterable, Iterator, MutableMapping

from rewritelang.backends.onnx.ops.traits import NEVER_EMPTY
from rewritelang.ir import Dim, Graph, Node, Sym, dims
from rewritelang.ir.dims import Atom

# Lower bounds that hold in every run of a graph that doesn't fail. One for a number is one
# that it doesn't meet, so there is no such run.
Least = MutableMapping[Dim, int]
Case = dict[Atom, Dim]
_MOST_SPLITS = 6


def required_sizes(node: Node) -> list[Dim]:
    if node.kind == "com.microsoft.MultiHeadAttention":  # it crashes without features
        return [size for value in node.operands()[:3] for size in (value.shape or ())[-1:]]
    operands = node.inputs[NEVER_EMPTY[node.kind]] if node.kind in NEVER_EMPTY else ()
    # An unknown rank hides sizes that nothing is known of.
    shapes = ((dims.symbol(),) if v.shape is None else v.shape for v in operands if v)
    return [size for shape in shapes for size in shape]


def least_in(graph: Graph) -> Least:
    """Nothing is known of a graph that belongs to no model, such as the fuzzer's sketch."""
    return graph.native.least if graph.native else {}


def lowest(least: Least, size: Dim) -> float:
    return max(size.low, least.get(size, size.low)) if isinstance(size, Sym) else size


def note_least(least: Least, size: Dim, bound: int) -> None:
    """Records that `size >= bound`, and what follows for its atoms if it has one term with any."""
    if lowest(least, size) >= bound:
        return
    least[size] = bound
    if isinstance(size, Sym):
        offset = sum(factor for atoms, factor in size.terms if not atoms)
        (atoms, factor), *others = (term for term in size.terms if term[0])
        product = -((offset - bound) // factor) if not others and factor > 0 else None
        if product is not None and (len(atoms) == 1 or min(atom.low for atom in atoms) >= 0):
            for atom in atoms:
                note_least(least, dims.from_atom(atom), min(product, 1) if atoms[1:] else product)


def cases(least: Least, sizes: Iterable[Dim]) -> Iterator[Case]:
    """Each way for the atoms of these sizes to be 0 or positive, for `dims.substituted`.

    Atoms count as independent, so some of the cases may be impossible.
    """
    choices: dict[Atom, list[Dim]] = {}
    splits = 0
    for atom in dims.atoms_in(sizes):
        low = lowest(least, dims.from_atom(atom))
        above = dims.symbol("?", 0, atom.high)
        if low == 0 and (splits := splits + 1) <= _MOST_SPLITS:
            choices[atom] = [0, above + 1]
        elif low >= 0:
            choices[atom] = [above + int(low)]
    return (dict(zip(choices, each)) for each in itertools.product(*choices.values()))


def may_be_zero(least: Least, size: Dim, unless: Dim = 1) -> bool:
    """Whether the size may be 0 in a run in which the size `unless` isn't."""
    if size == unless or lowest(least, size) > 0 or dims.equal(size, 0) is False:
        return False
    for case in cases(least, (size, unless)):
        own, other = (dims.substituted(each, case) for each in (size, unless))
        if other != 0 and dims.equal(own, 0) is not False:
            return True
    return False
