"""The table of neutral operators: each has one meaning, whichever backend runs it."""

from rewritelang.ops import elementwise, indexing, layout, products, reductions, sizes, windows
from rewritelang.ops.definition import REQUIRED, Cost, IllTyped, Kind, Op, Param, tensors_in

FAMILIES: dict[str, list[Op]] = {
    "Elementwise": elementwise.OPS,
    "Reductions and normalizations": reductions.OPS,
    "Products and attention": products.OPS,
    "Convolutions and pools": windows.OPS,
    "Layout": layout.OPS,
    "Indexing": indexing.OPS,
    "Sizes": sizes.OPS,
}
OPS: dict[str, Op] = {op.name: op for family in FAMILIES.values() for op in family}

__all__ = ["FAMILIES", "OPS", "REQUIRED", "Cost", "IllTyped", "Kind", "Op", "Param", "tensors_in"]
