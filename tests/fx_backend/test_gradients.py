"""A result has the original's gradients, or says that it has none."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F

import rewritelang
from rewritelang.backends import open_model
from rewritelang.errors import InputError
from rewritelang.rewrite.driver import rewrite
from tests.fx_backend.helpers import Model, calls, conv_norm, exported
from tests.onnx_backend.helpers import parsed

STD = rewritelang.load("std")
FORMS = ["default", "functional", "core", "file", "module", "traced"]
TIES = torch.tensor([[-3.0, -1, 0, 0], [1, 3, 6, 6], [0.5, 2, 2, -0.5]])


def in_form(model, form, tmp_path, x=TIES):
    if form == "traced":
        return fx.symbolic_trace(model)
    program = exported(model, x, "default" if form in ("file", "module") else form, False)
    if form == "file":
        torch.export.save(program, tmp_path / "in.pt2")
        return tmp_path / "in.pt2"
    return program.module() if form == "module" else program


def as_module(model):
    if not isinstance(model, nn.Module | torch.export.ExportedProgram):
        model = torch.export.load(model)
    return model if isinstance(model, nn.Module) else model.module()


def applied(model, rules=STD, x=TIES, **options):
    """The result as a module, after a trip through a file if it came from one, and its remarks."""
    backend = open_model(model, example_inputs=(x,), **options)
    rewrite(backend, list(rules))
    if isinstance(model, nn.Module | torch.export.ExportedProgram):
        return as_module(backend.export()), backend.remarks()
    backend.save(model.with_name("out.pt2"))
    return as_module(model.with_name("out.pt2")), backend.remarks()


def gradients(module, x=TIES):
    """By parameter name, and for the input."""
    named = {n: p for n, p in module.named_parameters() if p.requires_grad}
    named["input"] = x.clone().requires_grad_(x.is_floating_point())
    named = {name: each for name, each in named.items() if each.requires_grad}
    y = module(named.get("input", x))
    weights = torch.arange(y.numel()).view(y.shape).sin()
    found = torch.autograd.grad((y * weights).sum(), list(named.values()), allow_unused=True)
    return dict(zip(named, found))


def stop_gradient():
    def function(self, x):
        hidden = self.first(x.neg().neg()) * self.gain + self.shift
        return (self.second(hidden) - hidden.detach()) * (self.gain.detach() + x.detach())

    parts = {"gain": torch.ones(4), "shift": torch.zeros(4), "unread": torch.ones(2)}
    parameters = {name: nn.Parameter(each) for name, each in parts.items()}
    return Model(function, first=nn.Linear(4, 4), second=nn.Linear(4, 4), **parameters)


@pytest.mark.parametrize("form", FORMS)
def test_parameters_are_frozen_when_their_gradients_would_differ(form, tmp_path):
    model = stop_gradient()
    given = in_form(model, form, tmp_path)
    result, remarks = applied(given)
    assert "frozen" in remarks[0]
    assert not result(TIES).requires_grad
    torch.testing.assert_close(gradients(result), {"input": gradients(as_module(given))["input"]})
    assert all(each.requires_grad for each in model.parameters())


@pytest.mark.parametrize("form", FORMS)
def test_training_keeps_every_parameter_and_gradient(form, tmp_path):
    given = in_form(stop_gradient(), form, tmp_path)
    original, (result, remarks) = as_module(given), applied(given, training=True)
    assert not remarks and "neg" not in calls(result)
    assert list(result.state_dict()) == list(original.state_dict())
    for _ in range(2):
        torch.testing.assert_close(gradients(result), gradients(original))
        state = {name: torch.randn_like(each) for name, each in original.state_dict().items()}
        for module in (original, result):
            module.load_state_dict(state)


@pytest.mark.parametrize("form", ["default", "module", "traced"])
def test_parameters_stay_live_when_no_rewrite_touches_their_gradients(form, tmp_path):
    model = Model(lambda m, x: m.layer(x * 1).neg().neg(), layer=nn.Linear(4, 4))
    model.layer.bias.requires_grad_(False)
    result, remarks = applied(in_form(model, form, tmp_path))
    assert not remarks and not {"mul", "neg"} & set(calls(result))
    torch.testing.assert_close(gradients(result), gradients(model))


def test_equal_parameters_are_not_trained_as_one():
    layer = nn.Linear(4, 4)
    model = nn.Sequential(layer, nn.Tanh(), copy.deepcopy(layer)).eval()
    result, _ = applied(exported(model, TIES))
    assert [each.requires_grad for each in result.parameters()] == [False, False]


def test_freezing_reaches_the_layers_of_a_traced_module_but_not_the_original():
    model, x = nn.Sequential(*conv_norm(), nn.PReLU()).eval(), torch.randn(2, 2, 4, 4)
    result, _ = applied(fx.symbolic_trace(model), x=x)
    (slope,) = result.parameters()
    assert slope.data_ptr() == model[3].weight.data_ptr()
    assert model[3].weight.requires_grad and not result(x).requires_grad


def test_constants_folded_in_inference_mode_let_a_gradient_pass():
    model, x = conv_norm(), torch.randn(2, 2, 4, 4)
    program = exported(model, x)
    with torch.inference_mode():
        result = STD.apply(program, verify=False).model
    torch.testing.assert_close(gradients(result.module(), x)["input"], gradients(model, x)["input"])


def test_a_module_that_loses_its_dropout_can_not_be_trained_without_it():
    traced = fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval())
    assert not applied(traced)[0](TIES).requires_grad
    assert (applied(traced, training=True)[0].train()(TIES.repeat(9, 1)) == 0).any()


def region(self, x):
    with torch.no_grad():
        y = self.net(x)
    return y * x[:, :1]


def passed_through(_, x):
    with torch.no_grad():
        same, view = x.to(torch.float32), x.view(x.shape)
    return same * view.sin()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("function", [region, passed_through])
@pytest.mark.parametrize("form", ["default", "module"])
def test_no_gradient_enters_a_no_grad_region(form, function, training, tmp_path):
    x = torch.randn(2, 2, 4, 4)
    given = in_form(Model(function, net=conv_norm()), form, tmp_path, x)
    result, _ = applied(given, x=x, training=training)
    torch.testing.assert_close(
        gradients(result, x)["input"], gradients(as_module(given), x)["input"]
    )
    if function is region and not training:
        assert [name for name in calls(result) if name != "_guards_fn"][:2] == ["detach", "conv2d"]


def test_an_output_without_a_gradient_gains_none():
    def function(self, x):
        return (
            self.layer(x).detach(),
            torch.no_grad()(self.layer)(x.sin()),
            self.layer.bias.detach() * 1,
        )

    result, _ = applied(exported(Model(function, layer=nn.Linear(4, 4)), TIES))
    assert not any(each.requires_grad for each in result(TIES.clone().requires_grad_()))


def test_what_is_written_in_place_is_still_detached():
    def function(_, x):
        y = torch.zeros(3, 4)
        y[1:] = x[1:]
        return (y * 2).detach() * x

    result, _ = applied(exported(Model(function), TIES, dynamic=False))
    torch.testing.assert_close(gradients(result), gradients(Model(function)))


def test_the_backward_pass_reads_no_buffer_that_was_updated_since():
    def function(self, x):
        y = x * (self.total * 1)
        self.total.add_(1)
        return y

    model = Model(function, total=torch.ones(4))
    result, _ = applied(exported(model, TIES, "functional"), training=True)
    torch.testing.assert_close(gradients(result), gradients(model))


def masked_row(x):
    q = x.view(1, 1, 3, 4)
    mask = torch.tensor([[-1e30] * 3, [0.0] * 3, [0.0] * 3])
    return (q @ q.transpose(2, 3) * 0.5 + mask).softmax(-1) @ q


KINKS = [
    lambda x: x.clamp(-1, 1).relu(),
    lambda x: F.hardtanh(x.t()).t(),
    lambda x: x * (x + 3).clamp(0, 6) / 6,
    lambda x: torch.where(x >= 0, x, x * 0.1),
    lambda x: torch.minimum(torch.maximum(x, x.new_zeros(())), x.new_ones(())),
    lambda x: x.t().max(0)[0],
    lambda x: x * torch.sigmoid(x.detach()),
    masked_row,
]


@pytest.mark.parametrize("function", KINKS)
def test_training_keeps_the_gradient_at_ties(function):
    model = Model(lambda m, x: function(x * m.gain), gain=nn.Parameter(torch.ones(4)))
    result, _ = applied(exported(model, TIES, dynamic=False), training=True)
    torch.testing.assert_close(gradients(result), gradients(model))


def test_training_still_fuses_and_moves():
    def function(_, x):
        y = x.t().relu().t()
        return y * torch.sigmoid(y)

    result, _ = applied(exported(Model(function), TIES), training=True)
    assert calls(result)[-2:] == ["relu", "silu"]


def test_an_embedding_keeps_its_padding_row_out_of_the_gradient():
    rules = rewritelang.parse("rule r(w, i):\n    -take(w, i, 0) -> take(-w, i, 0)")
    model = Model(lambda _, x: -F.embedding(torch.tensor([0, 1]), x, padding_idx=0))
    result, _ = applied(exported(model, TIES, dynamic=False), rules)
    torch.testing.assert_close(gradients(result), gradients(model))


def test_only_a_trusted_rule_may_change_a_gradient_in_training():
    program = exported(Model(lambda _, x: x.detach() * x), TIES)
    text = "rule r(x):\n    aten.detach(x) -> x\n"
    explanation = rewritelang.parse(text).explain(program, "r", training=True)
    assert "other gradients: detach" in str(explanation)
    result, _ = applied(program, rewritelang.parse(text + "    assume trusted"), training=True)
    assert "detach" not in calls(result)


def test_a_compiled_output_requires_a_gradient_as_before():
    def function(x):
        y = x.sin() * 1
        return y, y.detach(), x.detach() * 1, (x * 1).cos().detach() + 0, x.cos()

    x = TIES.clone().requires_grad_()
    outputs = torch.compile(function, backend=STD.backend())(x)
    assert [each.requires_grad for each in outputs] == [True, False, False, False, True]


def test_training_is_not_for_onnx():
    with pytest.raises(InputError, match="PyTorch models only"):
        open_model(parsed("(float[2] x) => (float[2] y) { y = Sin(x) }"), training=True)
