"""What a call does besides computing: sharing memory, writing to it, drawing random numbers."""

import enum
import inspect
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload

from rewritelang.backends.fx.ops import traits
from rewritelang.backends.fx.ops.calls import Call
from rewritelang.ir import Effect, Value
from rewritelang.ir.traits import Trait


class Sharing(enum.Enum):
    """How a call's results relate to the memory of its first input."""

    FRESH = enum.auto()
    SAME = enum.auto()  # the same elements in the same order
    SAME_OR_COPY = enum.auto()  # likewise, but a copy where the strides call for one
    STRIDED = enum.auto()  # any other view
    UNKNOWN = enum.auto()  # may be a view of any input


DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
VIEWS = ("view", "_unsafe_view", "view_as")
_SHARING = {
    **dict.fromkeys(("alias", "detach", "lift_fresh", "to", "type_as", *DROPOUTS), Sharing.SAME),
    **dict.fromkeys((*VIEWS, "squeeze", "unsqueeze", "unflatten"), Sharing.SAME),
    **dict.fromkeys(("reshape", "reshape_as", "flatten", "contiguous"), Sharing.SAME_OR_COPY),
    # These can return views, though their schemas don't say so.
    **dict.fromkeys(("unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes"), Sharing.STRIDED),
    **dict.fromkeys(
        ("einsum", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid",
         "cartesian_prod", "sum_to_size", "to_dense", "conj_physical", "dequantize", "data"),
        Sharing.UNKNOWN,
    ),
}  # fmt: skip
_PURE_MODULES = ("_operator", "math")
_PURE_METHODS = ("size", "dim", "numel")
_WRITING_OPERATORS = {
    operator.setitem, operator.delitem, operator.iadd, operator.isub, operator.imul,
    operator.itruediv, operator.ifloordiv, operator.imod, operator.ipow, operator.iand,
    operator.ior, operator.ixor, operator.ilshift, operator.irshift, operator.imatmul,
}  # fmt: skip
# These attach to one tensor object, so no equal one may stand in for it.
_WATCHING_GRADIENTS = ("register_hook", "retain_grad")
_SIDE_EFFECTS = Effect.OPAQUE | Effect.NO_REMOVE


def is_pure_python(target: Any) -> bool:
    """Arithmetic, indexing and questions about sizes."""
    if isinstance(target, str):
        return target in _PURE_METHODS
    if not inspect.isroutine(target) or target in _WRITING_OPERATORS:
        return False
    module = getattr(target, "__module__", None)
    is_symbolic = module == "torch" and target.__name__.startswith("sym_")
    return is_symbolic or module in _PURE_MODULES or target in (getattr, len, round)


def is_foreign(target: Any) -> bool:
    """Whether the target runs Python code from outside torch, which may keep what it is given."""
    if isinstance(target, torch.nn.Module):
        if any(map(_is_patched, target.modules())):
            return True
        target = type(target)
    if isinstance(target, str | OpOverload | HigherOrderOperator) or is_pure_python(target):
        return False
    return (getattr(target, "__module__", None) or "").split(".")[0] not in ("torch", "_operator")


def _is_patched(module: torch.nn.Module) -> bool:
    """By a hook, or by a method set on the instance, as offloading and adapter libraries do."""
    replaced = any(callable(getattr(type(module), name, None)) for name in vars(module))
    forward = module._forward_hooks or module._forward_pre_hooks
    return replaced or bool(forward or module._backward_hooks or module._backward_pre_hooks)


def effects_of(call: Call) -> Effect:
    """Random calls stay even when unread, so that a seed gives the later ones the same draws."""
    schema = call.schema
    if schema is None:
        return Effect.NONE if is_pure_python(call.target) else _SIDE_EFFECTS
    if _is_random(call) or not schema.returns or schema.written or "assert" in call.name:
        return _SIDE_EFFECTS
    if not call.name or "empty" in call.name:
        return Effect.OPAQUE
    is_quantized = traits.named((schema.kind,)) & (Trait.QUANTIZES | Trait.QUANTIZED)
    return Effect.NO_FOLD if is_quantized else Effect.NONE


def _is_random(call: Call) -> bool:
    assert call.schema is not None
    if "nondeterministic_seeded" not in call.schema.tags:
        return False
    chance = call.argument("dropout_p", call.argument("p") if call.name in DROPOUTS else None)
    return call.argument("train") is not False and chance != 0


def sharing(call: Call, inputs: Sequence[Value], output: Value) -> Sharing:
    if not inputs or (not output.is_tensor and output.shape is not None):
        return Sharing.FRESH
    if call.schema is None:
        if call.target in (operator.getitem, operator.pos, getattr):
            return Sharing.STRIDED
        fresh = is_pure_python(call.target) and all(value.is_tensor for value in inputs)
        return (
            Sharing.FRESH
            if fresh or call.target is torch.ops.higher_order.cond
            else Sharing.UNKNOWN
        )
    if call.schema.written:
        return Sharing.SAME if call.schema.written == ["self"] else Sharing.UNKNOWN
    found = _SHARING.get(call.name)
    if found is None:
        if call.schema.returns_alias:
            return Sharing.STRIDED if call.name else Sharing.UNKNOWN
        return Sharing.FRESH
    if call.name in ("to", "type_as"):
        dtypes = {inputs[0].dtype, output.dtype}
        if call.argument("copy") is True or (len(dtypes) == 2 and None not in dtypes):
            return Sharing.FRESH
    return Sharing.FRESH if _is_random(call) else found


def written(call: Call, inputs: Sequence[Value]) -> list[Value]:
    """The inputs whose memory the call is known to write to."""
    if call.schema is None:
        return _written_by_python(call, inputs)
    names = call.schema.written
    if "running_mean" in call.schema.names and "functional" not in call.name:
        # Most of these schemas don't declare it.
        updates = call.argument("training", call.argument("use_input_stats", False))
        names = ["running_mean", "running_var"] if updates else []
    if not names:
        return []
    arguments = call.named(inputs)
    return _values_in([arguments[name] for name in names])


def _written_by_python(call: Call, inputs: Sequence[Value]) -> list[Value]:
    target = call.target
    args, kwargs = call.filled(inputs)
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if name in _WATCHING_GRADIENTS:
        return list(inputs[:1])
    if isinstance(target, HigherOrderOperator):
        return []
    if isinstance(target, torch.nn.Module):
        state = inputs[len(_values_in((args, kwargs))) :]
        return [*state, *(inputs[:1] if getattr(target, "inplace", False) else ())]
    if inspect.isfunction(target):
        kwargs = dict(zip(inspect.signature(target).parameters, args)) | kwargs
    if is_pure_python(target):
        return []
    if kwargs.get("max_norm") is not None:
        return list(inputs)
    in_place = kwargs.get("inplace") or target in _WRITING_OPERATORS or name == "__setitem__"
    if in_place or (name.endswith("_") and not name.endswith("__")):
        return _values_in(args[:1]) or list(inputs[:1])
    return _values_in(kwargs.get("out"))


def _values_in(arguments: Any) -> list[Value]:
    found: list[Value] = []
    torch.fx.node.map_aggregate(arguments, lambda a: isinstance(a, Value) and found.append(a))
    return found
