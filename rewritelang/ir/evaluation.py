"""The results of a call on constants, as the model's runtime would give them.

NumPy computes only where it is known to give the same bits. It spares starting the runtime for the
arithmetic on sizes and the moving of weights that most folds are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from rewritelang.ir import Constant, Node, TensorType, Unknown, Value, dtypes, tensors_in
from rewritelang.ir.constant import HALVES, KEPT_BYTES
from rewritelang.ir.op import mapped
from rewritelang.ir.ops import OPS, Op
from rewritelang.ir.semantics import CannotRun, Semantics
from rewritelang.ir.traits import Trait

Arrays = list[np.ndarray]
Emit = Callable[[tuple], Sequence[Node]]
_CONST = attrgetter("const")
# A large constant is computed when it is written; a longer chain is run at once instead.
_LONGEST_LAZY_CHAIN = 24
_SUMMARY = 64  # a result this many times smaller than its operands, such as each column's peak


def evaluate(
    backend: Semantics,
    op: Op,
    args: tuple,
    results: Sequence[TensorType],
    emit: Emit,
    stays_lazy: bool = False,
) -> list[Constant] | None:
    """The results of a call that `is_computable`; None if it would fail at run time.

    `emit` gives the call on some arguments as native nodes, or none if the backend can't write it.
    Without a kernel the operator's reference decides, but not for padding that no runtime takes.
    With `stays_lazy`, much more is computed again and again, so that no large step is ever kept;
    only a summary of a weight is.
    """
    run = partial(_evaluate, backend, op, emit, stays_lazy)
    if op.rearranges and not any(each.const and each.const.unrounded for each in tensors_in(args)):
        return run(args, results)
    return _with_excess_precision(backend, run, args, results)


def evaluate_native(backend: Semantics, node: Node) -> list[Constant] | None:
    """Likewise for a node that has no neutral form."""

    def run(inputs: tuple, results: Sequence[TensorType]) -> list[Constant] | None:
        call = node
        if list(inputs) != node.inputs:
            call = Node(node.kind, inputs, [Value(*each) for each in results], node.attrs)
        arrays = backend.evaluate(call)
        return None if arrays is None else list(map(Constant.of, arrays))

    types = [value.type for value in node.outputs]
    return _with_excess_precision(backend, run, tuple(node.inputs), types)


def _with_excess_precision(
    backend: Semantics,
    run: Callable[[tuple, Sequence[TensorType]], list[Constant] | None],
    args: tuple,
    results: Sequence[TensorType],
) -> list[Constant] | None:
    """onnxruntime computes float16 in float32, and doesn't round between one node and the next."""
    constants = run(args, results)
    halves = [each.const for each in tensors_in(args) if each.const and each.dtype == "f16"]
    if not (constants and halves and isinstance(backend, Semantics) and backend.widens_half):
        return constants
    types = [each._replace(dtype="f32") if each.dtype == "f16" else each for each in results]
    continues = any(each.unrounded for each in halves)
    if not continues and types == list(results):
        return constants
    for index, wide in enumerate(run(mapped(_widened, Value, args), types) or ()):
        dtype = constants[index].dtype
        if continues:
            constants[index] = _converted(wide, dtype)
        if wide.dtype != dtype and not _are_equal(wide, constants[index]):
            constants[index].unrounded = wide
    return constants


def _evaluate(
    backend: Semantics,
    op: Op,
    emit: Emit,
    stays_lazy: bool,
    args: tuple,
    results: Sequence[TensorType],
) -> list[Constant] | None:
    dtype: Any = results[0].dtype
    operands = mapped(_CONST, Value, tuple(tensors_in(args)))
    reference = partial(op.compute, mapped(_CONST, Value, args), dtype)
    is_exact = _is_exact(backend, op, args, dtype)
    nodes = () if is_exact else emit(args)
    needs_kernel = not is_exact and Trait.PADS in op.traits

    def run() -> Arrays:
        if nodes and (arrays := _run(backend, nodes, results)):
            return arrays
        if needs_kernel:
            raise Unknown
        return reference()

    if Trait.DIVIDES in op.traits and dtype in dtypes.INTEGERS and not operands[1].array().all():
        return None
    constants = [
        Constant(*each, partial(_nth, run, index), sources=operands)  # type: ignore[arg-type]
        for index, each in enumerate(results)
    ]
    kept, longest = KEPT_BYTES, _LONGEST_LAZY_CHAIN
    if stays_lazy:
        kept, longest = max(kept, sum(each.nbytes for each in operands) // _SUMMARY), 10 * longest
    is_large = sum(each.nbytes for each in constants) > kept
    may_fail = (
        needs_kernel or Trait.MAY_FAIL in op.traits or not all(each.size for each in operands)
    )
    if is_large and not may_fail and _chain_length(operands) < longest:
        return constants
    try:
        return [Constant.of(array) for array in run()]
    except (Unknown, IndexError, ValueError, OverflowError):
        return None


def _is_exact(backend: Semantics, op: Op, args: Sequence[Any], dtype: str) -> bool:
    """Whether the reference gives the runtime's bits."""
    if not isinstance(backend, Semantics):  # the fuzzer's stand-in, whose nodes are never run
        return True
    operands, traits = tensors_in(args), op.traits | backend.traits_named(op.name)
    if op.rearranges or (Trait.PADS in traits and "constant" in args):
        return True
    if Trait.CONVERTS in traits:
        return _is_exact_cast(args[0].const, dtype)
    if Trait.CRASHES_IF_EMPTY in traits and not all(v.const and v.const.size for v in operands):
        return True
    # On floats, these differ in the sign of a zero or in how they round.
    if dtype not in dtypes.FLOATS and (not operands or (op.elementwise and Trait.STEADY in traits)):
        return True
    has_wider_literal = any(each.const and each.const.has_wider_literal for each in operands)
    return Trait.BIT_EXACT in traits and not has_wider_literal


def _is_exact_cast(x: Constant, wanted: str) -> bool:
    """Runtimes reach half precision by way of float32, and differ on floats out of range."""
    if wanted in HALVES:
        return dtypes.holds("f32", x.dtype) or (wanted == "f16" and x.dtype in dtypes.INTEGERS)
    if wanted not in dtypes.INTEGERS or x.dtype not in dtypes.FLOATS:
        return True
    low, high = dtypes.limits(wanted)
    return x.size <= 16 and all(low <= float(each) <= high for each in x.head())


def _run(backend: Semantics, nodes: Sequence[Node], results: Sequence[TensorType]) -> Arrays | None:
    """The first outputs of the last node, or for several results, those that no node reads."""
    try:
        if len(nodes) > 1:
            read = {value for node in nodes for value in node.inputs}
            givers = nodes if results[1:] else nodes[-1:]
            outputs = [value for node in givers for value in node.outputs if value not in read]
            arrays = backend.fragment([], nodes, outputs)([])
        else:
            arrays = backend.evaluate(nodes[0]) or []
    except CannotRun:
        return None
    del arrays[len(results) :]
    found = [TensorType(dtypes.from_numpy(array.dtype), array.shape) for array in arrays]
    return arrays if found == list(results) else None


def _widened(value: Value) -> Value:
    if value.const is None or value.dtype != "f16":
        return value
    return Value.of(value.const.unrounded or _converted(value.const, "f32"))


def _are_equal(a: Constant, b: Constant) -> bool:
    """Large ones aren't computed to find out."""
    return a.nbytes <= KEPT_BYTES and np.array_equal(a.array(), b.array(), equal_nan=True)


def _converted(constant: Constant, dtype: str) -> Constant:
    cast = partial(OPS["cast"].compute, (constant, dtype), dtype)
    return Constant(dtype, constant.shape, partial(_nth, cast, 0), sources=(constant,))


def _nth(run: Callable[[], Arrays], index: int) -> np.ndarray:
    return run()[index]


def _chain_length(sources: Iterable[Constant]) -> int:
    return sum(1 + _chain_length(source.sources) for source in sources)
