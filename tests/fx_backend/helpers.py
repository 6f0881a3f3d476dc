"""Small models, a fixed set of rules, and a judge of everything a caller can observe."""

import copy
import warnings

import torch
from torch.utils._pytree import tree_leaves

from rewritelang.backends.fx import FxBackend
from rewritelang.lang.compile.loader import rules_from_text
from rewritelang.rewrite.driver import rewrite

RULES = """
rule double_negation(x):
    -(-x) -> x

rule times_one(x):
    x * 1 -> x

rule plus_zero(x):
    x + 0 -> x

rule drop_identity(x):
    identity(x) -> x

rule merge_permutes(x, p: ints, q: ints):
    permute(permute(x, p), q) -> permute(x, [p[i] for i in q])

rule merge_reshapes(x, inner: sizes, outer: sizes):
    reshape(reshape(x, inner), outer) -> reshape(x, outer)

rule relu_after_permute(x, p: ints):
    relu(permute(x, p)) -> permute(relu(x), p)

rule merge_scales(x: float, a: const, b: const):
    (x * a) * b -> x * (a * b)
    assume rounding

rule fold_batch_norm(x, w: const, b: const = 0, gain: const, shift: const,
                     mean: const, var: const, eps: number):
    let s = gain / sqrt(var + eps)
    batch_norm(conv(x, w, b, **geometry), gain, shift, mean, var, eps)
        -> conv(x, w * along(s, 0, w.rank), (b - mean) * s + shift, **geometry)
    assume rounding
"""


class Model(torch.nn.Module):
    """`function(self, *inputs)` with the given submodules, parameters and buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def conv_norm():
    torch.manual_seed(0)
    norm = torch.nn.BatchNorm2d(3)
    for statistic in (norm.running_mean, norm.running_var, norm.weight.data):
        statistic.uniform_(0.5, 2)
    layers = torch.nn.Conv2d(2, 3, 3, padding=1, bias=False), norm, torch.nn.ReLU(inplace=True)
    return torch.nn.Sequential(*layers).eval()


def exported(module, x, dialect="default", dynamic=True):
    shapes = [{0: torch.export.Dim("n", max=64)}] if dynamic else None
    program = torch.export.export(module, (x,), dynamic_shapes=shapes)
    if dialect == "default":
        return program
    with warnings.catch_warnings(action="ignore"):
        return program.run_decompositions(None if dialect == "core" else {})


def rewritten(model, rules=RULES, **options):
    """The new model, and how often each rule fired."""
    backend = FxBackend.open(model, **options)
    counts = rewrite(backend, rules_from_text(rules)).counts
    result = backend.export()
    if isinstance(result, torch.export.ExportedProgram):
        result.validate()
    else:
        result.graph.lint()
    return result, dict(counts)


def calls(model):
    """The names of what the graph calls."""
    nodes = (node for node in model.graph.nodes if node.op.startswith("call"))
    return [getattr(node.target, "__name__", node.target).split(".")[0] for node in nodes]


def assert_behaves_like(result, eager, *inputs):
    """Equal results and mutations, and no memory shared that wasn't."""
    module = result.module() if isinstance(result, torch.export.ExportedProgram) else result
    eager = copy.deepcopy(eager)
    for x in inputs:
        ours, theirs = x.clone(), x.clone()
        with torch.no_grad():
            torch.manual_seed(0)
            got = module(ours)
            torch.manual_seed(0)
            want = eager(theirs)
        torch.testing.assert_close((got, ours), (want, theirs), rtol=1e-4, atol=1e-4)
        state = dict(module.named_buffers())
        for name, buffer in eager.named_buffers():
            torch.testing.assert_close(state.get(name, buffer), buffer)
        assert _sharing(got, ours, module) <= _sharing(want, theirs, eager)


def _sharing(outputs, x, module):
    def address(tensor):
        return tensor.untyped_storage().data_ptr()

    state = {address(tensor) for tensor in (*module.buffers(), *module.parameters())}
    starts = [address(tensor) for tensor in (x, *tree_leaves(outputs))]
    pairs = {(i, j) for i, a in enumerate(starts) for j, b in enumerate(starts[:i]) if a == b}
    return pairs | {(i, "state") for i, start in enumerate(starts) if start in state}
