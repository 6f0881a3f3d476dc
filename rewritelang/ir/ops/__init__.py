"""The table of neutral operators: each has one meaning, whichever backend runs it."""

from rewritelang.ir.op import REQUIRED, Cost, IllTyped, Kind, Op, Param
from rewritelang.ir.ops import (
    elementwise,
    indexing,
    layout,
    products,
    quantization,
    reductions,
    resampling,
    scattering,
    sizes,
    windows,
)
from rewritelang.ir.traits import Trait

FAMILIES: dict[str, list[Op]] = {
    "Elementwise": elementwise.OPS,
    "Reductions and normalizations": reductions.OPS,
    "Products and attention": products.OPS,
    "Convolutions and pools": windows.OPS,
    "Resampling": resampling.OPS,
    "Layout": layout.OPS,
    "Indexing": indexing.OPS,
    "Scattering": scattering.OPS,
    "Quantization": quantization.OPS,
    "Sizes": sizes.OPS,
}
OPS: dict[str, Op] = {op.name: op for family in FAMILIES.values() for op in family}

# What an operator variable may stand for. Members start with the same parameters.
GROUPS: dict[str, tuple[Op, ...]] = {
    "unary": tuple(
        op
        for op in elementwise.OPS
        if op.name != "identity" and [p.kind for p in op.params].count(Kind.TENSOR) == 1
    ),
    # torch's vectorized kernels of `//` and `%` give NaN for huge quotients, its scalar ones don't.
    "binary": tuple(
        op
        for op in elementwise.OPS
        if op.params[0].name == "a" and (Trait.DIVIDES | Trait.DISCONTINUOUS) not in op.traits
    ),
    # These share no parameter, so a call says how many tensors they start with.
    "operator": tuple(
        op
        for op in OPS.values()
        if op.name != "identity" and op.params[0].kind is Kind.TENSOR and not op.multiple
    ),
    "reduction": tuple(
        op for op in reductions.OPS if [p.name for p in op.params] == ["x", "axes", "keepdim"]
    ),
    "layout": tuple(
        op for op in (*layout.OPS, *indexing.OPS) if op.tensor_places == (0,) and not op.multiple
    ),
}

__all__ = ["GROUPS", "FAMILIES", "OPS", "REQUIRED", "Cost", "IllTyped", "Kind", "Op", "Param"]
