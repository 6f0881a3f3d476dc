"""ExportedPrograms, their files, and models named as `package.module:function`."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rewritelang
from rewritelang.backends.fx import FxBackend
from rewritelang.errors import CheckError, InputError
from rewritelang.lang.compile.loader import rules_from_text
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.run import Options
from tests.fx_backend.helpers import (
    RULES,
    Model,
    assert_behaves_like,
    calls,
    conv_norm,
    exported,
    rewritten,
)


def reloaded(program, tmp_path):
    torch.export.save(program, tmp_path / "model.pt2")
    return torch.export.load(tmp_path / "model.pt2")


def block(self, x):
    y = self.net(x).flatten(2).transpose(1, 2)
    q, k, v = self.project(self.norm(y)).chunk(3, -1)
    scores = (q @ k.transpose(1, 2) * 2 * 0.25).masked_fill(torch.ones(16, 16).tril() == 0, -9)
    return F.gelu(scores.softmax(-1) @ v).mean(1).to(torch.float64)[:, 0]


@pytest.mark.parametrize("dialect", ["default", "functional", "core"])
def test_each_dialect_is_read_rewritten_and_saved(dialect, tmp_path):
    model = Model(block, net=conv_norm(), norm=nn.LayerNorm(3), project=nn.Linear(3, 12))
    program = exported(model, torch.randn(3, 2, 4, 4), dialect)
    before = str(program), {name: t.clone() for name, t in program.state_dict.items()}
    backend = FxBackend.open(program)
    assert backend.source.dialect == dialect
    assert backend.node_count() == len(calls(program))
    counts = rewrite(backend, rules_from_text(RULES)).counts
    assert counts["fold_batch_norm"] == counts["merge_scales"] == 1
    graph = backend.graphs[0]
    assert [n.kind for n in graph.nodes if n.op is None and n.outputs[0].is_tensor] == []

    assert backend.node_count() == len(calls(backend.export()))
    result = reloaded(backend.export(), tmp_path)
    assert_behaves_like(result, model, *(torch.randn(n, 2, 4, 4) for n in (1, 5)))
    assert rewritten(result)[1] == {}
    assert not any("running" in name for name in result.state_dict)
    if dialect == "core":
        targets = [n.target for n in result.graph.nodes if hasattr(n.target, "tags")]
        assert all(torch.Tag.core in each.tags for each in targets)
    conv = next(node for node in result.graph.nodes if "conv" in node.name)
    assert conv.meta["custom"] == {"rewritelang.rule": "fold_batch_norm"}
    assert "net" in list(conv.meta["nn_module_stack"].values())[-1][0]
    assert str(program) == before[0]
    torch.testing.assert_close(dict(program.state_dict), before[1], rtol=0, atol=0)


def test_branches_are_rewritten_and_get_their_new_constants(tmp_path):
    def function(self, x):
        def scaled(a, b):
            return a * self.w * self.w + b

        return torch.cond(x.sum() > 0, scaled, lambda a, b: a * 1, (x.sin(), x.sin()))

    model = Model(function, w=torch.randn(4))
    result, counts = rewritten(exported(model, torch.randn(3, 4)))
    assert counts == {"merge_scales": 1, "times_one": 1}
    result = reloaded(result, tmp_path)
    assert calls(result.graph_module.false_graph_0) == ["clone"]
    assert list(result.state_dict) == ["folded"]
    for form in (result, result.run_decompositions({})):
        assert_behaves_like(form, model, torch.ones(2, 4), -torch.ones(5, 4))


def test_a_constant_branch_and_a_no_grad_region_are_inlined():
    def function(self, x):
        with torch.no_grad():
            y = x.neg()
        return torch.cond(self.flag, lambda a: a.neg().sin(), lambda a: a.cos(), (y,))

    model = Model(function, flag=torch.tensor(True))
    result, _ = rewritten(exported(model, torch.randn(3, 4)))
    assert calls(result) == ["detach", "sin"]
    assert_behaves_like(result, model, torch.randn(2, 4))


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    rest: dict


torch.export.register_dataclass(Pair, serialized_type_name="tests.fx_backend.Pair")


def test_the_interface_guards_and_extra_files_survive(tmp_path):
    class Rich(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.randn(4), persistent=False)

        def forward(self, x, times, *, other):
            y = (x * 1 + self.shift) * torch.tensor([1.0, 2, 3, 4])
            return Pair(y.view(-1, 8), {"sum": other * times, "none": None, "size": x.shape[0]})

    auto = {0: torch.export.Dim.DYNAMIC}
    given = (torch.randn(4, 4), 3), {"other": torch.randn(5)}
    model = Rich()
    program = torch.export.export(model, *given, dynamic_shapes=(auto, None, auto))
    assert program._guards_code
    torch.export.save(program, tmp_path / "in.pt2", extra_files={"note": "kept"})
    backend = FxBackend.open(tmp_path / "in.pt2")
    assert [each.shape for each in backend.sample_inputs()] == [(4, 4), (5,)]
    assert rewrite(backend, rules_from_text(RULES)).counts == {"times_one": 1}
    backend.save(tmp_path / "out.pt2")
    extra = {"note": ""}
    result = torch.export.load(tmp_path / "out.pt2", extra_files=extra)
    assert (extra["note"], result._guards_code) == ("kept", program._guards_code)
    assert (list(result.constants)[0], len(result.range_constraints)) == ("shift", 2)
    x, other = torch.randn(6, 4), torch.randn(2)
    got, want = result.module()(x, 3, other=other), model(x, 3, other=other)
    torch.testing.assert_close(vars(got), vars(want))
    np.testing.assert_allclose(backend.runner()([x.numpy(), other.numpy()])[0], want.first)


def test_a_failed_check_leaves_no_file(tmp_path):
    def check(path):
        assert FxBackend.open(path).node_count() == 1
        raise CheckError("no")

    backend = FxBackend.open(exported(Model(lambda _, x: x.sin()), torch.randn(3)))
    with pytest.raises(CheckError):
        backend.save(tmp_path / "out.pt2", check)
    assert list(tmp_path.iterdir()) == []


def test_weights_stay_tied_and_are_not_copied():
    model = Model(
        lambda m, x: m.head(m.table(x) * 1), table=nn.Embedding(9, 4), head=nn.Linear(4, 9)
    )
    model.head.weight, model.unread = model.table.weight, nn.Parameter(torch.ones(3))
    result, _ = rewritten(exported(model, torch.tensor([1, 2, 3])))
    matrices = {t.data_ptr() for t in result.state_dict.values() if t.ndim == 2}
    assert matrices == {model.table.weight.data_ptr()}
    assert "unread" not in result.state_dict


def test_bfloat16_weights_are_folded():
    model, x = conv_norm().bfloat16(), torch.randn(3, 2, 4, 4).bfloat16()
    result, counts = rewritten(exported(model, x))
    assert counts == {"fold_batch_norm": 1}
    torch.testing.assert_close(result.module()(x), model(x), rtol=0.05, atol=0.05)


def test_a_model_on_the_meta_device_gets_its_new_constants_there():
    def function(self, x):
        return self.net(x * 1) + torch.arange(4, device=x.device) * 2

    x = torch.randn(3, 2, 4, 4, device="meta")
    result, counts = rewritten(exported(Model(function, net=conv_norm()).to("meta"), x))
    assert counts == {"times_one": 1}
    assert "arange" not in calls(result)
    assert result.module()(x).shape == (3, 3, 4, 4)


def test_a_model_in_training_keeps_its_parameters_and_detaches():
    def function(self, x):
        return F.dropout(x * self.w, 0.5).detach()

    result, counts = rewritten(
        exported(Model(function, w=nn.Parameter(torch.ones(4))), torch.ones(3, 4))
    )
    assert (calls(result), counts) == (["mul", "dropout", "detach"], {})


@pytest.mark.parametrize(
    ("function", "trained"),
    [
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), True),
        (lambda x: torch.no_grad()(F.dropout)(x), True),
        (F.instance_norm, False),
    ],
)
def test_training_shows_in_any_active_dropout(function, trained):
    program = exported(Model(lambda _, x: function(x)), torch.ones(2, 2, 2, 2), dynamic=False)
    assert FxBackend.open(program).source.trained == trained


def test_a_model_without_data_is_verified_by_its_sites():
    program = exported(Model(lambda _, x: x.sin() * 1), torch.ones(3, device="meta"))
    found = rewritelang.parse(RULES).apply(program).verification
    assert "meta device" in found.note and "--inputs" not in found.note
    assert found.sites_checked == 1


def test_modules_on_an_accelerator():
    command = [sys.executable, "-m", "tests.fx_backend.on_accelerator"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_parameter_never_stands_in_for_a_running_statistic():
    module, x = nn.Sequential(nn.BatchNorm1d(2)).eval(), torch.randn(3, 2)
    torch.testing.assert_close(rewritten(exported(module, x))[0].module()(x), module(x))


def test_only_asserts_that_can_fail_stay(tmp_path):
    def function(_, x):
        found = (x.to(torch.float32).neg().to(torch.float32).neg() > 0).nonzero()
        torch._check(found.shape[0] == x.shape[0])
        return found * 1 + 1

    result, counts = rewritten(exported(Model(function), torch.ones(3)))
    assert counts["double_negation"] == counts["times_one"] == 1
    assert calls(result).count("_assert_tensor_metadata") <= 2
    module = reloaded(result, tmp_path).module()
    assert module(torch.ones(4)).shape == (4, 1)
    with pytest.raises(RuntimeError, match="assertion failed"):
        module(torch.tensor([1.0, 0, 1]))


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x * 1.0,
        lambda _, x: x / 1,
        lambda _, x: (x > 0) * 1,
        lambda _, x: torch.add(x, 0, alpha=2),
        lambda _, x: x.sum(),
        lambda _, x: x.clamp(0.5),
        lambda _, x: x.shape[0] - x,
        lambda _, x: x.sigmoid(),
        lambda _, x: x.to("meta"),
    ],
)
def test_calls_that_promote_or_have_other_arguments_have_no_reading(function):
    backend = FxBackend.open(exported(Model(function), torch.ones(3, dtype=torch.int32)))
    rewrite(backend, [])
    assert backend.graphs[0].outputs[0].producer.op is None


def test_numbers_that_python_calls_equal_are_not_merged():
    model = Model(lambda _, x: (x * 2, x * 2.0, 1 / (x * 0.0), 1 / (x * -0.0)))
    x = torch.ones(3, dtype=torch.int32)
    assert_behaves_like(rewritten(exported(model, x))[0], model, x)


def test_a_softmax_in_a_wider_dtype_is_matched_as_two_calls_and_written_as_one():
    program = exported(Model(lambda _, x: x.softmax(-1, torch.float32)), torch.ones(3, 4).half())
    assert calls(rewritten(program)[0]) == ["softmax"]
    rule = "rule narrow(x):\n    softmax(cast(x, f32), 1) -> cast(softmax(x, 1), f32)\n"
    assert calls(rewritten(program, rule)[0]) == ["softmax", "to"]


def test_a_rewritten_site_runs_on_its_own():
    backend = FxBackend.open(exported(conv_norm(), torch.randn(3, 2, 4, 4)))
    x, results = torch.randn(2, 2, 4, 4), []

    def observe(change):
        for nodes, outputs in ((change.matched, change.old), (change.added, change.new)):
            results.extend(backend.fragment(backend.graphs[0].inputs, nodes, outputs)([x.numpy()]))

    rewrite(backend, rules_from_text(RULES), Options(observe=observe))
    torch.testing.assert_close(results, [conv_norm()[:2](x).detach().numpy()] * 2)


def test_a_function_in_the_working_directory_gives_the_model(tmp_path, monkeypatch):
    (tmp_path / "fx_zoo.py").write_text(
        "import torch\n"
        "def build():\n"
        "    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout()).eval()\n"
        "    return layers, (torch.ones(3, 2),), [{0: torch.export.Dim('n')}]\n"
        "def bare():\n"
        "    return torch.nn.ReLU()\n"
    )
    monkeypatch.chdir(tmp_path)
    result, counts = rewritten("fx_zoo:build")
    assert (counts, result.module()(torch.ones(7, 2)).shape) == ({"drop_identity": 1}, (7, 2))
    for name, message in [("fx_zoo:bare", "must return"), ("fx_zoo:absent", "absent")]:
        with pytest.raises(InputError, match=message):
            FxBackend.open(name)
    del sys.modules["fx_zoo"]


def test_a_call_on_one_tensor_twice_says_nothing_of_the_order_in_others():
    def function(_, x):
        return torch.rsub(x, x), torch.rsub(x, x.exp())

    module, x = Model(function), torch.randn(2, 3)
    result, counts = rewritten(exported(module, x), "rule r(a, b):\n  a - b -> a + -b")
    assert counts == {"r": 2}
    assert_behaves_like(result, module, x)
