"""Reading an archive's JSON into torch's schema classes, with every value checked.

torch's own reader lets any JSON value stand for any scalar. Here each has its declared type, and a
string must be an identifier unless `_TEXT_CHECKS` says what else it may be, so a field that a later
torch adds starts out on the strict side.
"""

import enum
import functools
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from torch._export.serde import schema
from torch._export.serde.union import _Union

from rewritelang.backends.fx.archive import strings as code
from rewritelang.backends.fx.archive.strings import Unsafe, shown


def _any_text(text: str) -> None:
    """For text that stays data, or that generated code holds as its `repr`."""


def _optional_name(text: str) -> None:
    if text:
        code.check_identifier(text)


def _module_path(text: str) -> None:
    code.check_quotable(text, "module path", quotes='"')


def _range_key(text: str) -> None:
    if re.search(r"^(u|zuf)[\s+\d_]{8}", text):  # torch counts up to the number, one by one
        raise Unsafe(f"the symbol {shown(text)} has too high a number")


# By field. For a dictionary, the check applies to its keys and to the strings that it holds.
_TEXT_CHECKS: dict[str, Callable[[str], None]] = {
    "SymExpr.expr_str": code.check_size,
    "ExportedProgram.guards_code": code.check_guard,
    "ExportedProgram.range_constraints": _range_key,
    "Node.target": code.check_operator,
    "Argument.as_operator": code.check_operator,
    "ModuleCallEntry.fqn": _module_path,
    **dict.fromkeys(
        (
            "Node.name",
            "NamedArgument.name",
            "InputToConstantInputSpec.name",
            "ExportedProgram.verifiers",
        ),
        _optional_name,
    ),
    **dict.fromkeys(
        (
            "GraphArgument.name",
            "PayloadConfig.config",
            "InputToParameterSpec.parameter_name",
            "InputToBufferSpec.buffer_name",
            "InputToTensorConstantSpec.tensor_constant_name",
            "BufferMutationSpec.buffer_name",
            "ParameterMutationSpec.parameter_name",
            "GradientToParameterSpec.parameter_name",
        ),
        code.check_attribute_path,
    ),
    **dict.fromkeys(
        (
            "Argument.as_string",  # but see Graph.inputs in `_check_whole`
            "Argument.as_strings",
            "Argument.as_string_to_argument",
            "ConstantValue.as_string",
            "Node.metadata",
            "GraphModule.metadata",
            "GraphModule.treespec_namedtuple_fields",
            "ModuleCallSignature.in_spec",  # archive_trees.py checks both specs
            "ModuleCallSignature.out_spec",
            "ExportedProgram.opset_version",
            "ExportedProgram.torch_version",
        ),
        _any_text,
    ),
}
_METADATA_CHECKS = {"nn_module_stack": _module_path, "source_fn_stack": code.check_source_functions}


@functools.cache
def _fields(cls: type) -> dict[str, tuple[Any, str]]:
    hints = typing.get_type_hints(cls, globalns=vars(schema))
    return {
        name: (hint, f"{cls.__name__}.{name}") for name, hint in hints.items() if name != "_type"
    }


class SchemaReader:
    """Reads the JSON files of one archive."""

    def __init__(self) -> None:
        self._passed: set[tuple[Callable[[str], None], str]] = set()  # most strings repeat

    def parse(self, kind: type, text: bytes) -> Any:
        return self._read(kind, json.loads(text), kind.__name__)

    def check_attribute_paths(self) -> None:
        """No path may go on through a tensor or a subgraph, where it would find their methods."""
        paths = {text for check, text in self._passed if check is code.check_attribute_path}
        for path in sorted(paths):
            owner = path
            while owner := owner.rpartition(".")[0]:
                if owner in paths:
                    raise Unsafe(f"the attribute name {shown(path)} reaches into {shown(owner)}")

    def _read(self, kind: Any, data: Any, field: str) -> Any:
        found = type(data)
        if kind is found and found in (str, int, bool, float):
            if found is str:
                self._check(_TEXT_CHECKS.get(field, code.check_identifier), data)
            return data
        if kind is float and found in (int, str):  # infinities and NaN are written as text
            return float(data)
        if kind is int and found is bool:  # torch writes a list such as [1, True] as integers
            return data
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin in (types.UnionType, typing.Union):
            return None if data is None else self._read(arguments[0], data, field)
        if origin is list and found is list:
            return [self._read(arguments[0], item, field) for item in data]
        if origin is dict and found is dict:
            return {
                self._read(str, key, field): self._read(arguments[1], item, field)
                for key, item in data.items()
            }
        if isinstance(kind, enum.EnumType) and found is int:
            return kind(data)
        if hasattr(kind, "__dataclass_fields__") and found is dict:
            return self._read_record(kind, data)
        raise ValueError(f"{field} can't be {shown(json.dumps(data))}")

    def _read_record(self, cls: Any, data: dict[str, Any]) -> Any:
        if cls is schema.CustomObjArgument:
            raise Unsafe("it uses a script object, which can only be loaded by unpickling it")
        fields = _fields(cls)
        values = {  # as in torch, fields from a later minor version are left out
            name: self._read(fields[name][0], item, fields[name][1])
            for name, item in data.items()
            if name in fields
        }
        if issubclass(cls, _Union):
            return cls.create(**values)
        record = cls(**values)
        self._check_whole(record)
        return record

    def _check_whole(self, record: object) -> None:
        if isinstance(record, schema.Node):
            for key, check in _METADATA_CHECKS.items():
                self._check(check, record.metadata.get(key, ""))
        elif isinstance(record, schema.Graph):
            for argument in record.inputs:
                if argument.type == "as_string":  # a guard compares the input with this text
                    code.check_quotable(argument.as_string, "string input")

    def _check(self, check: Callable[[str], None], text: str) -> None:
        if (check, text) not in self._passed:
            check(text)
            self._passed.add((check, text))
