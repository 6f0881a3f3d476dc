"""Finds rule files, follows their imports and compiles them."""

from __future__ import annotations

import graphlib
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from rewritelang.errors import Diagnostic, InputError, RuleError, Source, Span, suggestion
from rewritelang.lang.compile.builtins import CONSTANTS
from rewritelang.lang.compile.declarations import Declared
from rewritelang.lang.compile.names import (
    NATIVE_PREFIXES,
    Definitions,
    Macro,
    given_names,
    parts_of,
)
from rewritelang.lang.compile.rule import DEFAULT_PHASE, Operators, Rule, RuleSet
from rewritelang.lang.compile.rule_compiler import (
    checked_phase,
    compile_operator,
    compile_query,
    compile_rule,
)
from rewritelang.lang.compile.target import Target, compile_target
from rewritelang.lang.sources import is_in_library, rule_files, standard_library
from rewritelang.lang.syntax import tree
from rewritelang.lang.syntax.cache import parse
from rewritelang.lang.syntax.text import is_optional, make_source, read_source

DEEPEST_IMPORT = 100
_LIBRARY_OPERATORS = "operators.rw"


def load_rules(locations: Iterable[str | os.PathLike], everything: bool = False) -> RuleSet:
    """The rules of some files and folders, by precedence; `everything` adds all optional files."""
    locations = list(locations)
    loader = _Loader()
    files = rule_files(locations)
    for path, named in files.items():
        if _declares_library(path):
            continue
        if named or everything or not is_optional(read_source(path)):
            loader.add_rules(loader.parse(path), path)
    if not (loader.rules or loader.operators or loader.targets or loader.diagnostics):
        raise InputError(f"there is no rule in {', '.join(map(str, locations))}")
    return loader.finish()


def rules_from_text(text: str, name: str = "<text>", path: Path | None = None) -> RuleSet:
    """`path` is where the text would be stored; without it, only `std` can be imported from."""
    loader = _Loader()
    loader.add_rules(loader.parse_source(make_source(name, text)), path)
    return loader.finish()


@cache
def library_operators() -> Operators:
    """The library's declarations, which hold with any rules."""
    loader, path = _Loader(with_library=False), standard_library() / _LIBRARY_OPERATORS
    loader.add_rules(loader.parse(path), path)
    return loader.finish().operators


def _declares_library(path: Path) -> bool:
    own = standard_library() / _LIBRARY_OPERATORS
    return path.name == own.name and read_source(path).text == read_source(own).text


def patterns_in(source: Source, path: Path | None = None) -> Definitions:
    """The patterns and operators that a file knows, whatever errors it has elsewhere."""
    loader = _Loader()
    return loader.macros_of(loader.parse_source(source), path)


def query_from_text(text: str) -> Rule:
    """A bare pattern, in which every free name is a variable."""
    from rewritelang.lang.syntax.parser import parse_pattern

    source = make_source("<pattern>", text)
    roots, condition = parse_pattern(source)
    parts = parts_of(roots)
    called = {part.function.span for part in parts if isinstance(part, tree.Call)}
    taken = {"_", *CONSTANTS, *NATIVE_PREFIXES, *(name.id for name in given_names(roots))}
    names = [part for part in parts if isinstance(part, tree.Name) and part.span not in called]
    free = {name.id: name for name in names if name.id not in taken}
    span = Span(source, 0, len(source.text))
    rule, diagnostics = compile_query(span, roots, condition, list(free.values()))
    if rule is None:
        raise RuleError(diagnostics)
    return rule


class _Loader:
    def __init__(self, with_library: bool = True) -> None:
        self.diagnostics: list[Diagnostic] = []
        self.rules: list[Rule] = []
        self.targets: dict[str, Target] = {}
        self._names: dict[str, Span] = {}
        self._files: dict[Path, tree.File] = {}
        self.operators: dict[str, list[Rule]] = {}
        self._macros: dict[Source, Definitions] = {}
        self._library = _spellings(library_operators()) if with_library else {}

    def finish(self) -> RuleSet:
        self._check_recursion()
        if self.diagnostics:
            raise RuleError(sorted(self.diagnostics, key=_place))
        sources = tuple(self._macros)
        for rules in (self.rules, *self.operators.values()):
            for rule in rules:
                rule.sources = sources
        return RuleSet(self.rules, self.operators, self.targets)

    def _check_recursion(self) -> None:
        declared = self.operators
        uses = {name: {n for rule in rules for n in rule.emits} for name, rules in declared.items()}
        try:
            graphlib.TopologicalSorter(uses).prepare()
        except graphlib.CycleError as cycle:
            name = cycle.args[1][0]
            self._error(declared[name][0].span, f"operator '{name}' is defined in terms of itself")

    def parse_source(self, source: Source, cached: bool = False) -> tree.File:
        file, diagnostics = parse(source, cached)
        self.diagnostics += diagnostics
        return file

    def parse(self, path: Path) -> tree.File:
        if (key := path.resolve()) not in self._files:
            self._files[key] = self.parse_source(read_source(path), is_in_library(str(path)))
        return self._files[key]

    def add_rules(self, file: tree.File, path: Path | None) -> None:
        macros = self.macros_of(file, path)
        phase = DEFAULT_PHASE
        for item in file.items:
            if isinstance(item, tree.Phase):
                phase = checked_phase(item, self.diagnostics)
            elif isinstance(item, tree.TargetDefinition):
                target = compile_target(item, self.diagnostics)
                if (other := self.targets.setdefault(target.name, target)) is not target:
                    self._error(target.span, f"target '{other.name}' is also at {other.span}")
            elif isinstance(item, tree.RuleDefinition):
                first = self._names.setdefault(item.name.id, item.name.span)
                if first != item.name.span:
                    self._error(item.name.span, f"rule '{item.name.id}' is also defined at {first}")
                if rule := compile_rule(item, macros, phase, self.diagnostics):
                    self.rules.append(rule)

    def _error(self, span: Span, message: str) -> None:
        self.diagnostics.append(Diagnostic(span, message))

    def macros_of(self, file: tree.File, path: Path | None, depth: int = 0) -> Definitions:
        """Own patterns are listed before imports are followed, so files may import each other."""
        if file.source in self._macros:
            return self._macros[file.source]
        macros = self._macros[file.source] = {}
        for item in file.items:
            if isinstance(item, tree.PatternDefinition):
                self._define(macros, item.name, Macro(item, macros))
            elif isinstance(item, tree.OperatorDefinition):
                macros.setdefault(item.name.id, Declared(item))
        for item in file.items:
            if isinstance(item, tree.Import) and (target := self._imported(item, path, depth)):
                offered = self.macros_of(self.parse(target), target, depth + 1)
                for name in item.names:
                    if name.id in offered:
                        self._define(macros, name, offered[name.id])
                    else:
                        hint = suggestion(name.id, offered)
                        what = "operator" if "." in name.id else "pattern"
                        self._error(name.span, f"{item.path} has no {what} '{name.id}'{hint}")
        macros.update(self._library | macros)
        for item in file.items:
            if isinstance(item, tree.OperatorDefinition):
                self._declare(item, macros)
        return macros

    def _declare(self, item: tree.OperatorDefinition, macros: Definitions) -> None:
        """A file may declare an operator several times, for different operands."""
        name = item.name.id
        earlier = self.operators.get(name, [])
        if earlier and earlier[0].span.source is not item.span.source:
            self._error(item.name.span, f"operator '{name}' is also declared at {earlier[0].span}")
        own = f"{name}#{len(earlier) + 1}" if earlier else name
        if rule := compile_operator(Declared(item), own, macros, self.diagnostics):
            self.operators[name] = [*earlier, replace(rule, priority=-len(earlier))]

    def _define(self, macros: Definitions, name: tree.Name, macro: Macro | Declared) -> None:
        # A pattern may take a built-in name, so that a new operator never breaks a rule file.
        if macros.setdefault(name.id, macro) is not macro or name.id == "call":
            self._error(name.span, f"the name '{name.id}' is taken")

    def _imported(self, item: tree.Import, importer: Path | None, depth: int) -> Path | None:
        if item.path.startswith("std/"):
            importer = target = standard_library() / item.path.removeprefix("std/")
        elif importer is None:
            self._error(item.span, 'rules that aren\'t in a file can only import from "std/..."')
            return None
        else:
            target = importer.parent / item.path
        climbs = ".." in Path(item.path).parts or Path(item.path.removeprefix("std/")).is_absolute()
        if climbs or (os.path.isfile(target) and _is_linked_away(target, importer)):
            self._error(item.span, 'an import stays within the file\'s folder, or "std/..."')
        elif depth == DEEPEST_IMPORT:
            self._error(item.span, f"imports are nested more than {DEEPEST_IMPORT} deep")
        elif target.suffix.lower() != ".rw" or not os.path.isfile(target):
            self._error(item.span, f"there is no rule file {target}")
        else:
            return target
        return None


def _spellings(operators: Operators) -> Definitions:
    return {name: rules[0].declared for name, rules in operators.items() if rules[0].declared}


def _is_linked_away(target: Path, importer: Path) -> bool:
    """An importer that is a link itself may also import from where it leads."""
    folders = importer.parent.resolve(), importer.resolve().parent
    return not any(map(target.resolve().is_relative_to, folders))


def _place(diagnostic: Diagnostic) -> tuple[str, int]:
    return diagnostic.span.source.name, diagnostic.span.start
