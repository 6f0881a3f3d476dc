"""Checks one rule definition and compiles it. Errors are gathered, not raised."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from rewritelang.errors import Diagnostic, Span, suggestion
from rewritelang.ir import dtypes
from rewritelang.ir.ops import GROUPS, OPS, Kind
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.border import OUTPUT, is_marker
from rewritelang.lang.compile.builtins import DTYPE_CLASSES, OBSERVING
from rewritelang.lang.compile.declarations import Declared
from rewritelang.lang.compile.each import settle_each
from rewritelang.lang.compile.names import (
    DEEPEST_RULE,
    LARGEST_RULE,
    Context,
    Definitions,
    Names,
    TooLarge,
    given_names,
)
from rewritelang.lang.compile.pattern_compiler import PatternCompiler
from rewritelang.lang.compile.regroup import regrouped
from rewritelang.lang.compile.rule import (
    ASSUMPTIONS,
    OFFERING_PHASE,
    PERMISSIONS,
    PHASES,
    Example,
    ExampleTensor,
    Rule,
    Variable,
)
from rewritelang.lang.syntax import tree

TENSOR_TYPES: dict[str, tuple[str, ...] | None] = {
    "tensor": None,
    **DTYPE_CLASSES,
    **{dtype: (dtype,) for dtype in dtypes.NAMED},
}
PARAMETER_TYPES = {kind.value: kind for kind in Kind if kind is not Kind.TENSOR}
Clause = TypeVar("Clause")


def compile_rule(
    definition: tree.RuleDefinition,
    macros: Definitions,
    phase: str,
    diagnostics: list[Diagnostic],
) -> Rule | None:
    errors_before = len(diagnostics)
    try:
        rule = _RuleCompiler(definition, macros, Context(diagnostics)).compile(phase)
    except TooLarge:
        limits = f"{LARGEST_RULE:,} parts or {DEEPEST_RULE} levels"
        message = f"with its patterns expanded, the rule has more than {limits}"
        diagnostics.append(Diagnostic(definition.name.span, message))
        return None
    return rule if len(diagnostics) == errors_before else None


def compile_operator(
    declared: Declared, name: str, macros: Definitions, diagnostics: list[Diagnostic]
) -> Rule | None:
    """The rule from a call of the operator to its meaning."""
    definition, operator = declared.definition, declared.definition.name
    problems = [
        Diagnostic(clause.span, "an operator has a description, let, where, assume and examples")
        for clause in definition.clauses
        if isinstance(clause, tree.Rewrite | tree.Phase | tree.Priority | tree.Allow)
    ]
    returns = [clause for clause in definition.clauses if isinstance(clause, tree.Return)]
    problems += [Diagnostic(each.span, "an operator has only one `return`") for each in returns[1:]]
    if not declared.results:
        problems.append(Diagnostic(operator.span, f"operator '{operator.id}' has no `return` line"))
    for each in definition.header:
        if isinstance(given := each.annotation, tree.Annotation) and (
            given.each or (given.name and given.name.id in GROUPS)
        ):
            message = "an operator takes tensors and parameters; a list of tensors is `tensors`"
            problems.append(Diagnostic(given.span, message))
    problems += [
        Diagnostic(each.span, "an operator's result is a tensor, or None to leave it open")
        for each in declared.results
        if isinstance(each, tree.Literal) and each.value is not None
    ]
    if "." not in operator.id:
        hint = f"as in my.{operator.id}; a `pattern` only names an expression"
        problems.append(Diagnostic(operator.span, f"an operator's name has a domain, {hint}"))
    diagnostics += problems
    if problems:
        return None
    rule = compile_rule(
        declared.as_rule(name), macros | {operator.id: declared}, "lower", diagnostics
    )
    if rule and rule.edits_border:
        message = "an operator makes no input or output; its operands are in its header"
        diagnostics.append(Diagnostic(declared.results[0].span, message))
        return None
    return rule and replace(rule, declared=declared, grows=True)


def checked_phase(clause: tree.Phase, diagnostics: list[Diagnostic]) -> str:
    name = clause.name
    if name.id not in PHASES:
        hint = suggestion(name.id, PHASES) or f"; the phases are {', '.join(PHASES)}"
        diagnostics.append(Diagnostic(name.span, f"there is no phase '{name.id}'{hint}"))
    return name.id


class _RuleCompiler:
    def __init__(
        self, definition: tree.RuleDefinition, macros: Definitions, context: Context
    ) -> None:
        self.definition = definition
        self.context = context
        self.names = Names(macros)
        self.variables: dict[str, Variable] = {}
        self.patterns = PatternCompiler(context, self.variables)
        self.expressions = self.patterns.expressions

    def compile(self, phase: str) -> Rule | None:
        name = self.definition.name
        for clause in self._clauses(tree.Return):
            self.context.error(clause.span, "only an operator returns; write `pattern -> result`")
        rewrite = self._single(tree.Rewrite, "rewrite")
        if rewrite is None:
            self.context.error(name.span, f"rule '{name.id}' has no `pattern -> replacement` line")
            return None
        self._read_header(rewrite)
        errors_before = len(self.context.diagnostics)
        lets = self._clauses(tree.Let)
        for let in lets:
            self._declare(let.name)
        roots = tuple(self.patterns.root(e, self.names) for e in rewrite.patterns)
        if on_constants := self._is_constant(roots):
            roots = (p.Call(roots[0].span, OPS["identity"], roots),)
        if len(self.context.diagnostics) == errors_before:
            self._check_roots(roots)
            settle_each(roots, self.variables, lets, self.context)
        rule = Rule(self.definition, name.id, self.variables, roots, roots, phase=phase)
        rule.on_constants = on_constants
        self._read_options(rule)
        rule.lazy = {v.name: v.default for v in self.variables.values() if v.default}
        for index, let in enumerate(lets):
            later = {each.name.id for each in lets[index:]}
            earlier = {k: v for k, v in self.names.local.items() if k not in later}
            names = Names(self.names.macros, earlier)
            rule.lazy[let.name.id] = self.expressions.expression(let.value, names)
        port_before_guards = self.context.makes_port
        rule.guards = tuple(
            guard
            for where in self._clauses(tree.Where)
            for guard in self.expressions.guards(where.condition, self.names)
        )
        if (port := self.context.makes_port) and port is not port_before_guards:
            self.context.error(port, "a guard makes no input or output; did you mean 'is_input'?")
        whole = len(rewrite.replacements) == 1
        rule.replacements = tuple(
            self.expressions.expression(each, self.names, whole) for each in rewrite.replacements
        )
        if len(self.context.diagnostics) == errors_before:
            self._settle_border(rule, rewrite)
            self._check_bindings(rule, rewrite)
        rule.functions = self.context.functions
        observes = next((span for each, span in rule.functions.items() if each in OBSERVING), None)
        if observes and rule.phase != OFFERING_PHASE:
            message = f"only a rule that says `phase {OFFERING_PHASE}` can read observed values"
            self.context.error(observes, message)
        rule.literals = tuple(self.context.literals)
        rule.examples = tuple(map(self._example, self._clauses(tree.Example)))
        if rule.regroups and len(self.context.diagnostics) == errors_before:
            rule.roots = tuple(map(regrouped, roots))
        rule.size, rule.depth = sum(map(p.size, roots)), max(map(p.depth, roots))
        rule.emits, rule.native_calls = self.context.emits, self.context.native_calls
        return rule

    def _clauses(self, kind: type[Clause]) -> list[Clause]:
        return [clause for clause in self.definition.clauses if isinstance(clause, kind)]

    def _single(self, kind: type[Clause], what: str) -> Clause | None:
        found: list[Any] = self._clauses(kind)
        for extra in found[1:]:
            self.context.error(extra.span, f"a rule has only one {what}")
        return found[0] if found else None

    def _declare(self, name: tree.Name) -> None:
        if name.id in self.names.local or name.id == "_":
            self.context.error(name.span, f"the name '{name.id}' is taken")
        self.names.local[name.id] = name.id

    def _read_header(self, rewrite: tree.Rewrite) -> None:
        header = self.definition.header
        for declaration in header:
            self._declare(declaration.name)
            self.variables[declaration.name.id] = self._variable(declaration)
        self.context.kinds = {name: variable.kind for name, variable in self.variables.items()}
        types = {
            each.name.id: each.annotation
            for each in header
            if isinstance(each.annotation, tree.Annotation)
        }
        for shape in (annotation.shape for annotation in types.values()):
            for item in shape or ():
                size = item.value if isinstance(item, tree.Starred) else item
                if isinstance(size, tree.Name) and size.id != "_":
                    self.names.local[size.id] = size.id
                    self.names.sizes.add(size.id)
        self.names.local.update((name.id, name.id) for name in given_names(rewrite.patterns))
        for declaration in header:
            variable, annotation = (
                self.variables[declaration.name.id],
                types.get(declaration.name.id),
            )
            if annotation and annotation.shape is not None:
                variable.shape = self.patterns.listing(
                    annotation.span, annotation.shape, self.names, Kind.SIZES
                )
            if declaration.value is not None:
                variable.default = self.expressions.expression(
                    declaration.value, self._names_for_default()
                )

    def _names_for_default(self) -> Names:
        """Defaults can't refer to each other, so they can't go round in a circle."""
        optional = {each.name.id for each in self.definition.header if each.value is not None}
        local = {key: value for key, value in self.names.local.items() if key not in optional}
        return Names(self.names.macros, local)

    def _variable(self, declaration: tree.Declaration) -> Variable:
        variable = Variable(declaration.span, declaration.name.id)
        if (annotation := declaration.annotation) is None:
            return variable
        if isinstance(annotation, tree.TensorList):
            self.context.error(annotation.span, "only an example lists tensors; write `tensors`")
            return variable
        variable.each = annotation.each
        if not annotation.name and not annotation.const:
            return variable
        name = annotation.name.id if annotation.name else "tensor"
        if name in TENSOR_TYPES:
            variable.kind, variable.dtypes = Kind.TENSOR, TENSOR_TYPES[name]
            variable.const = annotation.const
        elif name in GROUPS and not annotation.const and annotation.shape is None:
            variable.kind, variable.operators = Kind.STRING, GROUPS[name]
            self.context.operators[variable.name] = variable.operators
            if variable.each:
                self.context.error(annotation.span, "all items have one operator; drop the `each`")
        elif name not in PARAMETER_TYPES:
            hint = suggestion(
                name.replace("loat3", "3"),
                [*TENSOR_TYPES, *PARAMETER_TYPES, *GROUPS, "const", "each"],
            )
            self.context.error(annotation.span, f"there is no type '{name}'{hint}")
        elif annotation.shape is not None or (annotation.const and name != "tensors"):
            self.context.error(annotation.span, f"'{name}' is no tensor: it has no shape or const")
        else:
            variable.kind, variable.const = PARAMETER_TYPES[name], annotation.const
        return variable

    def _read_options(self, rule: Rule) -> None:
        if description := self._single(tree.Description, "description"):
            rule.description = description.text
        if phase := self._single(tree.Phase, "phase"):
            rule.phase = checked_phase(phase, self.context.diagnostics)
        if priority := self._single(tree.Priority, "priority"):
            rule.priority = priority.value
        for level in (level for assume in self._clauses(tree.Assume) for level in assume.levels):
            self._assume(rule, level)
        for name in (name for allow in self._clauses(tree.Allow) for name in allow.permissions):
            rule.grows = self._is_among(name, PERMISSIONS, "allowed")

    def _assume(self, rule: Rule, level: tree.Name | tree.Call) -> None:
        name: Any = level.function if isinstance(level, tree.Call) else level
        if not self._is_among(name, ASSUMPTIONS, "assumed"):
            return
        rule.assumptions |= {name.id}
        if name.id != "close":
            if isinstance(level, tree.Call):
                self.context.error(level.span, f"'{name.id}' takes no bound; close(1e-3) does")
        elif not isinstance(level, tree.Call):
            self.context.error(level.span, "close needs the error that it allows: close(1e-3)")
        elif rule.close is not None:
            self.context.error(level.span, "a rule has only one bound")
        else:
            rule.close = self.expressions.constant(bound := level.arguments[0])
            if type(rule.close) is not float or not 0 < rule.close < 1:
                self.context.error(bound.span, "a relative error is above 0 and below 1, as 1e-3")
        if name.id in ("close", "trusted") and {"close", "trusted"} <= rule.assumptions:
            self.context.error(level.span, "a trusted rule isn't tested; keep only `close`")

    def _is_among(self, name: tree.Name, known: Sequence[str], verb: str) -> bool:
        if name.id not in known:
            hint = suggestion(name.id, known) or f"; choose {', '.join(known)}"
            if name.id in (*ASSUMPTIONS, *PERMISSIONS):
                hint = f"; write `{'assume' if name.id in ASSUMPTIONS else 'allow'} {name.id}`"
            self.context.error(name.span, f"'{name.id}' can't be {verb}{hint}")
        return name.id in known

    def _is_constant(self, roots: Sequence[p.Pattern]) -> bool:
        variable = isinstance(roots[0], p.Capture) and self.variables.get(roots[0].name)
        return bool(variable and variable.const and variable.kind is Kind.TENSOR and not roots[1:])

    def _check_dropped(self, markers: Sequence[Any], replacement: tree.Expr) -> None:
        """Outputs go for nothing, but the users of an input need a value."""
        is_empty = isinstance(replacement, tree.ListOf) and not replacement.items
        only_outputs = all(marker.op is OUTPUT for marker in markers)
        if only_outputs and not is_empty:
            hint = "write `output(name, value)`, or `[]` to drop it"
            self.context.error(replacement.span, f"only an output replaces an output; {hint}")
        elif is_empty and not only_outputs:
            message = "to drop an input, give its users a value in its place, such as 0"
            self.context.error(replacement.span, message)

    def _settle_border(self, rule: Rule, rewrite: tree.Rewrite) -> None:
        tops = [head for root in rule.roots for head in p.heads(root)]
        rule.edits_border = bool(self.context.makes_port) or any(map(is_marker, tops))
        if all(map(is_marker, tops)) and not self.context.makes_port:
            self._check_dropped(tops, rewrite.replacements[0])
        for part in filter(is_marker, p.walk(*rule.roots)):
            if part not in tops and isinstance(part, p.Call) and part.op is OUTPUT:
                self.context.error(part.span, "nothing reads an output, so it can only be a root")
            elif not rule.edits_border:
                message = "this rule doesn't change the border; write `where is_input(x)` instead"
                self.context.error(part.span, message)
        for clause in self._clauses(tree.Phase) if rule.edits_border else ():
            self.context.error(clause.span, "a rule that changes the border runs before all phases")

    def _check_roots(self, roots: Sequence[p.Pattern]) -> None:
        for index, root in enumerate(roots):
            earlier = set().union(*map(p.always_bound, roots[:index]))
            if isinstance(root, p.Capture) and root.name in earlier - self.variables.keys():
                continue
            if not all(isinstance(head, p.Call | p.Native) for head in p.heads(root)):
                hint = ", or is a `const` alone, `input(name, x)` or `output(name, x)`"
                self.context.error(root.span, f"a pattern needs an operator at its top{hint}")
            elif isinstance(root, p.Each) and len(roots) > 1:
                self.context.error(root.span, "`each` stands for all roots, so there is no other")
            elif any(getattr(head, "index", None) for head in p.heads(root)):
                self.context.error(root.span, "at the top, match all results or a numbered one")

    def _check_bindings(self, rule: Rule, rewrite: tree.Rewrite) -> None:
        def with_sizes(bound: set[str]) -> set[str]:
            shapes = [v.shape for v in self.variables.values() if v.name in bound and v.shape]
            return bound | p.names_in(*shapes)

        possible = with_sizes(p.names_in(*rule.roots))
        certain = with_sizes(set().union(*map(p.always_bound, rule.roots))) | rule.lazy.keys()
        for variable in self.variables.values():
            name = variable.name
            if name not in possible:
                self.context.error(variable.span, f"'{name}' doesn't occur in the pattern")
            elif name not in certain and name in self.context.reads:
                message = f"not every alternative binds '{name}'; give it a default in the header"
                self.context.error(self.context.reads[name], message)
        lets = rule.lazy.keys() - self.variables
        for pattern in p.walk(*rule.roots) if lets & possible else ():
            if isinstance(pattern, p.Capture) and pattern.name in lets:
                self.context.error(pattern.span, "a `let` can't be matched; compare it in `where`")
        count, wanted = len(rewrite.replacements), len(rule.roots)
        if count > 1 and isinstance(rule.roots[0], p.Each):
            self.context.error(rewrite.span, "the replacement of `each` is one list")
        elif wanted > 1 and count not in (1, wanted) and not rule.edits_border:
            self.context.error(rewrite.span, f"{wanted} roots need {wanted} replacements")

    def _example(self, clause: tree.Example) -> Example:
        values: dict[str, Any] = {}
        for declaration in clause.declarations:
            name, data = (
                declaration.name,
                declaration.value and self.expressions.constant(declaration.value),
            )
            if name.id not in self.variables and name.id not in (*self.names.sizes, "opset"):
                hint = suggestion(name.id, [*self.variables, "opset"])
                self.context.error(name.span, f"'{name.id}' isn't in the header{hint}")
            elif isinstance(declaration.annotation, tree.TensorList):
                values[name.id] = self._example_list(declaration, declaration.annotation)
            elif declaration.annotation:
                values[name.id] = self._example_tensor(name.id, declaration.annotation, data)
            elif declaration.value is None:
                self.context.error(name.span, f"give '{name.id}' a type or a value")
            else:
                values[name.id] = data
            is_list = type(values.get(name.id, ())) is tuple
            if not is_list and name.id in self.variables and self.variables[name.id].each:
                message = f"'{name.id}' is declared `each`, so give its items in brackets"
                self.context.error(declaration.span, message)
        opset = None if "opset" in self.variables else values.pop("opset", None)
        return Example(clause.span, clause.fires, values, opset)

    def _example_list(self, given: tree.Declaration, tensors: tree.TensorList) -> tuple:
        name = given.name.id
        variable = self.variables.get(name)
        listed = Kind.TENSOR if variable and variable.each else Kind.TENSORS
        if variable is None or variable.kind not in (None, listed):
            self.context.error(tensors.span, f"'{name}' is no list of tensors")
        elif given.value is not None:
            self.context.error(given.value.span, "give each tensor its data inside the brackets")
        return tuple(
            self._example_tensor(
                name, each.annotation, each.value and self.expressions.constant(each.value)
            )
            for each in tensors.items
        )

    def _example_tensor(self, name: str, annotation: tree.Annotation, data: Any) -> ExampleTensor:
        dtype = annotation.name.id if annotation.name else ""
        if dtype not in dtypes.NAMED or annotation.shape is None:
            self.context.error(annotation.span, "an example's type is like f32[2, 3] or i64[]")
        shape = tuple(
            size.id if isinstance(size, tree.Name) else self._size(size)
            for size in annotation.shape or ()
        )
        const = annotation.const or (name in self.variables and self.variables[name].const)
        return ExampleTensor(const, dtype, shape, data)

    def _size(self, expr: tree.Expr) -> int:
        size = self.expressions.constant(expr)
        if not isinstance(size, int) or size < 0:
            self.context.error(expr.span, "a size is a whole number, or a name if it is dynamic")
        return size


def compile_query(
    span: Span, roots: tuple[tree.Expr, ...], condition: tree.Expr | None, free: Sequence[tree.Name]
) -> tuple[Rule | None, list[Diagnostic]]:
    """A bare pattern as a rule without a replacement; `free` are its variables."""
    header = tuple(tree.Declaration(name.span, name, None, None) for name in free)
    guard = [tree.Where(condition.span, condition)] if condition else []
    rounding = tree.Assume(span, (tree.Name(span, "rounding"),))
    clauses: Any = (tree.Rewrite(span, roots, (tree.Literal(span, None),)), *guard, rounding)
    definition = tree.RuleDefinition(span, tree.Name(span, "pattern"), header, clauses)
    diagnostics: list[Diagnostic] = []
    return compile_rule(definition, {}, PHASES[0], diagnostics), diagnostics
