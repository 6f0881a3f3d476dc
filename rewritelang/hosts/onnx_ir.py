"""Models of `onnx_ir`, and torch's `ONNXProgram`, which holds one.

The graph goes through a ModelProto in which each large tensor is a token, so no weight is copied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from rewritelang import backends
from rewritelang.backends.onnx.backend import OnnxBackend
from rewritelang.backends.onnx.io import wire
from rewritelang.backends.onnx.io.storage import Payload, Store, bytes_of
from rewritelang.errors import InputError
from rewritelang.ir import Constant


class IrPass(ir.passes.FunctionalPass):
    """`result` is that of the latest call."""

    def __init__(self, apply: Callable[[Any], tuple[Any, bool]]) -> None:
        self.result: Any = None
        self._apply = apply

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.result, is_modified = self._apply(model)
        return ir.passes.PassResult(self.result.model, is_modified)


def open_model(model: Any, **options: Any) -> OnnxBackend:
    weights = _Weights(model)
    try:
        hollow = (model if isinstance(model, ir.Model) else model.model).clone()
        _swap_tensors(hollow, weights.stand_in)
        proto = ir.serde.serialize_model(hollow)
    except (RuntimeError, ValueError) as error:
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise InputError(f"onnx_ir can't serialize the model: {reason}") from None
    return backends.open_model(proto, _IrBackend, store=weights, **options)


class _IrBackend(OnnxBackend):
    def export(self) -> Any:
        """It shares every unchanged weight with the original."""
        weights = self._model.store
        assert isinstance(weights, _Weights)
        model = ir.serde.deserialize_model(self._written())
        _swap_tensors(model, weights.behind_stand_in)
        source = weights.source
        return (
            model if isinstance(source, ir.Model) else type(source)(model, source.exported_program)
        )


class _Weights(Store):
    """Knows the original tensor behind each token."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.source = source
        self._tensors: dict[Payload, ir.TensorProtocol] = {}

    def stand_in(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        if isinstance(tensor, ir.ExternalTensor):
            payload = self._in_file(tensor)
        else:
            payload = Constant("u8", (tensor.nbytes,), partial(_bytes, tensor))
        self._tensors[payload] = tensor
        data = self.token(payload) if tensor.nbytes >= wire.LARGE else bytes_of(payload)
        proto = TensorProto(name=tensor.name, doc_string=tensor.doc_string, raw_data=data)
        proto.data_type = tensor.dtype.value
        proto.dims.extend(tensor.shape.numpy())
        for key, value in tensor.metadata_props.items():
            proto.metadata_props.add(key=key, value=value)
        return ir.serde.TensorProtoTensor(proto)

    def behind_stand_in(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.serde.TensorProtoTensor):
            return tensor
        if (payload := self.payload(tensor.raw)) is None:
            return tensor
        if payload in self._tensors:
            return self._tensors[payload]
        assert isinstance(payload, Constant)
        return ir.Tensor(np.asarray(payload.array(), order="C"), tensor.dtype, name=tensor.name)

    def _in_file(self, tensor: ir.ExternalTensor) -> Payload:
        """Read where it lies. The file is noted, so that saving never overwrites it."""
        folder = Store(Path(tensor.base_dir, "model.onnx"))
        payload = folder.payload(ir.serde.serialize_tensor(tensor))
        assert payload is not None
        self.data_files.update({str(path): path for path in folder.data_files.values()})
        return payload


def _bytes(tensor: ir.TensorProtocol) -> np.ndarray:
    """A view of the tensor's own memory, unless ONNX packs its elements or it has gaps."""
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)


def _swap_tensors(model: ir.Model, swap: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    for graph in _graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = swap(value.const_value)
        for node in graph:
            for name, held in list(node.attributes.items()):
                if held.type == ir.AttributeType.TENSOR and not held.is_ref():
                    tensor = swap(held.as_tensor())
                    node.attributes[name] = ir.AttrTensor(name, tensor, held.doc_string)


def _graphs(model: ir.Model) -> Iterator[ir.Graph]:
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        yield top
        yield from top.subgraphs()
