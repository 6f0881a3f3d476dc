"""The same four rules in rewritelang, torch.fx.subgraph_rewriter and onnxscript.rewriter."""

import copy
import gc
import statistics
import time
from functools import partial

import onnx_ir as ir
import torch
from onnxscript import rewriter
from torch.fx import subgraph_rewriter

import rewritelang
from rewritelang.backends import open_model
from rewritelang.engine.driver import rewrite
from tests.benchmarks.graphs import WIDTH, Builder

LAYERS = 120
_REPEATS = 5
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


class _Layer(torch.nn.Module):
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


def step(setting):
    layers = max(2, round(LAYERS * setting.scale))
    rules = rewritelang.parse(RULES)

    def engine(backend):
        return rewrite(backend, list(rules)).counts.total()

    def whole(model):
        return sum(rules.apply(model, verify=False).counts.values())

    def rows(peer, model, peer_step, peer_whole):
        """Each timing is a preparation, which isn't counted, and the work on what that gives."""
        parts = {
            "rewrite": (partial(open_model, model), engine, *peer_step),
            "model to model": (lambda: model, whole, lambda: model, peer_whole),
        }
        for part, (our_start, ours, their_start, theirs) in parts.items():
            runs = [(_timed(our_start, ours), _timed(their_start, theirs)) for _ in range(_REPEATS)]
            matches = {count for pair in runs for _, count in pair}
            assert matches == {len(rules) * layers}, f"{peer} and we match differently: {matches}"
            seconds, peer_seconds = (statistics.median(s for s, _ in side) for side in zip(*runs))
            yield {
                "peer": peer,
                "part": part,
                "matches": matches.pop(),
                "seconds": seconds,
                "peer_seconds": peer_seconds,
            }

    rule_set = rewriter.RewriteRuleSet([rewriter.RewriteRule(*rule) for rule in ONNX_RULES])
    proto = _onnx_layers(layers)

    def onnxscript_whole(model):
        count = rule_set.apply_to_model(graph := ir.from_proto(model))
        ir.to_proto(graph)
        return count

    peer_step = partial(ir.from_proto, proto), rule_set.apply_to_model
    yield from rows("onnxscript.rewriter", proto, peer_step, onnxscript_whole)

    traced = [tuple(map(torch.fx.symbolic_trace, rule)) for rule in TORCH_RULES]
    module = torch.nn.Sequential(*(_Layer() for _ in range(layers))).eval()
    program = torch.export.export(module, (torch.randn(2, 3, WIDTH),))

    def graph_of(model):
        return torch.fx.GraphModule(model.graph_module, copy.deepcopy(model.graph))

    def replace(graph):
        return sum(len(subgraph_rewriter.replace_pattern(graph, *rule)) for rule in traced)

    peer_step = partial(graph_of, program), replace
    peer = "torch.fx.subgraph_rewriter"
    yield from rows(peer, program, peer_step, lambda model: replace(graph_of(model)))


def _timed(prepare, work):
    subject = prepare()
    gc.collect()
    start = time.perf_counter()
    count = work(subject)
    return time.perf_counter() - start, count
