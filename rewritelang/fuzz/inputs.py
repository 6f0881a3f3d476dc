"""The sets of inputs that one case is run on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from rewritelang.fuzz.generate import data
from rewritelang.graph import Sym

if TYPE_CHECKING:
    from rewritelang.fuzz.case import Case

_FIRST_SIZES = (3, 4, 5)
_LATER_SIZES = (1, 1, 2, 2, 3, 4, 6, 7)


def input_sets(case: Case) -> Iterator[list[np.ndarray]]:
    """One for each style of data, at changing dynamic sizes. The first is the most ordinary."""
    feeds = case.sketch.feeds
    symbols = list(dict.fromkeys(n for value in feeds for n in value.dims if isinstance(n, Sym)))
    given = {
        size: actual
        for value, feed in feeds.items()
        for size, actual in zip(value.dims, np.shape(feed.data))
    }
    all_given = all(feed.data is not None for feed in feeds.values()) and given.keys() >= {*symbols}
    for index, style in enumerate(data.STYLES[:1] if all_given else data.STYLES):
        rng = case.choices.generator(style)
        drawn = rng.choice(_LATER_SIZES, len(symbols)).tolist() if index else _FIRST_SIZES * 8
        sizes: dict[Any, int] = dict(zip(symbols, drawn)) | given
        arrays = []
        for value, feed in feeds.items():
            shape = tuple(sizes[n] if isinstance(n, Sym) else n for n in value.dims)
            assert value.dtype is not None
            if feed.data is not None:
                arrays.append(data.shaped(feed.data, value.dtype, shape))
            elif feed.indices is not None:
                arrays.append(data.indices(rng, value.dtype, shape, feed.indices, style))
            else:
                arrays.append(case.problem.palette.tensor(rng, value.dtype, shape, style))
        yield arrays
