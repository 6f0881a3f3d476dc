"""What torch itself writes for an operator is lifted, in each dialect, with the right meaning."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rewritelang
from rewritelang.backends.fx import FxBackend
from rewritelang.check.fuzz.interpreter import Interpreter
from rewritelang.ir.lifting import lift

aten = torch.ops.aten
# Each with the operator that gives its result. Core ATen takes those of the second list apart.
KEPT = [
    ("resize", lambda m, x: F.interpolate(x, scale_factor=2)),
    ("resize", lambda m, x: F.interpolate(x, (5, 3), mode="bilinear", align_corners=True)),
    ("resize", lambda m, x: m.upsample(x)),
    (None, lambda m, x: F.interpolate(x, scale_factor=1.3)),
    ("adaptive_avg_pool", lambda m, x: F.adaptive_avg_pool2d(x, (3, 4))),
    ("mean", lambda m, x: F.adaptive_avg_pool2d(x, 1)),
    ("var", lambda m, x: x.var(1)),
    ("var", lambda m, x: torch.var(x, [1, 2], unbiased=False, keepdim=True)),
    ("var", lambda m, x: torch.var(x, correction=2)),
    ("flip", lambda m, x: x.flip(1, -1)),
    ("flip", lambda m, x: x.fliplr()),
    ("sign", lambda m, x: x.sign()),
    ("sign", lambda m, x: x.sgn()),
    ("resize", lambda m, x: m.bilinear(x)),
    ("adaptive_avg_pool", lambda m, x: F.interpolate(x, (3, 2), mode="area")),
    ("vector_norm", lambda m, x: x.norm(dim=1)),
    ("vector_norm", lambda m, x: torch.norm(x, 1, [1, 2], True)),
    ("vector_norm", lambda m, x: torch.linalg.norm(x, 1, 2)),
    ("vector_norm", lambda m, x: torch.linalg.norm(x)),
    ("max_pool_with_indices", lambda m, x: m.pool(x)[1]),
    ("max_pool_with_indices", lambda m, x: F.max_pool2d(x, 3, 1, return_indices=True)[1]),
    ("tan", lambda m, x: torch.tan(x / 4)),
    ("atan", lambda m, x: torch.arctan(x)),
    ("atan2", lambda m, x: torch.atan2(x, x + 1)),
    ("amax", lambda m, x: x.max(1)[0]),
    ("min_with_indices", lambda m, x: x.min(2, True)[1]),
    ("amin", lambda m, x: x.min(1).values),
    ("max_with_indices", lambda m, x: torch.max(x, dim=1).indices),
    ("topk", lambda m, x: x.topk(2, 1)[1]),
    ("max_pool_with_indices", lambda m, x: aten.max_pool2d_with_indices(x, [2, 3])[1]),
    ("scatter", lambda m, x: x.scatter(1, m.places, 2.5)),
    ("scatter", lambda m, x: x.scatter_add(2, m.places, m.updates)),
    ("scatter", lambda m, x: x.scatter_reduce(3, m.places, m.updates, "amax")),
    ("slice_scatter", lambda m, x: x.slice_scatter(x[:, :2], 1, 1, None, 2)),
    ("put", lambda m, x: x.index_copy(1, m.rows, x[:, :2])),
    ("put", lambda m, x: x.index_add(1, m.rows, x[:, :2])),
]
TAKEN_APART = [
    ("resize", lambda m, x: F.interpolate(x, (7, 9), mode="bicubic")),
    ("resize", lambda m, x: F.interpolate(x, scale_factor=3, mode="nearest-exact")),
    ("adaptive_max_pool", lambda m, x: aten.adaptive_max_pool2d(x, [3, 4])[0]),
    ("depth_to_space", lambda m, x: m.shuffle(x)),
    ("space_to_depth", lambda m, x: F.pixel_unshuffle(x, 2)),
    ("prelu", lambda m, x: m.prelu(x)),
    ("instance_norm", lambda m, x: m.norm(x)),
    (None, lambda m, x: torch.linalg.norm(x, 1, [1, 2])),
    ("roll", lambda m, x: x.roll((1, -7), (3, 1))),
    ("vector_norm", lambda m, x: torch.linalg.vector_norm(x, 3, [1])),
    ("put", lambda m, x: x.select_scatter(x[:, 0], 1, -1)),
    ("put", lambda m, x: x.index_fill(2, m.rows, -1.0)),
]
VIEW_COPIES = [
    ("reshape", lambda m, x: aten.view_copy(x, [8, -1])),
    ("permute", lambda m, x: aten.permute_copy(x, [0, 2, 3, 1])),
    ("permute", lambda m, x: aten.transpose_copy(x, 0, 2)),
    ("permute", lambda m, x: aten.t_copy(x[0, 0])),
    ("squeeze", lambda m, x: aten.squeeze_copy(x[:1], 0)),
    ("unsqueeze", lambda m, x: aten.unsqueeze_copy(x, 1)),
    ("expand", lambda m, x: aten.expand_copy(x, [3, 2, 4, 4, 6])),
    ("slice", lambda m, x: aten.slice_copy(x, 3, 1, 5, 2)),
    ("slice", lambda m, x: aten.narrow_copy(x, 3, 1, 2)),
    ("take", lambda m, x: aten.select_copy(x, 1, 2)),
    ("split", lambda m, x: aten.split_copy(x, 3, 1)[1]),
    ("split", lambda m, x: aten.split_with_sizes_copy(x, [1, 3], 1)[1]),
    ("identity", lambda m, x: aten.alias_copy(x)),
]


class Calls(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        self.upsample = nn.Upsample(scale_factor=(2, 3), mode="bilinear")
        self.bilinear = nn.UpsamplingBilinear2d(scale_factor=2)
        self.pool, self.norm = nn.MaxPool2d(2, return_indices=True), nn.InstanceNorm2d(4, 0.1)
        self.shuffle, self.prelu = nn.PixelShuffle(2), nn.PReLU(4)
        self.prelu.weight.data = torch.tensor([0.1, -0.2, 0.3, 2])
        self.register_buffer("places", torch.arange(24).reshape(1, 1, 4, 6) % 3)
        self.register_buffer("updates", torch.linspace(-2, 2, 24).reshape(1, 1, 4, 6))
        self.register_buffer("rows", torch.tensor([3, 1]))

    def forward(self, x):
        return [call(self, x) for _, call in self.calls]


@pytest.mark.parametrize("dialect", ["default", "functional", "core", "traced"])
def test_a_call_is_lifted_and_means_what_torch_computes(dialect):
    calls = KEPT + TAKEN_APART * (dialect != "core") + VIEW_COPIES * (dialect == "default")
    module = Calls(calls).eval()
    x = torch.randn(2, 4, 4, 6, generator=torch.Generator().manual_seed(0))
    if dialect == "traced":
        backend = FxBackend.open(torch.fx.symbolic_trace(module), (x,))
    else:
        program = torch.export.export(module, (x,))
        if dialect != "default":
            program = program.run_decompositions({} if dialect == "functional" else None)
        backend = FxBackend.open(program)
    graph = backend.graphs[0]
    for node in graph.ordered():
        lift(backend, graph, node)
    found = [value.producer.op and value.producer.op.name for value in graph.outputs]
    assert dict(enumerate(found)) == {index: name for index, (name, _) in enumerate(calls)}
    for got, wanted in zip(Interpreter(backend, graph, {}).as_typed([x.numpy()]), module(x)):
        np.testing.assert_allclose(got, wanted.detach().numpy(), rtol=1e-5, atol=1e-5, strict=True)


def test_results_taken_by_name_are_written_back():
    def best(x):
        found = x.max(1)
        return found.values + 1, found.indices

    rules = rewritelang.parse("rule r(x: f32):\n  x + 1 -> x - -1")
    x = torch.arange(6.0).reshape(2, 3)
    result = rules.apply(torch.fx.symbolic_trace(best), example_inputs=(x,))
    assert result.counts == {"r": 1}
    torch.testing.assert_close(result.model(x), best(x))
