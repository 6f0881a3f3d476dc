"""`operator` declarations: types, verification, fuzzing and lowering follow from the text."""

import subprocess
import sys
import textwrap

import pytest
import torch

import rewritelang
from tests.models import model, op_types, rules

VECTOR = "(float[N,8] x) => (float[N,8] y)"
SILU = """
operator my.Silu(x: float) = x * sigmoid(x)

rule own_silu(x: float):
    x * sigmoid(x) -> my.Silu(x)
    assume rounding
"""
AFFINE = """
operator my.Affine(x: float[..., K], w: float[K, _], b = None, gain: number = 1):
    let y = x @ w * gain
    return y if b is None else y + b, sum(x, [-1])
"""


def fuzzed(text, backend):
    report = rules(text).fuzz(backends=[backend], examples=6, seed=0, jobs=1, remember=False)
    return {result.rule: result.status for result in report.results}


def test_a_rule_that_writes_one_is_verified_and_fuzzed(tmp_path):
    result = rules(SILU).apply(model(VECTOR, "s = Sigmoid(x) y = Mul(x, s)"))
    assert op_types(result) == ["Silu"] and result.verification.complete
    assert "run as declared: my.Silu" in str(result)
    assert fuzzed(SILU, "onnx") == {"own_silu": "passed"}


def test_a_wrong_rule_is_found_out():
    wrong = SILU.replace("x * sigmoid(x) ->", "x * tanh(x) ->")
    with pytest.raises(rewritelang.Mismatch, match="'own_silu'"):
        rules(wrong).apply(model(VECTOR, "s = Tanh(x) y = Mul(x, s)"))
    assert fuzzed(wrong, "onnx") == {"own_silu": "refuted"}


def test_a_meaning_may_need_a_later_opset_than_the_model_has():
    text = """
        from "std/activations.rw" import erf_gelu
        operator my.Gelu(x: float) = gelu(x)
        rule own(x: float):
            erf_gelu(x) -> my.Gelu(x)
            assume rounding
    """
    body = "a = Div(x, r) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"
    constants = "float r = {1.4142135}, float one = {1}, float half = {0.5}"
    result = rules(text).apply(model(VECTOR, body, constants, opset=13))
    assert op_types(result) == ["Gelu"] and result.verification.complete
    assert result.model.opset_import[0].version == 13


def affine_model(attributes=""):
    signature = "(float[N,8] x, float[8,3] w) => (float[N,3] y, float[N] z)"
    body = f"a, b = my.Affine{attributes}(x, w) y = Reshape(a, same) z = Neg(b)"
    return model(signature, body, "int64[2] same = {-1, 3}")


def test_types_flow_through_it():
    std = rewritelang.load("std")
    assert "Reshape" in op_types(std.apply(affine_model(), verify=False))
    result = (std + rules(AFFINE)).apply(affine_model())
    assert op_types(result) == ["Affine", "Neg"] and result.verification.complete


def test_it_is_lowered_only_on_request():
    declared = rules(AFFINE)
    assert declared.apply(affine_model()).counts == {}
    assert {rule.phase for rule in declared.lowerings} == {"lower"}
    result = declared.lowerings.apply(affine_model("<gain = 2.0>"))
    assert result.counts == {"my.Affine": 1} and result.verification.complete
    assert "Affine" not in op_types(result)


@pytest.mark.parametrize(
    ("pattern", "attributes", "count"),
    [
        ("my.Affine(x, w)", "", 1),
        ("my.Affine(x, w)", "<gain = 1.0>", 1),
        ("my.Affine(x, w)", "<gain = 2.0>", 0),
        ("my.Affine(x, w)", "<other = 1>", 0),
        ("my.Affine(x, w, gain=1)", "", 1),
        ("my.Affine(w=w, x=x, b=None, gain=2)", "<gain = 2.0>", 1),
        ("my.Affine(x, w, **rest)", "<gain = 2.0, other = 1>", 1),
    ],
)
def test_a_pattern_knows_the_defaults(pattern, attributes, count):
    rule = rules(f"{AFFINE}rule r(x, w):\n  -{pattern}[1] -> sum(-x, [-1])\n  assume trusted")
    signature = "(float[N,8] x, float[8,3] w) => (float[N] z)"
    given = model(signature, f"a, b = my.Affine{attributes}(x, w) z = Neg(b)")
    assert rule.apply(given, verify=False).counts.get("r", 0) == count


def test_parameters_are_written_by_name_and_as_their_type():
    rule = "rule r(x, w):\n  x @ w * 2 -> my.Affine(x, w, None, 2)[0]\n  assume rounding"
    signature = "(float[N,8] x, float[8,3] w) => (float[N,3] y)"
    given = model(signature, "a = MatMul(x, w) y = Mul(a, two)", "float two = {2}")
    (node,) = rules(AFFINE + rule).apply(given).model.graph.node
    assert (list(node.input), len(node.output)) == (["x", "w"], 2)
    assert [(each.name, each.f) for each in node.attribute] == [("gain", 2.0)]


def test_a_call_that_does_not_fit_is_not_written():
    rule = "rule r(x):\n  relu(x) -> my.Relu(x)"
    result = rules(f"operator my.Relu(x: f16) = relu(x)\n{rule}").apply(
        model(VECTOR, "y = Relu(x)")
    )
    assert "my.Relu(f32[N, 8]) doesn't fit its declaration" in result.held_back[0]["reason"]
    twice = f"operator my.Relu(x: f16) = relu(x)\noperator my.Relu(x: f32) = relu(x)\n{rule}"
    assert rules(twice).apply(model(VECTOR, "y = Relu(x)")).counts == {"r": 1}


def test_an_operator_is_imported_like_a_pattern(tmp_path):
    declaration, rule = SILU.split("\n\n")
    (tmp_path / "ops.rw").write_text(declaration)
    (tmp_path / "use.rw").write_text(f'from "ops.rw" import my.Silu\n{rule}')
    for location in (tmp_path, tmp_path / "use.rw"):
        result = rewritelang.load(location).apply(model(VECTOR, "s = Sigmoid(x) y = Mul(x, s)"))
        assert result.counts and result.verification.complete


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("operator Silu(x) = x", "has a domain, as in my.Silu"),
        ("operator my.A(x):\n  let y = x", "has no `return` line"),
        ("operator my.A(x):\n  return x\n  phase fuse", "an operator has a description"),
        ("operator my.A(x) = my.B(x)\noperator my.B(x) = my.A(x)", "in terms of itself"),
        ("operator my.A(x) = y", "'y' isn't declared"),
        ("rule r(x):\n  return x", "only an operator returns"),
        (SILU.replace("-> my.Silu", "-> my.Sliu"), "did you mean 'my.Silu'"),
        (SILU.replace("Silu(x)\n", "Silu(x, x)\n"), r"too many arguments for my.Silu\(x\)"),
        (f"{AFFINE}rule r(x):\n  -x -> my.Affine(x)", "needs 'w'"),
        (f"{AFFINE}rule r(x):\n  -x -> my.Affine(x, x, gian=1)", "did you mean 'gain'"),
        (f"{AFFINE}rule r(x):\n  -x -> my.Affine(x, x)[2]", r"declares is \[1\]"),
        ("operator my.A(x) = 3", "result is a tensor"),
        ("operator my.A(x, f: unary) = f(x)", "takes tensors and parameters"),
        ("operator my.A(x: each) = x", "a list of tensors is `tensors`"),
        ('operator my.A(x) = input("a", f32, [])', "makes no input"),
    ],
)
def test_a_misuse_is_an_error(text, complaint):
    with pytest.raises(rewritelang.RuleError, match=complaint):
        rules(text)


@torch.library.custom_op("declared::mix", mutates_args=())
def mix(a: torch.Tensor, share: float, b: torch.Tensor) -> torch.Tensor:
    return a * share + b


MIX = """
operator declared.mix(a: f32[*S], share: number, b: f32[*S]) = a * share + b

rule own_mix(a: f32[*S], b: f32[*S], share: number):
    a * share + b -> declared.mix(a, share, b)
    where 0 < share < 4
    assume rounding
"""


class Mixed(torch.nn.Module):
    def forward(self, a, b):
        return (a * 0.25 + b).relu()


def mixed_program():
    rows = {0: torch.export.Dim("n")}
    return torch.export.export(
        Mixed(), (torch.randn(2, 3), torch.randn(2, 3)), None, dynamic_shapes=(rows, rows)
    )


def test_a_torch_operator_needs_no_fake_kernel():
    result = rules(MIX).apply(mixed_program())
    assert result.operators["declared.mix.default"] == 1 and result.verification.complete
    a, b = torch.randn(2, 5, 3)
    torch.testing.assert_close(result.model.module()(a, b), Mixed()(a, b))
    assert rules(MIX).lowerings.apply(result.model).counts == {"declared.mix": 1}


def test_a_declaration_is_fuzzed_against_the_real_kernel():
    wrong = 'operator com.microsoft.Gelu(x: f32) = gelu(x, "tanh")'
    assert fuzzed(wrong, "onnx") == {"com.microsoft.Gelu": "refuted"}
    assert fuzzed(wrong.replace(', "tanh"', ""), "onnx") == {"com.microsoft.Gelu": "passed"}


def test_the_command_writes_a_torch_operator_that_it_has_not_imported(tmp_path):
    torch.export.save(mixed_program(), tmp_path / "m.pt2")
    (tmp_path / "mix.rw").write_text(textwrap.dedent(MIX))
    command = [sys.executable, "-m", "rewritelang", "apply", "mix.rw", "m.pt2", "-o", "out.pt2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "Verified" in done.stdout and "run as declared: declared.mix" in done.stdout, done
    program, (a, b) = torch.export.load(tmp_path / "out.pt2"), torch.randn(2, 5, 3)
    assert torch.ops.declared.mix.default in [node.target for node in program.graph.nodes]
    torch.testing.assert_close(program.module()(a, b), Mixed()(a, b))
