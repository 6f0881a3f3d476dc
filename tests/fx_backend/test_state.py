"""What a result keeps besides its outputs: state, metadata and call signatures."""

import pytest
import torch
from torch import fx, nn

import rewritelang
from tests.fx_backend.helpers import Model, calls, exported, rewritten

X = torch.randn(3, 4, generator=torch.manual_seed(0))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.unread = nn.Linear(4, 4), nn.Linear(2, 2)
        self.tied = self.layer
        self.plain = torch.randn(4)
        self.register_buffer("table", torch.randn(4), persistent=False)

    def forward(self, x):
        return self.layer((x * 1 + self.table) * self.plain + torch.tensor([1.0, 2, 3, 4]))


def test_a_checkpoint_loads_where_no_state_was_folded():
    model = Stateful().eval()
    before = exported(model, X).module()
    after, _ = rewritten(before, training=True)
    assert list(after.state_dict()) == list(before.state_dict())
    after.load_state_dict(model.state_dict())
    torch.testing.assert_close(after(X), model(X))


@pytest.mark.parametrize("as_module", [False, True])
def test_what_remains_keeps_its_names_and_its_kind(as_module):
    program = exported(Stateful().eval(), X)
    result, _ = rewritten(program.module() if as_module else program)
    module = result if as_module else result.module()
    kept = {name for name in module.state_dict() if not name.startswith("unread")}
    assert kept == {f"{a}.{b}" for a in ("layer", "tied") for b in ("weight", "bias")}
    assert "table" in dict(module.named_buffers())


def test_the_recorded_strides_are_the_real_ones():
    def function(_, x):
        moved, uncopied = x.t().relu() * 2 * 3, x.exp().t().contiguous().sin()
        return moved[1:].exp().sum(), uncopied[::2].cos().max(0)[0].sum()

    result, counts = rewritten(exported(Model(function), X))
    assert set(counts) == {"merge_scales", "relu_after_permute", "drop_identity"}
    run = fx.Interpreter(result.graph_module, garbage_collect_values=False)
    run.run(X)
    for node, real in run.env.items():
        if isinstance(real, torch.Tensor):
            recorded = (n if type(n) is int else n.node.hint for n in node.meta["val"].stride())
            assert tuple(recorded) == real.stride(), node


class Inner(nn.Module):
    def forward(self, x):
        return -((x * 1).sin() + x.cos())


class Other(nn.Module):
    def forward(self, x):
        return x * 5


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_module_with_a_preserved_signature_can_still_be_swapped():
    def function(self, x):
        y = x * 1
        return -self.inner(y) + y.cos()

    model = Model(function, inner=Inner())
    program = torch.export.export(model, (X,), preserve_module_call_signature=("inner",))
    result = rewritelang.load("std").apply(program, verify=False).model
    assert calls(result).count("mul") == 1
    module = torch.export.unflatten(result)
    torch.testing.assert_close(module(X), model(X))
    module.inner = model.inner = Other()
    torch.testing.assert_close(module(X), model(X))
