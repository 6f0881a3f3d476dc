"""Each job through Python at two sizes, on a long and a wide ONNX graph and on a torch program."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import rewritelang
from tests.benchmarks import graphs
from tests.benchmarks.measuring import command, measure, seconds_of
from tests.benchmarks.rewrite_step import Layer
from tests.benchmarks.scaling import near_miss

NODES = (300, 3000)
_NODES_PER_LAYER = 16
_CHECKED_RULES = (1, 1000)
_TARGET = """
target chip:
    operators add, mul, div, sqrt, tanh, sin, mean, matmul, reshape, concat
    static
"""


def features(setting):
    std = rewritelang.load("std") + rewritelang.parse(_TARGET)
    forms = {"ONNX, long": _long, "ONNX, wide": _wide, "PyTorch": _program}
    for form, make in forms.items():
        sizes = (30, *(round(size * setting.scale) for size in NODES))
        _, *jobs = (_timed(_jobs(std, *make(size))) for size in sizes)  # the first warms up
        for job in jobs[0]:
            yield {"job": job, "form": form, "seconds": [each[job] for each in jobs]}


def _timed(jobs):
    return {name: seconds_of(job) for name, job in jobs.items()}


def _jobs(std, model, name, middle):
    apply, pinned = partial(std.apply, model), {name: [2, 3, None]}
    inputs = {name: np.random.default_rng(0).standard_normal((6, 3, graphs.WIDTH), np.float32)}
    quantizing = std + rewritelang.load("std/int8")
    jobs = {
        "`apply`": apply,
        "Pin": partial(apply, shapes=pinned),
        "Cut and rename": partial(apply, cut_to=[middle], rename={name: "first"}),
        "Target": partial(apply, shapes=pinned, target="chip"),
        "`fit`": partial(std.fit, model, "chip", shapes=pinned),
        "Budget": partial(quantizing.apply, model, inputs=inputs, max_error=0.1),
        "`diff`": partial(rewritelang.diff, model, model),
    }
    if isinstance(model, torch.export.ExportedProgram):
        traced = make_fx(model.module(), tracing_mode="fake", _allow_non_fake_inputs=True)
        graph = traced(torch.from_numpy(inputs[name])).graph
        return jobs | {"As a host's pass": partial(std.inductor_pass(), graph)}
    return jobs | {"As a host's pass": partial(std.onnx_ir_pass(), onnx_ir.from_proto(model))}


def _onnx(form, size):
    model = graphs.generated(form, size)
    return model, "x", model.graph.node[size // 2].output[0]


_long, _wide = partial(_onnx, graphs.stacked_layers), partial(_onnx, graphs.wide_fan_out)


def _program(size):
    torch.manual_seed(0)
    module = torch.nn.Sequential(*(Layer() for _ in range(size // _NODES_PER_LAYER))).eval()
    axes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    program = torch.export.export(module, (torch.randn(2, 3, graphs.WIDTH),), dynamic_shapes=axes)
    calls = [node.name for node in program.graph.nodes if node.op == "call_function"]
    return program, program.graph_signature.user_inputs[0], calls[len(calls) // 2]


def checking(setting):
    with setting.scratch() as folder:
        for count in _CHECKED_RULES:
            path = Path(folder, f"{count}.rw")
            path.write_text("\n".join(map(near_miss, range(count))))
            (run,) = measure({"": command("check", path)}, limits={"": 600}, rounds=2).values()
            yield {"what": f"`rewritelang check`, {count:,} rule{'s' * (count > 1)}", **run}
