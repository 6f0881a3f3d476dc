"""Finds a call's lifter and an operator's emitter."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewritelang.backends.forms import registrar
from rewritelang.backends.fx.io.source import Source
from rewritelang.backends.fx.ops.arguments import Arguments
from rewritelang.backends.fx.ops.calls import aten
from rewritelang.backends.fx.ops.emission import Emission, as_number
from rewritelang.backends.fx.ops.traits import VIEW_COPIES
from rewritelang.backends.fx.types.tensors import TORCH_DTYPES
from rewritelang.ir import Graph, Node, Refused, Value, dtypes, tensors_in
from rewritelang.ir.ops import OPS, Op
from rewritelang.ir.traits import Trait
from rewritelang.ir.types import need

Ints = tuple[int, ...]
Lifted = tuple[Any, ...]  # the operator's name, then its arguments
Lifter = Callable[[Arguments], Lifted]
_LIFTERS: dict[str, Lifter] = {}
_EMITTERS: dict[str, Callable[..., Any]] = {}  # each takes the emission, then what a lifter gives
lifts, emits = registrar(_LIFTERS), registrar(_EMITTERS)
SUMMED_AS_THEY_ARE = (*dtypes.FLOATS, "i64")  # torch sums narrower integers in an i64
STORAGE_ONLY = ("u16", "u32", "u64")  # torch has almost no kernels for these
# Torch gives these the dtype of their operands, or fails; others need to know it not to promote.
_NEVER_PROMOTE = {
    "cast", "neg", "abs", "relu", "gelu", "silu", "mish", "elu", "leaky_relu", "hardswish",
    "hardsigmoid", "softplus", "softmax", "log_softmax", "mean", "amax", "amin", "matmul", "addmm",
    "linear", "attention", "pad", "max_pool", "tril", "triu",
} | {name for name, op in OPS.items() if op.rearranges and op.tensor_places}  # fmt: skip
_ON_ANY_DTYPE = {"cast", "full", "quantize", "dequantize"} | {
    name for name, op in OPS.items() if op.rearranges and Trait.MAY_FAIL not in op.traits
}


def lift(node: Node, graph: Graph, source: Source) -> tuple[Op, Sequence[Any]] | None:
    packet = node.kind.rpartition(".")[0]
    lifter = _LIFTERS.get(VIEW_COPIES.get(node.attrs.name, node.attrs.name) or packet)
    if lifter is None or not node.attrs.schema or not node.outputs[0].is_tensor:
        return None
    arguments = Arguments(node, graph, source)
    try:
        name, *args = lifter(arguments)
    except KeyError:  # an overload with other parameters
        return None
    if name not in _NEVER_PROMOTE and None in [value.dtype for value in node.operands()]:
        listed = [tuple(arg) if isinstance(arg, list) else arg for arg in args]
        need(all(value.dtype for value in tensors_in(listed)))
    return (OPS[name], args) if arguments.all_understood() else None


def emit(e: Emission, op: Op, args: tuple[Any, ...]) -> Sequence[Value]:
    must_have(op.name in _EMITTERS, f"operator for {op.name}")
    for dtype in (value.dtype for value in tensors_in(args)):
        runs = dtype is None or dtype in dtypes.COMPUTABLE and dtype not in STORAGE_ONLY
        is_stored = dtype not in dtypes.PACKED or op.traits & (Trait.QUANTIZES | Trait.QUANTIZED)
        must_have(is_stored and (runs or op.name in _ON_ANY_DTYPE), f"{op.name} on {dtype}")
    results = _EMITTERS[op.name](e, op.name, *args)
    return results if op.multiple else [results]


def direct(*names: str) -> None:
    """Spells operators whose ATen namesakes start with the same parameters."""

    def parameters(name: str) -> list[str]:
        return aten(name).names[: len(OPS[name].params)]

    lifts(*names)(lambda a: (a.name, *map(a.__getitem__, parameters(a.name))))
    emits(*names)(lambda e, name, *args: e.aten(name, **dict(zip(parameters(name), args))))


def must_have(condition: object, what: str) -> None:
    if not condition:
        raise Refused(f"torch has no {what}")


def as_torch(dtype: str) -> torch.dtype:
    must_have(dtype in TORCH_DTYPES, f"dtype {dtype}")
    return TORCH_DTYPES[dtype]


def scalar(e: Emission, number: float, dtype: str | None) -> Any:
    """A parameter that torch converts to the dtype, which fails on overflow."""
    converted = as_number(e.builder.literal(number, dtype))
    low, high = dtypes.limits(dtype)
    must_have(low <= converted <= high or not math.isfinite(converted), f"{number} as {dtype}")
    return converted
