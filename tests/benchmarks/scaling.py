"""More nodes, more rules, more weights, and none at all."""

import json
import subprocess
from pathlib import Path

import onnx

import rewritelang
from rewritelang.backends import open_model
from rewritelang.engine.driver import rewrite
from rewritelang.sources import standard_library
from tests.benchmarks import graphs
from tests.benchmarks.measuring import bytes_in, command, measure, script
from tests.benchmarks.onnx_models import count_nodes

NODES = (20_000, 200_000)
RULE_COUNTS = (100, 1000)
HEAVY_LAYERS = 64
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


def _applied(source, folder):
    output = Path(folder, "output")
    output.mkdir(exist_ok=True)
    target = output / source.name
    row = measure(command("apply", "std", source, "-o", target, "--no-verify"), output)
    return row if "failure" in row else row | {"nodes_after": count_nodes(target)}


def growth(setting):
    """A model of ten nodes shows what is start-up."""
    sizes = (10, *(round(size * setting.scale) for size in NODES))
    for form in graphs.FORMS:
        with setting.scratch() as folder:
            source, runs = Path(folder, "model.onnx"), []
            for size in sizes:
                onnx.save(graphs.generated(form, size), source)
                runs.append({"nodes": size, **_applied(source, folder)})
            yield {"form": form.__name__.replace("_", " "), "runs": runs}


def rules(setting):
    """Near misses of what the model has, so that more rules don't mean more rewrites."""
    model = graphs.generated(graphs.stacked_layers, round(NODES[0] * setting.scale))
    for count in RULE_COUNTS:
        text = "\n".join(map(_near_miss, range(count)))
        seconds = []
        for _ in range(3):
            fresh = list(rewritelang.parse(text))  # so the decision tree is built every time
            backend = open_model(model)
            seconds.append(rewrite(backend, fresh).phase_seconds["simplify"])
        yield {"rules": count, "nodes": len(model.graph.node), "seconds": min(seconds)}


def _near_miss(index):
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
        yield size | _applied(source, folder)


def startup(setting):
    yield {"what": "`python -c pass`", **measure(script("pass"))}
    yield {"what": "`rewritelang --help`", "aim": 0.3, **measure(command("--help"))}
    formatting = command("fmt", "--check", standard_library() / "identities.rw")
    yield {"what": "`rewritelang fmt --check` on a file", "aim": 0.3, **measure(formatting)}
    with setting.scratch() as folder:
        source = Path(folder, "model.onnx")
        onnx.save(graphs.generated(graphs.stacked_layers, 10), source)
        runs = [json.loads(subprocess.check_output(script(_LOADING, source))) for _ in range(9)]
    best = min(runs, key=lambda run: run["seconds"])
    assert not best["torch"], "an ONNX run imported torch"
    yield {"what": f"Loading `std`, {best['rules']} rules", "aim": 0.2, "seconds": best["seconds"]}
