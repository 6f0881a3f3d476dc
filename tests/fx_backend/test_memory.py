"""Mutation, aliasing and strides."""

import random

import pytest
import torch
from torch import fx

import rewritelang
from rewritelang.backends.fx import FxBackend
from tests.fx_backend.helpers import (
    RULES,
    Model,
    assert_behaves_like,
    calls,
    conv_norm,
    exported,
    rewritten,
)


def inputs(*shape):
    return [torch.randn(n, *shape, generator=torch.manual_seed(n)) for n in (3, 2, 5)]


def checked(function, shape=(4,), dialect="default", **parts):
    model, given = Model(function, **parts), inputs(*shape)
    result, counts = rewritten(exported(model, given[0], dialect))
    assert_behaves_like(result, model, *given)
    assert rewritten(result)[1] == {}
    return result, counts


def test_a_write_between_matched_calls_stops_the_rule():
    def function(_, x):
        y = x.exp()
        negated, before = -y, y.sin()
        y[:, :2].add_(1)
        return -negated, before, y.sin()

    result, counts = checked(function)
    assert counts == {}
    assert calls(result).count("sin") == 2


def test_a_mutated_input_is_still_mutated():
    assert checked(lambda _, x: (x * 1).sin() + x.mul_(2))[1] == {}


@pytest.mark.parametrize("dialect", ["default", "functional"])
def test_a_mutated_buffer_is_no_constant_and_not_shared_with_the_argument(dialect):
    def function(self, x):
        y = x * self.gain
        self.gain.mul_(0.5)
        return y

    model = Model(function, gain=torch.ones(()))
    result, counts = rewritten(exported(model, inputs(4)[0], dialect))
    assert counts == {}
    assert_behaves_like(result, model, *inputs(4))
    assert model.gain == 1


def test_an_in_place_call_on_a_temporary_is_matched_and_stays_in_place():
    result, counts = checked(lambda self, x: self.net(x), (2, 4, 4), net=conv_norm())
    assert (calls(result), counts) == (["conv2d", "relu_"], {"fold_batch_norm": 1})


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda _, x: (x * 1).relu_(), ["relu"]),
        (lambda _, x: x.sin().relu_() + x.sin(), ["sin", "relu", "add"]),
        (lambda _, x: x.neg().neg_().cos(), ["cos"]),
    ],
)
def test_an_in_place_call_is_not_kept_where_it_would_be_seen(function, wanted):
    assert calls(checked(function)[0]) == wanted


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda _, x: x * 1, ["clone"]),
        (lambda _, x: (x + 0).unsqueeze(0), ["unsqueeze", "clone"]),
        (lambda _, x: (x.sin(), x.sin()), ["sin", "clone"]),
        (lambda _, x: x.sin() * 1, ["sin"]),
        (lambda self, x: (x.sin(), self.w * 2), ["sin", "clone"]),
        (lambda _, x: x.clone(), ["clone"]),
    ],
)
def test_an_output_is_copied_only_where_it_would_share_memory(function, wanted):
    assert calls(checked(function, w=torch.ones(3))[0]) == wanted


@pytest.mark.parametrize(
    ("dialect", "wanted"),
    [("default", ["transpose", "reshape", "sin"]), ("core", ["permute", "clone", "view", "sin"])],
)
def test_a_view_of_what_is_no_longer_contiguous_still_works(dialect, wanted):
    def function(_, x):
        return x.transpose(1, 2).contiguous().view(-1, 12).sin()

    assert calls(checked(function, (3, 4), dialect)[0]) == wanted


def test_a_contiguous_output_stays_contiguous():
    result, _ = checked(lambda _, x: x.t().contiguous().sin())
    assert result.module()(inputs(4)[0]).is_contiguous()


def test_mutated_memory_is_not_copied_to_restore_its_strides():
    def function(_, x):
        y = x.permute(1, 2, 0).neg().neg() * 1
        y.view(12, -1).relu_()
        return y

    model, given = Model(function), inputs(3, 4)
    result, counts = rewritten(fx.symbolic_trace(model), example_inputs=given[:1])
    assert counts == {"double_negation": 1}
    assert_behaves_like(result, model, *given)


def test_as_strided_sees_the_strides_that_it_saw():
    checked(lambda _, x: x.t().contiguous().sin().as_strided((2, 2), (1, 2)))


def test_random_draws_are_neither_merged_nor_dropped():
    def function(_, x):
        torch.rand_like(x)
        return torch.nn.functional.dropout(x, 0.5) - torch.nn.functional.dropout(x, 0.5)

    assert calls(checked(function)[0]) == ["rand_like", "dropout", "dropout", "sub"]


def test_the_runner_reports_mutation_without_keeping_it():
    model = Model(lambda self, x: self.total.add_(x.mul_(2).sum(0)) * 1, total=torch.zeros(4))
    backend, x = FxBackend.open(exported(model, inputs(4)[0])), torch.ones(2, 4).numpy()
    for run in (backend.runner(), backend.runner(original=True)) * 2:
        assert [each.max() for each in run([x])] == [4, 2, 4]
    assert (x.max(), model.total.max()) == (1, 0)


STEPS = [
    lambda a, b: a.neg().neg(),
    lambda a, b: a * 1,
    lambda a, b: a + 0,
    lambda a, b: a.sin(),
    lambda a, b: a.relu(),
    lambda a, b: a + b,
    lambda a, b: a.clone(),
    lambda a, b: a.contiguous(),
    lambda a, b: a.transpose(1, 2),
    lambda a, b: a.permute(1, 2, 0),
    lambda a, b: a.transpose(0, 1).contiguous().transpose(0, 1),
    lambda a, b: a.reshape(3, 9).reshape(3, 3, 3),
    lambda a, b: a.view(27).sin().view(3, 3, 3),
    lambda a, b: a.view(9, 3).view(3, 3, 3),
    lambda a, b: a[:, :1].expand(3, 3, 3),
    lambda a, b: a.relu_(),
    lambda a, b: a.add_(b.cos()),
    lambda a, b: (a[1:].mul_(2), a)[1],
]


def random_model(seed):
    """A program that runs, made of steps that keep a cube a cube."""
    rng, chosen = random.Random(seed), []

    def values(self, x):
        found = [x, self.w * 2]
        for step, first, second in chosen:
            found.append(step(found[first], found[second]))
        return found

    picks = [-1, rng.randint(-6, -1)]
    model = Model(
        lambda self, x: [values(self, x)[i] for i in picks[:1]],
        w=torch.nn.Parameter(torch.randn(3, 3, 3), False),
    )
    while len(chosen) < 8:
        count = len(chosen) + 2
        chosen.append(
            (rng.choice(STEPS), rng.choice([-1, rng.randrange(count)]), rng.randrange(count))
        )
        try:
            model(torch.randn(3, 3, 3))
        except RuntimeError:
            chosen.pop()
    model.function = lambda self, x: tuple(map(values(self, x).__getitem__, picks))
    return model


@pytest.mark.parametrize(("form", "count"), [("traced", 100), ("default", 20), ("core", 3)])
def test_random_programs_keep_their_behaviour(form, count):
    fired, x = 0, torch.randn(3, 3, 3, generator=torch.manual_seed(0))
    for seed in range(count):
        model = random_model(seed)
        if form == "traced":
            result, counts = rewritten(fx.symbolic_trace(model), example_inputs=(x,))
        else:
            result, counts = rewritten(exported(model, x, form, dynamic=False))
        assert_behaves_like(result, model, x)
        fired += sum(counts.values())
    assert fired >= count / 4


def test_no_copy_follows_a_copy():
    def function(_, x):
        y = x.expand(2, -1, -1).expand(3, -1, -1, -1).sin()
        return y, y.clone()

    rules = f"{RULES}\nrule merge(x):\n    y := expand(expand(x, _), _) -> expand(x, y.shape)"
    x = torch.randn(3, 4)
    result, counts = rewritten(exported(Model(function), x, "core", dynamic=False), rules)
    assert counts == {"merge": 1}
    assert_behaves_like(result, Model(function), x)
    clones = [node for node in result.graph.nodes if node.target is torch.ops.aten.clone.default]
    assert clones and not any(node.args[0] in clones for node in clones)


def overwritten(tensor, x):
    tensor.view(-1).copy_(x)
    return tensor


def joined(m):
    return torch.cat([m.a, m.b])


def zeros_for_nan(m, x):
    q = m.q * x[0]
    scores = q @ q.transpose(2, 3) + overwritten(torch.zeros(3), x.log()) * 2
    weights = scores.softmax(-1)
    return torch.where(weights.isnan(), 0.0, weights) @ m.q


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (overwritten(joined(m), x) + 1) * 2,
        lambda m, x: torch.where(overwritten(torch.arange(3), x) * 1 >= 0, x, -x),
        zeros_for_nan,
    ],
    ids=["elements", "range", "nan"],
)
def test_what_a_tensor_was_made_of_says_nothing_once_it_is_written_to(function):
    parts = {"a": torch.tensor([1, 2]), "b": torch.tensor([3]), "q": torch.randn(1, 1, 3, 4)}
    module, x = Model(function, **parts), torch.tensor([7.0, -9, 4])
    result = rewritelang.load("std").apply(exported(module, x, dynamic=False), verify=False)
    assert_behaves_like(result.model, module, x)


def test_nor_does_it_in_a_traced_module():
    def function(_, x):
        places = [x.argmax(0, True), x.argmin(0, True)]
        first, second = torch.cat(places), torch.cat(places)
        return (overwritten(first, x[:2]) + 1) * 2 - (second + 1) * 2

    module, x = Model(function), torch.tensor([7.0, -9, 4])
    assert_behaves_like(rewritten(fx.symbolic_trace(module), example_inputs=(x,))[0], module, x)
