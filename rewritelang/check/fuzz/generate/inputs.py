"""The sets of inputs that one case is run on."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rewritelang.check.fuzz.generate import data
from rewritelang.check.fuzz.generate.left_side import LeftSide
from rewritelang.ir import Sym, dtypes

_FIRST_SIZES = (3, 4, 5)
_LATER_SIZES = (1, 1, 2, 2, 3, 4, 6, 7)
_STYLES_OF_LONG_SIZES = ("positive", "offset")


def input_sets(left: LeftSide, ordinary: int = 0) -> Iterator[list[np.ndarray]]:
    """One for each style of data, at changing dynamic sizes. The first is the most ordinary.

    With `ordinary`, there are that many like the first.
    """
    feeds = left.sketch.feeds
    symbols = list(dict.fromkeys(n for value in feeds for n in value.dims if isinstance(n, Sym)))
    given = {
        size: actual
        for value, feed in feeds.items()
        for size, actual in zip(value.dims, np.shape(feed.data))
    }
    all_given = all(feed.data is not None for feed in feeds.values()) and given.keys() >= {*symbols}
    floats = [value for value in feeds if value.dtype in dtypes.FLOATS]
    styles = [*data.STYLES, *data.EXTREMES * bool(floats)]
    styles += ["plain" for symbol in symbols if symbol.low == 0]
    styles = styles[:1] * ordinary or styles
    for serial, style in enumerate(styles[:1] if all_given else styles):
        rng, index = left.choices.rng(f"{style}{serial}"), 0 if ordinary else serial
        drawn = rng.choice(_LATER_SIZES, len(symbols)).tolist() if index else _FIRST_SIZES * 8
        sizes: dict[Any, int] = dict(zip(symbols, drawn))
        if index and style == "plain":
            sizes[symbols[index % len(symbols)]] = 0
            style = rng.choice(["plain", "special"]).item()  # a NaN that is dropped mustn't show
        elif symbols and style in _STYLES_OF_LONG_SIZES:
            long = rng.choice([*data.LONG_SIZES, *left.palette.sizes]).item()
            longer = sizes | {symbols[rng.integers(len(symbols))]: long}
            sizes = longer if left.sketch.is_small(longer) and rng.random() < 0.5 else sizes
        sizes |= given
        level, chosen = rng.random(), floats and floats[rng.integers(len(floats))]
        arrays = []
        for value, feed in feeds.items():
            shape = tuple(sizes[n] if isinstance(n, Sym) else n for n in value.dims)
            assert value.dtype is not None
            if feed.data is not None:
                arrays.append(data.shaped(feed.data, value.dtype, shape))
            elif feed.indices is not None:
                arrays.append(data.indices(rng, value.dtype, shape, feed.indices, style))
            else:
                own = data.UNIT if style in data.EXTREMES and value is not chosen else style
                arrays.append(left.palette.tensor(rng, value.dtype, shape, own, level))
        yield arrays
