"""Applies rules to the node test cases that the onnx package generates, and compares the results.

    python tests/conformance.py [RULES...] [--match TEXT] [--opset N]

Each case is tried as it is, and with its inputs turned into initializers, which exercises folding.
A case counts only if onnxruntime runs the original. Exits 1 unless all of those agree.
"""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from rewritelang.backends.onnx import OnnxBackend
from rewritelang.errors import InputError
from rewritelang.ir.semantics import CannotRun
from rewritelang.lang.compile.loader import load_rules
from rewritelang.rewrite.driver import rewrite


def with_constant_inputs(model, inputs):
    result = onnx.ModelProto()
    result.CopyFrom(model)
    result.ir_version = max(result.ir_version, 4)
    names = [declared.name for declared in model.graph.input]
    result.graph.initializer.extend(map(numpy_helper.from_array, inputs, names))
    result.graph.ClearField("input")
    return result


def variants(case):
    given = case.data_sets[0][0]
    inputs = [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in given]
    inputs = [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]
    yield "as given", case.model, inputs
    if inputs and all(isinstance(x, np.ndarray) for x in inputs):
        yield "constant inputs", with_constant_inputs(case.model, inputs), []


def assert_same(got, want):
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, np.ndarray) and want.dtype.kind == "f":
        tolerance = 4e-3 if want.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(got, want, 10 * tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def assert_derived_types(graph, outputs):
    """What the backend derived of each output holds for what the runtime gave."""
    for value, output in zip(graph.outputs, outputs):
        if isinstance(output, np.ndarray) and value.shape is not None:
            pairs = zip(value.shape, output.shape, strict=True)
            fits = all(a == b for a, b in pairs if isinstance(a, int))
            assert fits, f"derived {value.type} for {output.shape}"


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def judge(model, inputs, rules, opset):
    try:
        backend = OnnxBackend.open(model, opset)
    except InputError:
        if opset is None:
            raise
        return "not converted"
    changed = rewrite(backend, rules).steps
    result = backend.export()
    if is_valid(model):
        onnx.checker.check_model(result, full_check=True)
    try:
        expected = backend.runner(original=True)(inputs)
    except CannotRun:
        return "not run by onnxruntime"
    assert_derived_types(backend.graphs[0], expected)
    assert_same(backend.runner()(inputs), expected)
    return "same, rewritten" if changed else "same, untouched"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rules", nargs="*", type=Path, default=[Path(__file__).parents[1] / "rules"]
    )
    parser.add_argument("--match", default="", help="only cases with this in their name")
    parser.add_argument("--opset", type=int, help="convert each model first")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rules, tally = load_rules(options.rules), Counter()
    for case in collect_testcases():
        for variant, model, inputs in variants(case) if options.match in case.name else ():
            try:
                verdict = judge(model, inputs, rules, options.opset)
            except Exception as failure:
                verdict, reason = "FAILED", " ".join(str(failure).split())[:300]
                print(f"{case.name} ({variant}): {type(failure).__name__}: {reason}")
            tally[variant, verdict] += 1
    for (variant, verdict), count in sorted(tally.items()):
        print(f"{variant:16} {verdict:24} {count:5}")
    sys.exit(any(verdict == "FAILED" for _, verdict in tally))


if __name__ == "__main__":
    main()
