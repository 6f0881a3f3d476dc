"""Checks on the strings of an archive that torch evaluates, looks up or pastes into Python."""

from __future__ import annotations

import ast
import importlib
import operator
import re
import types
import unicodedata

import torch
from torch._export.serde.serialize import _SYM_OPS
from torch._export.verifier import Verifier

# No size needs more, and a tower of powers would keep sympy busy for ever.
MAX_NUMBER_BITS = 1 << 16


class Unsafe(Exception):
    """Why an archive isn't accepted as plain data."""


def shown(text: str) -> str:
    """Text from the archive, made fit for a one-line message."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


# Names


def _is_normal(text: str) -> bool:
    # Python normalizes identifiers, so any other spelling would be an alias that evades the checks.
    return unicodedata.is_normalized("NFKC", text)


def check_identifier(text: str) -> None:
    if not (text.isidentifier() and _is_normal(text)):
        raise Unsafe(f"the name {shown(text)} is not an identifier, and would become Python code")


def check_quotable(text: str, what: str, quotes: str = "'\"") -> None:
    """For text that torch puts between quotes without escaping it."""
    if not text.isprintable() or any(mark in text for mark in quotes + "\\"):
        raise Unsafe(f"the {what} {shown(text)} would break out of its quotes in generated code")


_MODULE_MEMBERS = frozenset(dir(torch.nn.Module()))
_ROOT_MEMBERS = frozenset(dir(torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph()))) | {
    *("_in_spec", "_out_spec", "_guards_fn", "range_constraints", "validate_inputs")
}


def check_attribute_path(path: str) -> None:
    """Generated code reads `self.<path>`, which must not reach a member of the module itself."""
    check_quotable(path, "attribute name", quotes='"')
    parts = path.split(".")
    if (
        not _is_normal(path)
        or parts[0] in _ROOT_MEMBERS
        or any(part in _MODULE_MEMBERS or re.fullmatch("__.*__|", part) for part in parts)
    ):
        raise Unsafe(f"the attribute name {shown(path)} would reach into torch's own objects")


def check_source_functions(stack: str) -> None:
    """torch looks these names up attribute by attribute, and some modules import on lookup."""
    for entry in stack.split(";"):
        name = entry.partition(",")[2]
        found: object = torch if name.startswith("torch") else None
        for part in name.split(".")[1:]:
            if isinstance(found, types.ModuleType) and found.__name__.split(".")[0] != "torch":
                raise Unsafe(f"the source function {shown(name)} leads out of torch")
            found = getattr(found, part, None)


# Operators

_FUNCTIONS = frozenset(
    f"{function.__module__}.{function.__name__}"
    for function in (*_SYM_OPS, *Verifier().allowed_builtin_ops(), torch.sym_sum)
) | {
    f"torch._functorch.predispatch.{name}"  # what torch.vmap and torch.func.jvp leave in a graph
    for name in re.findall(
        r"\w+",
        """_add_batch_dim _remove_batch_dim _vmap_increment_nesting _vmap_decrement_nesting
        lazy_load_decompositions _make_dual _unpack_dual _jvp_increment_nesting
        _jvp_decrement_nesting _unwrap_for_grad _enter_dual_level _exit_dual_level""",
    )
}
# These call only the subgraphs and operators they are given, which are checked in their turn.
_HIGHER_ORDER = re.compile(
    r"torch\.ops\.higher_order\.(cond|while_loop|while_loop_stack_output|map_impl|scan"
    r"|associative_scan|wrap|wrap_with_autocast|wrap_with_set_grad_enabled|invoke_subgraph"
    r"|auto_functionalized|auto_functionalized_v2|with_effects|out_dtype|hints_wrapper"
    r"|strict_mode|flex_attention|tag_activation_checkpoint|invoke_quant|run_const_graph)"
)
_COMPUTING_LIBRARIES = re.compile(
    "aten|prims|_?quantized|quantized_decomposed|quantization|onednn|mkldnn|mkl|sparse|onnx"
)
# torch's other libraries reach the network, files, the interpreter or raw memory.
_SYSTEM_LIBRARIES = re.compile(
    r"_?c10d\w*|symm_mem|_dtensor|fsdp|prim|static_runtime|inductor|debug\w*|export|profiler"
    r"|streams|cuda|_test"
)
_ATEN_WITH_EFFECTS = re.compile(r"aten::(from_file|_print|_backward|_cufft_\w+)")


def check_operator(target: str) -> None:
    if target in _FUNCTIONS or _HIGHER_ORDER.fullmatch(target):
        return
    refusal = Unsafe(f"it calls {shown(target)}, which is not an operator that only computes")
    match = re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)\.\w+", target)
    if not match or match[1] == "higher_order" or _SYSTEM_LIBRARIES.fullmatch(match[1]):
        raise refusal
    library, name = match[1], f"{match[1]}::{match[2]}"
    if library == "quantized_decomposed":  # part of torch, but registered only on demand
        importlib.import_module("torch.ao.quantization.fx._decomposed")
    overloads = torch._C._jit_get_schemas_for_operator(name)
    if target.rpartition(".")[2] not in [each.overload_name or "default" for each in overloads]:
        raise Unsafe(
            f"the operator {shown(target)} isn't registered; if it is a custom operator, "
            "import the package that defines it and use rewritelang's Python API"
        )
    # TorchScript's builtins, such as aten::save, are registered too, but have no kernel.
    if _ATEN_WITH_EFFECTS.fullmatch(name) or not any(
        torch._C._dispatch_has_kernel(f"{name}.{each.overload_name}".rstrip("."))
        for each in overloads
    ):
        raise refusal
    arguments = operator.attrgetter(target.removeprefix("torch."))(torch)._schema.arguments
    if not _COMPUTING_LIBRARIES.fullmatch(library) and any(
        re.search(r"\bstr\b", str(argument.type)) for argument in arguments
    ):
        raise Unsafe(
            f"the custom operator {shown(target)} takes text, which could name a file; "
            "if you trust it, load it with torch.export.load and use rewritelang's Python API"
        )


# Arithmetic

_POWERS = re.compile(r"Pow|PowByNatural|FloatPow|LShift|RShift|RoundDecimal|round")
_SIZE_FUNCTIONS = re.compile(
    _POWERS.pattern + r"|Integer|Rational|Add|Mul|Max|Min|Abs|Mod|floor|ceiling|And|Or|Not"
    r"|Equality|Unequality|(Strict)?(Less|Greater)Than|Piecewise|ExprCondPair|Where|Identity"
    r"|(Floor|Clean|Ceil|FloatTrue|IntTrue)Div|PythonMod|ModularIndexing|(Trunc)?ToFloat"
    r"|(Ceil|Floor|Trunc|Round)ToInt|IsNonOverlappingAndDenseIndicator"
    r"|OpaqueUnaryFn_[a-z0-9]+|BitwiseFn_bitwise_(and|or|xor)"
)
_GUARD_FUNCTIONS = re.compile(
    r"max|min|abs|round|int|float|bool|IsNonOverlappingAndDenseIndicator"
    r"|cast_symbool_to_symint_guardless|torch\.(sym_(float|int|max|min|not|ite)|_sym_[a-z0-9]+)"
    r"|math\.(floor|ceil|trunc|sqrt|log|log2|exp|pow|isnan|isinf|isfinite|a?(sin|cos|tan)h?)"
)
_CONSTANTS = re.compile(r"true|false|oo|int_oo|zoo|nan|inf|math\.(inf|nan)")
_SIZE_ATOM = re.compile(
    r"Symbol\('[a-z]+\d{1,9}'(, [a-z_]+=(True|False))*\)"
    r"|Float\('-?\d+\.\d*(e[-+]?\d{1,3})?', precision=\d{1,3}\)"
)
_INPUT_PROPERTY = re.compile(
    r"L(\[('[^']*'|\d+)\]|\.(?!__)\w+)+"
    r"(\.(size|stride|storage_offset|dim|numel|item)\(\d*\)(\[-?\d+\])?)?"
)


def check_size(text: str) -> None:
    """A symbolic size, which torch gives to `sympify` and so to `eval`."""
    _check_arithmetic(text, "size", _SIZE_ATOM, _SIZE_FUNCTIONS)


def check_guard(text: str) -> None:
    """A condition on the inputs, which `program.module()` gives to `exec`."""
    _check_arithmetic(text, "guard", _INPUT_PROPERTY, _GUARD_FUNCTIONS)


def _check_arithmetic(text: str, what: str, atom: re.Pattern, functions: re.Pattern) -> None:
    refusal = Unsafe(f"the {what} {shown(text)} is not plain arithmetic, and would be run as code")

    def bits(node: ast.expr) -> int:
        """Refuses all but arithmetic; returns a rough bound on the length of its numbers."""
        is_power = False
        match node:
            case ast.Constant(int() | float() as number):
                return int(abs(number)).bit_length() + 1
            case ast.UnaryOp(_, operand):
                return bits(operand)
            case ast.BinOp(left, op, right):
                operands, is_power = [left, right], isinstance(op, ast.Pow | ast.LShift)
            case ast.BoolOp(_, values) | ast.Tuple(values) | ast.List(values):
                operands = values
            case ast.Compare(left, _, comparators):
                operands = [left, *comparators]
            case ast.IfExp(test, body, orelse):
                operands = [test, body, orelse]
            case ast.Call(function, args, []) if functions.fullmatch(name := ast.unparse(function)):
                operands, is_power = args, bool(_POWERS.fullmatch(name))
            case _ if atom.fullmatch(source := ast.unparse(node)) or _CONSTANTS.fullmatch(source):
                return 2
            case _:
                raise refusal
        lengths = [bits(operand) for operand in operands]
        total = lengths[0] << sum(lengths[1:]) if is_power else sum(lengths)
        if total > MAX_NUMBER_BITS:
            raise Unsafe(f"the {what} {shown(text)} is too large to work out")
        return total

    # torch pastes guards between double quotes, and edits them as text.
    if not text.isprintable() or re.search(r"[\"\\#]|''", text.replace("['']", "")):
        raise refusal
    try:
        bits(ast.parse(text, mode="eval").body)
    except SyntaxError:
        raise refusal from None
