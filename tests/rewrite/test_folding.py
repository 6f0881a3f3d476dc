"""Folded constants against the runtimes, bit for bit."""

import math
import operator

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch import fx

import rewritelang
from rewritelang.backends.fx import FxBackend
from rewritelang.backends.onnx import OnnxBackend
from rewritelang.ir import Constant, Refused, Unknown, Value, dtypes
from rewritelang.ir.builder import Builder
from rewritelang.ir.op import mapped
from rewritelang.ir.ops import OPS
from rewritelang.ir.semantics import CannotRun
from rewritelang.rewrite.driver import rewrite
from tests.fx_backend.helpers import Model, calls, exported, rewritten
from tests.onnx_backend.helpers import parsed, run
from tests.operator_cases import as_constants, cases, described

STD = rewritelang.load("std")
FLOAT_EDGES = (
    0.0, -0.0, 1, -1, 0.3, 0.5, -2.5, 3, 300, -300, math.inf, -math.inf, math.nan, 1e-7, 1e-40,
    3e9, 1e19, 1 + 2**-11 + 2**-30, 1 + 2**-8 + 2**-30,
)  # fmt: skip
INTEGER_EDGES = (
    0,
    1,
    -1,
    2,
    3,
    -7,
    100,
    2**24 + 1,
    2**31,
    2**53 + 1,
    -(2**53) - 1,
    2**60 + 2**52 + 1,
)
DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


def edges(dtype):
    low, high = dtypes.limits(dtype)
    numbers = (
        FLOAT_EDGES if dtype in dtypes.FLOATS else [n for n in INTEGER_EDGES if low <= n <= high]
    )
    with np.errstate(over="ignore"):
        return np.array([*numbers, low, high], dtypes.to_numpy(dtype))


def edge_calls(name, dtype):
    """Every pair of edge values for an elementwise operator, and random ones for any other."""
    op, values, rng = OPS[name], edges(dtype), np.random.default_rng(0)
    if name == "cast":
        return [(x, to) for to in dtypes.COMPUTABLE for x in (values, values[:3], values[-1:])]
    if op.elementwise and len(op.tensor_places) > 1:
        others = values
        if dtype in dtypes.INTEGERS and name in (*DIVISIONS, "pow"):  # or the runtime may crash
            others = values[values > 0]
        pair = np.repeat(values, len(others)), np.tile(others, len(values))
        return [(np.arange(len(pair[0])) % 3 > 0, *pair) if name == "where" else pair]
    if op.elementwise and name != "clip":
        return [(values, *(param.default for param in op.params[1:]))]
    found = []
    for case in cases(name, 8)[::2]:
        first = case.arrays[0].dtype

        def redrawn(array, first=first):
            pool = values if len(found) % 2 else values[np.isfinite(values.astype(float))]
            return np.asarray(rng.choice(pool, array.shape)) if array.dtype == first else array

        args = mapped(redrawn, np.ndarray, case.static_args)
        found.append((*args[:-1], dtype) if name in ("full", "arange") else args)
    return found


def built(backend_class, name, args, fold):
    backend = backend_class.blank({})
    builder = Builder(backend, backend.graphs[0], fold=fold)
    results = builder.apply(name, *as_constants(args))
    builder.finish(results if isinstance(results, list) else [results])
    return backend


def bits(array):
    """All NaNs are one."""
    plain = np.where(array != array, np.array(math.nan).astype(array.dtype), array)
    return array.dtype, array.shape, plain.tobytes()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("backend_class", [OnnxBackend, FxBackend])
@pytest.mark.parametrize("name", [name for name in OPS if name != "dequantize"])
def test_a_fold_gives_what_the_runtime_does(name, backend_class):
    compared = 0
    for dtype in OPS[name].accepts or dtypes.COMPUTABLE:
        for args in edge_calls(name, dtype):
            try:
                backend = built(backend_class, name, args, fold=False)
                wanted = list(map(bits, backend.runner()([])))
            except (Refused, Unknown, CannotRun):
                continue
            rewrite(backend, [])
            for each in (backend, built(backend_class, name, args, fold=True)):
                if all(value.const for value in each.graphs[0].outputs):
                    found = [bits(value.const.array()) for value in each.graphs[0].outputs]
                    assert found == wanted, described(name, args)
                    compared += 1
    assert compared or (
        backend_class is FxBackend and name in ("rotary", "shape", "numel", "sizes")
    )


@pytest.mark.parametrize("backend_class", [OnnxBackend, FxBackend])
def test_a_window_that_the_runtime_refuses_is_not_folded(backend_class):
    x = np.ones((1, 1, 4), np.float32)
    assert (
        built(backend_class, "max_pool", (x, (2,), (1,), (1, 1)), True).graphs[0].outputs[0].const
    )
    with pytest.raises(Refused, match="max_pool fails"):
        built(backend_class, "max_pool", (x, (2,), (1,), (2, 2)), True)


@pytest.mark.parametrize("name", ["exp", "neg"])
def test_a_large_constant_is_computed_when_it_is_read(name):
    reads = []
    weight = Constant("f32", (1 << 16,), lambda: reads.append(1) or np.zeros(1 << 16, np.float32))
    backend = OnnxBackend.blank({})
    result = Builder(backend, backend.graphs[0]).apply(name, Value.of(weight))
    assert not reads
    assert result.const.uniform() == (name == "exp")


@pytest.mark.parametrize(
    "body",
    [
        "b = Sin(a)",
        "t = Tan(a)  b = Sin(t)",
        "i = Cast<to = 7>(a)  b = Cast<to = 10>(i)",
        "t = Transpose(a)  b = Floor(t)",
        "t = Mul(a, p)  u = Mul(t, p)  b = Div(u, p)",
    ],
)
def test_float16_is_not_rounded_within_a_chain_of_onnx_nodes(body):
    model = parsed(
        f"(float16[200] x) => (float16[200] y) {{ a = Mul(p, c)  {body}  y = Add(x, b) }}"
    )
    given = {"p": np.arange(1, 201, dtype=np.float16), "c": np.array(0.7, np.float16)}
    model.graph.initializer.extend(map(numpy_helper.from_array, given.values(), given))
    result, x = STD.apply(model, verify=False), np.zeros(200, np.float16)
    assert result.nodes_after == 1
    np.testing.assert_array_equal(run(result.model, x), run(model, x))


def assert_same(model, x, result):
    module = result.module() if isinstance(result, torch.export.ExportedProgram) else result
    torch.testing.assert_close(module(x), model(x), rtol=0, atol=0, equal_nan=True)


ARITHMETIC = [
    operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod,
    operator.pow, operator.gt, operator.eq, torch.mul, torch.div,
]  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", ["default", "traced"])
def test_half_precision_folds_with_numbers_and_scalar_tensors(form, dtype):
    def function(self, x):
        scalars = 0.3, 1e-8, 3, self.same, self.wide
        pairs = [pair for c in scalars for pair in ((self.w, c), (c, self.w))]
        return [f(*pair).to(dtype) + x for f in ARITHMETIC for pair in pairs]

    parts = {
        "w": torch.tensor([0.3, 7, 199, 6e4, -2.5], dtype=dtype),
        "same": torch.tensor(0.7, dtype=dtype),
        "wide": torch.tensor(0.7),
    }
    model = Model(function, **{n: torch.nn.Parameter(t, False) for n, t in parts.items()})
    x = torch.zeros(5, dtype=dtype)
    given = fx.symbolic_trace(model) if form == "traced" else exported(model, x, form, False)
    result, _ = rewritten(given, "")
    assert "pow" not in calls(result) or form == "traced"
    assert_same(model if form == "traced" else given.module(), x, result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_filled_tensor_that_becomes_a_scalar_keeps_the_result(dtype):
    def function(_, x):
        filled = [torch.full_like(x, c) for c in (0.3, 0.5, -0.5, 3)]
        return [
            f(*pair)
            for f in ARITHMETIC[:4] + [operator.pow]
            for c in filled
            for pair in ((x, c), (c, x))
        ]

    x = torch.tensor([-math.inf, -0.0, *torch.arange(1, 12, 0.37)], dtype=dtype)
    result = STD.apply(exported(Model(function), x), verify=False)
    assert "full_like" not in calls(result.model)
    assert_same(Model(function), x, result.model)


def test_a_number_keeps_its_precision_through_a_rule():
    def function(self, x):
        return self.table[x] * 0.3, self.table[x] * 1e-8 * 1e4

    table, x = torch.tensor([[199.0], [6e4]]).half(), torch.tensor([0, 1])
    model = Model(function, table=table)
    result, counts = rewritten(exported(model, x))
    assert counts == {"merge_scales": 1}
    torch.testing.assert_close(result.module()(x)[1][1], model(x)[1][1])
    result = STD.apply(exported(model, x), verify=False)
    assert "mul" not in calls(result.model)
    assert_same(model, x, result.model)


def test_a_number_does_not_underflow_on_its_way_into_a_weight():
    layer = torch.nn.Linear(1, 1, bias=False).half()
    torch.nn.init.constant_(layer.weight, 6e4)
    model, x = Model(lambda m, x: m.layer(x) * 1e-7, layer=layer), torch.ones(2, 1).half()
    assert_same(model, x, STD.apply(exported(model, x), verify=False).model)


def test_a_quantizer_whose_kernel_rejects_a_nan_still_folds():
    x, scale = np.array([[math.nan, 1]], np.float32), np.full((1, 1), 0.5, np.float32)
    args = x, scale, np.zeros((1, 1), np.int64), "i8", 1, 2, -math.inf, math.inf
    with np.errstate(invalid="ignore"):
        (levels,) = built(FxBackend, "quantize", args, fold=True).graphs[0].outputs
    assert levels.const.array()[0, 1] == 2
