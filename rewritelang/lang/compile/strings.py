"""Finds a string where none belongs, or something else where one does, without a match.

Names, keys and dtypes are strings, so this is what arguments in the wrong order look like.
"""

from __future__ import annotations

from collections.abc import Sequence

from rewritelang.ir import dtypes
from rewritelang.ir.ops import OPS, Kind
from rewritelang.lang.compile.builtins import FUNCTIONS
from rewritelang.lang.compile.names import Context, Names
from rewritelang.lang.syntax import tree

_BY_ANNOTATION = {"str": True} | dict.fromkeys(["Value", "Shape", "tuple", "int", "bool"], False)


def is_string(expr: tree.Expr, names: Names, context: Context) -> bool | None:
    """None if only a match can tell."""
    expr, names = names.resolve(expr)
    match expr:
        case tree.Literal(value=value) if value is not None:
            return isinstance(value, str)
        case tree.ListOf() | tree.Comprehension() | tree.Unary() | tree.Binary():
            return False
        case tree.Name() if isinstance(key := names.local.get(expr.id), str):
            kind = context.kinds.get(key)
            return kind and kind in (Kind.STRING, Kind.DTYPE)
        case tree.Name() if expr.id in dtypes.NAMED:
            return True
        case tree.Attribute(name="shape" | "rank" | "size"):
            return False
        case tree.Call(function=tree.Name(id=name)) if name not in (*names.macros, *names.local):
            if name in FUNCTIONS:
                return _BY_ANNOTATION.get(FUNCTIONS[name].__annotations__.get("return", ""))
            return False if name in OPS else None
    return None


def check_arguments(name: str, given: Sequence[tree.Expr], names: Names, context: Context) -> None:
    """Of a builtin function, by its annotations."""
    function = FUNCTIONS[name]
    parameters = function.__code__.co_varnames[1 : function.__code__.co_argcount]
    for parameter, expr in zip(parameters, given):
        wanted = _BY_ANNOTATION.get(function.__annotations__.get(parameter, ""))
        if wanted is not None and is_string(expr, names, context) is (not wanted):
            what = "a dtype" if parameter == "dtype" else "a string" if wanted else "no string"
            signature = f"{name}({', '.join(parameters)})"
            context.error(expr.span, f"{signature} takes {what} as '{parameter}'")
            return


def check_comparison(a: tree.Expr, b: tree.Expr, names: Names, context: Context) -> None:
    """A function's result is never equal to a string, unless it is one."""
    for call, text in ((a, b), (b, a)):
        name = call.function.span.text if isinstance(call, tree.Call) else ""
        is_unlike = is_string(text, names, context) and is_string(call, names, context) is False
        if name in FUNCTIONS and is_unlike:
            context.error(text.span, f"{name} gives no string. {FUNCTIONS[name].__doc__}")
