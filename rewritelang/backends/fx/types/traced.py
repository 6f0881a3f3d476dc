"""Types for a graph whose metadata has none, or only those of one example."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx, nn

from rewritelang.backends.fx.io.source import original_target
from rewritelang.backends.fx.memory.effects import is_pure_python
from rewritelang.backends.fx.ops.calls import Call
from rewritelang.backends.fx.types.symbols import SIZE_ARITHMETIC, Symbols, hold_sizes
from rewritelang.backends.fx.types.tensors import dtype_name
from rewritelang.ir import Node, Value

_RANK_DEMANDED = {nn.BatchNorm2d: 4, nn.BatchNorm3d: 5}
_TENSOR_ATTRIBUTES = ("T", "mT", "H", "mH", "data", "real", "imag", "grad", "values", "indices")
_NUMBER_METHODS = ("size", "dim", "numel", "item", "tolist", "stride", "is_contiguous")


def describe_input(
    value: Value, node: fx.Node, examples: Mapping[fx.Node, Any], symbols: Symbols
) -> Any:
    """Type a placeholder, and give its example or default."""
    example = examples.get(node, node.args[0] if node.args else None)
    if isinstance(example, torch.Tensor):
        _take_example(value, example, symbols, with_rank=True)
    elif node in examples or node.args or node.type in (int, float, bool, str):
        value.is_tensor = False
    return example


def describe_call(
    node: Node, examples: Mapping[fx.Node, Any], symbols: Symbols, read: Callable[[], None]
) -> None:
    """Type a node's outputs by its neutral form, and where that says nothing by the example run."""
    call: Call = node.attrs
    inputs = node.operands()
    _pin_operand(node, symbols)
    if _gives_no_tensor(call, inputs):
        node.outputs[0].is_tensor = False
    for value in node.outputs:
        if value.native in examples and not isinstance(examples[value.native], torch.Tensor):
            value.is_tensor = False
    read()
    if call.schema and call.schema.written == ["self"]:
        if "inplace_view" in call.schema.tags:
            inputs[0].shape = None
        node.outputs[0].dtype, node.outputs[0].shape = inputs[0].type
    # Whether squeeze drops an axis depends on its size, which an example doesn't settle.
    ranks_follow = "squeeze" not in node.kind.replace("unsqueeze", "") and all(
        value.shape is not None for value in inputs if value.is_tensor
    )
    for value in node.outputs:
        if isinstance(example := examples.get(value.native), torch.Tensor):
            value.is_tensor = True
            _take_example(value, example, symbols, ranks_follow)
    node.stale = True


def follow_sizes(node: Node) -> None:
    """Give a call that asks for sizes, or computes on them, its `contents`."""
    call: Call = node.attrs
    target, result = call.target, node.outputs[0]
    args = call.filled(node.inputs)[0]
    if not args or result.contents is not None or call.unpacked:
        return
    first = args[0]
    shape = first.shape if isinstance(first, Value) and first.is_tensor else None
    known = [_sizes(arg) for arg in args]
    if shape is not None and call.name == "sym_size" and type(args[1]) is int:
        hold_sizes(result, shape[args[1]])
    elif shape is not None and (target == "size" or target is getattr and args[1] == "shape"):
        if len(node.inputs) == 1:
            hold_sizes(result, shape)
    elif target is operator.getitem and isinstance(known[0], list) and len(node.inputs) == 1:
        hold_sizes(result, known[0][args[1]])
    elif is_pure_python(target) and target in SIZE_ARITHMETIC and None not in known:
        lists = [isinstance(each, list) for each in known]
        if not any(lists) or (all(lists) and target is operator.add):
            hold_sizes(result, SIZE_ARITHMETIC[target](*known))


def _sizes(arg: Any) -> Any:
    if isinstance(arg, Value):
        return None if arg.is_tensor or arg.contents is None else arg.contents.tolist()
    if isinstance(arg, tuple):
        items = [_sizes(item) for item in arg]
        return None if any(item is None or isinstance(item, list) for item in items) else items
    return arg if type(arg) is int else None


def _gives_no_tensor(call: Call, inputs: list[Value]) -> bool:
    if call.schema:
        return not any("Tensor" in kind for kind in call.schema.returns)
    if call.target is getattr:
        return call.args[1] not in _TENSOR_ATTRIBUTES
    if call.target is len or (isinstance(call.target, str) and call.target in _NUMBER_METHODS):
        return True
    if call.target is operator.getitem:
        sequence = None if inputs[0].is_tensor else inputs[0].producer
        return sequence is not None and _gives_no_tensor(sequence.attrs, sequence.operands())
    return is_pure_python(call.target) and not any(value.is_tensor for value in inputs)


def _take_example(value: Value, example: torch.Tensor, symbols: Symbols, with_rank: bool) -> None:
    value.dtype = dtype_name(example.dtype)  # under autocast, the neutral form has another
    if value.shape is None and with_rank:
        value.shape = symbols.free_shape(value.name, example.ndim)


def _of_one_type(value: Value) -> Iterator[Value]:
    """The value and those that it comes from by calls that never change a type."""
    yield value
    while (node := value.producer) and node.op and node.op.elementwise and not node.op.dtype:
        if len(node.inputs) > 1:
            return
        yield (value := node.operands()[0])


def _pin_operand(node: Node, symbols: Symbols) -> None:
    """A layer runs only on its weight's dtype and width, and some norms only on one rank."""
    call: Call = node.attrs
    is_conv = call.name.startswith("conv") and call.name.endswith(("1d", "2d", "3d"))
    if len(node.inputs) < 2 or not (is_conv or call.name in ("linear", "batch_norm")):
        return
    x, weight = node.operands()[:2]
    source: fx.Node = node.native.node
    if x.shape is None:
        demanding = source.users if is_conv else [source]
        ranks = [_RANK_DEMANDED.get(type(original_target(each))) for each in demanding]
        if rank := next(filter(None, ranks), None):
            shape = symbols.free_shape(x.name, rank)
            for value in _of_one_type(x):
                value.shape = shape
    if call.name == "batch_norm":
        return
    for value in _of_one_type(x) if x.dtype is None else ():
        value.dtype = weight.dtype
    if x.shape and weight.shape and x.producer is None and len(x.users) == 1:
        # Only before anything has been derived from the size that this replaces.
        if call.name == "linear":
            x.shape = (*x.shape[:-1], weight.shape[-1])
        elif x.rank == weight.rank:
            transposed = "transpose" in call.name
            width = weight.shape[0] if transposed else weight.shape[1] * call.argument("groups")
            x.shape = (x.shape[0], width, *x.shape[2:])
