"""Corrects recorded sizes that hold only where every dynamic size is at least 2.

torch reasons so, and records `x[:2]` of a dynamic length as 2 long. Yet it lets the program run on
a shorter `x`.
"""

from collections.abc import Callable

from rewritelang.backends.fx.types.symbols import Symbols
from rewritelang.backends.fx.types.traced import follow_sizes
from rewritelang.ir import Node, Sym, Value
from rewritelang.ir.lifting import sizes_known_of

# The operators whose result is as long as asked for, or as long as there is room.
_CLAMPING = ("slice", "slice_copy", "arange", "diagonal", "diagonal_copy")


def correct_sizes(
    node: Node, corrected: set[Value], symbols: Symbols, read: Callable[[], None]
) -> None:
    """Type the results anew where they may rest on that assumption, and note those that differ."""
    operands = node.operands()
    may_clamp = node.attrs.name in _CLAMPING and any(
        isinstance(size, Sym) for value in operands for size in sizes_known_of(value)
    )
    if not may_clamp and corrected.isdisjoint(operands):
        return
    recorded = [(value.shape, sizes_known_of(value)) for value in node.outputs]
    for value in node.outputs:
        value.shape, value.contents = None if value.is_tensor else value.shape, None
    read()
    if node.outputs:
        follow_sizes(node)
    node.stale = True
    for value, (shape, sizes) in zip(node.outputs, recorded):
        if value.shape is None and shape is not None:
            value.shape = symbols.free_shape(value.name or node.name, len(shape))
        if (value.shape if value.is_tensor else sizes_known_of(value)) != sizes:
            corrected.add(value)
