"""`std` at each of Inductor's hooks, against Inductor alone.

    python -m tests.benchmarks.inductor FOLDER

FOLDER has the corpus. Times are CPU time on one thread, the C++ compiler's included. `run` and
`compile` are ratios to Inductor alone, and `error` is that of outputs and gradients against eager.
"""

import argparse
import json
import random
import resource
import statistics
import time
from functools import partial
from pathlib import Path
from types import FunctionType

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache

import rewritelang
from tests.benchmarks.corpus import input_sets

HOOKS = {
    "pre-grad": "pre_grad_custom_pass",
    "joint-pre": "joint_custom_pre_pass",
    "joint-post": "joint_custom_post_pass",
    "post-grad-pre": "post_grad_custom_pre_pass",
    "post-grad-post": "post_grad_custom_post_pass",
}
MODES = ("inference", "training")
_LEAST_ROUNDS, _SECONDS = 15, 10


def minilm(folder):
    source = folder / "minilm-fx" / "model.pt2"
    module = torch.export.load(source).module().requires_grad_()
    return module, tuple(map(torch.from_numpy, input_sets(source)[0].values()))


def llama(_):
    from transformers import LlamaConfig, LlamaModel

    class Llama(LlamaModel):
        def forward(self, ids, mask):
            return super().forward(input_ids=ids, attention_mask=mask).last_hidden_state

    settings = LlamaConfig(
        vocab_size=1000, hidden_size=256, intermediate_size=688, num_hidden_layers=2,
        num_attention_heads=8, num_key_value_heads=4, use_cache=False, attn_implementation="eager",
    )  # fmt: skip
    mask = torch.ones(2, 128, dtype=torch.int64)
    mask[0, 100:] = 0
    return Llama(settings).eval(), (torch.randint(1000, mask.shape), mask)


MODELS = {"minilm-fx": minilm, "llama": llama}


class _Timed(CustomGraphPass):
    def __init__(self, inner):
        self.inner, self.seconds = inner, 0

    def __call__(self, graph):
        start = time.process_time()
        self.inner(graph)
        self.seconds += time.process_time() - start

    def uuid(self):
        return self.inner.uuid()

    def __deepcopy__(self, _):
        return self


def main():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("folder", type=Path)
    for name, choices in (("models", MODELS), ("modes", MODES), ("hooks", HOOKS)):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--ignore", nargs="+", default=[], help="rules to leave out")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config.compile_threads = 1
    rules = rewritelang.load("std").ignore(*args.ignore)
    for name in args.models:
        module, inputs = MODELS[name](args.folder)
        for mode in args.modes:
            for row in compared(rules, module, inputs, mode == "training", args.hooks):
                print(json.dumps({"model": name, "mode": mode, **row}), flush=True)


def compared(rules, module, inputs, trains, hooks):
    step = partial(_step, module, inputs, trains)
    want = step(module)
    # What a process pays only once, such as imports and a precompiled header, counts for nobody.
    # Inductor alone comes last, so that whatever else grows warm is in its favour.
    small = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0)
    _compiled(small, partial(_step, small, [torch.randn(4, 2, 16)], trains), {})
    passes = {hook: _Timed(rules.inductor_pass()) for hook in hooks}
    options = {hook: {HOOKS[hook]: each} for hook, each in passes.items()} | {"alone": {}}
    functions, compiling = {}, {}
    for name, each in options.items():
        functions[name], compiling[name] = _compiled(module, step, each)
    running = {name: [] for name in functions}
    order, end = random.Random(0), time.process_time() + _SECONDS
    while len(running["alone"]) < _LEAST_ROUNDS or time.process_time() < end:
        for name in order.sample(list(functions), len(functions)):
            start = time.process_time()
            step(functions[name])
            running[name].append(time.process_time() - start)
    for name, function in functions.items():
        ratios = [ours / alone for ours, alone in zip(running[name], running["alone"])]
        yield {
            "hook": name,
            "rewrites": passes[name].inner.counts.total() if name in passes else 0,
            "rewriting_s": round(passes[name].seconds, 2) if name in passes else 0,
            "error": float(f"{_error(step(function), want):.1e}"),
            "run_ms": round(1000 * statistics.median(running[name]), 1),
            "run": round(statistics.median(ratios), 3),
            "run_interval": _interval(ratios),
            "compile_s": round(compiling[name], 1),
            "compile": round(compiling[name] / compiling["alone"], 3),
        }


def _interval(ratios):
    """Where the true median lies, with a confidence of about 95%."""
    place = max(int(len(ratios) / 2 - len(ratios) ** 0.5), 0)
    return [round(sorted(ratios)[each], 3) for each in (place, -1 - place)]


def _step(module, inputs, trains, function):
    """The output, and all gradients as one vector."""
    with torch.set_grad_enabled(trains):
        output = function(*inputs)
    if not trains:
        return [output]
    weights = torch.linspace(-1, 2, output.shape[-1])
    parameters = list(module.parameters())
    return [output, torch.autograd.grad((output * weights).sum(), parameters, allow_unused=True)]


def _compiled(module, step, options):
    def call(*inputs):
        return module(*inputs)

    # Dynamo keeps what it compiles on the code object, so each gets its own.
    apart = FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    start = _cpu_seconds()
    with fresh_cache():
        function = torch.compile(apart, fullgraph=True, dynamic=False, options=options)
        step(function)
    return function, _cpu_seconds() - start


def _cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _error(got, want):
    def flat(part):
        tensors = part if isinstance(part, tuple) else [part]
        return torch.cat([each.detach().flatten() for each in tensors if each is not None])

    return max(float((flat(a) - flat(b)).norm() / flat(b).norm()) for a, b in zip(got, want))


if __name__ == "__main__":
    main()
