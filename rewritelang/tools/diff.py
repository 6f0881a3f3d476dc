"""Compares any two models: their interfaces, operators, sizes, outputs and speed."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rewritelang.check.pairing import Comparison, compare_models, paired
from rewritelang.check.verify.inputs import Given
from rewritelang.errors import printable
from rewritelang.ir import Value
from rewritelang.ir.backend import Backend
from rewritelang.rewrite.sites import all_nodes, simplified_nodes
from rewritelang.rewrite.wording import table

Pair = tuple[Any, Any]


@dataclass(frozen=True)
class Diff:
    """Each pair has the first model's figure, then the second's.

    `interface` lists the inputs and outputs that differ, and `seconds` is there if it was asked
    for. `error` is infinite if the outputs can't be compared; `note` then says why.
    """

    ok: bool
    error: float
    deviation: float
    note: str
    inputs: list[str]
    seconds: Pair | None
    interface: list[tuple[str, str, str]]
    nodes: Pair
    weight_bytes: Pair
    operators: dict[str, Pair] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self).items()
        return {key: "inf" if value == math.inf else value for key, value in fields}

    def __str__(self) -> str:
        rows: list[tuple] = [("", "first", "second"), *self.interface]
        rows += [(kind, a, b) for kind, (a, b) in self.operators.items() if a != b]
        rows.append(("nodes", *self.nodes))
        rows.append(("weights", *(f"{size / 1e6:,.2f} MB" for size in self.weight_bytes)))
        if self.seconds:
            first, second = self.seconds
            times = [f"{each * 1e3:.3g} ms" for each in self.seconds]
            times[1] += f" ({first / second:.2f}x as fast)"
            rows.append(("one run", *times))
        lines = [table([[printable(str(cell)) for cell in row] for row in rows])]
        if self.inputs:
            measured = f"error {self.error:.2g}, largest deviation {self.deviation:.2g}"
            lines.append(printable(f"On {'; '.join(self.inputs)}: {measured}"))
        return "\n".join([*lines, f"{'Equal' if self.ok else 'Different'}: {printable(self.note)}"])


def diff(
    a: Backend, b: Backend, inputs: Sequence[Given], max_error: float | None, times: bool
) -> Diff:
    nodes = [[node for _, node in all_nodes(each)] for each in (a, b)]
    counts = [Counter(node.kind for node in each) for each in nodes]
    kinds = sorted(counts[0] | counts[1], key=lambda k: (-abs(counts[0][k] - counts[1][k]), k))
    sizes = (a.node_count(), b.node_count()), (a.weight_bytes(), b.weight_bytes())
    for each in (a, b):
        simplified_nodes(each)  # types them
    found: Comparison = compare_models((a, b), nodes, inputs, max_error, times)
    operators = {kind: (counts[0][kind], counts[1][kind]) for kind in kinds}
    return Diff(*found, _interface(a, b), *sizes, operators)


def _interface(a: Backend, b: Backend) -> list[tuple[str, str, str]]:
    inputs = [{v.name: v for v in each.graphs[0].inputs} for each in (a, b)]
    outputs = [dict(zip(each.output_names(), each.graphs[0].outputs)) for each in (a, b)]
    rows = []
    for role, (first, second) in (("input", inputs), ("output", outputs)):
        partners = paired(list(first), list(second))
        pairs: list[Pair] = [(name, partners.get(name)) for name in first]
        pairs += [(None, name) for name in second if name not in partners.values()]
        rows += [(role, _described(first, old), _described(second, new)) for old, new in pairs]
    return [row for row in rows if row[1] != row[2]]


def _described(values: dict[str, Value], name: str | None) -> str:
    return "-" if name is None else f"{name}: {values[name].type}"
