"""Native names, on both sides of the arrow."""

import sys

import pytest
import torch
from torch import fx, nn

import rewritelang
from rewritelang.backends.fx import FxBackend, known_operators, parameter_names, register
from rewritelang.ir import Refused, TensorType, dims
from rewritelang.ir.builder import Builder
from tests.fx_backend.helpers import Model, assert_behaves_like, calls, exported, rewritten

X = torch.randn(3, 4, generator=torch.manual_seed(0))


def passthrough(x, label="none"):
    return x


fx.wrap(passthrough)


@torch.library.custom_op("rewritelang_tests::scaled_sin", mutates_args=())
def scaled_sin(x: torch.Tensor, by: float = 1.0) -> torch.Tensor:
    return x.sin() * by


scaled_sin.register_fake(lambda x, by=1.0: torch.empty_like(x))


def rule(header, text):
    return f"rule only({header}):\n    {text}\n    assume trusted\n"


def test_a_wrapped_helper_is_matched_by_position_and_by_keyword():
    def function(_, x):
        y = passthrough(x=passthrough(x.sin()).cos(), label="none")
        return passthrough(y.exp(), "kept")

    model = Model(function)
    text = rule("x", f'call("{__name__}.passthrough", x) -> x')
    result, counts = rewritten(fx.symbolic_trace(model), text)
    assert (counts, calls(result)) == ({"only": 2}, ["sin", "cos", "exp", "passthrough"])
    assert_behaves_like(result, model, X)


@pytest.mark.parametrize("name", ["torch.nn.Tanhshrink", "torch.nn.modules.activation.Tanhshrink"])
def test_a_module_is_matched_by_any_of_its_paths(name):
    model = nn.Sequential(nn.Tanhshrink()).eval()
    text = rule("x", f'call("{name}", x) -> x - tanh(x)')
    result, _ = rewritten(fx.symbolic_trace(model), text, example_inputs=(X,))
    assert calls(result) == ["tanh", "sub"]
    assert_behaves_like(result, model, X)


def test_an_argument_that_a_pattern_leaves_out_is_at_its_default():
    model = Model(lambda _, x: torch.rsub(x, 2) * torch.rsub(x, 2, alpha=3))
    text = rule("x, c: number", "aten.rsub(x, c) -> c - x")
    for form in (exported(model, X), fx.symbolic_trace(model)):
        result, _ = rewritten(form, text, example_inputs=(X,))
        assert calls(result) == ["sub", "rsub", "mul"]
        assert_behaves_like(result, model, X)


def test_a_custom_operator_is_written_saved_and_matched(tmp_path):
    model, name = Model(lambda _, x: (x.sin() * 3).cos()), '"rewritelang_tests.scaled_sin"'
    fused, _ = rewritten(exported(model, X), rule("x", f"sin(x) * 3 -> call({name}, x, by=3)"))
    assert calls(fused) == ["scaled_sin", "cos"]
    torch.export.save(fused, tmp_path / "fused.pt2")
    assert_behaves_like(torch.export.load(tmp_path / "fused.pt2"), model, X, X[:2])
    back = rule("x, k: number", f"call({name}, x, k) -> sin(x) * k")
    assert calls(rewritten(fused, back)[0]) == ["sin", "mul", "cos"]


def test_a_registered_function_is_written_and_text_stays_text():
    register("tests.labelled", lambda x, label: x + len(label))
    label = "'); raise SystemExit #"
    text = rule("x", f'relu(x) -> call("tests.labelled", x, label="{label}")')
    result, _ = rewritten(fx.symbolic_trace(Model(lambda _, x: x.relu())), text)
    assert torch.equal(result(X), X + len(label))


def emit(name, *args, **keywords):
    backend = FxBackend.blank({"x": TensorType("f32", (dims.symbol("n"), 4))})
    builder, x = Builder(backend, backend.graphs[0]), backend.graphs[0].inputs[0]
    return backend, backend.emit_native(
        builder, name, [x if a is X else a for a in args], keywords, 1
    )


@pytest.mark.parametrize(
    ("name", "args", "keywords", "kind", "result"),
    [
        ("aten.add", (X, 1), {}, "aten.add.Tensor", "f32[n, 4]"),
        ("aten.pow", (2, X), {}, "aten.pow.Scalar", "f32[n, 4]"),
        ("aten.sum", (X, 1), {"dtype": "f64"}, "aten.sum.dim_IntList", "f64[n]"),
        ("aten.atan2", (X, 2), {}, "aten.atan2.default", "f32[n, 4]"),
        ("aten.topk", (X, 2), {}, "aten.topk.default", "f32[n, 2]"),
    ],
)
def test_the_overload_follows_from_the_arguments(name, args, keywords, kind, result):
    backend, (value, *_) = emit(name, *args, **keywords)
    assert (value.producer.kind, str(value.type)) == (kind, result)
    assert name in backend.native_names(kind)
    assert keywords.items() <= backend.native_call(value.producer).values.items()


@pytest.mark.parametrize(
    "name",
    ["os.getcwd", "this.s", "aten.from_file", "aten._print", "aten.save", "aten.add_", "aten.nope",
     "load_library.x", "builtins.getattr", "prim.Print"],
)  # fmt: skip
def test_a_rule_writes_only_what_computes_on_tensors(name):
    with pytest.raises(Refused, match="may not write|is no torch operator"):
        emit(name, "absent")
    assert "this" not in sys.modules


def test_operators_can_be_looked_up():
    assert {"aten.add", "rewritelang_tests.scaled_sin"} <= set(known_operators())
    assert parameter_names("aten.add.Tensor") == ("self", "other", "alpha")
    assert parameter_names("aten.ad") == ()


def test_a_node_knows_its_module():
    backend = FxBackend.open(exported(Model(lambda self, x: self.act(x), act=nn.ReLU()), X))
    (node,) = backend.graphs[0].nodes
    assert backend.location(node).startswith("act (")


def test_a_kernel_that_knows_no_symbolic_sizes_does_not_pin_them():
    rule = """
rule by_copy(x: float[_, _]):
    relu(x) -> aten.permute_copy(abs(aten.permute_copy(x, [1, 0])), [1, 0])
    assume trusted
"""
    program = exported(Model(lambda _, x: x.relu()), torch.randn(3, 4))
    result = rewritelang.parse(rule).apply(program, verify=False)
    assert result.counts == {"by_copy": 1}
    (output,) = result.model.graph.output_node().args[0]
    assert isinstance(output.meta["val"].shape[0], torch.SymInt)
