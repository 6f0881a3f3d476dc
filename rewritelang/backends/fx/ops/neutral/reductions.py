"""Reductions and normalizations."""

from typing import Any

import torch

from rewritelang.backends.fx.ops.arguments import Arguments
from rewritelang.backends.fx.ops.calls import aten_call
from rewritelang.backends.fx.ops.emission import Emission
from rewritelang.backends.fx.ops.neutral.registry import (
    SUMMED_AS_THEY_ARE,
    Ints,
    Lifted,
    as_torch,
    emits,
    lifts,
    must_have,
)
from rewritelang.backends.fx.types.tensors import dtype_name
from rewritelang.ir import Value, dims, dtypes
from rewritelang.ir.types import need


def _unwidened(a: Arguments) -> Value:
    """The operand of a call that computes in the operand's own dtype."""
    x, given = a.x, a.get("dtype")
    if given is not None:
        need(dtype_name(given) == x.dtype)
    elif a.name in ("sum", "prod", "cumsum"):
        need(x.dtype in SUMMED_AS_THEY_ARE)
    return x


@lifts("sum", "prod", "mean", "amax", "amin")
def _reduction(a: Arguments) -> Lifted:
    axes = a.get("dim")
    axes = [axes] if isinstance(axes, int) else axes or None
    return a.name, _unwidened(a), axes, a.get("keepdim", False)


def _own_dtype(x: Value) -> dict[str, Any]:
    """Torch would accumulate these integers in an i64."""
    narrow = x.dtype in dtypes.INTEGERS and x.dtype != "i64"
    return {"dtype": as_torch(str(x.dtype))} if narrow else {}


@emits("sum", "prod", "mean", "amax", "amin")
def _emit_reduction(e: Emission, name: str, x: Value, axes: Ints | None, keepdim: bool) -> Value:
    if axes == () and x.shape != ():
        return e.aten("clone", x)
    if name in ("amax", "amin"):
        must_have(
            x.shape is None or all(x.shape[axis] != 0 for axis in axes or ()), f"empty {name}"
        )
        return e.aten(name, x, axes or [], keepdim)
    if name != "prod":
        overload = "sum.dim_IntList" if name == "sum" else "mean.dim"
        return e.aten(overload, x, axes or [], keepdim, **_own_dtype(x))
    if not keepdim and (axes is None or len(axes) == x.rank):
        return e.aten(name, x, **_own_dtype(x))
    if axes is None or axes[1:]:  # from the end, so that the others keep their numbers
        axes = tuple(sorted((axis % x.rank for axis in axes or range(x.rank)), reverse=True))
    for axis in axes:
        x = e.aten("prod.dim_int", x, axis, keepdim, **_own_dtype(x))
    return x


@lifts("max", "min")
def _extreme(a: Arguments) -> Lifted:
    if "other" in a:
        return f"{a.name}imum", a.x, a["other"]
    if a.node.outputs[1:] and (a.node.outputs[1].users or a.node.native is None):
        return f"{a.name}_with_indices", a.x, a["dim"], a["keepdim"]
    return f"a{a.name}", a.x, [a["dim"]] if "dim" in a else None, a.get("keepdim", False)


@emits("max_with_indices", "min_with_indices")
def _emit_with_indices(e: Emission, name: str, *args: Any) -> tuple[Value, ...]:
    return e.add(*aten_call(f"{name[:3]}.dim", *args))


@lifts("var")
def _var(a: Arguments) -> Lifted:
    correction = int(a["unbiased"]) if "unbiased" in a else a["correction"]
    axes, keepdim = a.get("dim") or None, a.get("keepdim", False)
    return "var", a.x, axes, keepdim, 1 if correction is None else correction


@emits("var")
def _emit_var(e: Emission, name: str, x: Value, axes: Ints, keepdim: bool, less: float) -> Value:
    must_have(axes != () or x.shape == (), f"{name} over no axis")
    return e.aten("var.correction", x, axes or None, correction=less, keepdim=bool(keepdim))


@lifts("linalg_vector_norm", "linalg_norm", "norm")
def _vector_norm(a: Arguments) -> Lifted:
    p, axes = a.get("ord", a.get("p")), a.get("dim") or None
    axes = [axes] if isinstance(axes, int) else axes
    if a.name == "linalg_norm" and p is not None:  # over two axes, that is a norm of matrices
        need(not isinstance(p, str) and (len(axes) if axes else a.x.rank) == 1)
    return "vector_norm", _unwidened(a), axes, a.get("keepdim", False), 2 if p is None else p


@emits("vector_norm")
def _emit_vector_norm(e: Emission, _: str, x: Value, axes: Ints, keepdim: bool, p: float) -> Value:
    if axes == () and x.shape != ():
        return e.aten("abs", x)
    return e.aten("linalg_vector_norm", x, p, axes or None, bool(keepdim))


@emits("lp_normalize")
def _emit_lp_normalize(e: Emission, _: str, x: Value, axis: int, p: float) -> Value:
    apply = e.builder.apply
    wide = apply("cast", x, "f32") if x.dtype == "f16" else x  # or the norm might overflow
    norm = apply("vector_norm", wide, axis, True, p)
    y = apply("div", wide, apply("where", apply("eq", norm, 0), 1, norm))
    return y if wide is x else apply("cast", y, x.dtype)


@lifts("argmax", "argmin")
def _position(a: Arguments) -> Lifted:
    need(a["dim"] is not None or a.x.rank == 1)
    return a.name, a.x, a["dim"] or 0, a["keepdim"]


emits("argmax", "argmin")(Emission.aten)


lifts("topk")(lambda a: ("topk", a.x, a.size("k"), a["dim"], a["largest"]))
emits("topk")(lambda e, name, x, k, *rest: e.add(*aten_call(name, x, e.size(k), *rest)))


@lifts("cumsum", "softmax", "_softmax", "log_softmax", "_log_softmax")
def _along_axis(a: Arguments) -> Lifted:
    need(not a.get("half_to_float"))
    return a.name.lstrip("_"), _unwidened(a), a["dim"]


@emits("cumsum")
def _emit_cumsum(e: Emission, name: str, x: Value, axis: int) -> Value:
    return e.aten(name, x, axis, **_own_dtype(x))


@emits("softmax", "log_softmax")
def _emit_softmax(e: Emission, name: str, x: Value, axis: int) -> Value:
    return e.aten(f"_{name}", x, axis, False) if e.core else e.aten(f"{name}.int", x, axis)


@lifts("batch_norm", "native_batch_norm", "cudnn_batch_norm", "_batch_norm_no_update")
@lifts("_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
def _batch_norm(a: Arguments) -> Lifted:
    statistics = a["running_mean"], a["running_var"]
    need(not a.get("training") and all(statistics))
    return "batch_norm", a.x, a["weight"], a["bias"], *statistics, a.get("epsilon", a.get("eps"))


@emits("batch_norm")
def _emit_batch_norm(e: Emission, name: str, *args: Any) -> Value:
    *tensors, eps = args
    if e.core:
        return e.aten("_native_batch_norm_legit_no_training", *tensors, 0.1, float(eps))
    return e.aten(name, *tensors, False, 0.1, float(eps), True)


@lifts("layer_norm", "native_layer_norm")
def _layer_norm(a: Arguments) -> Lifted:
    return "layer_norm", a.x, a["weight"], a["bias"], _first_normalized_axis(a), a["eps"]


@lifts("rms_norm", "_fused_rms_norm")
def _rms_norm(a: Arguments) -> Lifted:
    eps = a["eps"]
    if eps is None:  # half precision is computed in float32
        eps = torch.finfo(torch.float64 if a.x.dtype == "f64" else torch.float32).eps
    return "rms_norm", a.x, a["weight"], _first_normalized_axis(a), eps


@emits("layer_norm", "rms_norm")
def _emit_trailing_norm(e: Emission, name: str, x: Value, *rest: Any) -> Value:
    *vectors, axis, eps = rest
    sized = next((v.shape for v in vectors if v is not None and v.shape is not None), None)
    name = "native_layer_norm" if e.core and name == "layer_norm" else name
    return e.aten(name, x, e.sizes(sized or x.dims[axis:]), *vectors, float(eps))


def _first_normalized_axis(a: Arguments) -> int:
    shape = a.raw("normalized_shape")
    return -len(shape if isinstance(shape, list) else a.sizes("normalized_shape"))


@lifts("group_norm", "native_group_norm")
def _group_norm(a: Arguments) -> Lifted:
    if "group" in a:
        for implied in ("N", "C", "HxW"):
            a.raw(implied)
    groups = a["group" if "group" in a else "num_groups"]
    return "group_norm", a.x, groups, a["weight"], a["bias"], a["eps"]


@emits("group_norm")
def _emit_group_norm(e: Emission, name: str, x: Value, groups: int, *rest: Any) -> Value:
    weight, bias, eps = rest
    if e.core:
        sizes = e.sizes((*x.dims[:2], dims.product(x.dims[2:])))
        return e.aten("native_group_norm", x, weight, bias, *sizes, groups, float(eps))
    return e.aten(name, x, groups, weight, bias, float(eps))


@lifts("instance_norm")
def _instance_norm(a: Arguments) -> Lifted:
    need(a["use_input_stats"] and a["running_mean"] is None and a["running_var"] is None)
    return "instance_norm", a.x, a["weight"], a["bias"], a["eps"]


@emits("instance_norm")
def _emit_instance_norm(
    e: Emission, name: str, x: Value, weight: Any, bias: Any, eps: float
) -> Value:
    return e.aten(name, x, weight, bias, None, None, True, 0.1, float(eps), True)
