"""Finds where the sizes that the user gave can't go through the model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from rewritelang.errors import InputError
from rewritelang.ir import Node, Unknown, dtypes, folding
from rewritelang.ir.backend import Backend
from rewritelang.ir.ops import OPS, IllTyped
from rewritelang.ir.semantics import CannotRun
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.sites import Site


def require_consistent_sizes(backend: Backend, unpinned: Callable[[], Backend]) -> None:
    """`backend` has been rewritten. What is as wrong without the sizes isn't their fault."""
    if found := dict(_contradictions(backend)):
        rewrite(free := unpinned(), [])
        anyway = {Site.of(free, node) for node, _ in _contradictions(free)}
        for node, reason in found.items():
            if (site := Site.of(backend, node)) not in anyway and not _runs(backend, node):
                operands = " and ".join(str(value.type) for value in node.operands()[:3])
                what = f"it gets {operands}: {reason}"
                raise InputError(f"the given sizes contradict the model at {site}; {what}")


def _runs(backend: Backend, node: Node) -> bool:
    """A runtime takes some calls that make no sense, such as a pool larger than its input."""
    given = [value for value in dict.fromkeys(node.operands()) if value.const is None]
    if any(folding.static_bytes(value.type) is None for value in given):
        return False
    zeros = [np.zeros(value.dims, dtypes.to_numpy(value.dtype)) for value in given]  # type: ignore[type-var]
    try:
        backend.fragment(given, [node], node.outputs)(zeros)
    except CannotRun:
        return False
    return True


def _contradictions(backend: Backend) -> Iterator[tuple[Node, str]]:
    """In the main graph only, since a branch may never be taken."""
    graph = backend.graphs[0]
    for node in graph.ordered():
        if node.op is OPS["take"] and (reason := _index_out_of_range(node)):
            yield node, reason
        elif node.op is None:
            try:
                with suppress(Unknown):
                    if lifted := backend.lift(node, graph):
                        lifted[0].result_types(lifted[0].normalized(lifted[1]))
            except IllTyped as reason:
                yield node, str(reason)


def _index_out_of_range(node: Node) -> str | None:
    x, indices, axis = node.args
    size = x.shape[axis] if x.shape else None
    if isinstance(size, int) and indices.const is not None and indices.const.size:
        low, high = indices.const.array().min(), indices.const.array().max()
        if not -size <= low <= high < size:
            return f"index {high if high >= size else low} lies outside {size} places"
    return None
