import json

import onnx
import pytest
import torch

from rewritelang.backends import open_model
from rewritelang.errors import InputError
from rewritelang.lang.compile.loader import rules_from_text
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.sites import first_match, simplified_nodes
from rewritelang.tools.show import histogram, neighbourhood
from rewritelang.tools.skeleton import can_spell, skeleton
from tests.tools.models import Norm, exported, fx_norm, onnx_model, onnx_norm, opened


def onnx_medley():
    return opened(
        "(float[N, 4, 6, 6] x, int64[N] ids, float[?] any) => (float[] y, bool[] z, float16[] h)",
        """
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, kernel)
        p, where = MaxPool<kernel_shape = [2, 2]>(c)
        first, second = Split<axis = 1, num_outputs = 2>(p)
        joined = Concat<axis = 1>(second, first, second)
        sizes = Shape(joined)
        n = Gather(sizes, zero)
        lead = Unsqueeze(n, axes)
        wanted = Concat<axis = 0>(lead, minus)
        flat = Reshape(joined, wanted)
        top, places = TopK<largest = 0>(flat, one)
        rows = Gather(table, ids)
        half = Cast<to = 10>(rows)
        same = Identity(half)
        square = Mul(same, same)
        h = Mul(square, third)
        power = Pow(negative, top)
        opposite = Neg(power)
        twice = Neg(opposite)
        clipped = Clip(twice, , negative)
        signed = Add(clipped, signless)
        odd = my.domain.Odd<mode = "a\\"b", scales = [0.1, 2.0], t = float[1] {1}>(signed, , any)
        y = Softmax<axis = -1>(odd)
        equal = Equal(places, one)
        other = Not(equal)
        less = Less(where, zero)
        most = Cast<to = 9>(less)
        z = Equal(other, most)
        """,
        weights="<float[2, 4, 1, 1] kernel = {1, 2, 3, 4, 5, 6, 7, 8}, int64 zero = {0},"
        " int64[1] axes = {0}, int64[1] minus = {-1}, int64[1] one = {1}, float negative = {-2},"
        " float signless = {-0.0}, float[2, 2] table = {1, 2, 3, 4}, float16 third = {13653}>",
    )


class Medley(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = Norm(), torch.nn.Linear(4, 12)
        self.batch_norm = torch.nn.BatchNorm1d(5, affine=False)

    def forward(self, x):
        q, k, v = self.linear(self.norm(self.batch_norm(x))).split(4, -1)
        scores = (q @ k.transpose(1, 2) / 2).masked_fill(q[..., :1] > 0, float("-inf"))
        y = torch.nn.functional.dropout(scores.softmax(-1), 0.1, False) @ v
        values, order = torch.sort(y.permute(2, 0, 1).reshape(4, -1), descending=True)
        total = torch.einsum("ab,cb->ac", values, 1 - values).sum() + torch.zeros(x.shape[0])
        return torch.add(total, total, alpha=3), order.flip(0) % 2, torch.atan2(y, -y)


MODELS = {
    "onnx": onnx_medley,
    "fx": lambda: open_model(exported(Medley(), torch.ones(3, 5, 4))),
    "traced": lambda: open_model(torch.fx.symbolic_trace(Medley().eval().norm)),
}


@pytest.mark.parametrize("model", MODELS)
def test_every_skeleton_matches_where_it_was_taken(model):
    backend = MODELS[model]()
    nodes = [(graph, node) for graph, node in simplified_nodes(backend) if can_spell(node)]
    assert len(nodes) >= 8
    for graph, node in nodes:
        for depth in (1, 2, 3, 24):
            text = skeleton(backend, node, depth)
            (rule,) = rules_from_text(text)
            assert first_match(backend, graph, rule, node), text


def test_a_skeleton_is_the_same_on_both_backends_and_changes_nothing():
    from_fx = neighbourhood(fx_norm(), "rsqrt", below=2)
    from_onnx = neighbourhood(onnx_norm(), "reciprocal", depth=5, below=2)
    header = "rule my_rule(w: const f32[4], x: f32[N, 4]):"
    assert from_fx.rule.startswith(header) and from_onnx.rule.startswith(header)
    assert "w * (x * rsqrt(mean(x ** 2, axes=[-1], keepdim=True) + 1e-05))" in from_fx.rule
    (rule,) = rules_from_text(str(from_fx))
    backend = onnx_norm()
    graph, last = simplified_nodes(backend)[-1]
    assert first_match(backend, graph, rule, last)
    assert not rewrite(backend, [rule]).counts


def test_shared_values_are_named_and_defaults_left_out():
    assert "(t := cast(x, f16)) * t" in neighbourhood(onnx_medley(), "square", depth=2).rule
    conv = neighbourhood(onnx_medley(), "onnx.Conv").rule
    assert "conv(x, w, stride=[2, 2], padding=[1, 1, 1, 1])" in conv


def test_names_from_the_model_stay_text():
    model = onnx_model("(float[2] x) => (float[2] y)", 'y = my.domain.Odd<a = "x">(x)')
    node = model.graph.node[0]
    node.name, node.op_type = "a\nrule b(x):\x1b[2J", 'Odd"), x) #'
    node.attribute.extend(
        [onnx.helper.make_attribute("no name", 1), onnx.helper.make_attribute("b", "\r\x1b")]
    )
    backend = open_model(model)
    text = str(neighbourhood(backend, node.name))
    (rule,) = rules_from_text(text)
    graph, only = simplified_nodes(backend)[0]
    assert first_match(backend, graph, rule, only)
    assert "\x1b" not in text + str(histogram(backend))


def test_the_histogram_has_both_names():
    result = histogram(onnx_norm())
    first = json.loads(json.dumps(result.to_json()))["operators"][0]
    assert first == {"name": "mul", "count": 2, "native": {"onnx.Mul": 2}, "first": "n"}
    assert "opset 18" in str(result) and "f32[batch, 4]" in str(result)


def test_choosing_a_node():
    assert neighbourhood(onnx_norm(), "mul", nth=2).site.node == "/block/norm/Mul"
    assert [site.kind for site in neighbourhood(onnx_norm(), "square").readers] == [
        "onnx.ReduceMean"
    ]
    for arguments, message in [
        (("sqr",), "did you mean 'sqrt'"),
        (("mul", 3), "has 2 'mul' nodes"),
        (("mul", 0), "counted from 1"),
        (("mul", 1, 0), "depth must be"),
    ]:
        with pytest.raises(InputError, match=message):
            neighbourhood(onnx_norm(), *arguments)
