"""GraphModules: module, method and function calls, with and without example inputs."""

import copy

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F

from rewritelang.backends.fx import FxBackend
from rewritelang.errors import InputError
from rewritelang.ir import Constant, Sym, Value, dims
from rewritelang.rewrite.driver import rewrite
from tests.fx_backend.helpers import (
    RULES,
    Model,
    assert_behaves_like,
    calls,
    conv_norm,
    exported,
    rewritten,
)

X = torch.randn(2, 4, 6, 6, generator=torch.manual_seed(0))
W = torch.randn(4, generator=torch.manual_seed(1)).abs()
SPELLINGS = {
    "relu": [nn.ReLU(), F.relu, torch.relu, lambda x: x.relu(), torch.ops.aten.relu],
    "leaky_relu": [nn.LeakyReLU(0.2), lambda x: F.leaky_relu(x, negative_slope=0.3)],
    "clip": [nn.ReLU6(), nn.Hardtanh(), lambda x: x.clamp(max=1), lambda x: torch.clip(x, 0, 1)],
    "gelu": [nn.GELU("tanh"), F.gelu],
    "elu": [nn.ELU(0.5)],
    "softplus": [nn.Softplus()],
    "sub": [
        lambda x: 1 - x,
        lambda x: torch.rsub(x, 2),
        lambda x: torch.sub(other=x.sin(), input=x),
    ],
    "div": [lambda x: x / 3, lambda x: 3 / x],
    "floor_divide": [lambda x: x // 2],
    "pow": [lambda x: x**2, torch.square],
    "where": [lambda x: x.where(x > 0, x.sin()), lambda x: x.masked_fill(x > 0, 3)],
    "logical_and": [lambda x: (x > 0) & ~(x > 1)],
    "cast": [lambda x: x.double(), lambda x: x.to(torch.int32), lambda x: x.to(dtype=torch.half)],
    "softmax": [nn.Softmax(1), lambda x: F.softmax(x, dim=-1)],
    "mean": [nn.AdaptiveAvgPool2d(1), lambda x: x.mean((1, 2)), lambda x: x.mean(axis=1)],
    "amax": [torch.max, lambda x: x.max(1)[0]],
    "conv": [nn.Conv2d(4, 2, 3, 2, 1, groups=2), nn.Conv2d(4, 2, (3, 2), padding="same")],
    "conv_transpose": [nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, dilation=2)],
    "max_pool": [nn.MaxPool2d(3, 2, 1), lambda x: F.max_pool2d(x, 2)],
    "avg_pool": [nn.AvgPool2d(3, 2, 1, True, False), lambda x: F.avg_pool2d(x, 2)],
    "batch_norm": [nn.BatchNorm2d(4), lambda x: F.batch_norm(x, W, W, eps=0.5)],
    "layer_norm": [nn.LayerNorm(6), lambda x: F.layer_norm(x, (6, 6))],
    "rms_norm": [nn.RMSNorm(6)],
    "group_norm": [nn.GroupNorm(2, 4)],
    "instance_norm": [F.instance_norm],
    "linear": [nn.Linear(6, 3)],
    "matmul": [lambda x: x @ x.mT],
    "einsum": [lambda x: torch.einsum("abcd,abed->ace", x, x)],
    "attention": [lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.5)],
    "reshape": [
        nn.Flatten(),
        lambda x: x.view(x.size(0), -1),
        lambda x: x.reshape(x.shape[:2] + (-1,)),
        lambda x: x.view(x.shape[0] * x.shape[1], 1, -1),
    ],
    "permute": [lambda x: x.permute(0, 2, 3, 1), lambda x: x.transpose(-1, 1)],
    "expand": [lambda x: x.expand(3, -1, -1, -1, -1)],
    "tile": [lambda x: x.repeat(1, 2, 1, 1), lambda x: x.tile(2)],
    "concat": [lambda x: torch.cat([x, x], dim=1)],
    "pad": [nn.ZeroPad2d((1, 2, 0, 3)), nn.ReflectionPad2d(1), lambda x: F.pad(x, (1, 0), value=2)],
    "slice": [lambda x: x[:, 1:3], lambda x: x[..., ::2, :], lambda x: x.narrow(1, 1, 2)],
    "take": [lambda x: x[:, -1], lambda x: x.select(2, 1)],
    "unsqueeze": [lambda x: x[:, None], lambda x: x[..., None, :]],
    "identity": [nn.Dropout(inplace=True), nn.Identity(), lambda x: F.dropout(x, training=False)],
    "full": [torch.ones_like, lambda x: x.new_zeros(x.shape)],
}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize(("name", "part"), [(n, p) for n, ps in SPELLINGS.items() for p in ps])
def test_a_spelling_reads_as_what_it_computes(name, part):
    model = Model(lambda self, x: self.part(x), part=part)
    backend = FxBackend.open(fx.symbolic_trace(model), example_inputs=(X,))
    graph = backend.graphs[0]
    rewrite(backend, [])
    node = graph.outputs[0].producer
    assert node.op.name == name
    sizes = dict(zip(graph.inputs[0].shape, X.shape))

    def concrete(arg):
        if isinstance(arg, tuple):
            return tuple(map(concrete, arg))
        if isinstance(arg, Value):
            run = backend.fragment(graph.inputs, [n for n in graph.nodes if n is not node], [arg])
            return Constant.of(run([X.numpy()])[0])
        return dims.evaluate(arg, sizes) if isinstance(arg, Sym) else arg

    want = model(X).detach().numpy()
    (got,) = node.op.compute(concrete(node.args), node.outputs[0].dtype)
    torch.testing.assert_close(np.array(got), want, rtol=1e-4, atol=1e-4)
    assert_behaves_like(backend.export(), model, X)


def test_batch_norm_folds_and_negations_cancel_without_examples():
    model = Model(lambda self, x: self.net(x.neg().neg()).sin().neg().neg(), net=conv_norm())
    traced = fx.symbolic_trace(model)
    code = traced.code
    result, counts = rewritten(traced)
    assert counts == {"double_negation": 2, "fold_batch_norm": 1}
    assert calls(result) == ["conv2d", "net", "sin"]
    assert_behaves_like(result, model, torch.randn(2, 2, 4, 4), torch.randn(1, 2, 3, 7))
    assert (traced.code, result.training) == (code, False)
    assert not any(isinstance(each, nn.BatchNorm2d) for each in result.modules())


def test_what_an_unknown_dtype_or_rank_could_change_is_left():
    model = Model(
        lambda m, x: m.norm(m.conv(x * 1)), conv=nn.Conv1d(3, 3, 1), norm=nn.BatchNorm1d(3)
    )
    assert rewritten(fx.symbolic_trace(model))[1] == {}
    counts = rewritten(fx.symbolic_trace(model), example_inputs=(torch.randn(2, 3, 3),))[1]
    assert counts == {"times_one": 1, "fold_batch_norm": 1}


def test_an_example_size_is_not_the_size():
    model = Model(lambda self, x: (x * self.ones).squeeze(0).t().t(), ones=torch.ones(3, 4))
    result, counts = rewritten(fx.symbolic_trace(model), example_inputs=(torch.randn(3, 4),))
    assert "times_one" not in counts
    assert_behaves_like(result, model, torch.randn(1, 4))


def test_a_module_in_training_keeps_its_layers_and_gradients():
    model = Model(lambda self, x: self.net(x * 1), net=conv_norm()).train()
    x = torch.randn(2, 2, 4, 4)
    result, counts = rewritten(fx.symbolic_trace(model), example_inputs=(x,))
    assert counts == {"times_one": 1}
    assert model.net[1].num_batches_tracked == 0
    result(x).sum().backward()
    assert model.net[0].weight.grad is not None


def test_a_layer_with_a_hook_is_left_alone():
    net = conv_norm()
    traced = fx.symbolic_trace(net)
    net[0].register_forward_hook(lambda _, __, y: y * 2)
    assert rewritten(traced)[1] == {}


def doubled_in_place(x):
    return x.mul_(2).sum()


fx.wrap(doubled_in_place)


@pytest.mark.parametrize("read", [True, False])
def test_unknown_code_that_writes_is_noticed(read):
    def function(_, x):
        y = x.exp()
        negated, total = -y, doubled_in_place(y)
        return -negated + (total if read else 1)

    model, x = Model(function), torch.randn(3)
    result, _ = rewritten(fx.symbolic_trace(model), example_inputs=(x,) if read else None)
    assert_behaves_like(result, model, x)


def test_the_module_of_an_exported_program_is_rewritten():
    model = Model(lambda self, x: {"y": self.net(x * 1)}, net=conv_norm())
    result, counts = rewritten(exported(model, torch.randn(3, 2, 4, 4)).module())
    assert counts == {"times_one": 1, "fold_batch_norm": 1}
    assert_behaves_like(result, model, torch.randn(5, 2, 4, 4))


def test_a_pickled_module_needs_trust(tmp_path):
    FxBackend.open(fx.symbolic_trace(conv_norm())).save(tmp_path / "model.pt")
    with pytest.raises(InputError, match="--trust"):
        FxBackend.open(tmp_path / "model.pt")
    assert rewritten(tmp_path / "model.pt", trust=True)[1] == {"fold_batch_norm": 1}


def test_example_inputs_that_do_not_fit_are_reported():
    with pytest.raises(InputError, match="doesn't run on the example inputs"):
        FxBackend.open(fx.symbolic_trace(conv_norm()), example_inputs=(torch.randn(3),))


def test_a_layer_is_read_as_the_instance_that_it_is():
    patched, narrowed = conv_norm(), nn.Sequential(nn.ReLU6()).eval()
    patched[0].forward = lambda x, plain=patched[0].forward: plain(x) * 2
    narrowed[0].max_val = 0.5
    rules = f"{RULES}\nrule six(x: float):\n    clip(x, 0, 6) -> minimum(relu(x), 6)"
    for module in (patched, narrowed):
        _, counts = rewritten(fx.symbolic_trace(module), rules, example_inputs=(X[:, :2],))
        assert counts == {}


@pytest.mark.parametrize(
    ("equation", "weight"),
    [("...ij->ij", torch.ones(2, 200, 200)), ("ij->i", torch.ones(200, 2, dtype=torch.int32))],
)
def test_an_einsum_that_numpy_reads_otherwise_keeps_its_result(equation, weight):
    module = Model(
        lambda m, x: (x, torch.einsum(equation, m.w).flip(0)), w=nn.Parameter(weight, False)
    )
    assert_behaves_like(rewritten(fx.symbolic_trace(module))[0], module, X)


def test_two_pads_stay_apart_where_the_second_crops_more_than_the_tensor_has():
    rules = "rule merge(x):\n    pad(pad(x, [3, 0]), [0, -2]) -> pad(x, [3, -2])"
    module = Model(lambda _, x: F.pad(F.pad(x, (3, 0)), (0, -2)))
    for length, wanted in ((1, {}), (2, {"merge": 1})):
        result, counts = rewritten(exported(module, W[:length], dynamic=False), rules)
        assert counts == wanted
        assert_behaves_like(result, module, W[:length])


def scribble(x):
    """Writes only for some data, and behind the back of torch's version counter."""
    if x.sum() > 50:
        x.data.add_(1)
    return x.sin()


fx.wrap(scribble)


def before_and_after(_, x):
    y = x.exp()
    negated, cosine = -y, y.cos()
    return scribble(y) + -negated + y.cos() + cosine


def through_a_negation(_, x):
    y = -x.exp()
    return scribble(y.abs_().neg().neg()) + y + scribble(x.exp()) + x.exp()


@pytest.mark.parametrize(
    "function",
    [
        before_and_after,
        through_a_negation,
        lambda _, x: scribble((y := x.exp()) * 1) + y,
        lambda m, x: scribble(m.w) + m.w * 2 * 3 + x,
    ],
)
def test_unknown_code_may_write_to_its_arguments_unseen(function):
    model = Model(function, w=nn.Parameter(torch.full((3,), 20.0), False))
    result, _ = rewritten(fx.symbolic_trace(model), example_inputs=(torch.zeros(3),))
    assert model.w.tolist() == [20] * 3
    x = torch.full((3,), 4.0)
    wanted = copy.deepcopy(model)(x)
    torch.testing.assert_close(result(x), wanted)


def test_rules_still_fire_around_unknown_code():
    model = Model(lambda _, x: scribble(x.exp().neg().neg()).neg().neg() + scribble(x) * x)
    rules = f'{RULES}\nrule r(x):\n    call("{__name__}.scribble", x) -> sin(x)'
    result, counts = rewritten(fx.symbolic_trace(model), rules, example_inputs=(W,))
    assert counts == {"double_negation": 2, "r": 2}
    assert calls(result) == ["exp", "sin", "sin", "mul", "add"]


@pytest.mark.parametrize("hook", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_layer_with_a_backward_hook_keeps_it(hook):
    net = nn.Sequential(nn.Linear(2, 2), nn.Identity())
    getattr(net[1], hook)(lambda _, gradients, *__: (-gradients[0],))
    x = torch.ones(1, 2, requires_grad=True)
    result, _ = rewritten(fx.symbolic_trace(net), example_inputs=(x,))
    result(x).sum().backward()
    torch.testing.assert_close(x.grad[0], -net[0].weight.sum(0))
