"""The ONNX corpus: every tool as a whole process, and how fast our results run."""

import re
import subprocess
from functools import cache, partial
from pathlib import Path

import onnx
import onnxruntime as ort

from tests.benchmarks.corpus import input_sets
from tests.benchmarks.measuring import (
    bytes_in,
    command,
    judge,
    measure,
    script,
    speedups,
)

FLOOR = (
    "import onnx, pathlib, shutil; src, dst = pathlib.Path(src), pathlib.Path(dst);"
    "[shutil.copyfile(f, dst.with_name(f.name)) for f in src.parent.glob(src.name + '*')]"
)
ONE_RUN = (
    "import numpy, onnxruntime, os.path as p;"
    "onnxruntime.InferenceSession(src).run(None, dict(numpy.load(p.dirname(src) + '/a.npz')))"
)
PEERS = {
    "onnxscript": "import onnx_ir as ir, onnxscript.optimizer as o;"
    "ir.save(o.optimize(ir.load(src)), dst, external_data='out.data')",
    "onnxslim": "import onnxslim; onnxslim.slim(src, dst)",
    "onnxsim": "import onnx, onnxsim; onnx.save(onnxsim.simplify(src)[0], dst)",
    "onnxoptimizer": "import onnx, onnxoptimizer as o; onnx.save(o.optimize(onnx.load(src)), dst)",
}
VARIANTS = ("std", "std --opset 23", "std std/onnxruntime")
LEVELS = {
    "off": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "on": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_LONGEST_COMPARISON = 30
# onnxscript gets the usual time, since the aim for memory is measured against it.
_LIMITS = dict.fromkeys(PEERS.keys() - {"onnxscript"}, 60)


def tools(setting):
    for source in setting.models(".onnx"):
        name, cases = source.parent.name, expected_cases(source)
        yield {"model": name, "tool": "original", **_size(source, "model.*")}
        with setting.scratch() as folder:
            target = Path(folder, "model.onnx")
            ours = command("apply", "std", source, "-o", target)
            commands = {"rewritelang": [*ours, "--no-verify"], "verified": ours}
            for tool, code in {"floor": FLOOR, "one run": ONE_RUN, **PEERS}.items():
                code = f"import sys; src, dst = sys.argv[1:]; {code}"
                commands[tool] = script(code, source, target)
            examine = partial(_examined, target, cases)
            for tool, row in measure(commands, target.parent, examine, _LIMITS).items():
                yield {"model": name, "tool": tool, **row}


def _examined(target, cases, tool):
    if tool in ("floor", "one run"):
        return {}
    return _size(target) | judge(runner(target), cases)


def latency(setting):
    """Takes the time that is left. The quickest models come first, and leave some to the others."""
    sources = sorted(setting.models(".onnx"), key=lambda path: bytes_in(path.parent))
    comparisons = len(sources) * len(LEVELS)
    for source in sources:
        name, cases = source.parent.name, expected_cases(source)
        with setting.scratch() as folder:
            results = {}
            variants = _variants_for(source)
            for index, variant in enumerate(variants):
                target = Path(folder, f"{index}.onnx")
                row = _rewritten(source, variant, target, cases)
                if limit := re.search(r"can't run it beyond opset (\d+)", row.get("why", "")):
                    row["failure"] = "refused"
                    variants.append(f"std --opset {limit[1]}")
                if "error" not in row:  # it doesn't run
                    yield {"model": name, "variant": variant, **row}
                else:
                    results[target] = {"model": name, "variant": variant, **row}
            for level in LEVELS:
                paths = (source, *results)
                original, *others = (partial(runner(p, level, 1), cases[0][0]) for p in paths)
                # The other half is for rewriting, judging and opening the models.
                seconds = min(setting.seconds_left() / comparisons / 2, _LONGEST_COMPARISON)
                comparisons -= 1
                for row, found in zip(results.values(), speedups(original, others, seconds)):
                    yield row | {"optimizations": level} | found


def _variants_for(source):
    imports = onnx.load(source, load_external_data=False).opset_import
    opset = next(entry.version for entry in imports if not entry.domain)
    return [variant for variant in VARIANTS if not variant.endswith(f"--opset {opset}")]


def _rewritten(source, variant, target, cases):
    arguments = command("apply", *variant.split(), source, "-o", target, "--no-verify")
    done = subprocess.run(arguments, capture_output=True, text=True)
    if done.returncode:
        return {"failure": "crash", "why": done.stderr[-300:]}
    return {"nodes": count_nodes(target)} | judge(runner(target), cases)


def expected_cases(source):
    run = runner(source)
    return [(feeds, run(feeds)) for feeds in input_sets(source)]


def runner(path, level="off", threads=0):
    """The model is opened at the first run, so that `judge` sees a failure to open it."""

    @cache
    def session():
        options = ort.SessionOptions()
        options.graph_optimization_level = LEVELS[level]
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        return ort.InferenceSession(path, options)

    return lambda feeds: session().run(None, feeds)


def _size(path, files="*"):
    return {"nodes": count_nodes(path), "bytes": bytes_in(path.parent, files)}


def count_nodes(path):
    """Through subgraphs and functions, without Constant nodes."""

    def count(nodes):
        bodies = (a.g.node for node in nodes for a in node.attribute if a.HasField("g"))
        return sum(node.op_type != "Constant" for node in nodes) + sum(map(count, bodies))

    model = onnx.load(path, load_external_data=False)
    return count(model.graph.node) + sum(count(function.node) for function in model.functions)
