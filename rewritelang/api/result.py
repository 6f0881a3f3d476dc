"""What applying rules to a model gave."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewritelang.api.outputs import check_output
from rewritelang.check.verdicts import Verdict
from rewritelang.errors import printable
from rewritelang.ir.backend import Backend
from rewritelang.rewrite.border import BorderEditor
from rewritelang.rewrite.emptiness import NeedsBounds
from rewritelang.rewrite.match.matcher import TooManyWays
from rewritelang.rewrite.quantizers import AheadOfQuantizer
from rewritelang.rewrite.run import Outcome
from rewritelang.rewrite.sites import all_nodes
from rewritelang.rewrite.wording import counted, table
from rewritelang.threads import graph_work

if TYPE_CHECKING:
    from rewritelang.check.budget.findings import Approximation
    from rewritelang.check.verify import Verification


class Result:
    """`counts` says how often each rule fired, and `cleanups` each step of the engine's own.

    `held_back` has all that matched but didn't fire, with the reasons. Of that,
    `wanted_opsets` says, by rule and opset, at how many nodes only the opset was in the way, and
    `held_for_quantizers`, by rule, at how many only a later quantizer was.
    `held_for_sizes` counts likewise what the lower bounds in `wanted_sizes` would let fire, and
    `cut_short` the nodes at which the search stopped before it had tried everything.
    `verification` is None if it was switched off, and `approximation` if no budget had a choice.
    """

    def __init__(
        self,
        source: Any,
        backend: Backend,
        nodes_before: int,
        outcome: Outcome,
        border: BorderEditor | None = None,
    ) -> None:
        self._source = source
        self._backend = backend
        first = border.outcome if border else Outcome()
        self.counts: dict[str, int] = _commonest_first(outcome.counts + first.counts)
        self.cleanups: dict[str, int] = _commonest_first(outcome.cleanups)
        held = first.held + outcome.held
        self.held_back: list[dict[str, Any]] = [
            {"rule": name, "nodes": nodes, "reason": printable(str(refusal)), "remedy": remedy}
            for name, refusal, nodes, remedy in held.tally()
        ]
        self.wanted_opsets = held.wanted_opsets
        self.held_for_quantizers = held.by_rule(AheadOfQuantizer)
        self.held_for_sizes = held.by_rule(NeedsBounds)
        self.wanted_sizes = held.wanted_sizes
        self.cut_short = held.by_rule(TooManyWays)
        self.remarks = [*backend.remarks(), *(border.remarks() if border else ())]
        self.nodes_before = border.nodes_before if border else nodes_before
        self.nodes_after = backend.node_count()
        self.verification: Verification | None = None
        self.approximation: Approximation | None = None

    @cached_property
    def model(self) -> Any:
        """A model of the type that went in."""
        with graph_work():
            return self._backend.export()

    @property
    def error(self) -> float | None:
        """As measured by verification; None if no rule that approximates has fired."""
        return self.verification.error if self.verification else None

    @property
    def operators(self) -> Counter[str]:
        """The operator calls that remain, by native name, in all of the model's graphs."""
        return Counter(node.kind for _, node in all_nodes(self._backend))

    @property
    def tensors(self) -> int:
        """The inputs, weights and operator results that remain. A rule's literals don't count."""
        graphs = [inner for top in self._backend.graphs for inner in top.walk()]
        nodes = [node for graph in graphs for node in (*graph.nodes, graph.result)]
        values = {value for node in nodes for value in (*node.operands(), *node.outputs)}
        values.update(value for graph in graphs for value in graph.inputs)
        values.difference_update(value for graph in graphs for value in graph.captures)
        return sum(v.is_tensor and not (v.const and v.const.literal is not None) for v in values)

    def save(self, path: str | os.PathLike) -> None:
        """Write the model whole or not at all, in the format that it came in."""
        check_output(Path(path), self._source)
        with graph_work():
            self._backend.save(Path(path))

    def to_json(self) -> dict[str, Any]:
        wanted = self.wanted_opsets.items()
        return {
            "backend": self._backend.name,
            "counts": self.counts,
            "cleanups": self.cleanups,
            "nodes_before": self.nodes_before,
            "nodes_after": self.nodes_after,
            "operators": _commonest_first(self.operators),
            "held_back": self.held_back,
            "wanted_opsets": [{"rule": r, "opset": n, "nodes": count} for (r, n), count in wanted],
            "held_for_quantizers": self.held_for_quantizers,
            "held_for_sizes": self.held_for_sizes,
            "wanted_sizes": self.wanted_sizes,
            "cut_short": self.cut_short,
            "remarks": self.remarks,
            "verdict": self.verification.verdict if self.verification else Verdict.NOTHING,
            "error": "inf" if self.error == math.inf else self.error,
            "approximation": self.approximation and self.approximation.to_json(),
            "verification": self.verification and self.verification.to_json(),
        }

    def __repr__(self) -> str:
        rewrites = counted(sum(self.counts.values()), "rewrite")
        return f"<Result: {self.nodes_before} -> {self.nodes_after} nodes, {rewrites}>"

    def __str__(self) -> str:
        parts = [_section("Rules", _tally(self.counts)) or "No rule fired."]
        parts.append(_section("Clean-up", _tally(self.cleanups)))
        parts += _held_sections(self.held_back)
        parts += self.remarks
        parts.append(_section("Budget", self.approximation.lines() if self.approximation else []))
        found = self.verification
        parts.append(_section(found.verdict, found.lines()) if found else f"{Verdict.NOTHING}.")
        parts.append(f"Nodes: {self.nodes_before:,} -> {self.nodes_after:,}")
        return "\n".join(filter(None, parts))


def _held_sections(held_back: list[dict[str, Any]]) -> Iterator[str]:
    for remedy in sorted({held["remedy"] for held in held_back} - {""}):
        counts = {held["rule"]: held["nodes"] for held in held_back if held["remedy"] == remedy}
        yield _section(f"With {printable(remedy)}, these would fire too", _tally(counts))
    rows = [(h["nodes"], h["rule"], h["reason"]) for h in held_back if not h["remedy"]]
    yield _section("Held back", table(rows).split("\n") if rows else [])


def _commonest_first(counts: Counter) -> dict:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _tally(counts: dict[str, int]) -> list[str]:
    return table([(n, name) for name, n in counts.items()]).split("\n") if counts else []


def _section(heading: str, lines: list[str]) -> str:
    return "\n  ".join([f"{heading}:", *lines]) if lines else ""
