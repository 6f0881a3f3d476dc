import re
import subprocess
import sys
from pathlib import Path

import numpy
import onnx
import pytest
import torch

import rewritelang
from tests.verify.helpers import RIGHT, WRONG, model, simple

ROOT = Path(__file__).parents[2]
RULES = rewritelang.parse(RIGHT)


class Twice(torch.nn.Module):
    def forward(self, x):
        return torch.neg(torch.neg(x)).relu()


def test_importing_is_light_and_onnx_needs_no_torch():
    code = (
        "import sys, rewritelang; assert not {'numpy', 'onnx', 'click'} & set(sys.modules);"
        "rewritelang.load('std').apply('examples/model.onnxtxt');"
        "assert not {'torch', 'hypothesis', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_every_public_name_exists():
    assert all(getattr(rewritelang, name).__doc__ for name in rewritelang.__all__)
    with pytest.raises(AttributeError):
        rewritelang.lod  # noqa: B018


def test_apply_to_a_proto_leaves_it_as_it_was():
    proto = simple()
    result = RULES.apply(proto)
    assert result.counts == {"double_negation": 1, "merge_scales": 1}
    assert (result.nodes_before, result.nodes_after) == (6, 3)
    assert result.operators == {"onnx.Mul": 1, "onnx.Div": 1, "onnx.Tanh": 1}
    with pytest.raises(rewritelang.Mismatch):
        rewritelang.parse(WRONG).apply(proto)
    assert proto == simple()
    proto.Clear()
    assert [node.op_type for node in result.model.graph.node] == ["Mul", "Div", "Tanh"]


def test_verification_can_be_switched_off():
    result = rewritelang.parse(WRONG).apply(simple(), verify=False)
    assert result.counts == {"sloppy_half": 1}
    assert result.verification is None
    assert "Not verified" in str(result)


@pytest.mark.parametrize("trace", [False, True])
def test_the_type_that_goes_in_comes_out(trace, tmp_path):
    x = torch.randn(2, 3)
    given = torch.fx.symbolic_trace(Twice()) if trace else torch.export.export(Twice(), (x,))
    result = RULES.apply(given)
    assert isinstance(result.model, torch.fx.GraphModule if trace else type(given))
    assert result.operators.total() == 1
    assert torch.equal((result.model if trace else result.model.module())(x), x.relu())
    with pytest.raises(rewritelang.InputError, match=r"ends in \.pt or" if trace else r"in \.pt2"):
        result.save(tmp_path / "model.onnx")


def test_operators_and_tensors_after_lowering_agree_across_backends():
    lower = rewritelang.parse(
        "rule lower(x):\n    relu(x) -> (x + abs(x)) * 0.5\n    assume finite"
    )
    from_onnx = lower.apply(model("(float[2] x) => (float[2] y)", "y = Relu(x)"))
    from_torch = lower.apply(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))
    assert from_onnx.operators == {"onnx.Abs": 1, "onnx.Add": 1, "onnx.Mul": 1}
    assert from_torch.operators.total() == 3
    assert from_onnx.tensors == from_torch.tensors == 4


def test_save_never_replaces_the_input(tmp_path):
    onnx.save(simple(), source := tmp_path / "model.onnx")
    result = RULES.apply(source)
    with pytest.raises(rewritelang.InputError, match="is the input"):
        result.save(source)
    result.save(str(tmp_path / "out.onnx"))
    assert len(onnx.load(tmp_path / "out.onnx").graph.node) == 3
    assert onnx.load(source) == simple()


def test_a_higher_opset_is_suggested_and_taken():
    rules = rewritelang.parse(
        "rule fuse(x):\n    x * tanh(softplus(x)) -> mish(x)\n    assume rounding\n    phase fuse"
    )
    proto = model("(float[n] x) => (float[n] y)", "s = Softplus(x) t = Tanh(s) y = Mul(x, t)", 13)
    result = rules.apply(proto)
    assert result.wanted_opsets == {("fuse", 18): 1}
    assert "--opset 18" in str(result)
    assert rules.apply(proto, opset=18).operators == {"onnx.Mish": 1}
    late = rewritelang.parse(
        "rule late(x, y):\n    x * tanh(y) -> x / (1 / tanh(y))\n    phase tune"
    )
    assert (rules + late).apply(proto, verify=False).wanted_opsets == {("fuse", 18): 1}


def test_choosing_and_joining_rules():
    both = RULES + rewritelang.parse(WRONG)
    assert both.select("*_half", "double_negation").names == ["double_negation", "sloppy_half"]
    assert both.ignore("s*").names == RULES.names
    with pytest.raises(rewritelang.InputError, match="did you mean 'merge_scales'"):
        both.ignore("merge_scale")
    with pytest.raises(rewritelang.InputError, match="both sets"):
        both + RULES


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (Twice(), {}, "torch.export.export"),
        (b"bytes", {}, "not bytes"),
        (simple(), {"inputs": [[1.0]]}, "dict of arrays"),
        (simple(), {"inputs": {"x": 1}, "verify": False}, "switched off"),
        (simple(), {"example_inputs": (1,)}, "for PyTorch"),
        (torch.fx.symbolic_trace(Twice()), {"opset": 20}, "ONNX models only"),
    ],
    ids=range(6),
)
def test_mistakes(given, options, message):
    with pytest.raises(rewritelang.InputError, match=message):
        RULES.apply(given, **options)


def test_the_authors_tools():
    assert rewritelang.find("-x", simple()).count == 2
    assert rewritelang.show(simple()).to_json()["backend"] == "onnx"
    assert len(rewritelang.parse(rewritelang.show(simple(), "halve", depth=2).rule)) == 1
    assert RULES.explain(simple(), "double_negation").fired == 1
    assert RULES.check(backends=["onnx"]).ok


def test_fuzz(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"backends": ["onnx"], "examples": 10, "seed": 0, "jobs": 1}
    assert RULES.select("double_negation").fuzz(**options).ok
    assert not rewritelang.parse(WRONG).fuzz(**options).ok


def test_torch_compile_applies_the_rules():
    rules = rewritelang.parse("rule marked(x):\n    relu(x) -> x + 1\n    assume trusted")
    x = torch.randn(3)
    assert torch.equal(torch.compile(Twice(), backend=rules.backend())(x), x + 1)


def test_the_manuals_examples_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = re.findall(r"```python\n(.*?)```", Path("docs/python.md").read_text(), re.S)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize(("function", "ok"), [(numpy.square, True), (numpy.abs, False)])
def test_check_and_fuzz_run_the_users_own_operator(function, ok):
    rules = rewritelang.parse(
        'rule own(x: f32):\n  x * x -> call("my.Square", x)\n  example x: f32[2] = [2, 3]'
    )
    options = {"backends": ["onnx"], "operators": {"my.Square": function}}
    assert rules.check(**options).ok is ok
    assert rules.fuzz(examples=10, seed=0, jobs=1, remember=False, **options).ok is ok
