"""Looking into a model. `opening` is `opset`, `sizes`, `trust` and so on, as for `apply`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rewritelang.api.job import check_budget, listed_inputs
from rewritelang.api.opening import open_model
from rewritelang.api.rules import load
from rewritelang.lang.compile.loader import query_from_text
from rewritelang.tools import find as finding
from rewritelang.tools.fit import Fit
from rewritelang.tools.show import DEFAULT_DEPTH, Histogram, Neighbourhood, histogram, neighbourhood

if TYPE_CHECKING:
    from rewritelang.check.verify.inputs import Given
    from rewritelang.tools.diff import Diff


def find(pattern: str, model: Any, **opening: Any) -> finding.Found:
    """Where a bare pattern such as `relu(x)` matches; its free names are variables."""
    query = query_from_text(pattern)
    return finding.find(open_model(model, **opening), query)


def show(
    model: Any,
    node: str | None = None,
    *,
    nth: int | None = None,
    depth: int | None = None,
    below: int = 0,
    target: str | None = None,
    **opening: Any,
) -> Histogram | Neighbourhood | Fit:
    """The model's operators; or, as a rule, `depth` levels up to a node and `below` after it.

    `node` is a node's name or an operator, and then `nth` picks among its nodes, from 1.
    With `target`, it gives what `Rules.fit` does for the standard rules.
    """
    if target is not None:
        return load("std").fit(model, target, **opening)
    backend = open_model(model, **opening)
    if node is None:
        return histogram(backend)
    return neighbourhood(backend, node, nth, DEFAULT_DEPTH if depth is None else depth, below)


def diff(
    a: Any,
    b: Any,
    *,
    inputs: Given | Sequence[Given] = (),
    max_error: float | None = None,
    time: bool = False,
    trust: bool = False,
) -> Diff:
    """Compare two models, on `inputs` or on made-up ones. The result has `ok` and `error`.

    `time` also measures both on their runtime, with its optimizations on.
    """
    from rewritelang.tools.diff import diff

    check_budget(max_error, verifies=True)
    first, second = (open_model(each, trust=trust) for each in (a, b))
    return diff(first, second, listed_inputs(inputs), max_error, time)
