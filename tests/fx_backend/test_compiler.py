"""The `torch.compile` backend."""

import copy
from collections import Counter

import torch

from rewritelang.backends.fx.compiler import compile_backend
from rewritelang.lang.compile.loader import rules_from_text
from rewritelang.rewrite.driver import rewrite
from tests.fx_backend.helpers import RULES, Model, conv_norm


def function(self, x):
    y = self.net(x.neg().neg()).transpose(1, 3).contiguous() * self.ones * 2 * 3
    return (y.view(x.shape[0], -1).t().relu() * 1 + y.detach().mean()).sum()


def test_training_gives_eager_gradients_at_every_size():
    counts, graphs = Counter(), []

    def apply(backend):
        graphs.append(backend)
        counts.update(rewrite(backend, rules_from_text(RULES)).counts)

    model = Model(function, net=conv_norm(), ones=torch.nn.Parameter(torch.ones(3))).train()
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, backend=compile_backend(apply), dynamic=True, fullgraph=True)
    for size in (5, 7):
        x = torch.randn(size, 2, 4, 4)
        ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
        compiled(ours).backward()
        eager(theirs).backward()
        got, want = ([x.grad, *(p.grad for p in m.parameters()), *m.buffers()]
                     for x, m in ((ours, model), (theirs, eager)))  # fmt: skip
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
    assert len(graphs) == 2  # forward and backward, once for both sizes
    assert counts["double_negation"] == 2
    assert counts["merge_scales"] >= 1
