"""ONNX operators under their own names, on either side of a rule."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from rewritelang.backends.onnx.io.protos import CODES, Packed, kind_of, split_kind
from rewritelang.backends.onnx.model import Model, own_inputs
from rewritelang.backends.onnx.ops import spelling
from rewritelang.backends.onnx.ops.emission import Emission, stored_scalar
from rewritelang.backends.onnx.ops.schemas import NEWEST_OPSET, Signature, record, signature
from rewritelang.ir import Effect, Node, Number, Refused, Sym, Value, dims, dtypes
from rewritelang.ir.backend import NativeCall, NeedsOpset

_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "stash_type")
_LEAST_OUTPUTS = {"com.microsoft.EmbedLayerNormalization": 2}  # whatever the schema says


class _DtypeCode(int):
    """A dtype attribute, which a pattern may give as ONNX's number or by its name."""

    def __eq__(self, other: object) -> bool:
        return int(self) == (CODES.get(other) if isinstance(other, str) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def native_call(model: Model, node: Node) -> NativeCall:
    inputs, attrs = own_inputs(node), dict(node.attrs)
    known = model.signature(node.kind)
    names = list(known.inputs) if known else []
    stem = names.pop() if known and known.variadic else "input"
    names += [f"{stem}{index}" for index in range(len(inputs) - len(names))]
    values: dict[str, Any] = dict.fromkeys(names) | dict(zip(names, inputs))
    optional = {name for name in names if values[name] is None}
    for name in known.attribute_types if known else ():
        values[name] = known.defaults.get(name) if known else None
        optional.add(name)
    values |= attrs
    for name in _DTYPE_ATTRIBUTES if known else ():
        if type(values.get(name)) is int:
            values[name] = _DtypeCode(values[name])
    return NativeCall(values, frozenset(optional - attrs.keys()))


def emit_native(
    b: Emission, name: str, args: Sequence[Any], keywords: Mapping[str, Any], count: int
) -> Sequence[Value]:
    kind = kind_of(*split_kind(name))
    known = b.model.signature(kind)
    if known is None:
        return _custom(b, kind, args, keywords, count)
    names = [*known.inputs, *known.attribute_types]
    if known.variadic:
        last = len(known.inputs) - 1
        spread = [v for each in args[last:] for v in (each if _is_tensor_list(each) else [each])]
        inputs, attributes = [*args[:last], *spread], dict(keywords)
    else:
        if len(args) > len(names) or not keywords.keys().isdisjoint(names[: len(args)]):
            raise Refused(f"{kind} takes {', '.join(names)}")
        attributes = dict(zip(names, args)) | dict(keywords)
        inputs = [attributes.pop(each, None) for each in known.inputs]
    for key, value in attributes.items():
        if key in _DTYPE_ATTRIBUTES and isinstance(value, str):
            attributes[key] = CODES.get(value, value)
        elif isinstance(value, Value):
            attributes[key] = _tensor_attribute(key, value)
    operands = [
        each if isinstance(each, Value) else _operand(b, each, _dtype_for(b, known, inputs, i))
        for i, each in enumerate(inputs)
    ]
    if "num_outputs" in known.attribute_types:
        count = attributes.get("num_outputs") or count
    counts = known.output_counts
    count = min(max(count, counts.start), counts.stop - 1)
    return b.add(kind, operands, attributes, max(count, _LEAST_OUTPUTS.get(kind, 0)))[:count]


def _custom(
    b: Emission, kind: str, args: Sequence[Any], keywords: Mapping[str, Any], count: int
) -> Sequence[Value]:
    """A local function, or an operator that nothing is known of."""
    domain = split_kind(kind)[0]
    if kind in b.model.function_kinds:
        raise Refused(f"{kind} is rewritten for the calls it has, so none can be added")
    if not domain:
        later = (n for n in range(b.opset + 1, NEWEST_OPSET + 1) if signature(kind, n))
        if version := next(later, None):
            raise NeedsOpset(kind, version)
        raise Refused(f"ONNX has no operator {kind}")
    args = [v for each in args for v in (each if _is_tensor_list(each) else [each])]
    neighbours = [each.dtype for each in args if isinstance(each, Value)]
    dtype = neighbours[0] if neighbours else None
    inputs = [
        _operand(b, each, "i64" if isinstance(each, list | tuple) else dtype) for each in args
    ]
    given = sorted((key, value) for key, value in keywords.items() if value is not None)
    attrs = record((key, _untyped_attribute(key, value)) for key, value in given)
    return b.builder.add(kind, inputs, attrs, max(count, 1), Effect.OPAQUE)


def _is_tensor_list(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(each, Value) for each in given)


def _dtype_for(b: Emission, known: Signature, inputs: list[Any], index: int) -> str | None:
    """The dtype that numbers take in this input: that of a tensor of the same type variable."""
    variables = known.type_names[0]
    variables = variables + variables[-1:] * len(inputs)
    tensors = [(v, each.dtype) for v, each in zip(variables, inputs) if isinstance(each, Value)]
    for variable, dtype in tensors:
        if variable == variables[index]:
            return dtype
    allowed, given = known.allowed[variables[index]], inputs[index]
    numbers = given if isinstance(given, list | tuple) else [given]
    own = "bool" if isinstance(given, bool) else "f32" if float in map(type, numbers) else "i64"
    floats = [dtype for _, dtype in tensors if dtype in dtypes.FLOATS and own == "f32"]
    if variables[index] in known.type_names[1][:1] and b.builder.roots:
        floats.insert(0, b.builder.roots[0].outputs[0].dtype or own)
    return next((d for d in (*floats, own, "i32", "f32", *sorted(allowed)) if d in allowed), None)


def _operand(b: Emission, given: Any, dtype: str | None) -> Value | None:
    if given is None or isinstance(given, Value):
        return given
    if isinstance(given, Number):
        return b.builder.literal(given, dtype)
    if isinstance(given, Sym):
        return spelling.scalar(b, given)
    if not isinstance(given, list | tuple) or not all(isinstance(n, Number | Sym) for n in given):
        raise Refused(f"{given!r} is no tensor")
    if not dims.is_static(given):
        return spelling.vector(b, given)
    elements: Any = [b.builder.literal(number, dtype).const for number in given]
    numbers = [element.array() for element in elements]
    return b.builder.constant(np.array(numbers, dtypes.to_numpy(dtype or "i64")))


def _tensor_attribute(name: str, value: Value) -> Packed:
    if value.const is None:
        raise Refused(f"the attribute '{name}' needs a constant")
    tensor = numpy_helper.from_array(value.const.array())
    return Packed(helper.make_attribute(name, tensor).SerializeToString())


def _untyped_attribute(name: str, value: Any) -> Any:
    if isinstance(value, Value):
        return _tensor_attribute(name, value)
    if isinstance(value, Packed):
        return value
    elements = value if isinstance(value, list | tuple) else [value]
    wanted = next((each for each in (str, float) if each in map(type, elements)), int)
    stored = tuple(stored_scalar(each, wanted) for each in elements)
    return stored if elements is value else stored[0]
