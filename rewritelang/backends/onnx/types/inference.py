"""Result types of nodes that have no neutral form.

Three sources fill in what is still unknown, in turn: our own shape functions, ONNX's inference for
the one node, and the dtype that the model declares. Where there is a function of our own, ONNX
gives only dtypes.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import onnx
from onnx import NodeProto, TensorProto, TypeProto

from rewritelang.backends.onnx.io import protos
from rewritelang.backends.onnx.io.writing import node_proto
from rewritelang.backends.onnx.model import Model, steering_data
from rewritelang.backends.onnx.ops.schemas import Signature
from rewritelang.backends.onnx.types.control import Bodies
from rewritelang.backends.onnx.types.shapes import TYPED_KINDS, own_types
from rewritelang.ir import Dim, Node, Sym, TensorType, Value, dims

_REJECTIONS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


class Inference:
    def __init__(self, model: Model, bodies: Bodies) -> None:
        self._model = model
        self._bodies = bodies
        self._answers: dict[Hashable, list[TypeProto]] = {}

    def infer(self, node: Node) -> None:
        known = self._model.signature(node.kind)
        if node.kind in self._model.functions:
            self._bodies.type_call(node)
        elif node.bodies:
            fill(node.outputs, self._bodies.result_types(node) if known else ())
        elif known is not None and known.fits(node.inputs, node.attrs, len(node.outputs)):
            fill(node.outputs, own_types(node, known))
            if known.standard and any(v.dtype is None or v.shape is None for v in node.outputs):
                found = self._from_onnx(node, known)
                own = node.kind in TYPED_KINDS
                fill(node.outputs, (TensorType(each.dtype) if own else each for each in found))
        for value in node.outputs:
            value.dtype = value.dtype or self._model.declared_dtypes.get(value)

    def rejects(self, node: Node, old: Value, new: Value) -> bool:
        """Whether ONNX's inference takes the node as it is, but not with `new` for `old`."""
        known = self._model.signature(node.kind)
        if not known or not known.standard or node.bodies:
            return False
        if not known.fits(node.inputs, node.attrs, len(node.outputs)):
            return False

        def is_taken(inputs: list[Value | None]) -> bool:
            call = Node(node.kind, inputs, [Value() for _ in node.outputs], node.attrs)
            return bool(self._from_onnx(call, known))

        return not is_taken([new if v is old else v for v in node.inputs]) and is_taken(node.inputs)

    def _from_onnx(self, node: Node, known: Signature) -> list[TensorType]:
        """Symbolic sizes go through under names that count them, so that like nodes ask once."""
        names: dict[Sym, str] = {}
        asked: list[Hashable] = []
        for value in node.inputs:
            if value is None:
                asked.append(None)
            elif value.dtype is not None:
                shape: Hashable = value.shape and tuple(
                    names.setdefault(n, f"s{len(names)}") if isinstance(n, Sym) else n
                    for n in value.shape
                )
                asked.append((value.dtype, shape, steering_data(value)))
            elif isinstance(value.native, TypeProto) and value.native.WhichOneof("value"):
                asked.append(value.native.SerializeToString())
            else:
                return []
        key = node.kind, node.attrs, len(node.outputs), *asked
        if key not in self._answers:
            self._answers[key] = self._ask(node, known, names)
        sizes: dict[str, Dim] = {name: size for size, name in names.items()}
        for value, answer in zip(node.outputs, self._answers[key]):
            if answer.WhichOneof("value") not in (None, "tensor_type"):
                value.native = _without_shapes(answer)
        return [
            protos.tensor_type(answer, lambda name: sizes.get(name) or dims.symbol())
            for answer in self._answers[key]
        ]

    def _ask(self, node: Node, known: Signature, names: dict[Sym, str]) -> list[TypeProto]:
        proto = NodeProto()
        node_proto(node, known, proto)
        proto.output.extend(f"o{index}" for index in range(len(node.outputs)))
        types, data = {}, dict[str, TensorProto]()
        for index, value in enumerate(node.inputs):
            proto.input.append(name := f"i{index}" if value else "")
            if value is not None and value.dtype is None:
                types[name] = _without_shapes(value.native)
            elif value is not None:
                types[name] = protos.type_proto(value.type, names.__getitem__)
                if value.const is not None and steering_data(value) is not None:
                    data[name] = onnx.numpy_helper.from_array(value.const.array())
        imports = [onnx.helper.make_opsetid(*each) for each in self._model.opsets.items()]
        try:
            found = onnx.shape_inference.infer_node_outputs(
                known.schema, proto, types, data, None, imports
            )
        except (*_REJECTIONS, RuntimeError, IndexError):
            return []
        return [found.get(name, TypeProto()) for name in proto.output]


def fill(values: Iterable[Value], types: Iterable[TensorType]) -> None:
    for value, found in zip(values, types):
        value.learn_type(found)


def _without_shapes(container: TypeProto) -> TypeProto:
    """A sequence's or optional's elements may change shape, so only their dtype is followed."""
    inner = result = TypeProto.FromString(container.SerializeToString())
    while (field := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, field).elem_type
    if field == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return result
