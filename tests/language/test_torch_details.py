"""Memory formats, arithmetic on dynamic sizes, and nodes' metadata."""

import io
from pathlib import Path

import pytest
import torch
from torch import nn

import rewritelang
from tests.models import model, rules

PASSES = Path(__file__).with_name("passes")


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file)


def exported(function, x, dynamic=None):
    module = type("Module", (nn.Module,), {"forward": lambda _, x: function(x)})()
    return torch.export.export(module, (x,), dynamic_shapes=dynamic and [dynamic])


@pytest.mark.parametrize("core", [False, True])
def test_a_region_of_convolutions_is_converted_once(core):
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.Flatten()
    module, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 8, 8)
    convert = rewritelang.load("std", "std/gpu/channels_last")

    def count(example):
        program = torch.export.export(module, (example,))
        result = convert.apply(program.run_decompositions() if core else program)
        torch.testing.assert_close(reloaded(result.model).module()(example), module(x))
        assert "channels_last_conv" not in convert.apply(result.model, verify=False).counts
        return result.counts.get("channels_last_conv", 0)

    assert count(x) == 1
    assert count(x.contiguous(memory_format=torch.channels_last)) == 0


def test_a_sum_is_divided_by_a_dynamic_size():
    program = exported(lambda x: x.mean(0), torch.randn(3, 2), {0: torch.export.Dim("n", min=1)})
    result = rewritelang.load(PASSES / "18_mean_as_sum.rw").apply(program)
    assert result.counts == {"mean_as_sum": 1} and result.verification.complete
    x = torch.randn(7, 2)
    torch.testing.assert_close(reloaded(result.model).module()(x), x.mean(0))


def test_a_dynamic_divisor_is_a_size():
    program = exported(
        lambda x: x.sum(0) / x.shape[0], torch.randn(3), {0: torch.export.Dim("n", min=1)}
    )
    fuse = rules("""
        rule fuse(x: f32, n: size):
            aten.div(sum(x, [0]), n) -> mean(x, [0])
            where n == x.shape[0]
            assume rounding
    """)
    assert fuse.apply(program).counts == {"fuse": 1}


PLACE = rules("""
rule place(x):
    y := relu(x) -> with_meta(with_meta(y, "device", "npu"), "range", [0, 6.5])

rule follow(x):
    y := -(r := relu(x)) -> with_meta(y, "top", meta(r, "range")[1])
    where meta(r, "device") == "npu"
""")


def test_metadata_is_set_read_and_saved_in_a_program():
    result = PLACE.apply(exported(lambda x: -x.relu(), torch.randn(3)))
    assert result.counts == {"follow": 1, "place": 1}
    _, relu, neg, _ = (again := reloaded(result.model)).graph.nodes
    assert (relu.meta["custom"]["range"], neg.meta["custom"]["top"]) == ([0, 6.5], 6.5)
    assert PLACE.apply(again).counts == {}


def test_metadata_is_set_read_and_saved_in_an_onnx_model():
    result = PLACE.apply(model("(float[3] x) => (float[3] y)", "r = Relu(x) y = Neg(r)"))
    relu, neg = ({e.key: e.value for e in n.metadata_props} for n in result.model.graph.node)
    assert (relu["device"], relu["range"], neg["top"]) == ("npu", "[0, 6.5]", "6.5")
    assert PLACE.apply(result.model).counts == {}


def test_a_rule_reads_what_another_pass_has_noted():
    program = exported(lambda x: x.relu().tanh().relu(), torch.randn(3))
    list(program.graph.nodes)[1].meta["positive"] = True
    drop = rules('rule r(x):\n  y := relu(x) -> x\n  where meta(y, "positive")\n  assume trusted')
    assert drop.apply(program, verify=False).counts == {"r": 1}


def test_a_node_that_others_read_keeps_its_metadata():
    mark = rules('rule r(x):\n  -x -> -with_meta(x, "negated", True)')
    given = model("(float[3] x) => (float[3] y, float[3] r)", "r = Relu(x) y = Neg(r)")
    assert "metadata has to stay" in mark.apply(given).held_back[0]["reason"]
    alone = model("(float[3] x) => (float[3] y)", "r = Relu(x) y = Neg(r)")
    assert mark.apply(alone).counts == {"r": 1}


@pytest.mark.parametrize(
    ("guard", "complaint"),
    [
        ('memory_order(x) == "channels_last"', r"gives no string.*\[0, 2, 3, 1\]"),
        ("is_contiguous(x)", "did you mean 'memory_order'"),
        ('x.meta["device"]', "call 'meta' as a function"),
        ('meta("device", x)', "takes no string as 'x'"),
    ],
)
def test_a_misuse_is_an_error(guard, complaint):
    with pytest.raises(rewritelang.RuleError, match=f"(?s):3:.*{complaint}"):
        rules(f"rule r(x):\n  relu(x) -> x\n  where {guard}")


def test_a_function_of_a_dynamic_size_asks_for_a_cast():
    scale = "rule r(x: f32[N]):\n  -x -> x / sqrt({})\n  assume trusted"
    given = model("(float[N] x) => (float[N] y)", "y = Neg(x)")
    assert "sqrt(cast(size, f32))" in rules(scale.format("N")).apply(given).held_back[0]["reason"]
    assert rules(scale.format("cast(N, f32)")).apply(given, verify=False).counts == {"r": 1}
