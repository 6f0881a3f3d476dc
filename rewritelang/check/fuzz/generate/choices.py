"""The decisions that make up one case.

Each has a name, so one can be changed, to satisfy a guard or to shrink, while the rest stay.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from rewritelang.ir import Number

Draw = Callable[[int], int]  # gives a number below its argument
Option = TypeVar("Option")
# Hypothesis mixes constants from the loaded source files into wider ranges, so that a seed
# wouldn't repeat.
MOST_OPTIONS = 100
# Keys of `Choices.forced` that no variable can have.
OPSET, EXAMPLE, NEAR_MISS = " opset", " example", " near miss"
SEED_KEYS = ("seed.0", "seed.1", "seed.2")
# What stands for 0, and the share by which other numbers are off. Careless matchers miss the least.
FLOAT_MISSES = ((1e-9, 1e-6), (-1e-9, -1e-6), (1e-12, 8e-6), (-1e-12, 1e-4), (1e-5, -1e-2))
_LARGEST = {"size": 1 << 17, "rank": 8, "length": 300, "count": 300}
_AMOUNT = re.compile(rf"\.({'|'.join(_LARGEST)})-?\d*$")


def amounts_among(keys: Iterable[str]) -> list[str]:
    """The choices of a size, a rank or a length, which can be forced to other whole numbers."""
    return list(filter(_AMOUNT.search, keys))


def largest_amount(key: str) -> int:
    return _LARGEST[_AMOUNT.findall(key)[0]]


class Choices:
    """`made` has the index chosen under each name, and `picked` the option.

    `forced` has values solved from guards, for variables and for choices. `numbers` has the names
    of the pattern's numbers, under which `forced` may say how far a near miss is off.
    """

    def __init__(
        self, draw: Draw, made: dict[str, int] | None = None, forced: dict[str, Any] | None = None
    ) -> None:
        self._draw = draw
        self.made = dict(made or {})
        self.forced = dict(forced or {})
        self.asked: list[str] = []
        self.numbers: list[str] = []
        self.alternatives: dict[str, tuple[int, int]] = {}  # the one taken, and how many there are
        self.picked: dict[str, Any] = {}
        self.prefix = ""  # of every key, so that each item of a list has choices of its own
        self.seed = 0
        for key in SEED_KEYS:
            self.seed = self.seed * MOST_OPTIONS + self.pick(key, range(MOST_OPTIONS))
        self.asked.clear()

    def pick(self, key: str, options: Sequence[Option]) -> Option:
        """The simplest option comes first; one that is repeated is likelier."""
        if len(options) == 1:
            return options[0]
        key = self.prefix + key
        if key not in self.made:
            self.made[key] = self._draw(min(len(options), MOST_OPTIONS))
        self.asked.append(key)
        self.picked[key] = options[self.made[key] % len(options)]
        if key in self.forced and _AMOUNT.search(key):
            self.picked[key] = self.forced[key]
        return self.picked[key]

    def alternative(self, key: str, options: Sequence[Option]) -> Option:
        """One of a pattern's. The search forces those that it hasn't seen fire."""
        index = self.pick(key, range(len(options)))
        index = self.forced.get(self.prefix + key, index) % len(options)
        self.alternatives[self.prefix + key] = index, len(options)
        return options[index]

    def one_in(self, key: str, count: int) -> bool:
        return self.pick(key, range(count)) == count - 1

    def number(self, key: str, wanted: Any, is_float: bool) -> Any:
        """The number that a pattern asks for, unless a near miss moves it."""
        if not isinstance(wanted, Number):
            return wanted
        self.numbers.append(key := f"{key}.miss")
        if (way := self.forced.get(key)) is None:
            return wanted
        if is_float:
            beside_zero, share = FLOAT_MISSES[way]
            return wanted * (1 + share) if wanted else beside_zero
        return not wanted if isinstance(wanted, bool) else wanted + (-1) ** way

    def named(self, *endings: str) -> list[str]:
        return [key for key in self.asked if key.endswith(endings)]

    def rng(self, key: str) -> np.random.Generator:
        """For bulk data, which would be too slow to draw element by element."""
        return np.random.default_rng([self.seed, zlib.crc32((self.prefix + key).encode())])
