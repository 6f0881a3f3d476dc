"""Draws error against speed, or against size, as sites are added."""

import math
from collections.abc import Callable, Sequence

from rewritelang.check.budget.findings import Approximation, Point
from rewritelang.rewrite.wording import counted

_WIDTH, _HEIGHT = 620, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 600, 14, 254
_MOST_TICKS = 6
_ERRORS_SHOWN = 2.5  # times the budget


def plot(found: Approximation) -> str:
    """The line is the estimate, and each dot a model that was built and run."""
    dots = [*found.trials, *filter(None, [found.chosen])]
    highest = max(found.max_error * _ERRORS_SHOWN, *(dot.error for dot in dots), 1e-9)
    line = [point for point in found.curve if point.error <= highest]
    factors = _ticks([1, *(point.factor for point in (*line, *dots))])
    errors = _ticks([0, found.max_error, *(point.error for point in (*line, *dots))])
    x, y = _scale(factors, _LEFT, _RIGHT), _scale(errors, _BOTTOM, _TOP)
    better = "times as small" if found.smallest else "times as fast"

    def level(error: float, style: str) -> str:
        return f'<path class={style} d="M{_LEFT} {y(error):.1f}H{_RIGHT}"/>'

    def dot(point: Point, style: str, radius: int) -> str:
        about = f"{counted(point.sites, 'site')}: error {point.error:.3g}, {point.factor:.2f}x"
        place = f'cx="{x(point.factor):.1f}" cy="{y(point.error):.1f}"'
        return f'<circle class={style} {place} r="{radius}"><title>{about}</title></circle>'

    steps = " ".join(f"{x(point.factor):.1f},{y(point.error):.1f}" for point in line)
    parts = [
        *(level(tick, "grid") + _label(_LEFT - 26, y(tick) + 4, f"{tick:.3g}") for tick in errors),
        *(_label(x(tick), _BOTTOM + 18, f"{tick:.3g}") for tick in factors),
        _label((_LEFT + _RIGHT) / 2, _HEIGHT - 8, f"{better} as the original"),
        level(found.max_error, "limit"),
        _label(_LEFT + 44, y(found.max_error) + 15, "max. error"),
        f'<polyline points="{steps}"/>',
        *(dot(point, "tried", 3) for point in found.trials),
        dot(found.chosen, "chosen", 6) if found.chosen else "",
    ]
    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    return f'<svg class=plot role=img aria-label="Error against gain" {size}>{"".join(parts)}</svg>'


def _label(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}">{text}</text>'


def _ticks(values: Sequence[float]) -> list[float]:
    """At least two round numbers, that take in the values."""
    low, high = min(values), max(values)
    rough = (high - low or 1) / _MOST_TICKS
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * each for each in (1, 2, 5, 10) if unit * each >= rough)
    first = math.floor(low / step)
    return [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _scale(ticks: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - ticks[0]) / (ticks[-1] - ticks[0]) * (end - start)
