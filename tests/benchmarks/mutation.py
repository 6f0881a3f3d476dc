"""Measure the fuzzer by the share of wrong mutants of the library's rules that it refutes.

    python -m tests.benchmarks.mutation RESULTS.jsonl [--per-rule N] [--seed N]

Each outcome is added to RESULTS.jsonl, and a later run goes on from there. survivors.txt says of
each mutant that passes whether it is right or wrong.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

from rewritelang.check.fuzz import FuzzReport, fuzz_rules, installed_backends
from rewritelang.lang.compile.loader import load_rules, rules_from_text
from tests.benchmarks.mutants import KINDS, Mutant, sample

LABELS = Path(__file__).with_name("survivors.txt")


def outcome(mutant: Mutant, seed: int) -> str:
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
        if found == "passed":
            found = known.get((mutant.rule, mutant.change), "unlabelled")
        if found in ("wrong", "unlabelled"):
            lines.append(f"{found}\t{mutant.rule}\t{mutant.change}")
        rows[mutant.kind][found] += 1
        rows["all"][found] += 1
    columns = ("refuted", "untested", "right", "wrong", "unlabelled")
    lines.append("".join(f"{word:>11}" for word in ("", *columns)))
    lines += [
        "".join(f"{n:>11}" for n in (k, *(row[c] for c in columns))) for k, row in rows.items()
    ]
    total = rows["all"]
    wrong = total["refuted"] + total["wrong"] + total["unlabelled"]
    shares = f"{total['refuted'] / total.total():.1%} of all, {total['refuted'] / wrong:.1%}"
    return "\n".join([*lines, f"refuted: {shares} of those that are wrong or unlabelled"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--per-rule", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    options.results.touch()
    rows = map(json.loads, options.results.read_text().splitlines())
    earlier = {(row["text"], row["seed"]): row["outcome"] for row in rows}
    rules = load_rules(["std"], everything=True)
    outcomes = {}
    for rule in (each for each in rules if "trusted" not in each.assumptions):
        for mutant in sample(rule, options.per_rule):
            found = earlier.get((mutant.text, options.seed))
            if found is None:
                start = time.process_time()
                found = outcome(mutant, options.seed)
                row = {"outcome": found, "seconds": round(time.process_time() - start, 1)}
                with options.results.open("a") as file:
                    print(json.dumps(row | mutant._asdict() | {"seed": options.seed}), file=file)
            outcomes[mutant] = found
    print(summary(outcomes))


if __name__ == "__main__":
    main()
