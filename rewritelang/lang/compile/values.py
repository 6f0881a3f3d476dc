"""What the language's operators do to its values: numbers, sizes, lists (tuples) and tensors.

A question without a provable answer raises `Unknown`.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import repeat
from typing import Any

import numpy as np

from rewritelang.ir import Number, Sym, Unknown, Value, dims
from rewritelang.ir.constant import to_number
from rewritelang.ir.dtypes import FLOATS
from rewritelang.ir.ops import OPS, Kind, Op
from rewritelang.ir.ops.analysis import sizes_in
from rewritelang.ir.traits import Trait
from rewritelang.lang.compile.scope import Scope, check_length

_LARGEST_INTEGER_BITS = 4096


ARITHMETIC: dict[str, tuple[str, Callable]] = {
    "+": ("add", operator.add),
    "-": ("sub", operator.sub),
    "*": ("mul", operator.mul),
    "/": ("div", operator.truediv),
    "//": ("floor_divide", operator.floordiv),
    "%": ("remainder", operator.mod),
    "**": ("pow", operator.pow),
    "@": ("matmul", operator.matmul),
    "&": ("logical_and", operator.and_),
}
COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def call_operator(scope: Scope, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    op = OPS[name]
    given = op.bind(args, keywords)
    if type(given[0]) is not Value and (result := _without_tensors(scope, op, given)) is not None:
        return result
    for index, param in enumerate(op.params):
        if param.kind is Kind.TENSOR:
            if type(given[index]) is Sym and op.accepts == FLOATS and not op.tensor_places[1:]:
                raise TypeError(f"a dynamic size needs a dtype, as in {name}(cast(size, f32))")
            given[index] = _operand(scope, given[index], given if op.elementwise else ())
        elif isinstance(given[index], Value) and param.kind in _FROM_TENSORS:
            given[index] = _FROM_TENSORS[param.kind](given[index])
        elif not _fits(given[index], param.kind) and given[index] is not param.default:
            raise TypeError(f"'{param.name}' of {name} takes {param.kind.value}")
    result = scope.builder.apply(name, *given)
    return tuple(result) if op.multiple else result


def as_parameters(name: str, kinds: Mapping[str, Kind], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a declared operator, as a backend has to store them: a `number` as a float."""
    stored = dict(given)
    for key, kind in kinds.items():
        if (arg := given.get(key)) is None:
            continue
        if isinstance(arg, Value) and kind in _FROM_TENSORS:
            arg = _FROM_TENSORS[kind](arg)
        if not (is_of_kind(arg, kind) or (kind is Kind.FLAG and arg in (0, 1))):
            raise TypeError(f"'{key}' of {name} takes {kind.value}")
        stored[key] = float(arg) if kind is Kind.NUMBER else bool(arg) if kind is Kind.FLAG else arg
    return stored


def _without_tensors(scope: Scope, op: Op, given: list[Any]) -> Any:
    """What an operator gives for numbers or a list of them; None if it needs tensors."""
    name, operands = op.name, [given[index] for index in op.tensor_places]
    if name in ("sum", "prod") and isinstance(given[0], tuple):
        symbol, start = ("+", 0) if name == "sum" else ("*", 1)
        return reduce(partial(arithmetic, scope, symbol), given[0], start)
    if name == "cast" and isinstance(given[0], Number):
        return scope.builder.literal(*given)
    if Trait.WRAPS in op.traits and all(type(arg) is int for arg in operands):
        exact = int(op.reference(*(np.array(arg, object) for arg in operands)))
        _check_bits(exact.bit_length())
        return exact
    if op.elementwise and all(isinstance(arg, Number) for arg in operands):
        with np.errstate(all="ignore"):
            result = op.reference(*map(np.asarray, operands), *given[len(operands) :])
        return to_number(np.asarray(result)[()])
    return None


def arithmetic(scope: Scope, symbol: str, a: Any, b: Any) -> Any:
    name, function = ARITHMETIC[symbol]
    if isinstance(a, Value) or isinstance(b, Value):
        return call_operator(scope, name, (a, b), {})
    if isinstance(a, Sym) or isinstance(b, Sym):
        if symbol in ("/", "**") or not all(isinstance(each, int | Sym) for each in (a, b)):
            hint = "for a tensor, cast the size first"
            raise Unknown(f"{a} {symbol} {b} depends on a dynamic size; {hint}")
    elif isinstance(a, str) or isinstance(b, str):
        raise TypeError("strings can only be compared")
    elif symbol == "*" and tuple in (type(a), type(b)):
        check_length(len(a) * b if isinstance(a, tuple) else a * len(b))
    elif symbol == "**" and isinstance(a, int) and isinstance(b, int):
        _check_bits(a.bit_length() * b)
    result = function(a, b)
    if isinstance(result, complex):
        raise ValueError("the result isn't a real number")
    if isinstance(result, int):
        _check_bits(result.bit_length())
    return scope.counted(result)


def compare(scope: Scope, symbol: str, a: Any, b: Any) -> Any:
    scope.note_comparison(symbol, scope.counted(a), scope.counted(b))
    if symbol in ("is", "is not"):
        return (a is b) == (symbol == "is")
    if symbol in ("in", "not in"):
        return some(partial(equal, a, item) for item in b) == (symbol == "in")
    if (isinstance(a, Value) or isinstance(b, Value)) and a is not None and b is not None:
        return call_operator(scope, COMPARISONS[symbol], (a, b), {})
    if symbol in ("==", "!="):
        return equal(a, b) == (symbol == "==")
    if not isinstance(a, Sym) and not isinstance(b, Sym):
        return getattr(operator, COMPARISONS[symbol])(a, b)
    low, high = (a, b) if symbol in ("<=", ">") else (b, a)
    return _decided(dims.at_most(low, high), a, symbol, b) == (symbol in ("<=", ">="))


def equal(a: Any, b: Any) -> bool:
    if a == b:
        return True
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and every(partial(equal, *pair) for pair in zip(a, b))
    if Sym in (type(a), type(b)) and all(isinstance(each, int | Sym) for each in (a, b)):
        return _decided(dims.equal(a, b), a, "==", b)
    return False


def truth(value: Any) -> bool:
    if isinstance(value, Value):
        return bool(data_of(value).item())
    return not equal(value, 0) if isinstance(value, Sym) else bool(value)


def some(questions: Iterable[Callable[[], Any]], wanted: bool = True) -> bool:
    """Whether one has the wanted answer. That outweighs another's being unknown."""
    doubt = None
    for question in questions:
        try:
            if truth(question()) == wanted:
                return True
        except Unknown as unknown:
            doubt = unknown
    if doubt:
        raise doubt
    return False


def every(questions: Iterable[Callable[[], Any]]) -> bool:
    return not some(questions, wanted=False)


def data_of(value: Value) -> np.ndarray:
    if value.const is None:
        raise Unknown(f"the elements of {value.name or 'a value'} aren't constant")
    return value.const.array()


def subscript(scope: Scope, value: Any, item: Any) -> Any:
    if not isinstance(value, Value):
        return scope.counted(value[item])
    if not isinstance(item, slice):
        return call_operator(scope, "take", (value, item), {})
    stop: dims.Dim
    if item.step is not None and item.step < 0:
        start, stop = -1, -(2**63 - 1)
    else:
        start, stop = 0, value.dims[0]
    start = start if item.start is None else item.start
    stop = stop if item.stop is None else item.stop
    return call_operator(scope, "slice", (value, (start,), (stop,), (0,), (item.step or 1,)), {})


def _check_bits(bits: int) -> None:
    if bits > _LARGEST_INTEGER_BITS:
        raise OverflowError("the integer is too large")


def _decided(answer: bool | None, *question: Any) -> bool:
    if answer is None:
        raise Unknown(f"{' '.join(map(str, question))} depends on a dynamic size")
    return answer


def _operand(scope: Scope, arg: Any, neighbours: Sequence[Any]) -> Any:
    """A list or a dynamic size in a tensor's place becomes a tensor."""
    if isinstance(arg, Value) or arg is None or isinstance(arg, Number):
        return arg
    if not isinstance(arg, tuple | Sym):
        raise TypeError(f"{arg!r} is no tensor")
    if isinstance(arg, Sym) or not dims.is_static(arg):
        tensor = scope.builder.apply("sizes", arg)
    else:
        tensor = scope.builder.constant(np.array(arg, None if arg else np.int64))
    dtype = next((v.dtype for v in reversed(neighbours) if isinstance(v, Value)), tensor.dtype)
    return tensor if dtype == tensor.dtype else scope.builder.apply("cast", tensor, dtype)


def is_of_kind(arg: Any, kind: Kind) -> bool:
    if kind in ITEM_KINDS:
        return isinstance(arg, tuple) and all(
            map(isinstance, arg, repeat(_TYPES[ITEM_KINDS[kind]]))
        )
    return isinstance(arg, _TYPES[kind])


def _fits(arg: Any, kind: Kind) -> bool:
    """An integer may stand for a flag, or for a list of itself."""
    if kind is Kind.FLAG:
        return isinstance(arg, int)
    is_lone = kind in ITEM_KINDS and isinstance(arg, int | Sym)
    return is_of_kind((arg,) if is_lone else arg, kind)


ITEM_KINDS = {
    Kind.TENSORS: Kind.TENSOR,
    Kind.INTS: Kind.INTEGER,
    Kind.AXES: Kind.AXIS,
    Kind.SIZES: Kind.SIZE,
}
_TYPES: dict[Kind, Any] = {
    Kind.TENSOR: Value,
    Kind.NUMBER: Number,
    Kind.INTEGER: int,
    Kind.AXIS: int,
    Kind.SIZE: int | Sym,
    Kind.FLAG: bool,
    Kind.STRING: str,
    Kind.DTYPE: str,
}
_FROM_TENSORS: dict[Kind, Callable[[Value], Any]] = {
    Kind.NUMBER: lambda value: to_number(data_of(value).reshape(())[()]),
    Kind.SIZES: sizes_in,
}
