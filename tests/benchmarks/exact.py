"""What `--target onnxruntime` gains without a budget: optimizations on, one thread, on a.npz."""

import time
from functools import partial
from pathlib import Path

from tests.benchmarks.measuring import command, judge, measure, script, speedups
from tests.benchmarks.onnx_models import expected_cases, runner

PEER = "onnxruntime.transformers.optimizer"
# What the peer has to be told: the model's type, heads and width. It has no type for the others.
_KINDS = {
    "minilm": ("bert", 12, 384),
    "minilm-int8": ("bert", 12, 384),
    "vit": ("vit", 12, 768),
    "whisper-encoder": ("bart", 6, 384),
    "distilgpt2": ("gpt2", 12, 768),
    "smollm2": ("gpt2", 9, 576),
}
_OPTIMIZE = f"""
import sys
from {PEER} import optimize_model
source, target, kind, heads, width = sys.argv[1:]
optimize_model(source, kind, int(heads), int(width)).save_model_to_file(target)
"""
_TIMING_SECONDS = 10


def exact(setting):
    for source in setting.models(".onnx"):
        with setting.scratch() as folder:
            yield from _rows(source, Path(folder))


def _rows(source, folder):
    name, cases = source.parent.name, expected_cases(source)
    paths = {"rewritelang": folder / "ours.onnx", PEER: folder / "peer.onnx"}
    options = ["--target", "onnxruntime", "--no-verify", "-o", paths["rewritelang"]]
    commands = {
        "rewritelang": command("apply", "std", source, *options),
        PEER: script(_OPTIMIZE, source, paths[PEER], *_KINDS.get(name, ("bert", 0, 0))),
    }
    rows = measure(commands, rounds=1)
    for tool, row in rows.items():
        row |= {} if "failure" in row else judge(runner(paths[tool]), cases)
    tools = [tool for tool, row in rows.items() if "error" in row]
    runs = (runner(path, "on", 1) for path in (source, *map(paths.get, tools)))
    original, *others = (partial(run, cases[0][0]) for run in runs)
    for tool, found in zip(tools, speedups(original, others, _TIMING_SECONDS, time.process_time)):
        rows[tool] |= found
    yield from ({"model": name, "tool": tool} | row for tool, row in rows.items())
