"""Writes a model whose inputs and outputs rules have changed."""

from collections.abc import Sequence

from onnx import GraphProto, ModelProto, ValueInfoProto

from rewritelang.backends.onnx.io import protos
from rewritelang.backends.onnx.io.writing import write
from rewritelang.backends.onnx.model import Model
from rewritelang.ir import Dim, Graph, Sym, dims
from rewritelang.ir.backend import Port


def written(
    model: Model, main: Graph, inputs: Sequence[Port], outputs: Sequence[Port]
) -> ModelProto:
    """The model is used up. What stays as it was keeps its declaration."""
    model.require_free_border()
    source, values = model.main, main.native.values
    names = _size_names(source, main, inputs)

    def declared(port: Port, before: Sequence[ValueInfoProto]) -> ValueInfoProto:
        old = next((each for each in before if each.name == port.name), None)
        if old and values[port.name].current() is port.value:
            return old
        return ValueInfoProto(name=port.name, type=protos.type_proto(port.value.type, names.get))

    shell = GraphProto()
    protos.copy_except(source, shell, ("node", "initializer", "input", "output", "value_info"))
    stored = {tensor.name: shell.initializer.add(name=tensor.name) for tensor in source.initializer}
    shell.input.extend(declared(port, source.input) for port in inputs)
    shell.input.extend(each for each in source.input if each.name in stored)
    shell.output.extend(declared(port, source.output) for port in outputs)
    border = {port.name for port in (*inputs, *outputs)}
    shell.value_info.extend(each for each in source.value_info if each.name not in border)
    for port in inputs:
        values[port.name], port.value.name = port.value, port.name
    model.names |= border
    model.main = main.native.proto = shell
    return write(model, main)


def _size_names(source: GraphProto, main: Graph, inputs: Sequence[Port]) -> dict[Dim, str]:
    """As the model declared them. A size that ties two axes of the inputs needs a name."""
    sizes = [size for port in inputs for size in port.value.shape or () if isinstance(size, Sym)]
    names: dict[Dim, str] = {
        n: str(n) for n in sizes if str(n).isidentifier() or sizes.count(n) > 1
    }
    for each in (*source.output, *source.input):
        shape = main.native.values[each.name].shape or ()
        for size, dim in zip(shape, each.type.tensor_type.shape.dim):
            if dim.dim_param and isinstance(size, Sym):
                names[size] = dim.dim_param
    return names


def bounds_of(inputs: Sequence[Port]) -> dict[str, tuple[int, int | None]]:
    """Those that the user gave, by the places that their sizes have now."""
    return {
        f"{port.name}:{axis}": (int(size.low), int(size.high))
        for port in inputs
        for axis, size in enumerate(port.value.shape or ())
        if isinstance(size, Sym) and (size.low, size.high) != (0, dims.LARGEST_SIZE)
    }
