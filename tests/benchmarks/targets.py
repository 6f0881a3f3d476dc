"""What the project aims at, held against the results."""

import statistics

from tests.benchmarks.exact import PEER
from tests.benchmarks.tables import best_peer, by_model, growth_factor, ratio, table, times, value


def targets(results):
    lines = [
        line for name, aims in _AIMS.items() if results.get(name) for line in aims(results[name])
    ]
    return table(["Measure", "Aim", "Measured", "Met"], lines)


def _line(what, bound, limit, found, form=times):
    """`found` is a number, or numbers by name, of which the worst counts. None is a failed run."""
    found = found if isinstance(found, dict) else {"": found}
    sign = {"at most": 1, "at least": -1}[bound]
    missed = [name for name, n in found.items() if n is None or sign * n > sign * limit]
    worst = max(found, key=lambda name: (found[name] is None, sign * (found[name] or 0)))
    text = "no result" if found[worst] is None else form(found[worst])
    verdict = "**no**" + (f": {', '.join(missed)}" if missed[1:] else "") if missed else "yes"
    return [what, f"{bound} {form(limit)}", f"{text} ({worst})" if worst else text, verdict]


def _mean(found):
    return statistics.geometric_mean(found.values()) if found and all(found.values()) else None


def _tools(rows):
    models = by_model(rows)

    def against(key, other=None, tool="rewritelang"):
        """Ours over another tool's, or over the best peer's."""
        return {
            name: ratio(
                value(tools.get(tool), key),
                value(tools.get(other), key) if other else best_peer(tools, key),
            )
            for name, tools in models.items()
        }

    speed = {name: ratio(1, share) for name, share in against("seconds").items()}
    yield _line("ONNX: speed against the fastest peer, each model", "at least", 1, speed)
    yield _line("The same, geometric mean", "at least", 3.5, _mean(speed))
    verified = ratio(1, _mean(against("seconds", tool="verified")))
    yield _line("The same with verification", "at least", 2.5, verified)
    memory = against("peak_mb", "one run", "verified")
    yield _line("Peak memory with verification against one run", "at most", 1.3, memory)
    yield _line("Nodes against the best peer, each model", "at most", 1, against("nodes"))
    yield _line("The same, geometric mean", "at most", 0.75, _mean(against("nodes")))
    yield _line("File size against the original", "at most", 1.01, against("bytes", "original"))


def _within_noise(row):
    return value(row, "speedup") and row["speedup"] + 2 * row["noise"]


def _latency(rows):
    def label(row):
        return f"{row['model']} `{row['variant']}` {row.get('optimizations', '')}".strip()

    written = [row for row in rows if row.get("failure") != "refused"]
    each = {label(row): _within_noise(row) for row in written}
    yield _line("onnxruntime: speed-up plus two standard errors, each result", "at least", 1, each)


def _exact(rows):
    models = by_model(rows)
    ours = {name: tools["rewritelang"] for name, tools in models.items()}
    speeds = {name: value(row, "speedup") for name, row in ours.items()}
    yield _line("`--target onnxruntime`: speed-up, geometric mean", "at least", 1.1, _mean(speeds))
    each = {name: _within_noise(row) for name, row in ours.items()}
    yield _line("The same plus two standard errors, each model", "at least", 1, each)
    peer = {name: value(tools[PEER], "speedup") for name, tools in models.items()}
    against = {name: ratio(each[name], speed) for name, speed in peer.items() if speed}
    yield _line(f"The same against `{PEER}`", "at least", 1, against)


def _budget(rows):
    models = by_model(rows, lambda row: row["case"])

    def each(case, key, is_torch=False):
        chosen = (name for name in models if name.endswith("-fx") == is_torch)
        return {name: value(models[name].get(case), key) for name in chosen}

    what = "`--max-error 0.1` on ONNX: speed-up, geometric mean"
    yield _line(what, "at least", 1.6, _mean(each("budget", "speedup")))
    yield _line(
        "Its error on other inputs", "at most", 0.125, each("budget", "error"), "{:.3f}".format
    )
    ours, theirs = each("half", "speedup"), each("quantize_dynamic", "speedup")
    shares = {name: ratio(ours[name], theirs[name]) for name in ours}
    yield _line("Speed against `quantize_dynamic`, at half its error", "at least", 0.9, shares)
    if in_torch := each("budget", "speedup", is_torch=True):
        yield _line("`--max-error 0.1` in torch: speed-up", "at least", 1.3, in_torch)


def _token(rows):
    what = "`--max-error 0.1`, one token of smollm2: speed-up"
    yield _line(what, "at least", 2.5, value(rows[0], "speedup"))


def _programs(rows):
    models = by_model(rows)
    ours = {name: tools.get("rewritelang") for name, tools in models.items()}
    time = {
        name: ratio(value(row, "seconds"), value(models[name]["floor"], "seconds"))
        for name, row in ours.items()
    }
    yield _line("`.pt2`: time against load and save", "at most", 1.3, time)
    kept = {n: ratio(value(row, "nodes"), value(row, "nodes_before")) for n, row in ours.items()}
    yield _line("Calls against the original", "at most", 0.7, kept)
    each = {name: _within_noise(row) for name, row in ours.items()}
    yield _line("Eager torch: speed-up plus two standard errors, each result", "at least", 1, each)
    speedups = {name: value(row, "speedup") for name, row in ours.items()}
    yield _line("Speed-up in eager torch, geometric mean", "at least", 1.15, _mean(speedups))


def _step(rows):
    for row in rows:
        if row["part"] == "rewrite":
            speed = row["peer_seconds"] / row["seconds"]
            what = f"Speed of the rewrite step against `{row['peer']}`, {row['rules']} rules"
            yield _line(what, "at least", 3, speed)


def _growth(rows):
    for what, key in (("Time", "seconds"), ("Memory", "peak_mb")):
        factors = {row["form"]: growth_factor(row, key) for row in rows}
        yield _line(f"{what} for ten times the nodes", "at most", 12, factors)


def _rules(rows):
    factor = rows[-1]["seconds"] / rows[0]["seconds"] if rows[1:] else None
    yield _line("Matching time for ten times the rules", "at most", 2, factor)


def _weights(rows):
    what = f"Peak memory for {rows[0]['bytes'] / 2**30:.0f} GiB of external weights"
    yield _line(what, "at most", 400, value(rows[0], "peak_mb"), "{} MB".format)


def _startup(rows):
    for row in rows:
        if "aim" in row:
            yield _line(
                row["what"], "at most", row["aim"], value(row, "seconds"), "{:.2f} s".format
            )


_AIMS = {
    "tools": _tools,
    "latency": _latency,
    "exact": _exact,
    "budget": _budget,
    "token": _token,
    "programs": _programs,
    "step": _step,
    "growth": _growth,
    "rules": _rules,
    "weights": _weights,
    "startup": _startup,
}
