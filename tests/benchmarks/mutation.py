"""Measure the fuzzer by the share of wrong mutants of the library's rules that it refutes.

    python -m tests.benchmarks.mutation RESULTS.jsonl [--rules DIR] [--count N] [--seed N]

The seed draws the mutants and seeds the fuzzer. Each mutant first gets the first few cases of a
default run, and if it survives those, the whole run. Outcomes are added to RESULTS.jsonl, and a
later run goes on from there. `--screen` stops after the first few cases, and `--trust-labels` does
so where survivors.txt says that the mutant is right. After a change to the fuzzer, `--again`
repeats the whole runs that passed; a figure to report needs a new seed.
"""

import argparse
import gc
import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from rewritelang.check.fuzz import FuzzReport, Status, campaign, fuzz_rules, installed_backends
from rewritelang.lang.compile.loader import load_rules, rules_from_text
from tests.benchmarks.mutants import KINDS, Mutant, sample

LABELS = Path(__file__).with_name("survivors.txt")
FIRST_CASES = 12


def screened(mutant: Mutant, seed: int) -> str:
    """Refuted, or else survived; on the first backend that can express it."""
    rules = rules_from_text(mutant.text)
    for backend in installed_backends():
        with mock.patch.object(campaign, "LEAST_CASES", FIRST_CASES):
            report = fuzz_rules(rules, [backend], FIRST_CASES // 2, seed, jobs=1, remember=False)
        if report.results[0].status is not Status.UNSUPPORTED:
            break
    return "refuted" if report.results[0].counterexample else "survived"


def fuzzed(mutant: Mutant, seed: int) -> str:
    """Refuted, passed, or untested if it fires too seldom to pass."""
    rules, results = rules_from_text(mutant.text), []
    for backend in installed_backends():
        results += fuzz_rules(rules, [backend], seed=seed, jobs=1, remember=False).results
        if results[-1].counterexample:
            return "refuted"
    return "passed" if FuzzReport(results, seed, 0).ok else "untested"


def labels() -> dict[tuple[str, str], str]:
    lines = [line for line in LABELS.read_text().splitlines() if line and line[0] != "#"]
    return {(rule, change): label for label, rule, change, _ in (n.split("\t") for n in lines)}


def summary(outcomes: dict[Mutant, str]) -> str:
    known, rows = labels(), {kind: Counter() for kind in (*KINDS, "all")}
    lines = []
    for mutant, found in outcomes.items():
        if found != "refuted":
            label = known.get((mutant.rule, mutant.change), "unlabelled")
            found = "untested" if (label, found) == ("wrong", "untested") else label
        if found not in ("refuted", "right"):
            lines.append(f"{found}\t{mutant.rule}\t{mutant.change}")
        rows[mutant.kind][found] += 1
        rows["all"][found] += 1
    columns = ("refuted", "right", "untested", "wrong", "unlabelled")
    lines.append("".join(f"{word:>11}" for word in ("", *columns)))
    lines += [
        "".join(f"{n:>11}" for n in (k, *(row[c] for c in columns))) for k, row in rows.items()
    ]
    total = rows["all"]
    wrong = total.total() - total["right"]
    shares = f"{total['refuted'] / total.total():.1%} of all, {total['refuted'] / wrong:.1%}"
    return "\n".join([*lines, f"refuted: {shares} of those that are wrong or unlabelled"])


@mock.patch.object(campaign, "shrunk", lambda _, failure: failure.reason)  # it only takes time
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--rules", default="std")
    parser.add_argument("--screen", action="store_true")
    parser.add_argument("--trust-labels", action="store_true")
    parser.add_argument("--again", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    gc.set_threshold(100_000)
    options.results.touch()
    rows = map(json.loads, options.results.read_text().splitlines())
    earlier = {(row["text"], row["seed"]): row["outcome"] for row in rows}
    rules = load_rules([options.rules], everything=True)
    outcomes, known = {}, labels()
    unsettled = ["survived"] * (not options.screen) + ["passed"] * options.again

    def recorded(test: Callable[[Mutant, int], str], mutant: Mutant) -> str:
        start, found = time.process_time(), test(mutant, options.seed)
        row = {"outcome": found, "seconds": round(time.process_time() - start, 1)}
        with options.results.open("a") as file:
            print(json.dumps(row | mutant._asdict() | {"seed": options.seed}), file=file)
        return found

    checked = (each for each in rules if "trusted" not in each.assumptions)
    for mutant in sample(checked, options.count, options.seed):
        found = earlier.get((mutant.text, options.seed)) or recorded(screened, mutant)
        is_right = known.get((mutant.rule, mutant.change)) == "right"
        if found in unsettled and not (is_right and options.trust_labels):
            found = recorded(fuzzed, mutant)
        outcomes[mutant] = found
    print(summary(outcomes))


if __name__ == "__main__":
    main()
