"""Pinning, cutting and renaming, on both backends."""

import numpy as np
import onnx
import pytest
import torch

import rewritelang
from rewritelang import InputError
from tests.fx_backend.helpers import Model, exported
from tests.models import model, op_types
from tests.onnx_backend.helpers import floats, run

STD = rewritelang.load("std")


def network():
    return model(
        "(float[batch,4] x, float[batch,4] mask) => (float[batch,?] y, float[batch,4] z)",
        "h = Relu(x) s = Shape(x) e = Exp(h) r = Reshape(e, s) z = Mul(r, mask)"
        " n = Shape<end=1>(x) t = Concat<axis=0>(n, rest) y = Reshape(z, t)",
        "int64[1] rest = {-1}",
    )


def interface(proto):
    return [onnx.helper.printable_value_info(v) for v in (*proto.graph.input, *proto.graph.output)]


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x, *, mask):
        h = x.relu()
        with torch.no_grad():
            steps = torch.arange(x.shape[0]).reshape(x.shape[0], 1)
        z = self.layer(h).reshape(x.shape[0], 4) * mask
        return z + steps, z


@pytest.fixture(scope="module")
def program():
    n = {0: torch.export.Dim("n", max=64)}
    given = (torch.randn(3, 4),), {"mask": torch.randn(3, 4)}
    return torch.export.export(Network().eval(), *given, dynamic_shapes={"x": n, "mask": n})


def reloaded(result, tmp_path):
    assert result.verification.complete
    result.save(tmp_path / "out.pt2")
    return torch.export.load(tmp_path / "out.pt2")


@pytest.mark.parametrize("pins", [{"sizes": {"batch": 2}}, {"shapes": {"x": [2, None]}}])
def test_with_all_sizes_pinned_no_shape_arithmetic_is_left(pins):
    result = STD.apply(network(), **pins)
    assert result.verification.complete
    assert "Shape" not in op_types(result)
    assert [text.split(", ", 1)[1] for text in interface(result.model)] == ["2x4]"] * 4


def test_a_pinned_program_is_static(program, tmp_path):
    result = reloaded(STD.apply(program, shapes={"x": [1, 4]}), tmp_path)
    assert not result.range_constraints
    assert all(isinstance(n.meta["val"], torch.Tensor) for n in list(result.graph.nodes)[:-1])
    x, mask = torch.randn(2, 1, 4)
    torch.testing.assert_close(result.module()(x, mask=mask), program.module()(x, mask=mask))


def test_a_shape_gives_a_rank_to_an_input_without_one():
    result = STD.apply(model("(float[] x) => (float[] y)", "y = Neg(x)"), shapes={"x": [2, 3]})
    assert interface(result.model) == ["%x[FLOAT, 2x3]", "%y[FLOAT, 2x3]"]


def test_a_cut_reads_sizes_from_its_new_inputs():
    result = STD.apply(network(), cut_from=["h"], cut_to=["r"], rename={"h": "e", "r": "out"})
    assert interface(result.model) == ["%e[FLOAT, batchx4]", "%out[FLOAT, batchx4]"]
    np.testing.assert_allclose(run(result.model, floats(5, 4))[0], np.exp(floats(5, 4)), rtol=1e-6)


def test_a_cut_drops_the_inputs_that_it_no_longer_needs_and_takes_the_old_samples():
    given = {"x": floats(3, 4), "mask": floats(3, 4)}
    for cut in ({"cut_to": ["e"]}, {"cut_from": ["e"], "cut_to": ["r"]}):
        result = STD.apply(network(), inputs=given, **cut)
        assert len(result.model.graph.input) == 1
        assert [each.source for each in result.verification.runs] == ["given"]


def test_a_cut_program_runs(program, tmp_path):
    result = reloaded(STD.apply(program, cut_from=["relu", "mask"]), tmp_path)
    x, mask = torch.randn(2, 5, 4)
    torch.testing.assert_close(result.module()(x.relu(), mask), program.module()(x, mask=mask))
    head = reloaded(STD.apply(program, cut_to=["relu"]), tmp_path)
    assert not head.state_dict
    torch.testing.assert_close(head.module()(x), x.relu())


def test_a_renamed_program_takes_the_new_keyword(program, tmp_path):
    names = {"mask": "gate", "x": "relu", "mul": "gated"}
    result = reloaded(STD.apply(program, rename=names), tmp_path)
    assert result.graph_signature.user_inputs == ("relu", "gate")
    assert result.graph_signature.user_outputs[1] == "gated"
    x, mask = torch.randn(2, 5, 4)
    torch.testing.assert_close(result.module()(x, gate=mask), program.module()(x, mask=mask))


def test_an_output_in_a_dict_goes_by_its_key():
    program = exported(Model(lambda _, x: {"logits": x.sin()}), torch.ones(3))
    assert list(STD.apply(program, rename={"logits": "y"}).model.module()(torch.ones(3))) == ["y"]


def test_two_names_can_change_places():
    result = STD.apply(network(), rename={"x": "mask", "mask": "x"}, sizes={"x:0": (1, 8)})
    assert [each.name for each in result.model.graph.input] == ["mask", "x"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"shapes": {"msk": [1, 4]}}, "no input 'msk'; did you mean 'mask'"),
        ({"shapes": {"x": [1, 5]}}, "axis 1 of input 'x' is 4, not 5"),
        ({"shapes": {"x": [1]}}, "not of rank 1"),
        ({"shapes": {"x": [1, 4], "mask": [2, 4]}}, "x:0 and mask:0 are both batch"),
        ({"shapes": {"x": [-1, 4]}}, "sizes from 0 up"),
        ({"cut_to": ["zz"]}, "no value 'zz'; did you mean 'z'"),
        ({"cut_from": ["h"]}, "needs input 'mask' too; add --from mask"),
        ({"cut_from": ["h", "mask"], "cut_to": ["e"]}, "no output depends on 'mask'"),
        ({"rename": {"h": "k"}}, "no input or output 'h'"),
        ({"rename": {"x": "y"}}, "'x' and 'y' would both be named 'y'"),
    ],
)
def test_an_edit_that_makes_no_sense_names_its_place(options, message):
    with pytest.raises(InputError, match=message):
        STD.apply(network(), **options)


@pytest.mark.parametrize(
    "body, message",
    [
        ("[sum] y = Add(x, table)", r"at sum \(onnx.Add\); it gets f32\[5\] and f32\[3\]"),
        ("n = Size(x) i = Range(zero, n, one) [look] y = Gather(table, i)", "index 4 lies outside"),
    ],
)
def test_a_size_that_the_nodes_contradict_is_refused(body, message):
    constants = "float[3] table = {1, 2, 3}, int64 zero = {0}, int64 one = {1}"
    with pytest.raises(InputError, match=message):
        STD.apply(model("(float[n] x) => (float[?] y)", body, constants), sizes={"n": 5})


def test_a_new_node_keeps_the_name_and_the_result_has_its_shapes():
    before = model(
        "(float[N,1,3] x) => (float[N,1,3] y)",
        "[conv] c = Conv(x, w) [norm] n = BatchNormalization(c, v, v, v, v) [act] y = Relu(n)",
        "float[1,1,1] w = {2}, float[1] v = {3}",
    )
    graph = STD.apply(before).model.graph
    assert [(node.name, node.op_type) for node in graph.node] == [("conv", "Conv"), ("act", "Relu")]
    assert [onnx.helper.printable_type(each.type) for each in graph.value_info] == ["FLOAT, Nx1x3"]


def test_no_size_is_recorded_on_which_onnx_and_its_runtime_disagree():
    pool = "p = MaxPool<ceil_mode=1, kernel_shape=[1], strides=[2]>(x) y = Relu(p)"
    result = STD.apply(model("(float[1,1,n] x) => (float[1,1,?] y)", pool, opset=12)).model
    onnx.checker.check_model(result, full_check=True)
    assert onnx.helper.printable_type(result.graph.value_info[0].type) == "FLOAT, ?x?x?"
