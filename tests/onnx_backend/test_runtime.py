"""Every operator against onnxruntime: the types that the engine derives, and what rewriting,
inlining and converting make of it.

    python -m tests.onnx_backend.test_runtime COUNT [FIRST_SEED] [OPERATOR...]

tries COUNT calls of each operator, and prints those that fail.
"""

import functools
import sys

import numpy as np
import onnx
import pytest

import rewritelang
from rewritelang.backends.onnx import OnnxBackend, known_operators
from rewritelang.backends.onnx.io.protos import DTYPES
from rewritelang.backends.onnx.ops.schemas import NEWEST_OPSET, OLDEST_OPSET, signature
from rewritelang.backends.onnx.types.shapes import TYPED_KINDS
from rewritelang.errors import InputError
from rewritelang.ir import Sym, dims
from tests.onnx_backend.calls import GENERATORS
from tests.onnx_backend.cases import Runtime, is_valid, opsets_of, running_cases
from tests.onnx_backend.helpers import parsed

TRIES = 60  # for each call that has to run
std = functools.cache(lambda: rewritelang.load("std"))


def assert_holds(beliefs):
    """Each value's dtype, sizes and elements are the array's, for one choice of the symbols."""
    pairs = []
    for value, array in beliefs:
        if not isinstance(array, np.ndarray):
            assert value.shape is None, f"{value} is no tensor"
            continue
        dtype = DTYPES[onnx.helper.np_dtype_to_tensor_dtype(array.dtype)]
        assert value.dtype in (None, dtype), f"{value} is {dtype}"
        if value.shape is not None:
            assert value.rank == array.ndim, f"{value} is {array.shape}"
            pairs += [(value, array, *each) for each in zip(value.shape, array.shape)]
        if value.contents is not None:
            pairs += [(value, array, *each) for each in zip(value.contents.flat, array.flat)]
    symbols = {}
    for *_, size, actual in pairs:
        if isinstance(size, Sym) and dims.symbols_in(size) == [size]:
            symbols.setdefault(size, int(actual))
    for value, array, size, actual in pairs:
        low, high = dims.bounds(size)
        if symbols.keys() >= set(dims.symbols_in(size)):
            assert dims.evaluate(size, symbols) == actual, (value, value.contents, array.shape)
        assert low <= actual <= high, f"{value} is {array.shape}, but {size} is {low}..{high}"
    return symbols


def check_types(case, expected):
    backend = OnnxBackend.open(case.model)
    backend.type_graphs()
    main = backend.graphs[0]
    bodies = [body for graph in backend.graphs for body in graph.walk() if body is not main]
    for feed, results in zip(case.feeds, expected):
        arrays = dict(feed)
        for name, result in zip(case.results, results):
            arrays[name] = np.asarray(result[0], result.dtype) if case.place == "Loop" else result
        inner = [(v, arrays[n]) for b in bodies for n, v in b.native.values.items() if n in arrays]
        outer = [*zip(main.inputs, feed.values()), *zip(main.outputs, results)]
        symbols = assert_holds(outer + inner)
        for size, least in main.native.least.items():
            if symbols.keys() >= set(dims.symbols_in(size)):
                assert dims.evaluate(size, symbols) >= least, f"{size} is below {least}"


def assert_alike(got, want, compare_elements):
    if isinstance(want, np.ndarray):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.shape, want.shape)
        if compare_elements and want.dtype.kind == "f":
            tolerance = {2: 2e-2, 4: 1e-4, 8: 1e-9}[want.itemsize]
            np.testing.assert_allclose(got, want, tolerance, tolerance)
        elif compare_elements:
            np.testing.assert_array_equal(got, want)
    elif isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_alike(*pair, compare_elements)
    else:
        assert got == want


def check_result(runtime, case, expected, result):
    if result == case.model:
        return
    if is_valid(case.model):
        onnx.checker.check_model(result, full_check=True)
    for feed, got, want in zip(case.feeds, runtime.run(result, case.feeds), expected):
        shapes = {name: np.shape(each) for name, each in feed.items()}
        assert not isinstance(got, str), f"{got} for {shapes}"
        if case.kind == "onnx.Loop" and want[1:] and not len(want[1]):
            got, want = got[:1], want[:1]  # onnxruntime guesses the sizes of what no step gave
        # From empty inputs, some kernels give memory that they never wrote.
        assert_alike(got, want, not any(0 in shape for shape in shapes.values()))


def ranks(results):
    return [getattr(each, "ndim", None) for each in results]


def check(runtime, case, expected):
    check_types(case, expected)
    case.declare_outputs(expected[0])
    # A rank that varies can't be declared, and a wrong shape in ONNX's inference may stop the load.
    for again, first in zip(runtime.run(case.model, case.feeds), expected):
        if isinstance(again, str) or ranks(again) != ranks(first):
            for declared in case.model.graph.output:
                declared.ClearField("type")
    rewritten = std().apply(case.model, verify=False, inline=case.draw.pick(False, True))
    check_result(runtime, case, expected, rewritten.model)
    if case.model.functions:
        inlined = OnnxBackend.open(case.model, inline=True).export()
        assert not inlined.functions
        check_result(runtime, case, expected, inlined)
    others = range(case.draw.opset + 1, NEWEST_OPSET + 1), range(OLDEST_OPSET, case.draw.opset)
    for opset in [n for each in others for n in case.draw.sample(each, min(len(each), 2))]:
        try:
            converted = OnnxBackend.open(case.model, opset).export()
        except InputError:
            continue
        if loads(runtime, opset):
            try:
                check_result(runtime, case, expected, converted)
            except Exception as failure:
                raise AssertionError(f"opset {case.draw.opset} to {opset}: {failure}") from failure


@functools.cache
def loads(runtime, opset):
    """onnxruntime lags behind onnx."""
    model = parsed("() => (float y) { y = Constant<value = float {1}>() }", opset)
    return not isinstance(runtime.run(model, [{}])[0], str)


@pytest.fixture(scope="module")
def runtime():
    runtime = Runtime()
    yield runtime
    runtime.close()


def test_every_operator_whose_shapes_are_derived_has_a_generator(runtime):
    def is_run(kind, opset):
        known = signature(kind, opset)
        if not kind.startswith("onnx."):
            return known.standard and known.kernels
        return known.standard and (known.kernels or known.is_function) and loads(runtime, opset)

    typed = {kind for kind in known_operators() if any(is_run(kind, n) for n in opsets_of(kind))}
    typed.discard("onnx.SwiGLU")  # its definition has a Swish, which doesn't run at that opset
    assert typed | TYPED_KINDS | {"onnx.Constant"} <= GENERATORS.keys()


@pytest.mark.parametrize("kind", GENERATORS)
def test_an_operator_does_what_the_engine_believes(runtime, kind):
    count = 12 if kind in TYPED_KINDS else 4
    cases = list(running_cases(runtime, kind, range(count * TRIES), count))
    assert len(cases) == count, "onnxruntime rejects too many of these calls"
    for seed, case, expected in cases:
        try:
            check(runtime, case, expected)
        except Exception as failure:
            failure.add_note(f"seed {seed}\n{case}")
            raise


def sweep(count, first=0, *names):
    runtime, runs, failures = Runtime(), 0, 0
    for kind in [k for k in GENERATORS if not names or k.rpartition(".")[2] in names]:
        seeds = range(int(first), int(first) + int(count) * TRIES)
        for seed, case, expected in running_cases(runtime, kind, seeds, int(count)):
            runs += 1
            try:
                check(runtime, case, expected)
            except Exception as failure:
                failures += 1
                print(kind, seed, " ".join(repr(failure).split())[:400], flush=True)
                if int(count) == 1:
                    print(case)
    runtime.close()
    print(f"{runs} calls, {failures} failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(sweep(*sys.argv[1:]))
