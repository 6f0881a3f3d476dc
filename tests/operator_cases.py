"""Valid calls of every neutral operator, for holding a backend against the table.

`cases(name)` gives seeded calls with one argument for each parameter. A tensor is an array, and a
size may be a `SizeOf`. `Case.build` puts the call on a blank model, and `Case.expected` computes it
with the table's NumPy reference.
"""

import math
import zlib
from typing import NamedTuple

import numpy as np

from rewritelang.ir import Constant, TensorType, Value, dims, dtypes
from rewritelang.ir.builder import Builder
from rewritelang.ir.ops import OPS, IllTyped, Kind

DTYPES = ("f32", "f64", "f16", "i64", "i32", "u8", "bool")
SPECIALS = (0.0, -0.0, math.inf, -math.inf, math.nan)
# Elementwise operators that aren't held to the reference on infinities and NaN.
FINITE_ONLY = ("cast", "floor_divide", "remainder", "fmod")


class SizeOf(NamedTuple):
    """`times * shape[axis] + plus` for the shape of the call's first tensor."""

    axis: int
    times: int = 1
    plus: int = 0


class Case(NamedTuple):
    """`spare` is an extra input, for operators that take sizes but no tensor."""

    name: str
    args: tuple
    spare: tuple = ()

    @property
    def arrays(self):
        """The inputs of the model that `build` makes."""
        found = []
        mapped(self.args, found.append, lambda size: None)
        return [*found, *self.spare]

    def build(self, backend_class, dynamic=False, **target):
        """The backend, the call's arguments and its results. Raises `Refused` or `Unknown`.

        With `dynamic`, each size in `DYNAMIC_SIZES` is a symbol, wherever it occurs.
        """
        symbols = {size: dims.symbol(f"n{size}") for size in DYNAMIC_SIZES if dynamic}
        types = {
            f"x{index}": TensorType(
                dtypes.from_numpy(array.dtype), tuple(symbols.get(n, n) for n in array.shape)
            )
            for index, array in enumerate(self.arrays)
        }
        backend = backend_class.blank(types, **target)
        graph = backend.graphs[0]
        inputs = iter(graph.inputs)
        args = mapped(self.args, lambda _: next(inputs), _resolver(graph.inputs[0].shape))
        builder = Builder(backend, graph)
        results = builder.apply(self.name, *args)
        results = results if isinstance(results, list) else [results]
        builder.finish(results)
        return backend, OPS[self.name].normalized(args), results

    def expected(self):
        """The reference's results, which must have the types that the table derives."""
        op = OPS[self.name]
        values = mapped(
            self.args, lambda a: Value.of(Constant.of(a)), _resolver(self.arrays[0].shape)
        )
        args = op.normalized(values)
        types = op.result_types(args)
        results = op.compute(_constants(args), types[0].dtype)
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

    def __str__(self):
        return f"{self.name}{mapped(self.args, lambda a: f'{a.dtype}{list(a.shape)}', str)}"


DYNAMIC_SIZES = (5, 7)


def mapped(arg, on_array, on_size):
    if isinstance(arg, np.ndarray):
        return on_array(arg)
    if isinstance(arg, SizeOf):
        return on_size(arg)
    return tuple(mapped(each, on_array, on_size) for each in arg) if type(arg) is tuple else arg


def cases(name, count=14, seed=0):
    """`count` calls that go round the dtypes which the operator accepts."""
    op = OPS[name]
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    accepted = [dtype for dtype in DTYPES if dtype in (op.accepts or DTYPES)]
    # Every runtime has float32, so it gets every other turn.
    turns = [d for dtype in accepted[1:] for d in (accepted[0], dtype)] or accepted
    found = []
    while len(found) < count:
        draw = Draw(rng, turns[len(found) % len(turns)])
        args = tuple(_GENERATORS.get(name, _elementwise)(draw, op))
        has_tensor = any(param.kind in (Kind.TENSOR, Kind.TENSORS) for param in op.params)
        case = Case(name, args, () if has_tensor else (draw.tensor((5, 7, 2), "f32"),))
        try:
            case.expected()
        except IllTyped:  # a window that doesn't fit its input
            if name not in _WINDOWS:
                raise
        else:
            found.append(case)
    return found


def _resolver(shape):
    return lambda size: shape[size.axis] * size.times + size.plus


def _constants(arg):
    if isinstance(arg, tuple):
        return tuple(map(_constants, arg))
    return arg.const if isinstance(arg, Value) else arg


class Draw:
    def __init__(self, rng, dtype):
        self.rng = rng
        self.dtype = dtype

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def several(self, count, low, high):
        return tuple(self.between(low, high) for _ in range(count))

    def flag(self):
        return self.pick(False, True)

    def shape(self, least_rank=0, most_rank=4):
        return tuple(self.pick(1, 2, 3, 5, 7) for _ in range(self.between(least_rank, most_rank)))

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def axes(self, rank):
        chosen = self.rng.permutation(rank)[: self.between(1, rank)].tolist()
        return tuple(self.pick(axis, axis - rank) for axis in chosen)

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        return tuple(self.pick(size, size, 1) for size in shape[self.between(0, len(shape)) :])

    def tensor(self, shape, dtype=None, specials=False):
        dtype = dtype or self.dtype
        if dtype in dtypes.FLOATS:
            data = self.rng.normal(0, 1.5, shape)
            if specials:
                odd = self.rng.choice([*SPECIALS, 0.5, 1.0, -2.5], shape)
                data = np.where(self.rng.random(shape) < 0.4, odd, data)
        else:
            low, high = dtypes.limits(dtype)
            data = self.rng.integers(max(low, -4), min(high, 4) + 1, shape)
        return np.asarray(data).astype(dtypes.to_numpy(dtype))

    def maybe(self, shape):
        return self.pick(None, self.tensor(shape), self.tensor(shape))

    def indices(self, shape, size):
        return np.asarray(self.rng.integers(0, size, shape), np.int64)


_GENERATORS = {}


def generates(*names):
    def register(generator):
        _GENERATORS.update(dict.fromkeys(names, generator))
        return generator

    return register


def _elementwise(draw, op):
    assert op.elementwise, f"no calls are generated for {op.name}"
    shape = draw.shape()
    for index, param in enumerate(op.params):
        if param.kind is Kind.TENSOR:
            dtype = param.accepts[0] if param.accepts else None
            specials = op.name not in FINITE_ONLY and draw.flag()
            yield draw.tensor(draw.narrowed(shape) if index else shape, dtype, specials)
        elif param.kind is Kind.NUMBER:
            yield draw.pick(param.default, 0.25, 1.5)
        else:
            yield draw.pick("none", "tanh")


@generates("div", "floor_divide", "remainder", "fmod", "pow")
def _division(draw, op):
    a, b = _elementwise(draw, op)
    if draw.dtype in dtypes.INTEGERS or op.name in FINITE_ONLY:
        b = np.where(b == 0, np.ones_like(b), b)
    return a, np.asarray(abs(b)) if op.name == "pow" and draw.dtype in dtypes.INTEGERS else b


@generates("cast")
def _cast(draw, op):
    x, dtype = draw.tensor(draw.shape()), draw.pick(*DTYPES)
    return np.asarray(abs(x)) if dtype == "u8" else x, dtype


@generates("clip")
def _clip(draw, op):
    x = draw.tensor(draw.shape(), specials=True)
    return x, *draw.pick((1, 3), (-math.inf, 2), (0, math.inf), (3, 1))


@generates("sum", "prod", "mean", "amax", "amin")
def _reduction(draw, op):
    x = draw.tensor(draw.shape(1, 1 if op.name == "prod" and draw.dtype != "f32" else 3))
    return x, draw.pick(None, draw.axes(x.ndim), draw.axes(x.ndim)), draw.flag()


@generates("argmax", "argmin", "cumsum", "softmax", "log_softmax")
def _along_axis(draw, op):
    x = draw.tensor(draw.shape(1))
    return (x, draw.axis(x.ndim), draw.flag())[: len(op.params)]


@generates("layer_norm", "rms_norm")
def _trailing_norm(draw, op):
    x = draw.tensor((*draw.shape(0, 3), draw.pick(4, 7)))
    axis = draw.axis(x.ndim)
    return x, *(draw.maybe(x.shape[axis:]) for _ in op.params[1:-2]), axis, draw.pick(1e-5, 0.25)


@generates("batch_norm", "group_norm", "instance_norm")
def _channel_norm(draw, op):
    x = draw.tensor((draw.pick(1, 5), 6, *draw.shape(0, 1), draw.pick(4, 7)))
    middle = [draw.maybe((6,)), draw.maybe((6,))]
    if op.name == "batch_norm":
        middle += [draw.tensor((6,)), abs(draw.tensor((6,))) + 1]
    elif op.name == "group_norm":
        middle.insert(0, draw.pick(1, 2, 6))
    return x, *middle, draw.pick(1e-5, 0.25)


@generates("matmul")
def _matmul(draw, op):
    batch, (m, k, n) = draw.shape(0, 2), draw.shape(3, 3)
    a = draw.pick((k,), (*batch, m, k), (*batch, m, k))
    return draw.tensor(a), draw.tensor(draw.pick((k,), (k, n), (*draw.narrowed(batch), k, n)))


@generates("addmm")
def _addmm(draw, op):
    m, k, n = draw.shape(3, 3)
    tensors = map(draw.tensor, (draw.narrowed((m, n)), (m, k), (k, n)))
    return *tensors, draw.pick(1.0, 0.5, 0.0), draw.pick(1.0, -2.0)


@generates("linear")
def _linear(draw, op):
    x, n = draw.tensor(draw.pick(draw.shape(2, 2), draw.shape(1))), draw.pick(2, 5)
    return x, draw.tensor((n, x.shape[-1])), draw.maybe((n,))


@generates("einsum")
def _einsum(draw, op):
    equation = draw.pick("ij,jk->ik", "bij, bkj -> bik", "ij->ji", "ii->i", "jk,ij", "...i,i->...")
    sizes = dict(zip("bijk.", draw.shape(5, 5)))
    terms = equation.replace(" ", "").split("->")[0].split(",")
    return equation, tuple(draw.tensor([sizes[c] for c in t.replace("...", "..")]) for t in terms)


@generates("attention")
def _attention(draw, op):
    batch, length, keys = draw.shape(3, 3)
    heads, width = draw.pick(1, 2), draw.pick(2, 4)
    q = draw.tensor((batch, heads * draw.pick(1, 2), length, width))
    k, v = (draw.tensor((batch, heads, keys, n)) for n in (width, draw.pick(width, 3)))
    shape = draw.narrowed((*q.shape[:3], keys))
    masked = draw.tensor(shape, "bool")
    least = draw.pick(-math.inf, dtypes.limits(draw.dtype)[0] if draw.dtype != "f16" else -8.0)
    additive = np.asarray(np.where(masked, least, draw.tensor(shape)), q.dtype)
    mask, causal = draw.pick((None, False), (None, True), (masked, False), (additive, False))
    return q, k, v, mask, draw.pick(None, 0.25), causal


@generates("rotary")
def _rotary(draw, op):
    batch, heads, length = draw.shape(3, 3)
    tables = (draw.tensor((batch, length, 2)) for _ in range(2))
    return draw.tensor((batch, heads, length, 4)), *tables


_WINDOWS = ("conv", "conv_transpose", "max_pool", "avg_pool")


@generates(*_WINDOWS)
def _window(draw, op):
    space, groups = draw.pick(1, 2, 2, 3), draw.pick(1, 2)
    x = draw.tensor((draw.pick(1, 5), 2 * groups, *(draw.pick(4, 6, 7) for _ in range(space))))
    kernel, stride = draw.several(space, 1, 3), draw.several(space, 1, 3)
    dilation = draw.pick((1,) * space, draw.several(space, 1, 2))
    before = tuple(draw.between(0, width // 2) for width in kernel)
    padding = before + draw.pick(before, tuple(draw.between(0, width // 2) for width in kernel))
    if op.name == "conv":
        w = draw.tensor((3 * groups, 2, *kernel))
        return x, w, draw.maybe(w.shape[:1]), stride, padding, dilation, groups
    if op.name == "conv_transpose":
        w, extra = (
            draw.tensor((2 * groups, 3, *kernel)),
            tuple(draw.between(0, s - 1) for s in stride),
        )
        return x, w, draw.maybe((3 * groups,)), stride, padding, extra, dilation, groups
    return (x, kernel, stride, padding, dilation, draw.flag(), draw.flag())[: len(op.params)]


@generates("reshape")
def _reshape(draw, op):
    x = draw.tensor(draw.pick((5, 7, 6), (5, 7, 6), (7, 0, 6)))
    a, b = SizeOf(0), SizeOf(1)
    options = [(a, b, 2, 3), (b, a, 6), (a, SizeOf(1, 6)), (3, a, b, 2), (6, -1)]
    return x, draw.pick(*options)


@generates("permute")
def _permute(draw, op):
    x = draw.tensor(draw.shape(1))
    return x, tuple(
        draw.pick(axis, axis - x.ndim) for axis in draw.rng.permutation(x.ndim).tolist()
    )


@generates("squeeze", "unsqueeze")
def _axes_of_size_one(draw, op):
    shape = draw.shape(1)
    axes = draw.axes(len(shape))
    x = draw.tensor(
        [n for i, n in enumerate(shape) if i not in axes and i - len(shape) not in axes]
    )
    return np.expand_dims(x, axes) if op.name == "squeeze" else x, axes


@generates("expand")
def _expand(draw, op):
    a, b = SizeOf(0), SizeOf(2)
    return draw.tensor((5, 1, 7)), draw.pick((a, 3, b), (2, 1, 1, 1), (b, 1), (a, a, b, b), (0, 1))


@generates("tile")
def _tile(draw, op):
    x = draw.tensor(draw.shape(1, 3))
    return x, tuple(draw.pick(1, 2, 3, SizeOf(0)) for _ in x.shape)


@generates("concat")
def _concat(draw, op):
    shape = list(draw.shape(1))
    axis, tensors = draw.axis(len(shape)), []
    for _ in range(draw.between(1, 3)):
        shape[axis] = draw.pick(0, 1, 2, 5)
        tensors.append(draw.tensor(shape))
    return tuple(tensors), axis


@generates("split")
def _split(draw, op):
    options = [((2, 2, 2), 1), ((1, 0, 5), -2), ((6,), 1), ((SizeOf(0, plus=-1), 1), 0)]
    return draw.tensor((5, 6, 7)), *draw.pick(*options)


@generates("pad")
def _pad(draw, op):
    x = draw.tensor([draw.pick(3, 5, 7) for _ in range(draw.between(1, 3))])
    mode = draw.pick("constant", "constant", "reflect", "edge", "wrap")
    padding = draw.several(2 * x.ndim, -1 if mode == "constant" else 0, 2)
    if mode == "constant" and draw.flag():
        return x, (SizeOf(0), *padding[1:]), mode, 1
    return x, padding, mode, 0


@generates("slice")
def _slice(draw, op):
    x = draw.tensor(draw.shape(1, 3))
    axes = draw.axes(x.ndim)
    steps = tuple(draw.pick(1, 1, 1, 2, -1, -2) for _ in axes)

    def bound(axis):
        return draw.pick(0, 1, 2, -1, -3, 99, -99, 2**63 - 1, SizeOf(axis), SizeOf(axis, plus=-1))

    return x, tuple(map(bound, axes)), tuple(map(bound, axes)), axes, steps


@generates("take", "take_along_axis")
def _take(draw, op):
    x = draw.tensor(draw.shape(1, 3))
    axis = draw.axis(x.ndim)
    shape = draw.shape(0, 2) if op.name == "take" else [draw.pick(1, n, n) for n in x.shape]
    return x, draw.indices(shape, x.shape[axis]), axis


@generates("tril", "triu")
def _triangle(draw, op):
    return draw.tensor(draw.shape(2)), draw.between(-2, 2)


@generates("shape", "numel")
def _measure(draw, op):
    x = draw.tensor(draw.shape())
    return (x, draw.pick(0, 0, 1, -2), draw.pick(None, None, 2, -1))[: len(op.params)]


def _size(draw):
    return draw.pick(SizeOf(0), SizeOf(1), SizeOf(2), 3, SizeOf(0, 2), SizeOf(1, 3, 1))


@generates("sizes")
def _sizes(draw, op):
    return (draw.pick(_size(draw), (SizeOf(0), SizeOf(1)), (_size(draw), 1, _size(draw))),)


@generates("full")
def _full(draw, op):
    return (
        (SizeOf(1), *(_size(draw) for _ in range(draw.between(0, 2)))),
        draw.pick(0, 1),
        draw.dtype,
    )


@generates("arange")
def _arange(draw, op):
    bounds = draw.pick(
        (0, SizeOf(0), 1), (2, SizeOf(1, 2), 3), (SizeOf(1), 0, -2), (9, SizeOf(0), 1)
    )
    return *bounds, "i64" if draw.dtype == "bool" else draw.dtype
