"""Valid calls of every neutral operator, for holding a backend against the table.

`cases(name)` draws seeded calls from the fuzzer's generator for that operator. `Case.build` puts a
call on a blank model, and `Case.expected` computes it with the table's NumPy reference.
"""

import math
import random
from functools import cache
from typing import NamedTuple

import numpy as np

from rewritelang.backends import BACKENDS
from rewritelang.check.fuzz.case import MISFITS
from rewritelang.check.fuzz.generate.choices import Choices
from rewritelang.check.fuzz.generate.data import as_dtype
from rewritelang.check.fuzz.generate.inputs import input_sets
from rewritelang.check.fuzz.generate.leaves import Wish, require_sizes
from rewritelang.check.fuzz.generate.left_side import LeftSide
from rewritelang.check.fuzz.generate.sketch import Sketch
from rewritelang.check.fuzz.interpreter import Interpreter, Undefined
from rewritelang.ir import Constant, Refused, Sym, TensorType, Unknown, Value, dims, dtypes
from rewritelang.ir.builder import Builder
from rewritelang.ir.op import mapped
from rewritelang.ir.ops import OPS
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.loader import rules_from_text

DTYPES = ("f32", "f64", "f16", "i64", "i32", "u8", "bool")
SPECIALS = (0.0, -0.0, math.inf, -math.inf, math.nan, 0.5, 1.0, -2.5)
# Elementwise operators that aren't held to the reference on infinities and NaN.
FINITE_ONLY = ("cast", "floor_divide", "remainder", "fmod")
# The generators get their sizes and numbers from a rule. This one names none, and nothing extreme.
(RULE,) = rules_from_text("rule any(x):\n    -x -> x\n    assume rounding, finite")
ATTEMPTS = 200


class Case(NamedTuple):
    """`args` have a `Value` for each tensor, and may have dynamic sizes. `inputs` has the data."""

    name: str
    args: tuple
    inputs: dict[Value, np.ndarray]

    @property
    def arrays(self):
        """The inputs of the model that `build` makes."""
        return list(self.inputs.values())

    @property
    def static_args(self):
        """With arrays for tensors, and numbers for sizes."""
        return mapped(self.inputs.get, Value, self.static(self.args))

    def static(self, args):
        sizes = {n: size for v, x in self.inputs.items() for n, size in zip(v.dims, x.shape)}
        return mapped(lambda size: dims.evaluate(size, sizes), Sym, args)

    def build(self, backend_class, dynamic=False, **target):
        """The backend, the call's arguments and its results. Raises `Refused` or `Unknown`."""
        types = {
            f"x{index}": TensorType(value.dtype, value.dims if dynamic else array.shape)
            for index, (value, array) in enumerate(self.inputs.items())
        }
        backend = backend_class.blank(types, **target)
        graph = backend.graphs[0]
        twins = dict(zip(self.inputs, graph.inputs))
        args = mapped(twins.get, Value, self.args if dynamic else self.static(self.args))
        builder = Builder(backend, graph)
        results = builder.apply(self.name, *args)
        results = results if isinstance(results, list) else [results]
        builder.finish(results)
        return backend, OPS[self.name].normalized(args), results

    def expected(self):
        """The reference's results, which must have the types that the table derives."""
        op = OPS[self.name]
        args = op.normalized(as_constants(self.static_args))
        types = op.result_types(args)
        results = op.compute(mapped(lambda value: value.const, Value, args), types[0].dtype)
        assert [result.shape for result in results] == [each.shape for each in types], self
        return results

    def check(self, results):
        """Fails unless a runtime's results are the reference's, up to rounding."""
        for got, want in zip(results, self.expected(), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), self
            if want.dtype.kind == "f" and not OPS[self.name].rearranges:
                tolerance = 1e-2 if want.dtype == np.float16 else 2e-5
                np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=str(self))
            else:
                np.testing.assert_array_equal(got, want, err_msg=str(self))

    def __repr__(self):
        return described(self.name, mapped(lambda value: str(value.type), Value, self.args))


def as_constants(args):
    return mapped(lambda array: Value.of(Constant.of(array)), np.ndarray, args)


def described(name, args):
    return f"{name}{mapped(lambda array: f'{array.dtype}{list(array.shape)}', np.ndarray, args)}"


@cache
def cases(name, count=14, seed=0):
    """`count` calls that go round the dtypes which the operator accepts."""
    op, rng = OPS[name], random.Random(f"{name} {seed}")
    accepted = [dtype for dtype in DTYPES if dtype in (op.accepts or DTYPES)]
    accepted = [dtype for dtype in accepted if (name, dtype) != ("arange", "bool")]
    # Every runtime has float32, so it gets every other turn, and matrices get every third.
    turns = [d for dtype in accepted[1:] for d in (accepted[0], dtype)] or accepted
    return [_case(op, turns[n % len(turns)], None if n % 3 else 2, rng) for n in range(count)]


def _case(op, dtype, rank, rng):
    for _ in range(ATTEMPTS):
        try:
            return _drawn(op, dtype, rank, rng)
        except (Refused, Unknown, Undefined, *MISFITS) as misfit:
            reason = misfit
    raise AssertionError(f"the generator of {op.name} gives no valid call on {dtype}") from reason


def _drawn(op, dtype, rank, rng):
    """The left side of a pattern that has a wildcard for each argument."""
    # No axis is long, and only operators that move elements get empty ones. Most sizes may vary.
    fixed = {"long": 0, "unbounded": 0, "dynamic": 2} | ({} if op.rearranges else {"empty": 0})
    sketch = Sketch(BACKENDS["onnx"], BACKENDS["onnx"].variants[0], {})
    left = LeftSide(RULE, {}, sketch, Choices(rng.randrange, fixed))
    left.dtypes = [dtype]
    converts = op.own_dtype(0) is not None and op.tensor_places
    wish = Wish(rng.choice(DTYPES) if converts else dtype, left.parameters.shape("result", rank))
    # Now and then each finite number is left at its default.
    is_plain = op.tensor_places and rng.random() < 0.25
    left_out = [
        is_plain and type(n := each.default) is float and math.isfinite(n) for each in op.params
    ]
    patterns = [None if each else p.Wildcard(RULE.span) for each in left_out]
    result = left.call(p.Call(RULE.span, op, tuple(patterns), output=0), wish, "call")
    sketch.builder.finish([result])
    constants = [value for value in result.producer.operands() if value.const]
    for value in (each for each in constants if each.dtype in dtypes.FLOATS):
        ordinary = left.palette.tensor(
            left.choices.rng(value.name), value.dtype, value.dims, "plain"
        )
        value.const = Constant.of(ordinary)
    arrays = next(input_sets(left))
    Interpreter(sketch.backend, sketch.graph, {}).as_typed(arrays)
    inputs = dict(zip(sketch.graph.inputs, arrays))
    inputs |= {value: value.const.array() for value in constants}
    args = dict(zip((param.name for param in op.params), result.producer.args))
    if (args.get("min"), args.get("max")) == (-math.inf, math.inf):
        raise Refused("a backend may leave out a clip without bounds")
    if "eps" in args:  # or the norm of a single element would be all rounding
        args["eps"] = max(args["eps"], 1e-3)
    if "value" in args:
        args["value"] = as_dtype(args["value"], dtype).item()
    for value in inputs:
        if op.elementwise and op.name not in FINITE_ONLY and rng.random() < 0.5:
            # Torch's vectorized gelu of infinity is NaN, and its scalar one isn't.
            specials = [n for n in SPECIALS if (op.name, n) != ("gelu", math.inf)]
            inputs[value] = _sprinkled(inputs[value], specials, rng)
        elif value is args.get("mask"):
            least = dtypes.limits(value.dtype)[0] if value.dtype != "f16" else -8.0
            inputs[value] = _sprinkled(inputs[value], [rng.choice((-math.inf, least))], rng)
    case = Case(op.name, tuple(args.values()), inputs)
    for size in (size for value in result.producer.outputs for size in value.dims):
        require_sizes([case.static(size)])
    with np.errstate(all="ignore"):
        if op.specified and not op.specified(*case.static_args):
            raise Undefined("runtimes may differ")
    return case


def _sprinkled(array, numbers, rng):
    if array.dtype.kind != "f":
        return array
    items = [rng.choice(numbers) if rng.random() < 0.4 else each for each in array.flat]
    return np.array(items, array.dtype).reshape(array.shape)
