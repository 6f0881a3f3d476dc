"""The ATen operator behind a function, method or module call of a traced graph."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from rewritelang.backends.fx.memory.effects import is_foreign
from rewritelang.backends.fx.ops.calls import Call, Schema, aten_call, choose_overload, overloads
from rewritelang.ir import Number, Value
from rewritelang.ir.constant import HALVES

# An ATen operator's name, then its positional arguments, then perhaps a dict of keywords.
Spelling = tuple[Any, ...] | None

_OPERATORS: dict[Any, str] = {
    operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.truediv: "div",
    operator.floordiv: "floor_divide", operator.mod: "remainder", operator.pow: "pow",
    operator.neg: "neg", operator.abs: "abs", operator.matmul: "matmul", operator.eq: "eq",
    operator.ne: "ne", operator.lt: "lt", operator.le: "le", operator.gt: "gt", operator.ge: "ge",
    operator.and_: "bitwise_and", operator.or_: "bitwise_or", operator.xor: "bitwise_xor",
    operator.invert: "bitwise_not", operator.iadd: "add_", operator.isub: "sub_",
    operator.imul: "mul_", operator.itruediv: "div_",
}  # fmt: skip
_CASTS = {
    "float": torch.float32, "double": torch.float64, "half": torch.float16, "bool": torch.bool,
    "bfloat16": torch.bfloat16, "long": torch.int64, "int": torch.int32,
}  # fmt: skip


def _activation(name: str) -> Callable[..., Spelling]:
    def spell(*args: Any) -> Spelling:
        *operands, inplace = args
        return (name + "_" * bool(inplace), *operands)

    return spell


def _dropout(name: str) -> Callable[..., Spelling]:
    return lambda x, p, training, inplace: (name + "_" * bool(inplace and training), x, p, training)


def _max_pool(name: str) -> Callable[..., Spelling]:
    def spell(x: Any, kernel: Any, stride: Any, *rest: Any) -> Spelling:
        return (name + "_with_indices" * bool(rest[-1]), x, kernel, stride or kernel, *rest[:-1])

    return spell


def _softmax(name: str) -> Callable[..., Spelling]:
    return lambda x, dim, _, dtype: (name, x, dim, dtype)


def _same(name: str) -> Callable[..., Spelling]:
    return lambda *args: (name, *args)


def _embedding(ids: Any, weight: Any, padding: Any, max_norm: Any, _: Any, *rest: Any) -> Spelling:
    if max_norm is not None:
        return None
    return ("embedding", weight, ids, -1 if padding is None else padding, *rest)


def _norm_with_statistics(name: str) -> Callable[..., Spelling]:
    return lambda x, mean, var, weight, bias, *rest: (name, x, weight, bias, mean, var, *rest, True)


def _interpolate(x: Any, size: Any, factor: Any, mode: str, corners: Any, *rest: Any) -> Spelling:
    """`rest` asks for recomputed factors or for antialiasing."""
    lengths = [len(each) for each in (size, factor) if isinstance(each, list | tuple)]
    space = len(x.shape) - 2 if x.shape else next(iter(lengths), None)
    space = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode, space)
    if any(rest) or not space:
        return None
    size, factor = ([n] * space if type(n) in (int, float) else n for n in (size, factor))
    if mode == "area":
        return None if size is None else (f"adaptive_avg_pool{space}d", x, size)
    name = "_upsample_nearest_exact" if mode == "nearest-exact" else f"upsample_{mode}"
    aligned = () if mode.startswith("nearest") else (bool(corners),)
    return (f"{name}{space}d", x, size, *aligned, factor)


def _norm(x: Any, p: Any, dim: Any, keepdim: Any, out: Any, dtype: Any) -> Spelling:
    if p == "nuc" or out is not None:
        return None
    p, dim = 2 if p in ("fro", None) else p, [dim] if type(dim) is int else dim
    return ("linalg_vector_norm", x, p, dim, keepdim, {"dtype": dtype})


_ACTIVATIONS = (
    "relu", "relu6", "silu", "mish", "hardswish", "hardsigmoid", "leaky_relu", "elu", "hardtanh",
)  # fmt: skip
_SPATIAL = ("1d", "2d", "3d")
# Torch's functions that are written in Python. Each is given all its arguments by position.
_FUNCTIONS: dict[Any, Callable[..., Spelling]] = {
    F.embedding: _embedding,
    F.interpolate: _interpolate,
    torch.norm: _norm,
    torch.split: _same("split"),
    **{getattr(F, n): _activation(n) for n in _ACTIVATIONS},
    **{getattr(F, n): _dropout(n) for n in ("dropout", "alpha_dropout")},
    **{getattr(F, f"dropout{d}"): _dropout("feature_dropout") for d in _SPATIAL},
    **{getattr(F, n): _softmax(n) for n in ("softmax", "log_softmax")},
    **{getattr(F, n): _norm_with_statistics(n) for n in ("batch_norm", "instance_norm")},
    **{
        getattr(F, n): _same(n)
        for n in ("layer_norm", "rms_norm", "group_norm", "pad", "sigmoid", "tanh",
                  "adaptive_avg_pool2d", "adaptive_avg_pool3d")
    },
}  # fmt: skip
_POOLS = {
    getattr(F, name): name
    for d in _SPATIAL
    for name in (f"max_pool{d}", f"max_pool{d}_with_indices")
}


def _conv(name: str) -> Callable[..., Spelling]:
    def spell(m: Any, x: Any) -> Spelling:
        geometry = (
            (m.output_padding, m.groups, m.dilation) if m.transposed else (m.dilation, m.groups)
        )
        plain = m.padding_mode == "zeros"
        return (name, x, m.weight, m.bias, m.stride, m.padding, *geometry) if plain else None

    return spell


def _batch_norm(m: Any, x: Any) -> Spelling:
    if m.running_mean is None:
        return None
    statistics = m.running_mean, m.running_var
    return _norm_with_statistics("batch_norm")(x, *statistics, m.weight, m.bias, False, 0.1, m.eps)


def _instance_norm(d: str) -> Callable[..., Spelling]:
    def spell(m: Any, x: Any) -> Spelling:
        if m.track_running_stats or len(x.shape or ()) != int(d[0]) + 2:  # or it has no batch axis
            return None
        return _norm_with_statistics("instance_norm")(
            x, None, None, m.weight, m.bias, True, 0.1, m.eps
        )

    return spell


def _by_attributes(spell: Callable[..., Spelling], *names: str) -> Callable[..., Spelling]:
    return lambda m, x: spell(x, *(getattr(m, name) for name in names))


def _direct(name: str, *attributes: str) -> Callable[..., Spelling]:
    return _by_attributes(_same(name), *attributes)


def _each_rank(
    pattern: str, make: Callable[[str], Callable[..., Spelling]]
) -> dict[type, Callable[..., Spelling]]:
    return {getattr(nn, pattern.format(d)): make(d) for d in _SPATIAL}


_WINDOW = ("kernel_size", "stride", "padding")
# Modules that do something else in training.
_IN_EVAL_MODE: dict[type, Callable[..., Spelling]] = {
    **_each_rank("BatchNorm{}", lambda _: _batch_norm),
    **_each_rank("Dropout{}", lambda _: _direct("alias")),
    **dict.fromkeys((nn.Dropout, nn.AlphaDropout, nn.FeatureAlphaDropout), _direct("alias")),
}
_MODULES: dict[type, Callable[..., Spelling]] = {
    **_each_rank("Conv{}", lambda d: _conv(f"conv{d}")),
    **_each_rank("ConvTranspose{}", lambda d: _conv(f"conv_transpose{d}")),
    **_each_rank("AdaptiveAvgPool{}", lambda d: _direct(f"adaptive_avg_pool{d}", "output_size")),
    **_each_rank("InstanceNorm{}", _instance_norm),
    **_each_rank("ZeroPad{}", lambda _: _direct("constant_pad_nd", "padding", "value")),
    **_each_rank("ConstantPad{}", lambda _: _direct("constant_pad_nd", "padding", "value")),
    **_each_rank("ReflectionPad{}", lambda d: _direct(f"reflection_pad{d}", "padding")),
    **_each_rank(
        "MaxPool{}",
        lambda d: _by_attributes(
            _max_pool(f"max_pool{d}"), *_WINDOW, "dilation", "ceil_mode", "return_indices"
        ),
    ),
    **_each_rank(
        "AvgPool{}",
        lambda d: _direct(
            f"avg_pool{d}", *_WINDOW, "ceil_mode", "count_include_pad",
            *["divisor_override"] * (d != "1d"),
        ),
    ),
    **{
        kind: _by_attributes(_activation(kind.__name__.lower()), "inplace")
        for kind in (nn.ReLU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Hardsigmoid)
    },
    nn.LeakyReLU: _by_attributes(_activation("leaky_relu"), "negative_slope", "inplace"),
    nn.ELU: _by_attributes(_activation("elu"), "alpha", "inplace"),
    **dict.fromkeys(
        (nn.Hardtanh, nn.ReLU6),
        _by_attributes(_activation("hardtanh"), "min_val", "max_val", "inplace"),
    ),
    nn.GELU: lambda m, x: ("gelu", x, {"approximate": m.approximate}),
    nn.PReLU: _direct("prelu", "weight"),
    nn.PixelShuffle: _direct("pixel_shuffle", "upscale_factor"),
    nn.PixelUnshuffle: _direct("pixel_unshuffle", "downscale_factor"),
    **dict.fromkeys(
        (nn.Upsample, nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d),
        _by_attributes(
            _interpolate, "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"
        ),
    ),
    nn.Sigmoid: _direct("sigmoid"),
    nn.Tanh: _direct("tanh"),
    nn.Softplus: _direct("softplus", "beta", "threshold"),
    nn.Softmax: _direct("softmax", "dim"),
    nn.LogSoftmax: _direct("log_softmax", "dim"),
    nn.Identity: _direct("alias"),
    nn.Flatten: _direct("flatten", "start_dim", "end_dim"),
    nn.Unflatten: _direct("unflatten", "dim", "unflattened_size"),
    nn.Linear: _direct("linear", "weight", "bias"),
    nn.LayerNorm: _direct("layer_norm", "normalized_shape", "weight", "bias", "eps"),
    nn.RMSNorm: _direct("rms_norm", "normalized_shape", "weight", "eps"),
    nn.GroupNorm: _direct("group_norm", "num_groups", "weight", "bias", "eps"),
    nn.Embedding: _by_attributes(
        _embedding, "weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"
    ),
}  # fmt: skip


def aten_name(target: Any) -> str | None:
    """The ATen operator that takes the same arguments as a built-in function or a method."""
    if isinstance(target, str):
        return None if target == "where" else target
    if inspect.isbuiltin(target):
        owner = getattr(target, "__module__", None) or ""
        return target.__name__ if owner.split(".")[0] == "torch" else _OPERATORS.get(target)
    return None


def as_aten(
    target: Any, args: Any, kwargs: Any, trained: bool, state: Callable[[torch.Tensor], Value]
) -> tuple[Schema, list[Any]] | None:
    """The overload and its arguments. `state` gives the value of a module's own tensor."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return choose_overload(overloads(str(target)), args, kwargs)
    spelling = _spelling(target, args, kwargs, trained)
    if spelling is None:
        return None
    name, *given = spelling
    keywords = given.pop() if given and isinstance(given[-1], dict) else {}
    given = [state(arg) if isinstance(arg, torch.Tensor) else arg for arg in given]
    return choose_overload(overloads(f"aten.{name}"), given, keywords)


def prim_as_aten(target: Any, values: list[Any]) -> tuple[Call, list[Value]] | None:
    """Inductor's decompositions spell a cast and a range with these."""
    if target is torch.ops.prims.convert_element_type.default:
        return aten_call("_to_copy", values[0], dtype=values[1])
    if target is torch.ops.prims.iota.default and values[1:3] == [0, 1]:
        return aten_call("arange", values[0], dtype=values[3], device=values[4])
    return None


def _spelling(target: Any, args: Any, kwargs: Any, trained: bool) -> Spelling:
    if isinstance(target, nn.Module):
        spell = _MODULES.get(type(target))
        if not (trained or target.training):
            spell = spell or _IN_EVAL_MODE.get(type(target))
        given = [*args, *kwargs.values()]
        return (
            spell(target, *given) if spell and len(given) == 1 and not is_foreign(target) else None
        )
    if inspect.isfunction(target):
        return _python_function(target, args, kwargs)
    first = args[0] if args else None
    is_tensor = isinstance(first, Value) and first.is_tensor
    if target is operator.getitem:
        return _indexing(*args) if is_tensor and first.dtype else None  # type: ignore[union-attr]
    if target is getattr:
        return {"T": ("numpy_T", first), "mT": ("transpose", first, -2, -1)}.get(args[1])
    if isinstance(target, str):
        if not is_tensor:
            return None
        if target in _CASTS and len(args) == 1 and not kwargs:
            return ("to", first, _CASTS[target])
        if target == "where" and len(args) == 3:
            return ("where", args[1], first, args[2])
        if target == "norm":
            return _python_function(torch.norm, args, kwargs)
        if target == "size" and len(args) + len(kwargs) == 2:
            target = "sym_size"
    elif target in _OPERATORS and not any(isinstance(a, Value) and a.is_tensor for a in args):
        return None
    elif target is operator.mul and isinstance(first, Number):
        args = args[::-1]  # as the tensor's own method has them
    elif target is operator.truediv and isinstance(first, Number) and args[1].dtype in HALVES:
        return None  # a reciprocal and a product, which round otherwise than a quotient
    name = aten_name(target)
    return None if name is None else (name, *args, dict(kwargs))


def _python_function(target: Any, args: Any, kwargs: Any) -> Spelling:
    if target is torch.einsum and args and isinstance(args[0], str):
        listed = len(args) == 2 and isinstance(args[1], list | tuple)
        return ("einsum", args[0], args[1] if listed else args[1:])
    if target in _POOLS:  # their signatures are hidden behind a dispatch on `return_indices`
        rest = {k: v for k, v in kwargs.items() if v is not None and k != "return_indices"}
        name = _POOLS[target]
        if kwargs.get("return_indices"):
            name = name.removesuffix("_with_indices") + "_with_indices"
        return (name, *args, rest)
    if target not in _FUNCTIONS:
        return None
    bound = inspect.signature(target).bind(*args, **kwargs)
    bound.apply_defaults()
    return _FUNCTIONS[target](*bound.args)


def _indexing(x: Value, index: Any) -> Spelling:
    """A subscript that does one thing to one axis."""
    items = list(index) if isinstance(index, tuple) else [index]
    active = [i for i, item in enumerate(items) if item is not ... and item != slice(None)]
    if len(active) != 1:
        return None if active else ("alias", x)
    place = active[0]
    item, axis = items[place], place - len(items) if ... in items[:place] else place
    if item is None:
        return ("unsqueeze", x, axis)
    if isinstance(item, slice):
        return ("slice", x, axis, item.start, item.stop, item.step or 1)
    return ("select", x, axis, item) if type(item) is int else None
