"""Native calls as rules see them, in patterns and in replacements."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from rewritelang.backends.fx.io.source import original_arguments, original_target
from rewritelang.backends.fx.ops import names
from rewritelang.backends.fx.ops.calls import Call, Schema, choose_overload, make_call
from rewritelang.backends.fx.ops.emission import Emission, as_number
from rewritelang.backends.fx.types.tensors import dtype_name, torch_dtype
from rewritelang.ir import Node, Number, Refused, Sym, Value
from rewritelang.ir.backend import NativeCall
from rewritelang.ir.ops import REQUIRED

_ENUMS = {"memory_format": torch.memory_format, "layout": torch.layout}


def native_call(node: Node) -> NativeCall:
    call: Call = node.attrs
    target = call.target if node.native is None else original_target(node.native.node)
    function = target.forward if isinstance(target, torch.nn.Module) else target
    signature = None
    if inspect.isfunction(function) or inspect.ismethod(function):
        signature = inspect.signature(function)
    if call.schema and signature is None:
        values = call.named(node.inputs)
        defaults = [
            name for i, name in enumerate(values) if call.schema.is_default(i, values[name])
        ]
    else:
        spelled = node.native is not None and not node.bodies
        args, kwargs = original_arguments(node) if spelled else call.filled(node.inputs)
        values, defaults = _bound(signature, args, kwargs)
    return NativeCall({name: _plain(value) for name, value in values.items()}, frozenset(defaults))


def _bound(
    signature: inspect.Signature | None, args: Any, kwargs: Any
) -> tuple[dict[str, Any], list[str]]:
    if signature is None:
        return {f"arg{index}": arg for index, arg in enumerate(args)} | kwargs, []
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    values, defaults = {}, []
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            values.update({f"{name}{index}": item for index, item in enumerate(value)})
        elif parameter.kind is parameter.VAR_KEYWORD:
            values.update(value)
        else:
            values[name] = value
            if repr(value) == repr(parameter.default):
                defaults.append(name)
    return values, defaults


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, torch.device | torch.layout | torch.memory_format):
        return str(value).removeprefix("torch.")
    return value


def emit_native(
    e: Emission, name: str, args: Sequence[Any], keywords: Mapping[str, Any], count: int
) -> Sequence[Value]:
    def prepared(arg: Any) -> Any:
        if isinstance(arg, Value) and arg.const is not None and arg.const.literal is not None:
            return as_number(arg)
        return e.size(arg) if isinstance(arg, Sym) else arg

    args, keywords = map_aggregate((tuple(args), dict(keywords)), prepared)
    if schemas := names.operators_named(name):
        allowed = list(filter(names.computes_on_tensors, schemas))
        if not allowed:
            raise Refused(f"a rule may not write {name}, which does more than compute on tensors")
        return e.add(*_operator_call(e, name, allowed, args, keywords), count)
    target = _callable_named(e, name)
    if e.model.source.program is not None:
        raise Refused(f"an exported program can't call {name}; make it a torch custom operator")
    # Keywords are written into the generated code as they are.
    if not all(word.isidentifier() and not keyword.iskeyword(word) for word in keywords):
        raise Refused(f"{name} is given a keyword that is no Python name")
    if inspect.isfunction(target):
        try:
            inspect.signature(target).bind(*args, **keywords)
        except TypeError as reason:
            raise Refused(f"{name} can't be called so: {reason}") from None
    return e.add(*make_call(target, args, keywords, unpacked=count > 1), count)


def _callable_named(e: Emission, name: str) -> Any:
    if function := names.registered(name):
        return function
    for target in e.model.targets.values():
        # `getattr` would hand a rule any Python object, and a class doesn't say which module.
        if target is not getattr and name in names.names_of(target):
            if isinstance(target, torch.nn.Module):
                modules = e.model.source.module.modules()  # type: ignore[union-attr]
                if sum(type(each) is type(target) for each in modules) > 1:
                    raise Refused(f"the model has several modules of class {name}")
            return target
    raise Refused(
        f"{name} is no torch operator, nor called by the model; write a neutral or an aten "
        "operator, import the library that defines it, "
        "or pass it to rewritelang.backends.fx.register"
    )


def _placed(
    schema: Schema, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """As on ONNX, a custom operator's operands fill the places that no keyword takes."""
    free = [name for name in schema.names if name not in keywords]
    if schema.name:
        return args, keywords
    types = dict(zip(schema.names, schema.types))
    lists = [place for place, name in enumerate(free) if types[name] == "List[Tensor]"]
    if lists and not any(isinstance(arg, list | tuple) for arg in args):
        start, end = lists[0], len(args) - sum(types[n] == "Tensor" for n in free[lists[0] :])
        args = [*args[:start], args[start:end], *args[end:]]
    if len(args) > len(free):
        return args, keywords
    nullable = {name for name, may in zip(schema.names, schema.nullable) if may}
    absent = [n for n, d in zip(schema.names, schema.defaults) if n in nullable and d is REQUIRED]
    return (), dict.fromkeys(absent) | dict(zip(free, args)) | dict(keywords)


def _operator_call(
    e: Emission, name: str, schemas: list[Schema], args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Call, list[Value]]:
    neighbour = next((arg.dtype for arg in args if isinstance(arg, Value) and arg.is_tensor), None)

    def converted(schema: Schema, parameter: str, arg: Any, numbers_as_tensors: bool) -> Any:
        kind = dict(zip(schema.names, schema.types)).get(parameter)
        if kind == "Tensor" and numbers_as_tensors and isinstance(arg, Number):
            return e.builder.literal(arg, neighbour)
        if not isinstance(arg, str):
            return arg
        if kind == "ScalarType":
            return torch_dtype(arg) or arg
        if kind == "Device":
            return next((d for d in (*e.model.devices, e.model.device) if str(d) == arg), arg)
        found = vars(torch).get(arg)
        return found if isinstance(found, _ENUMS.get(parameter, ())) else arg

    for loose in (False, True):
        for schema in schemas:
            ordered, by_name = _placed(schema, args, keywords)
            given = [converted(schema, p, arg, loose) for p, arg in zip(schema.names, ordered)]
            named = {p: converted(schema, p, arg, loose) for p, arg in by_name.items()}
            if found := choose_overload([schema], [*given, *ordered[len(given) :]], named):
                return make_call(schema.overload, found[1], unpacked=schema.returns_several)
    raise Refused(f"no overload of {name} takes these arguments")
