"""Resize, adaptive pools, and moves between channels and space."""

from typing import Any

import numpy as np

from rewritelang.backends.forms import scaled, whole_factors
from rewritelang.backends.onnx.ops import spelling
from rewritelang.backends.onnx.ops.emission import Emission
from rewritelang.backends.onnx.ops.neutral.registry import (
    Ints,
    NodeView,
    emits,
    lifts,
    refuse_if,
    sizes,
)
from rewritelang.ir import Shape, Value, dims
from rewritelang.ir.types import need


@lifts("Resize", "Upsample")
def _resize(
    at: NodeView,
    x: Value,
    *rest: Any,
    mode: str,
    scales: Any = None,
    axes: Ints | None = None,
    nearest_mode: str = "floor",
    coordinate_transformation_mode: str = "asymmetric",
) -> tuple:
    shape, coordinates = list(x.dims), coordinate_transformation_mode
    axes = axes or tuple(range(x.rank))
    need(all(-x.rank <= axis < x.rank for axis in axes))
    if len(rest) == 3 and rest[2].shape != (0,):
        given = sizes(rest[2])
    else:
        if rest:  # from opset 11 on, they come after a region that only one mode reads
            factors = rest[:2][-1]
            need(factors and factors.const and factors.dtype == "f32")
            scales = factors.const.array().ravel().tolist()
        need(len(scales) == len(axes))
        need(at.since >= 11 or mode != "nearest" or min(scales) >= 1)  # or it rounds up
        given = tuple(scaled(shape[axis], factor) for axis, factor in zip(axes, scales))
    need(len(given) == len(axes))
    for axis, size in zip(axes, given):
        shape[axis] = size
    need(x.rank > 2 and tuple(shape[:2]) == x.dims[:2])
    if coordinates == "pytorch_half_pixel":  # differs only for a result of one element
        need(all(old == new or dims.at_most(2, new) for old, new in zip(x.dims, shape)))
        coordinates = "half_pixel"
    return "resize", x, shape[2:], mode, coordinates, nearest_mode


@emits("resize")
def _emit_resize(b: Emission, _: str, x: Value, shape: Shape, mode: str, *rest: str) -> Value:
    coordinates, rounding = rest
    most = {"linear": (1, 2, 3), "cubic": (2,)}.get(mode)
    refuse_if(most and len(shape) not in most, f"onnxruntime has no {mode} Resize of this rank")
    factors = whole_factors(x, shape)
    scales = factors and b.builder.constant(np.array([1, 1, *factors], np.float32))
    if b.opset == 10 and scales and mode != "cubic" and rest == ("asymmetric", "floor"):
        return b.node("Resize", x, scales, mode=mode)
    b.needs(11, "this Resize")
    absent = b.builder.constant(np.zeros(0, np.float32)) if b.opset < 13 else None
    operands = [scales] if scales else [absent, spelling.vector(b, (*x.dims[:2], *shape))]
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    attributes |= {"nearest_mode": rounding} if mode == "nearest" else {}
    return b.node("Resize", x, absent, *operands, **attributes)


@emits("adaptive_avg_pool", "adaptive_max_pool")
def _emit_adaptive(b: Emission, name: str, x: Value, shape: Shape) -> Value:
    if set(shape) == {1}:
        return b.node("GlobalAveragePool" if "avg" in name else "GlobalMaxPool", x)
    kernel = tuple(map(dims.exact_quotient, x.dims[2:], shape))
    refuse_if(set(map(type, kernel)) != {int}, "ONNX pools only over windows of one fixed size")
    return b.builder.apply(name.removeprefix("adaptive_"), x, kernel, kernel)


lifts("DepthToSpace")(lambda _, x, blocksize, mode="DCR": ("depth_to_space", x, blocksize, mode))
lifts("SpaceToDepth")(lambda _, x, blocksize, mode="DCR": ("space_to_depth", x, blocksize, mode))


@emits("depth_to_space", "space_to_depth")
def _emit_blocks(b: Emission, name: str, x: Value, block: int, mode: str) -> Value:
    op_type = name.title().replace("_", "")
    return b.node(op_type, x, blocksize=block, mode=None if mode == "DCR" else mode)
