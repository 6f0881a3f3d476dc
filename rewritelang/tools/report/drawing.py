"""A site before and after a change, as two small layered graphs in SVG."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from html import escape
from statistics import fmean

from rewritelang.ir import Node, Value, in_running_order
from rewritelang.ir.ops import Kind
from rewritelang.rewrite.change import Change
from rewritelang.rewrite.wording import (
    constant_literal,
    described,
    operator_name,
    printable,
    type_text,
)

MOST_NODES = 60
_LONGEST_LABEL = 34
_HEIGHT, _ROW, _GAP, _MARGIN = 36, 58, 14, 4
_TITLE_ADVANCE, _DETAIL_ADVANCE = 7.6, 6.3  # of a character, in the page's monospace font


@dataclass(frozen=True)
class Box:
    """`role` is input, constant, removed, kept, added or result. `reads` are earlier boxes."""

    role: str
    title: str
    detail: str
    reads: list[int]


def sketches(change: Change) -> tuple[list[Box], list[Box]]:
    """Before and after, with the same letter for the same input. Holds no node or value."""
    letters: dict[Value, str] = {}
    matched = in_running_order(change.matched)
    old = {node: "removed" if node in change.dying else "kept" for node in matched[-MOST_NODES:]}
    new = {node: "kept" for node in old if node not in change.dying}
    new |= dict.fromkeys(change.added[-MOST_NODES:], "added")
    types = [type_text(value) for value in change.old]
    before = _sketch(old, change.old, types, letters)
    return before, _sketch(new, change.new, types, letters)


def _sketch(
    roles: dict[Node, str], results: Sequence[Value], types: list[str], letters: dict[Value, str]
) -> list[Box]:
    boxes: list[Box] = []
    places: dict[Value, int] = {}

    def place_of(value: Value) -> int:
        if value in places:
            return places[value]
        if (node := value.producer) in roles:
            assert node is not None
            reads = [place_of(operand) for operand in _drawn_operands(node)[:MOST_NODES]]
            places.update(dict.fromkeys(node.outputs, len(boxes)))
            boxes.append(Box(roles[node], operator_name(node), _parameters(node), reads))
        else:
            places[value] = len(boxes)
            title = constant_literal(value) or letters.setdefault(value, _letter(len(letters)))
            boxes.append(Box("constant" if value.const else "input", title, type_text(value), []))
        return places[value]

    for value, text in list(zip(results, types))[:MOST_NODES]:
        boxes.append(Box("result", "result", text, [place_of(value)]))
    return boxes


def _letter(index: int) -> str:
    return chr(ord("a") + index % 26) + str(index // 26 or "")


def _drawn_operands(node: Node) -> list[Value]:
    """An input that only carries a parameter, such as axes or a shape, is drawn as text."""
    if node.op is None:
        return node.operands()
    lists = (arg if isinstance(arg, tuple) else (arg,) for arg in node.args)
    return [item for items in lists for item in items if isinstance(item, Value)]


def _parameters(node: Node) -> str:
    if (op := node.op) is None:
        return ""
    given = [
        f"{param.name}={described(node.args[index])}"
        for index, param in enumerate(op.params)
        if param.kind not in (Kind.TENSOR, Kind.TENSORS) and not op.is_default(node.args, index)
    ]
    return " ".join(given)


@dataclass(eq=False)
class _Slot:
    """A box, or with none a point that an edge passes on its way through a row."""

    box: Box | None
    row: int
    users: list[tuple[_Slot, float]]  # and where along each it enters, from -0.5 to 0.5
    x: float = 0

    @property
    def width(self) -> float:
        if self.box is None:
            return 0
        title, detail = _cut(self.box.title), _cut(self.box.detail)
        return 20 + max(len(title) * _TITLE_ADVANCE, len(detail) * _DETAIL_ADVANCE, 24)

    @property
    def wanted_x(self) -> float:
        entries = [user.x + along * user.width for user, along in self.users]
        return fmean(entries) if entries else 0


def svg(boxes: Sequence[Box], label: str) -> str:
    rows = _rows(boxes)
    for row in rows:
        _spread(row)
    slots = [slot for row in rows for slot in row]
    left = min(slot.x - slot.width / 2 for slot in slots) - _MARGIN
    width = max(slot.x + slot.width / 2 for slot in slots) + _MARGIN - left
    top = -(len(rows) - 1) * _ROW - _MARGIN
    height = _HEIGHT + _MARGIN - top
    edges = (_edge(slot, *user) for slot in slots for user in slot.users)
    return (
        f'<svg role="img" aria-label="{escape(label)}" width="{width:.0f}" height="{height}" '
        f'viewBox="{left:.0f} {top} {width:.0f} {height}"><path d="{"".join(edges)}"/>'
        f"{''.join(map(_box, slots))}</svg>"
    )


def _rows(boxes: Sequence[Box]) -> list[list[_Slot]]:
    """From the results up; each box stands right above its highest user."""
    slots = [_Slot(box, 0, []) for box in boxes]
    for slot, box in zip(reversed(slots), reversed(boxes)):
        for index in box.reads:
            slots[index].row = max(slots[index].row, slot.row + 1)
    passing = []
    for slot, box in zip(slots, boxes):
        for position, index in enumerate(box.reads):
            user = slot, (position + 1) / (len(box.reads) + 1) - 0.5
            for row in range(slot.row + 1, slots[index].row):
                passing.append(_Slot(None, row, [user]))
                user = passing[-1], 0
            slots[index].users.append(user)
    by_row = sorted([*slots, *passing], key=lambda slot: slot.row)
    return [list(row) for _, row in itertools.groupby(by_row, lambda slot: slot.row)]


def _spread(row: Collection[_Slot]) -> None:
    """Each as near above its users as the others allow: runs that collide move as one."""
    runs: list[list[_Slot]] = []
    for slot in sorted(row, key=lambda slot: slot.wanted_x):
        run = [slot]
        _pack(run)
        while runs and _right_edge(runs[-1][-1]) + _GAP > run[0].x - run[0].width / 2:
            run = runs.pop() + run
            _pack(run)
        runs.append(run)


def _pack(run: list[_Slot]) -> None:
    run[0].x = 0
    for before, slot in itertools.pairwise(run):
        slot.x = _right_edge(before) + _GAP + slot.width / 2
    shift = fmean(slot.wanted_x - slot.x for slot in run)
    for slot in run:
        slot.x += shift


def _right_edge(slot: _Slot) -> float:
    return slot.x + slot.width / 2


def _edge(source: _Slot, user: _Slot, along: float) -> str:
    start, end = -source.row * _ROW + _HEIGHT, -user.row * _ROW
    a, b, middle = round(source.x), round(user.x + along * user.width), (start + end) // 2
    onward = "" if user.box else f"v{_HEIGHT}"
    return f"M{a} {start}C{a} {middle} {b} {middle} {b} {end}{onward}"


def _box(slot: _Slot) -> str:
    if (box := slot.box) is None:
        return ""
    radius = 5 if box.role in ("removed", "kept", "added") else _HEIGHT // 2
    return (
        f'<g class="{box.role}" transform="translate({slot.x:.0f} {-slot.row * _ROW})">'
        f"<title>{escape(printable(f'{box.title} {box.detail}'))}</title>"
        f'<rect x="{-slot.width / 2:.0f}" width="{slot.width:.0f}" '
        f'height="{_HEIGHT}" rx="{radius}"/>'
        f'<text y="{15 if box.detail else 22}">{escape(_cut(box.title))}</text>'
        f'<text class="detail" y="29">{escape(_cut(box.detail))}</text></g>'
    )


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"
