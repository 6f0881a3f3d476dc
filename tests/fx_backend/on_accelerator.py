"""Run by `test_programs.py`, in a process of its own: modules on the stand-in for a GPU."""

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

import rewritelang
from tests.fx_backend.accelerator import DEVICE
from tests.fx_backend.helpers import RULES, Model, conv_norm, exported

SCALED_TABLE = """
rule scale_table(table: const, i, s: number):
    take(table, i) * s -> take(table * s, i)
    assume rounding
"""
rules = rewritelang.parse(RULES + SCALED_TABLE)
X = torch.randn(2, 2, 3, 3).to(DEVICE)


def check(graph, eager, x, counts, **options):
    """Verified whole, with each output on its device and the caller's settings as they were."""
    draws, precision = torch.gpu.get_rng_state(), torch.backends.cudnn.conv.fp32_precision
    result = rules.apply(graph, **options)
    assert torch.equal(draws, torch.gpu.get_rng_state())
    assert precision == torch.backends.cudnn.conv.fp32_precision
    assert dict(result.counts) == counts, result.counts
    assert all(run.agrees for run in result.verification.runs), result.verification
    assert result.verification.runs or not counts, result.verification
    module = result.model if isinstance(graph, fx.GraphModule) else result.model.module()
    devices = [[each.device for each in tree_leaves(run(x))] for run in (module, eager)]
    assert devices[0] == devices[1], devices


def check_traced(module, x, counts):
    check(fx.symbolic_trace(module), module, x, counts, example_inputs=(x,))


def check_exported(module, counts):
    check(exported(module, X), module, X, counts)


halves = Model(lambda m, x: (m.a(x), m.b(x.to(DEVICE))), a=conv_norm(), b=conv_norm().to(DEVICE))
check_traced(halves, X.cpu(), {"fold_batch_norm": 2})
check_traced(Model(lambda _, x: x * 1 + torch.rand_like(x)), X, {"times_one": 1})
check_traced(Model(lambda _, x: x + x.new_ones(3)), X, {})
moved = exported(conv_norm(), X.cpu()).module().to(DEVICE)
check(moved, moved, X, {"fold_batch_norm": 1})
ones = torch.ones(3).to(DEVICE)
check_exported(Model(lambda m, x: (x + m.w, torch.ones(3).repeat(x.shape[0])), w=ones), {})
table = torch.randn(64, 3).to(DEVICE)
check_exported(Model(lambda m, x: m.w[torch.arange(x.shape[0])] * 2, w=table), {})
