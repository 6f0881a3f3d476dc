"""Time and peak memory of each tool on each ONNX model, as dots on logarithmic axes."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from tests.benchmarks.tables import LABELS, value

# Each tool has a shape as well as a colour.
_STYLES = {
    "floor": {"marker": "|", "color": "#555555", "markersize": 14},
    "onnxscript": {"marker": "s", "color": "#d55e00"},
    "onnxslim": {"marker": "^", "color": "#009e73"},
    "onnxsim": {"marker": "D", "color": "#cc79a7"},
    "onnxoptimizer": {"marker": "v", "color": "#e69f00"},
    "verified": {"marker": "o", "color": "#0072b2", "markerfacecolor": "none", "markersize": 9},
    "rewritelang": {"marker": "o", "color": "#0072b2", "markersize": 9},
}
_PANELS = {"seconds": "Whole process, seconds", "peak_mb": "Peak memory, MB"}


def draw(models, path):
    figure = Figure(figsize=(10, 1.6 + 0.38 * len(models)), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), _PANELS.items()):
        for tool, style in _STYLES.items():
            found = [value(tools.get(tool), key) for tools in models.values()]
            axes.plot(found, list(models), linestyle="", label=LABELS.get(tool, tool), **style)
        axes.set(xscale="log", title=title, ylim=(len(models) - 0.5, -0.5), axisbelow=True)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(color="#e8e8e8")
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    figure.legend(
        handles=axes.lines[::-1], loc="outside lower center", ncols=len(_STYLES), frameon=False,
        handletextpad=0.1, columnspacing=1,
    )  # fmt: skip
    with matplotlib.rc_context({"svg.hashsalt": "fixed"}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None})
