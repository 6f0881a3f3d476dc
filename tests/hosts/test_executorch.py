"""Edge programs, as far as ExecuTorch's own runtime. It is no dependency, so these may skip."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rewritelang
from tests.fx_backend.helpers import Model, conv_norm
from tests.hosts import kernel

exir = pytest.importorskip("executorch.exir")
STD = rewritelang.load("std")
NEGATION = "rule double_negation(x: float):\n    -(-x) -> x\n"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def to_edge(module, x, dynamic=False, **config):
    shapes = [{0: torch.export.Dim("n", min=1, max=8)}] if dynamic else None
    program = torch.export.export(module, (x,), dynamic_shapes=shapes)
    return exir.to_edge(program, compile_config=exir.EdgeCompileConfig(**config))


def operators(edge):
    targets = (node.target for node in edge.exported_program().graph.nodes)
    return [target._opname for target in targets if hasattr(target, "_opname")]


def assert_runs_like(edge, module, *inputs):
    from executorch.runtime import Runtime

    buffer = edge.to_executorch().buffer
    program = Runtime.get().load_program(buffer)
    method = program.load_method("forward")
    for x in inputs:
        want = torch.utils._pytree.tree_leaves(module(x))
        torch.testing.assert_close(list(method.execute([x])), want, rtol=1e-4, atol=1e-4)


def transformed(rules, edge):
    rewriting = (rewritelang.parse(rules) if isinstance(rules, str) else rules).executorch_pass()
    edge = edge.transform([rewriting])  # which checks that the result is in the edge dialect
    assert rewriting.result.verification.complete
    return edge, rewriting.result.counts


def network(self, x):
    y = self.net(x).permute(0, 2, 3, 1).permute(0, 3, 2, 1) * 1
    y = y.reshape(x.shape[0], 3, 16).reshape(x.shape[0], 48)
    return y * torch.sigmoid(y) * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_library_runs_on_an_edge_program(dynamic):
    module, x = Model(network, net=conv_norm()), torch.randn(3, 2, 4, 4)
    before = to_edge(module, x, dynamic)
    text = str(before.exported_program())
    edge, counts = transformed(STD, before)
    assert {"fold_batch_norm", "merge_permutes", "times_one", "merge_reshapes"} <= set(counts)
    assert not {"fuse_silu", "fuse_rms_norm"} & set(counts)  # the dialect has neither
    assert operators(edge).count("permute_copy") == operators(edge).count("view_copy") == 1
    assert str(before.exported_program()) == text
    assert not transformed(STD, edge)[1]
    assert_runs_like(edge, module, x, *[torch.randn(5, 2, 4, 4)] * dynamic)


@pytest.mark.parametrize("skips_dim_order", [False, True])
def test_what_the_dialect_lacks_is_decomposed_and_numbers_become_tensors(skips_dim_order):
    rule = """
rule roundabout(x: f32[2, 3, 4]):
    let rows = reshape(x, [6, 4])
    relu(x) -> cast(cast(maximum(x, silu(x) * 0), f64), f32)
        + linear(x, transpose(rows, 0, 1) @ rows) * 0
    assume trusted
"""
    module, x = Model(lambda _, x: x.relu().sin()), torch.randn(2, 3, 4)
    rewriting = rewritelang.parse(rule).executorch_pass()
    edge = to_edge(module, x, _skip_dim_order=skips_dim_order).transform([rewriting])
    assert rewriting.result.counts == {"roundabout": 1}
    assert ("_to_copy" in operators(edge)) == skips_dim_order
    assert not {"silu", "linear"} & set(operators(edge))
    assert_runs_like(edge, module, x)


def test_casts_and_clones_are_seen_through_their_dim_order():
    module, x = Model(lambda _, x: x.sin().clone().double().float().cos()), torch.randn(2, 3)
    edge, _ = transformed(STD, to_edge(module, x))
    assert operators(edge) == ["sin", "cos"]


def test_branches_and_mutated_buffers():
    def function(self, x):
        self.total.add_(x.neg().neg())
        return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x.sin(), (x + self.total,))

    rule = "rule as_quotient(x: float):\n    x * 2 -> x / 0.5\n"
    x = torch.rand(3)
    edge, counts = transformed(NEGATION + rule, to_edge(Model(function, total=torch.zeros(3)), x))
    assert counts == {"double_negation": 1, "as_quotient": 1}
    got = edge.exported_program().module()(x)
    torch.testing.assert_close(got, 4 * x)
    edge.to_executorch()


def test_an_output_may_come_from_a_decomposition():
    rule = "rule own_silu(x: float):\n    x * sigmoid(x) -> silu(x)\n    assume rounding\n"
    module, x = Model(lambda _, x: x * x.sigmoid()), torch.randn(3)
    edge, counts = transformed(rule, to_edge(module, x))
    assert counts
    assert_runs_like(edge, module, x)


def test_a_size_may_be_pinned():
    edge = to_edge(Model(lambda _, x: x.reshape(-1).neg().neg()), torch.randn(3, 2), dynamic=True)
    edge = edge.transform([STD.executorch_pass(shapes={"x": [4, None]})])
    assert edge.exported_program().graph.output_node().args[0][0].meta["val"].shape == (8,)
    assert_runs_like(edge, torch.flatten, torch.randn(4, 2))


def test_a_rule_writes_a_custom_operator():
    module, x = Model(lambda _, x: F.silu(x) * x.cos()), torch.randn(2, 3)
    edge, counts = transformed(kernel.RULE, to_edge(module, x))
    assert counts == {"own_gate": 1}
    assert operators(edge) == ["cos", "gate"]
    torch.testing.assert_close(edge.exported_program().module()(x), module(x))


def test_the_pass_runs_ahead_of_a_delegate():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    def function(self, x):
        return self.linear(self.net(x).flatten(1)) * 2 * 3

    module = Model(function, net=conv_norm(), linear=nn.Linear(48, 5))
    x, rewriting = torch.randn(3, 2, 4, 4), STD.executorch_pass()
    edge = exir.to_edge_transform_and_lower(
        torch.export.export(module, (x,)), [rewriting], [XnnpackPartitioner()]
    )
    assert rewriting.result.counts["fold_batch_norm"] == 1
    assert not {"mul", "linear", "addmm", "convolution"} & set(operators(edge))
    assert_runs_like(edge, module, x)


def test_apply_takes_an_edge_program_and_catches_a_wrong_rule(tmp_path):
    program = to_edge(Model(lambda _, x: x.neg().neg().relu()), torch.randn(4)).exported_program()
    result = rewritelang.parse(NEGATION).apply(program)
    result.model.validate()
    assert result.model.dialect == "EDGE"
    assert rewritelang.find("relu(x)", result.model).count == 1
    with pytest.raises(rewritelang.InputError, match="edge program"):
        result.save(tmp_path / "edge.pt2")
    with pytest.raises(rewritelang.Mismatch):
        rewritelang.parse("rule wrong(x: float):\n    relu(x) -> abs(x)\n").apply(program)


# By the number of their file in tests/language/passes: a model, and the operator that has to go.
PASSES = {
    "02": (lambda: Model(lambda _, x: x**5), "pow"),
    "03": (lambda: Model(lambda _, x: x.cumsum(2)), "cumsum"),
    "04": (lambda: nn.Sequential(nn.Conv2d(4, 3, 3, stride=2), nn.MaxPool2d(2)), None),
    "05": (lambda: Model(lambda _, x: x.roll(2, 2)), "index_select"),
    "06": (lambda: Model(lambda _, x: x.var((2, 3))), "var"),
    "07": (lambda: nn.AdaptiveAvgPool2d((3, 2)), "_adaptive_avg_pool2d"),
    "10": (lambda: nn.Linear(7, 5), "linear"),
    "14": (lambda: Model(lambda _, x: tuple(x.max(2))), "max"),
    "15": (lambda: Model(lambda _, x: torch.cat([x + k for k in range(7)], 1)), None),
    "16": (lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 3, padding=1)), None),
    "17": (lambda: nn.Sequential(nn.Conv2d(4, 3, 3), nn.ReLU(), nn.Conv2d(3, 2, 1)), None),
    "18": (lambda: Model(lambda _, x: x.mean((0, 2))), "mean"),
    "19": (lambda: Model(lambda _, x: x.split([1, 2, 5], 2)), "split_with_sizes_copy"),
    "20": (lambda: Model(lambda _, x: F.pad(x, [0] * 6 + [1, 2], value=1.5)), "constant_pad_nd"),
}


@pytest.mark.parametrize("number", PASSES)
def test_executorchs_own_passes_run_as_rules(number):
    make, replaced = PASSES[number]
    dynamic = number != "19"  # `to_edge` itself pins the first axis of a split
    paths = (Path(__file__).parents[1] / "language/passes").glob(f"{number}_*.rw")
    path = "std/gpu/channels_last" if number == "17" else next(paths)
    module, x = make(), torch.randn(3, 4, 8, 7)
    before = to_edge(module, x, dynamic, preserve_ops=[torch.ops.aten.linear.default])
    edge, counts = transformed(rewritelang.load(path), before)
    assert counts, operators(before)
    assert operators(edge) != operators(before)
    if replaced:
        assert replaced in operators(before) and replaced not in operators(edge)
    assert_runs_like(edge, module, x, *[torch.randn(5, 4, 8, 7)] * dynamic)


def test_a_form_that_the_edge_dialect_cannot_hold_is_not_offered():
    module, x = nn.Linear(64, 64), torch.randn(4, 64)
    rewriting = rewritelang.load("std", "std/int8").executorch_pass(max_error=0.05, smallest=True)
    edge = to_edge(module, x).transform([rewriting])
    assert "int8_weights_torch" not in rewriting.result.counts
    assert edge.exported_program().module()(x).shape == (4, 64)
