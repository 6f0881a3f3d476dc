"""Lays out text that may break in marked places, after Wadler's "A prettier printer"."""

from __future__ import annotations

import math
from typing import NamedTuple

WIDTH = 100
INDENT = 4


class Comment(NamedTuple):
    start: int
    text: str
    follows_code: bool


class Break(NamedTuple):
    """A new line if its group is broken, or else `flat`. Comments here break the group."""

    flat: str
    comments: tuple[Comment, ...] = ()
    before_closer: bool = False


class IfBroken(NamedTuple):
    text: str


class Indented(NamedTuple):
    content: Layout


class Group:
    """On one line if it fits, or else broken at all the breaks that aren't in a smaller group."""

    def __init__(self, *parts: Layout) -> None:
        self.parts = list(parts)
        self.width = _flat_width(self.parts)


Layout = str | Break | IfBroken | Indented | Group | list["Layout"]
# What is still to be written, last first: an indentation, whether the group is broken, a part.
_Pending = list[tuple[int, bool, Layout]]


def render(layout: Layout, margin: int) -> list[str]:
    lines = [" " * margin]
    pending: _Pending = [(margin, True, layout)]
    while pending:
        indent, broken, part = pending.pop()
        match part:
            case str():
                lines[-1] += part
            case list():
                pending += [(indent, broken, child) for child in reversed(part)]
            case Group():
                fits = not broken or len(lines[-1]) + part.width + _until_break(pending) <= WIDTH
                pending.append((indent, not fits, part.parts))
            case Indented():
                pending.append((indent + INDENT, broken, part.content))
            case IfBroken():
                lines[-1] += part.text if broken else ""
            case Break() if broken:
                for index, comment in enumerate(part.comments):
                    if index == 0 and comment.follows_code:
                        lines[-1] += f"  {comment.text}"
                    else:
                        lines.append(" " * (indent + INDENT * part.before_closer) + comment.text)
                lines.append(" " * indent)
            case Break():
                lines[-1] += part.flat
    return lines


def _flat_width(part: Layout) -> float:
    match part:
        case str():
            return len(part)
        case list():
            return sum(map(_flat_width, part))
        case Group():
            return part.width
        case Indented():
            return _flat_width(part.content)
        case Break():
            return math.inf if part.comments else len(part.flat)
        case IfBroken():
            return 0


def _until_break(pending: _Pending) -> int:
    """The width of the text that has to stay on this line, whatever is broken later."""
    width = 0
    for _, _, following in reversed(pending):
        parts = [following]
        while parts:
            match part := parts.pop():
                case Break():
                    return width
                case str():
                    width += len(part)
                case IfBroken():
                    width += len(part.text)
                case list():
                    parts += reversed(part)
                case Group():
                    parts.append(part.parts)
                case Indented():
                    parts.append(part.content)
    return width
