"""What a backend's schemas say of a native operator's parameters."""

import re
from functools import cache
from typing import Any, NamedTuple

from rewritelang.ir.ops import REQUIRED, Kind

_TORCH_KINDS = {
    "Tensor": Kind.TENSOR, "List[Tensor]": Kind.TENSORS, "number": Kind.NUMBER,
    "float": Kind.NUMBER, "int": Kind.INTEGER, "SymInt": Kind.INTEGER, "List[int]": Kind.INTS,
    "bool": Kind.FLAG, "str": Kind.STRING, "ScalarType": Kind.DTYPE,
}  # fmt: skip
_ONNX_KINDS = {1: Kind.NUMBER, 2: Kind.INTEGER, 3: Kind.STRING, 7: Kind.INTS}  # by AttributeProto
_ONNX_FLAG = re.compile(
    "is_|keep|trans|noop|allow|select|exclu|reverse|largest|sorted|upper|interleaved|ceil|count|fmod"
)


class Parameter(NamedTuple):
    """`kind` is None for one that can't be drawn. `length` is that of a list, if it is fixed."""

    name: str = ""
    kind: Kind | None = None
    is_required: bool = False
    length: int | None = None
    doc: str = ""


@cache
def overloads(backend: str, variant: Any, name: str) -> list[list[Parameter]]:
    """The parameters of each, in positional order. A custom operator may have no overload."""
    return _of_onnx(name, variant) if backend == "onnx" else _of_torch(name)


def _of_onnx(name: str, opset: int) -> list[list[Parameter]]:
    from rewritelang.backends.onnx.ops.schemas import signature

    known = signature(name, opset)
    if known is None:
        return []
    inputs = [
        Parameter(each, Kind.TENSOR, index not in known.optional_inputs)
        for index, each in enumerate(known.inputs)
    ]
    attributes = [
        Parameter(
            each,
            _onnx_kind(each, code),
            each in known.needed_attributes,
            doc=known.schema.attributes[each].description,
        )
        for each, code in known.attribute_types.items()
    ]
    return [inputs + attributes]


def _onnx_kind(name: str, code: int) -> Kind | None:
    """Flags and dtypes are integers in ONNX."""
    kind = _ONNX_KINDS.get(code)
    if kind is Kind.INTEGER and _ONNX_FLAG.match(name):
        return Kind.FLAG
    return Kind.DTYPE if name in ("to", "dtype", "output_dtype", "stash_type") else kind


def _of_torch(name: str) -> list[list[Parameter]]:
    from rewritelang.backends.fx.ops.names import computes_on_tensors, operators_named

    return [
        [
            Parameter(each, _TORCH_KINDS.get(kind), default is REQUIRED, length)
            for each, kind, default, length in zip(s.names, s.types, s.defaults, s.lengths)
        ]
        for s in filter(computes_on_tensors, operators_named(name))
    ]
