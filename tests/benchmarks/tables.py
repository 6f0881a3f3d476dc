"""Each section's rows as Markdown. A measurement that failed shows why in place of a figure."""

from tests.benchmarks.exact import PEER
from tests.benchmarks.onnx_models import LEVELS, PEERS

LABELS = {"rewritelang": "rewritelang", "verified": "rewritelang, verified"}
LABELS |= {peer: peer for peer in PEERS}


def table(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def by_model(rows, key=lambda row: row["tool"]):
    models = {}
    for row in rows:
        models.setdefault(row["model"], {})[key(row)] = row
    return models


def value(row, key):
    """None unless the run ended with a right result."""
    return None if not row or "failure" in row else row.get(key)


def best_peer(tools, key):
    return min(filter(None, (value(tools.get(peer), key) for peer in PEERS)), default=None)


def ratio(a, b):
    return a / b if a and b else None


def times(number):
    return "-" if number is None else f"{number:.2f}x" if number < 3 else f"{number:.1f}x"


def cell(row, key, form="{:,}", unit=1):
    failure = (row or {}).get("failure")
    if not row or key not in row:
        return failure or "-"
    text = form.format(row[key] if unit == 1 else row[key] / unit)
    return f"{text} ({failure})" if failure else text


def _machine(machine):
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"Measured on {machine['system']}, with {machine['cores']} cores of {machine['processor']}"
        f" and {machine['memory_gib']} GiB of memory.\n{versions}."
    )


def _times(rows):
    columns = {"floor": "Floor", **LABELS}
    lines = []
    for model, tools in by_model(rows).items():
        ours, floor = (value(tools.get(tool), "seconds") for tool in ("rewritelang", "floor"))
        ratios = ratio(best_peer(tools, "seconds"), ours), ratio(ours, floor)
        seconds = (cell(tools.get(tool), "seconds", "{:.2f}") for tool in columns)
        lines.append([model, *seconds, *map(times, ratios)])
    return table(["Seconds", *columns.values(), "Fastest peer / ours", "Ours / floor"], lines)


def _each_tool(corner, columns, *how):
    def render(rows):
        lines = (
            [model, *(cell(tools.get(tool), *how) for tool in columns)]
            for model, tools in by_model(rows).items()
        )
        return table([corner, *columns.values()], lines)

    return render


def _speedup(row):
    noise = value(row, "noise")
    return cell(row, "speedup", "{:.2f}") + ("" if noise is None else f" ± {noise:.2f}")


def _latency(rows):
    lines = []
    for model, found in by_model(rows, lambda r: (r["variant"], r.get("optimizations"))).items():
        for variant in sorted({variant for variant, _ in found}):
            levels = [found.get((variant, key)) or found.get((variant, None)) for key in LEVELS]
            nodes = cell(levels[0], "nodes")
            lines.append([f"{model}, `{variant}`", nodes, *map(_speedup, levels)])
    return table(["Model and rules", "Nodes", "Optimizations off", "Optimizations on"], lines)


def _programs(rows):
    lines = []
    for model, tools in by_model(rows).items():
        floor, ours, verified = map(tools.get, ("floor", "rewritelang", "verified"))
        seconds = (cell(row, "seconds", "{:.1f}") for row in (floor, ours, verified))
        share = times(ratio(value(ours, "seconds"), value(floor, "seconds")))
        calls = (cell(ours, key) for key in ("nodes_before", "nodes"))
        lines.append([model, *seconds, share, *calls, _speedup(ours)])
    header = ["Model", "Load and save, s", "rewritelang, s", "Verified, s", "Ours / load and save"]
    return table([*header, "Calls before", "Calls after", "Speed-up in eager"], lines)


def _step(rows):
    lines = (
        [
            f"`{row['peer']}`, {row['part']}",
            row["rules"],
            row["matches"],
            *(f"{1000 * row[key]:.0f}" for key in ("peer_seconds", "seconds")),
            times(row["peer_seconds"] / row["seconds"]),
        ]
        for row in rows
    )
    return table(
        ["Against", "Rules", "Matches", "Peer, ms", "rewritelang, ms", "Peer / ours"], lines
    )


def growth_factor(row, key):
    """Beyond what a model of ten nodes takes."""
    base, small, large = (value(run, key) for run in row["runs"])
    return ratio(large - base, small - base) if base and small and large else None


def _growth(rows):
    sizes = [f"{run['nodes']:,}" for run in rows[0]["runs"][1:]]
    lines = []
    for row in rows:
        lines.append([row["form"]])
        for key, form in (("seconds", "{:.1f}"), ("peak_mb", "{:,}")):
            lines[-1] += [cell(run, key, form) for run in row["runs"][1:]]
            lines[-1].append(times(growth_factor(row, key)))
    header = [each for unit in ("s", "MB") for each in (*(f"{n}, {unit}" for n in sizes), "Growth")]
    return table(["Form", *header], lines)


def _features(rows):
    def both(row):
        small, large = row["seconds"]
        return f"{large:.1f} s, {times(large / small)}"

    jobs = {}
    for row in rows:
        jobs.setdefault(row["job"], {})[row["form"]] = both(row)
    forms = list(dict.fromkeys(row["form"] for row in rows))
    return table(["Job", *forms], ([job, *map(found.get, forms)] for job, found in jobs.items()))


def _rules(rows):
    lines = ([f"{r['rules']:,}", f"{r['nodes']:,}", f"{1000 * r['seconds']:.0f}"] for r in rows)
    return table(["Rules", "Nodes", "Matching, ms"], lines)


def _weights(rows):
    (row,) = rows
    line = [cell(row, "bytes", "{:.1f} GiB", 2**30), row["nodes"], cell(row, "nodes_after")]
    line += [cell(row, "seconds", "{:.1f}"), cell(row, "peak_mb")]
    return table(["Weights", "Nodes before", "Nodes after", "Seconds", "Peak MB"], [line])


def _startup(rows):
    return table(["What", "Seconds"], ([r["what"], cell(r, "seconds", "{:.2f}")] for r in rows))


def _budget(rows):
    def label(row):
        if "budget" not in row:
            return f"`{row['case']}`"
        return f"`--max-error {row['budget']:.2g}`" + ", half of its error" * (
            row["case"] == "half"
        )

    header = ["Model", "Made by", "Speed", "Error", "Seconds to make", "Peak MB", "Model MB"]
    figures = {"speedup": "{:.2f}x", "error": "{:.3f}", "seconds": "{:.0f}"}
    figures |= {"peak_mb": "{:,}", "model_mb": "{:,}"}
    return table(
        header,
        (
            [row["model"], label(row), *(cell(row, *each) for each in figures.items())]
            for row in rows
        ),
    )


def _agreement(rows):
    def share(row):
        return row.get("failure") or f"{row['same']} of {row['of']} ({row['same'] / row['of']:.0%})"

    return table(
        ["Model", "Answer", "Stays the same"], ([r["model"], r["what"], share(r)] for r in rows)
    )


_RESULTS = {"original": "Original", "rewritelang": "rewritelang"} | {peer: peer for peer in PEERS}
_FUSERS = {"rewritelang": "`--target onnxruntime`", PEER: f"`{PEER}`"}
# Each block of the page, with the section that it shows.
BLOCKS = {
    "machine": ("machine", _machine),
    "time": ("tools", _times),
    "memory": ("tools", _each_tool("Peak MB", {"one run": "One run", **LABELS}, "peak_mb")),
    "nodes": ("tools", _each_tool("Nodes", _RESULTS, "nodes")),
    "size": ("tools", _each_tool("Files, MB", _RESULTS, "bytes", "{:.1f}", 2**20)),
    "latency": ("latency", _latency),
    "exact": ("exact", _each_tool("Speed-up", _FUSERS, "speedup", "{:.2f}x")),
    "budget": ("budget", _budget),
    "token": ("token", _budget),
    "agreement": ("agreement", _agreement),
    "programs": ("programs", _programs),
    "step": ("step", _step),
    "growth": ("growth", _growth),
    "rules": ("rules", _rules),
    "weights": ("weights", _weights),
    "startup": ("startup", _startup),
    "features": ("features", _features),
    "checking": ("checking", _startup),
}
