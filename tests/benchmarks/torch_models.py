"""The `.pt2` corpus: the command against torch's own load and save, and the results in eager."""

from functools import partial
from pathlib import Path

import torch

from tests.benchmarks.corpus import input_sets
from tests.benchmarks.measuring import command, judge, measure, script, speedups

FLOOR = "import sys, torch; torch.export.save(torch.export.load(sys.argv[1]), sys.argv[2])"
_LATENCY_SECONDS = 5


def programs(setting):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for source in setting.models(".pt2"):
        name = source.parent.name
        with setting.scratch() as folder:
            target = Path(folder, "model.pt2")
            ours = command("apply", "std", source, "-o", target)
            commands = {
                "floor": script(FLOOR, source, target),
                "verified": ours,
                "rewritelang": [*ours, "--no-verify"],
            }
            examine = partial(_compared, source, target)
            for tool, row in measure(commands, target.parent, examine, rounds=2).items():
                yield {"model": name, "tool": tool, **row}


def _compared(source, target, tool):
    if tool != "rewritelang":
        return {}
    before, after = map(torch.export.load, (source, target))
    original, rewritten = _runner(before), _runner(after)
    cases = [(feeds, original(feeds)) for feeds in input_sets(source)]
    row = {"nodes_before": _calls(before), "nodes": _calls(after), **judge(rewritten, cases)}
    if "failure" in row:
        return row
    feeds = cases[0][0]
    return (
        row | speedups(partial(original, feeds), [partial(rewritten, feeds)], _LATENCY_SECONDS)[0]
    )


def _runner(program):
    module = program.module()
    return lambda feeds: [module(*map(torch.from_numpy, feeds.values())).numpy()]


def _calls(program):
    modules = program.graph_module.modules()
    graphs = (each.graph for each in modules if isinstance(each, torch.fx.GraphModule))
    return sum(node.op == "call_function" for graph in graphs for node in graph.nodes)
