"""What a name means where it stands, and the state that checking one rule gathers."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_
from typing import Any, NamedTuple, TypeVar

from rewritelang.errors import Diagnostic, Span, suggestion
from rewritelang.ir import dtypes
from rewritelang.ir.ops import GROUPS, OPS, REQUIRED, Kind, Op
from rewritelang.lang.compile.builtins import CONSTANTS, FUNCTIONS, SETTINGS
from rewritelang.lang.compile.declarations import Declared, NativeUse, bound_arguments
from rewritelang.lang.syntax import tree

Result = TypeVar("Result")
LARGEST_RULE = 20_000  # parts, once its named patterns are expanded
DEEPEST_RULE = 120
NATIVE_PREFIXES = ("aten", "onnx")

# What other libraries call our operators.
_OTHER_NAMES = {
    "gather": "take' or 'take_along_axis",
    "cat": "concat",
    "clamp": "clip",
    "view": "reshape",
    "flatten": "reshape",
    "to": "cast",
    "conv2d": "conv",
    "gemm": "addmm",
    "scaled_dot_product_attention": "attention",
    "dropout": "identity",
    "contiguous": "identity",
    "interpolate": "resize",
    "upsample": "resize",
    "pixel_shuffle": "depth_to_space",
    "pixel_unshuffle": "space_to_depth",
    "index_put": "put",
    "norm": "vector_norm",
    "global_avg_pool": "mean",
    "global_max_pool": "amax",
    "is_contiguous": "memory_order",
}


class TooLarge(Exception):
    pass


@dataclass(eq=False)
class Macro:
    """A named pattern, with the definitions that its own file knows."""

    definition: tree.PatternDefinition
    macros: Definitions

    @cached_property
    def uses(self) -> Counter[str]:
        """How often one alternative mentions each name, at most."""
        return Counter(_mentions(self.definition.body))

    @cached_property
    def own_names(self) -> list[tree.Name]:
        return given_names(self.definition.body)


Definitions = dict[str, Macro | Declared]  # an operator's name has a dot, and a pattern's has none


class Argument(NamedTuple):
    """What a named pattern's parameter stands for. With a `key`, its uses match one value."""

    expr: tree.Expr
    names: Names
    key: str | None = None


@dataclass
class Names:
    """`local` maps a written name to a macro's argument, or to the key it has in a match."""

    macros: Definitions
    local: dict[str, str | Argument] = field(default_factory=dict)
    inside: tuple[str, ...] = ()  # the named patterns being expanded
    sizes: set[str] = field(default_factory=set)  # the names that header shapes introduce

    def resolve(self, expr: tree.Expr) -> tuple[tree.Expr, Names]:
        """The expression that a macro's parameter stands for; any other as it is."""
        names = self
        while isinstance(expr, tree.Name) and isinstance(to := names.local.get(expr.id), Argument):
            expr, names, _ = to
        return expr, names


@dataclass
class Context:
    diagnostics: list[Diagnostic]
    emits: dict[str, Span] = field(default_factory=dict)
    native_calls: dict[tree.Call, str] = field(default_factory=dict)
    reads: dict[str, Span] = field(default_factory=dict)
    operators: dict[str, tuple[Op, ...]] = field(default_factory=dict)  # by operator variable
    kinds: dict[str, Kind | None] = field(default_factory=dict)  # by variable
    functions: dict[str, Span] = field(default_factory=dict)  # those called, other than on a dtype
    literals: list[Any] = field(default_factory=list)
    makes_port: Span | None = None  # where an expression makes an input or an output
    parts: int = 0
    depth: int = 0
    deepest: int = 0
    compiled: dict[tuple, tuple[Argument, Any, int, int]] = field(default_factory=dict)
    serials: itertools.count = field(default_factory=itertools.count)

    def error(self, span: Span, message: str) -> None:
        self.diagnostics.append(Diagnostic(span, message))

    def __enter__(self) -> None:
        self.parts += 1
        self.depth += 1
        if self.depth > self.deepest or self.parts > LARGEST_RULE:
            self._reach(self.depth)

    def __exit__(self, *_: object) -> None:
        self.depth -= 1

    def _reach(self, depth: int) -> None:
        self.deepest = max(self.deepest, depth)
        if self.parts > LARGEST_RULE or depth > DEEPEST_RULE:
            raise TooLarge

    def once(self, compile: Callable[..., Result], given: Argument, setting: Hashable) -> Result:
        """All uses of a named pattern's parameter share one result, and each counts its size."""
        key = compile, id(given), setting
        if key not in self.compiled:
            before, deepest, self.deepest = self.parts, self.deepest, self.depth
            result = compile(given.expr, given.names, setting)
            self.compiled[key] = given, result, self.parts - before, self.deepest - self.depth
            self.parts, self.deepest = before, deepest
        _, result, parts, height = self.compiled[key]
        self.parts += parts
        self._reach(self.depth + height)
        return result

    def private(self, name: str) -> str:
        """A key that no written name can clash with."""
        return f"{name}@{next(self.serials)}"

    def operator_variable(self, call: tree.Call, names: Names) -> str | None:
        """The operator variable that is being called, if it is one."""
        name, owner = names.resolve(call.function)
        key = owner.local.get(name.id) if isinstance(name, tree.Name) else None
        return key if isinstance(key, str) and key in self.operators else None

    def undeclared(self, name: tree.Name, names: Names) -> None:
        spelt = dtypes.OWN_NAMES.get(name.id, name.id)
        hint = suggestion(spelt, [*names.local, *CONSTANTS, *SETTINGS])
        if name.id in OPS or name.id in FUNCTIONS or name.id in names.macros:
            hint = f"; to use the function, call it: {name.id}(...)"
        self.error(name.span, f"'{name.id}' isn't declared{hint}")

    def unknown_function(self, name: tree.Name, names: Names) -> None:
        known = [*OPS, *FUNCTIONS, *names.macros, "call"]
        other = _OTHER_NAMES.get(name.id.lower())
        hint = f"; did you mean '{other}'?" if other else suggestion(name.id.lower(), known)
        self.error(name.span, f"there is no operator, function or pattern '{name.id}'{hint}")

    def expand(self, call: tree.Call, names: Names) -> tuple[tree.Expr, Names] | None:
        """The body of a called pattern, and the names to read it with."""
        assert isinstance(call.function, tree.Name)
        name = call.function.id
        macro = names.macros[name]
        assert isinstance(macro, Macro)
        wanted = [parameter.id for parameter in macro.definition.parameters]
        given = dict(zip(wanted, call.arguments)) | {k.name: k.value for k in call.keywords}
        count = len(call.arguments) + len(call.keywords)
        if name in names.inside:
            self.error(call.span, f"pattern '{name}' is defined in terms of itself")
        elif call.rest or count != len(wanted) or given.keys() != set(wanted):
            self.error(call.span, f"pattern '{name}' takes ({', '.join(wanted)})")
        else:
            local: dict[str, str | Argument] = {
                n: Argument(e, names, self.private(n) if macro.uses[n] > 1 else None)
                for n, e in given.items()
            }
            for inner in macro.own_names:
                local.setdefault(inner.id, self.private(inner.id))
            return macro.definition.body, Names(macro.macros, local, (*names.inside, name))
        return None

    def native_use(self, call: tree.Call, names: Names) -> NativeUse | None:
        """Of `aten.x(...)`, `onnx.X(...)`, `call("name", ...)` or a declared `my.Op(...)`."""
        head, parts = call.function, list[str]()
        while isinstance(head, tree.Attribute):
            parts.insert(0, head.name)
            head = head.value
        if parts and not isinstance(head, tree.Name):
            name = _OTHER_NAMES.get(parts[-1], parts[-1])
            hint = f"'{name}'" if name in OPS or name in FUNCTIONS else f"'aten.{parts[-1]}'"
            self.error(call.function.span, f"there are no methods; call {hint} as a function")
        elif not isinstance(head, tree.Name):
            self.error(call.function.span, "only a name can be called")
        elif (name := ".".join([head.id, *parts])) in names.macros and (
            head.id not in NATIVE_PREFIXES
        ):
            declared = names.macros[name]
            assert isinstance(declared, Declared)
            return declared.use(call, self.error)
        elif not parts:
            first = call.arguments[0] if call.arguments else None
            if isinstance(first, tree.Literal) and isinstance(first.value, str):
                self.native_calls[call] = first.value
                return NativeUse(first.value, call.arguments[1:], call.keywords)
            self.error(call.span, 'call takes the name first, in quotes: call("domain.Name", x)')
        elif head.id in NATIVE_PREFIXES:
            self.native_calls[call] = name
            return NativeUse(name, call.arguments, call.keywords)
        else:
            hint = suggestion(name, names.macros) or suggestion(head.id, NATIVE_PREFIXES)
            if "aten" in parts[:-1]:
                hint = f"; write {'.'.join(parts[parts.index('aten') :])}(...)"
            elif not hint and parts[-1] in OPS:
                hint = f"; for the neutral operator write {parts[-1]}(...)"
            hint = hint or f'; write call("{call.function.span.text}", ...) for any other'
            what = "a dotted operator starts with 'aten' or 'onnx', or is declared or imported"
            self.error(head.span, f"{what}{hint}")
        return None

    def check_result(self, call: tree.Call, span: Span, index: int, names: Names) -> None:
        """That a declared operator has the result that is picked."""
        declared = names.macros.get(name := call.function.span.text)
        is_asked_for = any(keyword.name == "outputs" for keyword in call.keywords)
        if isinstance(declared, Declared) and not is_asked_for:
            last = len(declared.results) - 1
            if index > last >= 0 and name.partition(".")[0] not in NATIVE_PREFIXES:
                self.error(span, f"the last result that {name} declares is [{last}]")

    def operator_choices(
        self, variable: str, call: tree.Call
    ) -> tuple[tuple[Op, ...], list[tree.Expr | None]]:
        """The operators that a call of the variable may stand for, and its arguments in order."""
        ops = self.operators[variable]
        if ops is not GROUPS["operator"]:
            return ops, self.arguments(ops[0], call, shared_by=ops)
        places = tuple(range(len(call.arguments)))
        fitting = tuple(op for op in ops if op.tensor_places[: len(places)] == places)
        if call.keywords or call.rest or not places or not fitting:
            hint = f"it carries the other parameters by itself, as in {variable}(x)"
            self.error(call.span, f"'{variable}' takes an operator's first tensors; {hint}")
            return ops, list(call.arguments[:1])
        return fitting, list(call.arguments)

    def arguments(
        self, op: Op, call: tree.Call, shared_by: tuple[Op, ...] = ()
    ) -> list[tree.Expr | None]:
        """The call's arguments in the operator's order, None where one is left out."""
        params = op.params
        if shared_by:
            params = tuple(each for each in params if all(each in o.params for o in shared_by))
        wanted = [param.name for param in params]
        optional = [param.name for param in params if param.default is not REQUIRED]
        given = bound_arguments(call, call.function.span.text, wanted, optional, self.error)
        return [given.get(name) for name in wanted]


def parameters_key(operator_variable: str) -> str:
    """Where a match keeps the parameters that a call of the variable left out."""
    return f"{operator_variable}@parameters"


def is_native(call: tree.Call) -> bool:
    function = call.function
    return not isinstance(function, tree.Name) or function.id == "call" or "." in function.id


def _mentions(syntax: tuple) -> list[str]:
    if type(syntax) is tree.Name:
        return [syntax.id]
    if type(syntax) is tree.Alternatives:
        return list(reduce(or_, map(Counter, map(_mentions, syntax.options))).elements())
    return [name for part in _children(syntax) for name in _mentions(part)]


def _children(syntax: tuple) -> list[tuple]:
    return [part for part in syntax if isinstance(part, tuple) and type(part) is not Span]


def parts_of(syntax: tuple) -> list[tuple]:
    """A piece of syntax and all within it, in the order written."""
    found, stack = [], [syntax]
    while stack:
        found.append(part := stack.pop())
        if type(part) is not tree.Name:
            stack += _children(part)[::-1]
    return found


def given_names(syntax: tuple) -> list[tree.Name]:
    """The names that `:=` and `**rest` introduce within a piece of syntax."""
    parts = parts_of(syntax)
    rests = [part.rest for part in parts if type(part) is tree.Call and part.rest]
    return [part.name for part in parts if type(part) is tree.Named] + rests
