"""More nodes, more rules, more weights, and none at all."""

import json
import subprocess
from pathlib import Path

import onnx

import rewritelang
from rewritelang.backends import open_model
from rewritelang.lang.sources import standard_library
from rewritelang.rewrite.driver import rewrite
from tests.benchmarks import graphs
from tests.benchmarks.measuring import bytes_in, command, measure, script
from tests.benchmarks.onnx_models import count_nodes

NODES = (20_000, 200_000)
RULE_COUNTS = (100, 1000)
HEAVY_LAYERS = 64
_GROWTH_ROUNDS = 3
_RULE_ROUNDS = 7
_UNARY = ("sin", "cos", "tanh", "erf", "exp", "relu", "sigmoid", "sqrt", "abs", "log")
_LOADING = """
import json, sys, time
from rewritelang import load
start = time.perf_counter()
rules = load("std")
seconds = time.perf_counter() - start
rules.apply(sys.argv[1])
print(json.dumps({"seconds": seconds, "rules": len(rules), "torch": "torch" in sys.modules}))
"""


def _applied(sources, folder, rounds):
    target = Path(folder, "output", "model.onnx")
    target.parent.mkdir()
    commands = {
        each: command("apply", "std", each, "-o", target, "--no-verify") for each in sources
    }
    found = measure(
        commands, target.parent, lambda _: {"nodes_after": count_nodes(target)}, rounds=rounds
    )
    return found.values()


def growth(setting):
    """A model of ten nodes shows what is start-up."""
    sizes = (10, *(round(size * setting.scale) for size in NODES))
    for form in graphs.FORMS:
        with setting.scratch() as folder:
            sources = [Path(folder, f"{place}.onnx") for place in range(len(sizes))]
            for size, source in zip(sizes, sources):
                onnx.save(graphs.generated(form, size), source)
            found = _applied(sources, folder, _GROWTH_ROUNDS)
            runs = [{"nodes": size, **run} for size, run in zip(sizes, found)]
            yield {"form": form.__name__.replace("_", " "), "runs": runs}


def rules(setting):
    """Near misses of what the model has, so that more rules don't mean more rewrites."""
    model = graphs.generated(graphs.stacked_layers, round(NODES[0] * setting.scale))

    def seconds(count):
        # The rules are new, so the decision tree is built every time.
        fresh = rewritelang.parse("\n".join(map(near_miss, range(count))))
        return rewrite(open_model(model), list(fresh)).phase_seconds["simplify"]

    rounds = [list(map(seconds, RULE_COUNTS)) for _ in range(_RULE_ROUNDS)]
    for count, times in zip(RULE_COUNTS, zip(*rounds)):
        yield {"rules": count, "nodes": len(model.graph.node), "seconds": min(times)}


def near_miss(index):
    f, g = _UNARY[index // 5 % 10], _UNARY[index // 50 % 10]
    number = 3 + index
    pattern = (
        f"x ** {number}",
        f"sqrt({f}(x) + {number})",
        f"sigmoid(x) * {f}({g}(x) + {number})",
        f"x + {f}(x) @ {g}(x * {number})",
        f"x / sqrt(mean(x ** 2, [-1], True) + {number})",
    )[index % 5]
    return f"rule near_miss_{index}(x):\n    {pattern} -> x\n"


def weights(setting):
    with setting.scratch() as folder:
        source = Path(folder, "model.onnx")
        graphs.save_heavy(source, max(2, round(HEAVY_LAYERS * setting.scale)))
        size = {"nodes": count_nodes(source), "bytes": bytes_in(source.parent)}
        yield from (size | run for run in _applied([source], folder, 1))


def startup(setting):
    formatting = command("fmt", "--check", standard_library() / "identities.rw")
    commands = {
        "`python -c pass`": script("pass"),
        "`rewritelang --help`": command("--help"),
        "`rewritelang fmt --check` on a file": formatting,
    }
    for what, run in measure(commands).items():
        yield {"what": what, **run} | ({"aim": 0.3} if "rewritelang" in what else {})
    with setting.scratch() as folder:
        source = Path(folder, "model.onnx")
        onnx.save(graphs.generated(graphs.stacked_layers, 10), source)
        runs = [json.loads(subprocess.check_output(script(_LOADING, source))) for _ in range(9)]
    best = min(runs, key=lambda run: run["seconds"])
    assert not best["torch"], "an ONNX run imported torch"
    yield {"what": f"Loading `std`, {best['rules']} rules", "aim": 0.2, "seconds": best["seconds"]}
