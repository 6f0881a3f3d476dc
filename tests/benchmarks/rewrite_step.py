"""The same rules in rewritelang, torch.fx.subgraph_rewriter and onnxscript.rewriter."""

import copy
import gc
import itertools
import statistics
import time
from functools import partial

import onnx_ir as ir
import torch
from onnxscript import rewriter
from torch.fx import subgraph_rewriter

import rewritelang
from rewritelang.backends import open_model
from rewritelang.rewrite.driver import rewrite
from tests.benchmarks.graphs import WIDTH, Builder

LAYERS = 60
_REPEATS = 15
_ABSENT = ("sin", "cos", "exp", "log", "tanh", "relu")
RULES = """
rule rms_norm_with_weight(x: float[..., N], w: float[N]):
    x / sqrt(mean(x ** 2, [-1], True) + 1e-5) * w -> rms_norm(x, w, eps=1e-5)
    assume rounding

rule gated_by_sigmoid(x: float):
    x * sigmoid(x) -> silu(x)
    assume rounding

rule times_one(x):
    x * 1 -> x

rule double_negation(x):
    -(-x) -> x
"""
aten = torch.ops.aten


def _torch_norm(x, w):
    mean_square = aten.mean.dim(aten.pow.Tensor_Scalar(x, 2), [-1], True)
    root = aten.sqrt.default(aten.add.Tensor(mean_square, 1e-5))
    return aten.mul.Tensor(aten.div.Tensor(x, root), w)


def _onnx_norm(op, x, w):
    mean_square = op.ReduceMean(op.Pow(x, 2.0), [-1])
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, 1e-5))), w)


TORCH_RULES = [
    (_torch_norm, lambda x, w: aten.rms_norm.default(x, [WIDTH], w, 1e-5)),
    (lambda x: aten.mul.Tensor(x, aten.sigmoid.default(x)), lambda x: aten.silu.default(x)),
    (lambda x: aten.mul.Tensor(x, 1.0), lambda x: x),
    (lambda x: aten.neg.default(aten.neg.default(x)), lambda x: x),
]
ONNX_RULES = [
    (_onnx_norm, lambda op, x, w: op.RMSNormalization(x, w, epsilon=1e-5)),
    (lambda op, x: op.Mul(x, op.Sigmoid(x)), lambda op, x: op.Swish(x)),
    (lambda op, x: op.Mul(x, 1.0), lambda op, x: x),
    (lambda op, x: op.Neg(op.Neg(x)), lambda op, x: x),
]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(WIDTH))
        self.gate, self.up, self.down = (torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(3))

    def forward(self, x):
        normed = _torch_norm(x, self.gain)
        gate, up = self.gate(normed), self.up(normed)
        return x + self.down(gate * gate.sigmoid() * (up * 1.0)).neg().neg()


def _onnx_layers(count):
    b, x = Builder(), "x"
    for _ in range(count):
        normed = _onnx_norm(b, x, b.weight(WIDTH))
        gate, up = (b.MatMul(normed, b.weight(WIDTH, WIDTH)) for _ in range(2))
        hidden = b.Mul(b.Mul(gate, b.Sigmoid(gate)), b.Mul(up, 1.0))
        x = b.Add(x, b.Neg(b.Neg(b.MatMul(hidden, b.weight(WIDTH, WIDTH)))))
    return b.model(x)


def _idle_rules(count):
    """`f(g(x)) -> x` in all three forms, for operators that the layers lack."""
    pairs = list(itertools.product(_ABSENT, repeat=2))[:count]

    def in_torch(f, g):
        return lambda x: getattr(aten, f).default(getattr(aten, g).default(x)), lambda x: x

    def in_onnx(f, g):
        return lambda op, x: getattr(op, f.title())(getattr(op, g.title())(x)), lambda op, x: x

    text = "".join(f"rule {f}_of_{g}(x):\n    {f}({g}(x)) -> x\n" for f, g in pairs)
    return text, [in_torch(*pair) for pair in pairs], [in_onnx(*pair) for pair in pairs]


def _onnxscript(rules):
    """How it opens a model, rewrites what it opened, and goes from model to model."""
    rule_set = rewriter.RewriteRuleSet([rewriter.RewriteRule(*rule) for rule in rules])

    def whole(model):
        count = rule_set.apply_to_model(opened := ir.from_proto(model))
        ir.to_proto(opened)
        return count

    return ir.from_proto, rule_set.apply_to_model, whole


def _subgraph_rewriter(rules):
    traced = [tuple(map(torch.fx.symbolic_trace, rule)) for rule in rules]

    def copied(program):
        return torch.fx.GraphModule(program.graph_module, copy.deepcopy(program.graph))

    def replace(module):
        return sum(len(subgraph_rewriter.replace_pattern(module, *rule)) for rule in traced)

    return copied, replace, lambda program: replace(copied(program))


def _rewritelang(text):
    rules = rewritelang.parse(text)
    return (
        open_model,
        lambda backend: rewrite(backend, list(rules)).counts.total(),
        lambda model: sum(rules.apply(model, verify=False).counts.values()),
    )


def step(setting):
    layers = max(2, round(LAYERS * setting.scale))
    module = torch.nn.Sequential(*(Layer() for _ in range(layers))).eval()
    program = torch.export.export(module, (torch.randn(2, 3, WIDTH),))
    proto, matches = _onnx_layers(layers), len(ONNX_RULES) * layers
    for idle in (0, len(_ABSENT) ** 2):
        text, in_torch, in_onnx = _idle_rules(idle)
        ours = _rewritelang(RULES + text)
        for peer, model, theirs in (
            ("onnxscript.rewriter", proto, _onnxscript(ONNX_RULES + in_onnx)),
            ("torch.fx.subgraph_rewriter", program, _subgraph_rewriter(TORCH_RULES + in_torch)),
        ):
            for part in ("rewrite", "model to model"):
                runs = [
                    [_timed(tool, part, model, matches) for tool in (ours, theirs)]
                    for _ in range(_REPEATS)
                ]
                seconds, peer_seconds = map(statistics.median, zip(*runs))
                row = {"peer": peer, "part": part, "rules": len(ONNX_RULES) + idle}
                yield row | {"matches": matches, "seconds": seconds, "peer_seconds": peer_seconds}


def _timed(tool, part, model, matches):
    opened, rewritten, whole = tool
    work = partial(rewritten, opened(model)) if part == "rewrite" else partial(whole, model)
    gc.collect()
    start = time.perf_counter()
    count = work()
    seconds = time.perf_counter() - start
    assert count == matches, f"a tool found {count} matches, not {matches}"
    return seconds
