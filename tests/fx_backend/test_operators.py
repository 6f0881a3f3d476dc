"""Every operator of the table against torch: emitted, run, and read back."""

import numpy as np
import pytest
import torch

from rewritelang.backends.fx import FxBackend
from rewritelang.ir import Refused, TensorType, dims, dtypes
from rewritelang.ir.builder import Builder
from rewritelang.ir.lifting import lift
from rewritelang.ir.ops import OPS
from tests.operator_cases import cases

ABSENT = ("rotary", "shape", "numel", "sizes")
PRESENT = [name for name in OPS if name not in ABSENT]
# Torch has these for some parameters only.
PARTLY = ("hardsigmoid", "conv", "conv_transpose", "max_pool", "avg_pool", "pad", "slice", "einsum")
PARTLY += ("attention", "quantize", "dequantize", "max_pool_with_indices", "resize", "scatter_nd")
PARTLY += ("depth_to_space", "space_to_depth", "adaptive_avg_pool", "adaptive_max_pool")
# These take a call for each axis, or have their arguments brought into torch's range.
RESPELT = ("prod", "unsqueeze", "slice", "take_along_axis", "attention", "arange")
RESPELT += ("prelu", "put", "max_pool_with_indices", "slice_scatter")
# With the generated operands, these are always respelt, and the last two are several calls.
ADAPTED = ("take_along_axis", "scatter", "quantize", "dequantize", "lp_normalize", "scatter_nd")
READ_AS = {"lp_normalize": ("div", "cast"), "scatter_nd": ("put", None), "put": ("put", "scatter")}


def is_read_back(name, node):
    return (node.op and node.op.name) in READ_AS.get(name, (name,))


def built(name, dialect, dynamic):
    for case in cases(name, 40 if name in PARTLY else 14):
        try:
            yield case, *case.build(FxBackend, dynamic, dialect=dialect)
        except Refused:
            assert name in PARTLY, case


@pytest.mark.parametrize(("dialect", "dynamic"), [("default", True), ("core", False)])
@pytest.mark.parametrize("name", PRESENT)
def test_torch_agrees_with_the_reference(name, dialect, dynamic):
    ran = read_back = 0
    dynamic = dynamic or name in ("full", "arange")  # or they would be constants
    for case, backend, args, results in built(name, dialect, dynamic):
        case.check(backend.runner()(case.arrays))
        node, ran = results[0].producer, ran + 1
        lift(backend, backend.graphs[0], node)  # now that its results are read
        assert is_read_back(name, node), case
        assert node.args == args or name in RESPELT + ADAPTED, case
        read_back += node.args == args
    assert ran >= 4
    assert read_back or name in ADAPTED


@pytest.mark.parametrize("dialect", ["default", "core"])
@pytest.mark.parametrize("name", PRESENT)
def test_an_exported_call_has_the_same_reading(name, dialect):
    case, backend, _, results = next(built(name, dialect, dynamic=True))
    program = backend.export()
    program.validate()
    again = FxBackend.open(program)
    assert again.source.dialect == dialect
    graph = again.graphs[0]
    for node in graph.nodes:
        lift(again, graph, node)
    assert is_read_back(name, graph.outputs[0].producer)
    assert [value.dtype for value in graph.outputs] == [value.dtype for value in results]
    case.check(again.runner(original=True)(case.arrays))


@pytest.mark.parametrize("name", ABSENT)
def test_operators_that_torch_lacks_are_refused(name):
    with pytest.raises(Refused, match=f"no operator for .*{name}"):
        cases(name)[0].build(FxBackend, dynamic=True)


def blank(dialect="default", **inputs):
    backend = FxBackend.blank({k: TensorType(*v) for k, v in inputs.items()}, dialect=dialect)
    return backend, Builder(backend, backend.graphs[0]), *backend.graphs[0].inputs


def test_dtypes_without_kernels_are_refused():
    _, builder, x = blank(x=("u32", (3,)))
    with pytest.raises(Refused, match="add on u32"):
        builder.apply("add", x, x)


def test_literals_stay_python_numbers():
    backend, builder, x = blank(x=("bf16", (dims.symbol("n"),)))
    builder.finish([builder.apply("sub", 1, x)])
    program = backend.export()
    assert [node.args[0] for node in program.graph.nodes if node.op == "call_function"] == [1.0]
    assert not program.state_dict
    (result,) = backend.runner()([np.array([3], dtypes.to_numpy("bf16"))])
    assert (result.dtype.name, float(result[0])) == ("bfloat16", -2)


@pytest.mark.parametrize("name", ["take", "take_along_axis"])
def test_negative_indices_count_from_the_end(name):
    backend, builder, x, indices = blank(x=("f32", (3,)), indices=("i64", (2,)))
    builder.finish([builder.apply(name, x, indices, 0)])
    assert backend.runner()([np.float32([4, 5, 6]), np.array([-1, 0])])[0].tolist() == [6, 4]


def test_a_blank_model_with_derived_sizes_saves_and_runs_at_other_sizes(tmp_path):
    n, m = dims.symbol("n"), dims.symbol("m")
    backend, builder, x = blank("core", x=("f32", (n, m, 2)))
    flat = builder.apply("reshape", builder.apply("permute", x, (1, 0, 2)), (n, m * 2))
    builder.finish([flat, builder.apply("full", (n * m + 1,), 3, "i64")])
    backend.save(tmp_path / "blank.pt2")
    given = torch.randn(3, 4, 2)
    got, filled = torch.export.load(tmp_path / "blank.pt2").module()(given)
    assert torch.equal(got, given.permute(1, 0, 2).reshape(3, 8))
    assert filled.tolist() == [3] * 13
