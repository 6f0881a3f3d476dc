"""ONNX's records of types and attributes in our terms, and ways to walk and copy its messages."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
)

from rewritelang.backends.onnx.io import wire
from rewritelang.ir import Dim, Sym, TensorType

_SHORT_NAMES = {"float": "f32", "double": "f64"}


def dtype_named(name: str) -> str:
    """Our name for one of ONNX's: `FLOAT16` is `f16`, and `tensor(int4)` is `i4`."""
    name = name.lower().removeprefix("tensor(").removesuffix(")")
    return _SHORT_NAMES.get(name) or (
        name.replace("float", "f").replace("uint", "u").replace("int", "i")
    )


DTYPES: dict[int, str] = {n: dtype_named(name) for name, n in TensorProto.DataType.items() if n}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def tensor_type(proto: TypeProto, named_size: Callable[[str], Dim]) -> TensorType:
    """`named_size` is asked for each size that isn't a number; an unnamed one has the name ""."""
    tensor = proto.tensor_type
    dtype = DTYPES.get(tensor.elem_type)
    if not tensor.HasField("shape"):
        return TensorType(dtype)
    shape = (
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else named_size(dim.dim_param)
        for dim in tensor.shape.dim
    )
    return TensorType(dtype, tuple(shape))


def type_proto(
    known: TensorType, size_name: Callable[[Sym], str | None] | None = None
) -> TypeProto:
    proto = TypeProto()
    if known.dtype is not None:
        proto.tensor_type.elem_type = CODES[known.dtype]
        if known.shape is not None:
            shape = proto.tensor_type.shape
            shape.SetInParent()
            for size in known.shape:
                if isinstance(size, Sym):
                    shape.dim.add(dim_param=size_name(size) if size_name else None)
                else:
                    shape.dim.add(dim_value=size if 0 <= size < 2**63 else None)
    return proto


class Packed(NamedTuple):
    """A serialized attribute that isn't numbers or text, or that refers to a function's own."""

    data: bytes

    def unpacked(self) -> AttributeProto:
        return AttributeProto.FromString(self.data)


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def as_bytes(value: Any) -> Any:
    """An attribute's value with its text encoded as it was read."""
    if isinstance(value, tuple):
        return tuple(map(as_bytes, value))
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


_PLAIN_VALUES: dict[int, Callable[[AttributeProto], Any]] = {
    AttributeProto.INT: lambda proto: proto.i,
    AttributeProto.FLOAT: lambda proto: proto.f,
    AttributeProto.STRING: lambda proto: _text(proto.s),
    AttributeProto.INTS: lambda proto: tuple(proto.ints),
    AttributeProto.FLOATS: lambda proto: tuple(proto.floats),
    AttributeProto.STRINGS: lambda proto: tuple(map(_text, proto.strings)),
}


def attribute_value(proto: AttributeProto) -> Any:
    """A hashable value: a number, a string, a tuple of them, or `Packed`."""
    plain = _PLAIN_VALUES.get(proto.type)
    return plain(proto) if plain and not proto.ref_attr_name else Packed(proto.SerializeToString())


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


@lru_cache(maxsize=1 << 10)  # all nodes of a kind then share one string
def kind_of(domain: str, op_type: str, overload: str = "") -> str:
    prefix = {"": "onnx", "ai.onnx": "onnx", "onnx": "custom.onnx"}.get(domain, domain)
    return f"{prefix}.{op_type}:{overload}" if overload else f"{prefix}.{op_type}"


def split_kind(kind: str) -> tuple[str, str]:
    """The domain and the operator's name."""
    prefix, _, op_type = kind.rpartition(".")
    return {"onnx": "", "ai.onnx": "", "custom.onnx": "onnx"}.get(prefix, prefix), op_type


def bodies_of(node: NodeProto) -> list[GraphProto]:
    bodies = []
    for attribute in node.attribute[:]:
        if attribute.type == AttributeProto.GRAPH and not attribute.ref_attr_name:
            bodies.append(attribute.g)
        elif attribute.type == AttributeProto.GRAPHS:
            bodies.extend(attribute.graphs)
    return bodies


def graphs_in(roots: Iterable[GraphProto | FunctionProto]) -> Iterator[Any]:
    """These and all bodies within them. The caller may edit each before its bodies come."""
    for root in roots:
        yield root
        yield from graphs_in(body for node in root.node for body in bodies_of(node))


def training_graphs(model: ModelProto) -> list[GraphProto]:
    return [g for info in model.training_info for g in (info.initialization, info.algorithm)]


def all_graphs(model: ModelProto) -> Iterator[Any]:
    return graphs_in([model.graph, *model.functions, *training_graphs(model)])


def tensors_of(model: ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Every tensor, and whether it is a weight, which runtimes can load from a data file."""
    for graph in all_graphs(model):
        sparse = []
        holders = [(n.op_type, attribute) for n in graph.node for attribute in n.attribute[:]]
        if isinstance(graph, GraphProto):
            yield from ((tensor, True) for tensor in graph.initializer)
            sparse = list(graph.sparse_initializer)
        else:
            holders += [("", default) for default in graph.attribute_proto]
        for op_type, attribute in holders:
            if attribute.HasField("t"):
                yield attribute.t, op_type == "Constant"
            elif attribute.type not in _PLAIN_VALUES:
                yield from ((tensor, False) for tensor in attribute.tensors)
                sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
        yield from ((part, False) for each in sparse for part in (each.values, each.indices))


def drop(field: Any, is_unwanted: Callable[[Any], object]) -> None:
    """Removes items from a repeated field."""
    for index in reversed(range(len(field))):
        if is_unwanted(field[index]):
            del field[index]


def encoded(entry: Any) -> str:
    """Metadata is text, so numbers and lists are kept as JSON."""
    return entry if isinstance(entry, str) and decoded(entry) == entry else json.dumps(entry)


def decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def copy_except(source: Any, target: Any, skipped: Collection[str]) -> None:
    for field, value in source.ListFields():
        if field.name in skipped:
            continue
        if isinstance(value, bytes):  # text that isn't UTF-8 can be parsed but not assigned
            target.MergeFromString(wire.header(field.number, len(value)) + value)
        elif isinstance(value, str | int | float):
            setattr(target, field.name, value)
        else:
            getattr(target, field.name).MergeFrom(value)
