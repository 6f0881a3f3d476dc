"""Bounds on the dynamic sizes of the inputs."""

import pytest
import torch
from torch import fx

import rewritelang
from rewritelang.backends import open_model
from rewritelang.errors import InputError
from rewritelang.ir import dims
from tests.fx_backend.helpers import RULES, Model, calls, rewritten

WHOLE_SLICE = """
rule whole_slice(x: tensor[N, _]):
    slice(x, [0], [N], [0]) -> x
"""


class Joined(torch.nn.Module):
    def forward(self, x, y):
        return (x * 1).reshape(x.shape[0] * 2, 2).sin() + y[:, None]


@pytest.fixture(scope="module")
def program():
    n = torch.export.Dim("n", max=64)
    given = torch.ones(3, 4), torch.ones(6)
    return torch.export.export(Joined(), given, dynamic_shapes=({0: n}, {0: 2 * n}))


def test_bounds_reach_the_symbols_and_survive_reopening(program):
    name = str(open_model(program).graphs[0].inputs[0].shape[0])
    backend = open_model(program, sizes={name: (1, None), "x:0": (0, 8), "x:1": (1, 4)})
    for each in (backend, backend.reopen()):
        x, y = each.graphs[0].inputs
        assert [dims.bounds(value.shape[0]) for value in (x, y)] == [(1, 8), (2, 16)]
    assert backend.sample_inputs()[0].shape == (3, 4)


@pytest.mark.parametrize("bounds", [(5, 8), (5, 5)])
def test_the_result_has_the_bounds_as_its_ranges(program, bounds, tmp_path):
    samples = open_model(program, sizes={"x:0": bounds}).sample_inputs()
    assert samples[0].shape == (5, 4) if bounds == (5, 5) else samples is None
    torch.export.save(rewritten(program, sizes={"x:0": bounds})[0], tmp_path / "out.pt2")
    module = torch.export.load(tmp_path / "out.pt2").module()
    given = torch.randn(5, 4), torch.randn(10)
    torch.testing.assert_close(module(*given), Joined()(*given))
    for size in (2, 9):
        with pytest.raises((AssertionError, RuntimeError)):
            module(torch.randn(size, 4), torch.randn(2 * size))
    assert sorted(each.upper for each in program.range_constraints.values()) == [64, 128]


def test_bounds_let_a_rule_fire_on_a_traced_module():
    traced, x = fx.symbolic_trace(Model(lambda _, x: x[:8].sin())), torch.ones(3, 4)
    for sizes, wanted in (({}, ["getitem", "sin"]), ({"x:0": (0, 8)}, ["sin"])):
        result, _ = rewritten(traced, RULES + WHOLE_SLICE, example_inputs=(x,), sizes=sizes)
        assert calls(result) == wanted


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"xx:0": (1, 1)}, "no input has a dynamic size 'xx:0'; did you mean 'x:0'"),
        ({"batch": (1, 1)}, r"there are s\d+"),
        ({"x:0": (65, None)}, r"outside its range, 0\.\.64"),
        ({"x:1": (5, 5)}, r"outside its range, 4\.\.4"),
        ({"y:0": (2, 2)}, r"is 2 \* s\d+; bound s\d+ instead"),
    ],
)
def test_unusable_bounds_are_refused(program, sizes, message):
    with pytest.raises(InputError, match=message):
        open_model(program, sizes=sizes)


def test_a_result_runs_on_an_empty_batch_as_the_original_does():
    model = Model(lambda _, x: x.unflatten(2, (2, 2)).flatten(1))
    shapes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    program = torch.export.export(model, (torch.ones(3, 5, 4),), dynamic_shapes=shapes)
    result, counts = rewritten(program)
    assert counts == {"merge_reshapes": 1}
    for each in (program, result):
        assert each.module()(torch.ones(0, 5, 4)).shape == (0, 20)


def test_a_bound_that_leaves_out_the_example_is_asserted(tmp_path):
    class First(torch.nn.Module):
        def forward(self, x):
            return x[:1].sum(0)

    sizes = [{0: torch.export.Dim("n", min=1)}]
    program = torch.export.export(First(), (torch.ones(4, 8),), dynamic_shapes=sizes)
    rewritelang.load("std").apply(program, sizes={"x:0": (1, 2)}).save(tmp_path / "pinned.pt2")
    module = torch.export.load(tmp_path / "pinned.pt2").module()
    assert module(torch.ones(1, 8)).shape == (8,)
    with pytest.raises(RuntimeError):
        module(torch.ones(4, 8))


def test_a_slice_may_be_shorter_than_torch_recorded():
    mean = "rule r(x: float[2]):\n    mean(x, [0]) -> sum(x, [0]) / 2\n    assume rounding"
    shapes = [{0: torch.export.Dim.AUTO}]
    module = Model(lambda _, x: x[:2].sin().mean(0))
    program = torch.export.export(module, (torch.ones(5),), dynamic_shapes=shapes)
    result, counts = rewritten(program, mean)
    assert not counts and result.module()(torch.ones(1)) == module(torch.ones(1))
    assert rewritelang.parse(mean).apply(program, sizes={"x:0": (3, None)}).counts == {"r": 1}
