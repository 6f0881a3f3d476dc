"""A checked `target` declaration: what a chip or a runtime can take."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from rewritelang.errors import Diagnostic, Span, suggestion
from rewritelang.ir import dtypes
from rewritelang.ir.ops import OPS
from rewritelang.lang.syntax import tree


@dataclass(frozen=True, eq=False)
class Target:
    """None is no limit. `operators` has neutral names, native ones, and prefixes as `onnx.*`."""

    span: Span  # of the name
    name: str
    description: str = ""
    opset: int | None = None
    operators: dict[str, Span] | None = None
    dtypes: tuple[str, ...] | None = None
    rank: int | None = None
    static: bool = False

    def has_operator(self, names: Iterable[str]) -> bool:
        """Whether it lists any of the names that one operator goes by."""
        listed = self.operators
        return listed is None or any(
            name in listed or any(fnmatchcase(name, each) for each in self._prefixes)
            for name in names
        )

    @cached_property
    def _prefixes(self) -> list[str]:
        return [name for name in self.operators or () if name.endswith("*")]


class _Mistake(Exception):
    def __init__(self, span: Span, message: str) -> None:
        self.diagnostic = Diagnostic(span, message)


def compile_target(definition: tree.TargetDefinition, diagnostics: list[Diagnostic]) -> Target:
    fields: dict[str, Any] = {}
    for clause in definition.clauses:
        try:
            if isinstance(clause, tree.Description):
                fields["description"] = clause.text
                continue
            name = _among(clause.name, SETTINGS, "a target has no setting")
            value = SETTINGS[name](clause)
            if name in fields and name != "operators":
                raise _Mistake(clause.name.span, f"'{name}' is given twice")
            fields[name] = fields.get(name, {}) | value if name == "operators" else value
        except _Mistake as mistake:
            diagnostics.append(mistake.diagnostic)
    return Target(definition.name.span, definition.name.id, **fields)


def _among(name: tree.Name, known: Collection[str], complaint: str) -> str:
    if name.id not in known:
        listed = f"; there are {', '.join(known)}" * (len(known) < 20)
        raise _Mistake(name.span, f"{complaint} '{name.id}'{suggestion(name.id, known) or listed}")
    return name.id


def _names(setting: tree.Setting, example: str) -> list[tree.Name]:
    """A name with unusual characters is written as a string."""
    names = [
        tree.Name(each.span, each.value) if isinstance(each, tree.Literal) else each  # type: ignore[arg-type]
        for each in setting.values
    ]
    if not names or not all(isinstance(name.id, str) for name in names):
        raise _Mistake(setting.span, f"'{setting.name.id}' takes names, as in '{example}'")
    return names


def _whole(setting: tree.Setting, example: str, least: int) -> int:
    values = [getattr(each, "value", None) for each in setting.values]
    if len(values) != 1 or type(values[0]) is not int or values[0] < least:
        what = f"one whole number from {least} up"
        raise _Mistake(setting.span, f"'{setting.name.id}' takes {what}, as in '{example}'")
    return values[0]


def _opset(setting: tree.Setting) -> int:
    """The ONNX opset of the result: `opset 13`."""
    return _whole(setting, "opset 13", 7)


def _operators(setting: tree.Setting) -> dict[str, Span]:
    """The operators that it has, by neutral or native name: `operators softmax, onnx.Add`."""
    names = _names(setting, "operators softmax, onnx.Add")
    for name in names:
        if "." not in name.id and name.id not in OPS:
            native = f"; for ONNX's write onnx.{name.id}" if name.id[:1].isupper() else ""
            hint = native or suggestion(name.id, OPS)
            raise _Mistake(name.span, f"there is no neutral operator '{name.id}'{hint}")
    return {name.id: name.span for name in names}


def _dtypes(setting: tree.Setting) -> tuple[str, ...]:
    """The dtypes of inputs, outputs and computed values: `dtypes f32, i32, bool`."""
    names = _names(setting, "dtypes f32, bool")
    return tuple(_among(name, dtypes.COMPUTABLE, "there is no dtype") for name in names)


def _rank(setting: tree.Setting) -> int:
    """The most axes that a tensor may have: `rank 4`."""
    return _whole(setting, "rank 4", 1)


def _static(setting: tree.Setting) -> bool:
    """No size may be dynamic."""
    if setting.values:
        raise _Mistake(setting.values[0].span, "'static' stands alone on its line")
    return True


SETTINGS: dict[str, Callable[[tree.Setting], Any]] = {
    "opset": _opset,
    "operators": _operators,
    "dtypes": _dtypes,
    "rank": _rank,
    "static": _static,
}
