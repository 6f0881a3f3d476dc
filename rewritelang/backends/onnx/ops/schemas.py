"""What ONNX and onnxruntime say of each operator: its parameters, and the dtypes that run."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from onnx import AttributeProto, defs

from rewritelang.backends.onnx.io.protos import (
    Packed,
    attribute_value,
    dtype_named,
    kind_of,
    split_kind,
)
from rewritelang.interrupts import imported

OLDEST_OPSET = 7
NEWEST_OPSET = defs.onnx_opset_version()
# onnxruntime has no kernel for these, and can't expand their definitions in later opsets.
LAST_OPSETS = {"onnx.Bernoulli": 21, "onnx.Swish": 24}
OPEN_ENDED = 999
KERNELS = Path(__file__).with_name("kernels.json")
Attrs = tuple[tuple[str, Any], ...]


class _SignedAttrs(tuple):
    """Attributes that hold -0.0, which `==` doesn't tell from 0.0."""

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def record(attrs: Iterable[tuple[str, Any]]) -> Attrs:
    """Equal only to the attributes of a call that computes the same."""
    attrs = tuple(attrs)
    return _SignedAttrs(attrs) if any(_is_minus_zero(value) for _, value in attrs) else attrs


def _is_minus_zero(value: Any) -> bool:
    if type(value) is tuple:
        return 0 in value and type(value[0]) is float and any(map(_is_minus_zero, value))
    return type(value) is float and value == 0 and math.copysign(1, value) < 0


class Signature:
    """One version of an operator. `standard` is false for one that only onnxruntime defines."""

    def __init__(self, kind: str, schema: Any) -> None:
        self.kind = kind
        self.schema = schema
        self.standard = isinstance(schema, defs.OpSchema)
        self.since: int = schema.since_version
        inputs, attributes = schema.inputs, schema.attributes
        self.inputs: tuple[str, ...] = tuple(each.name for each in inputs)
        self.variadic = bool(inputs) and inputs[-1].option.name == "Variadic"
        self.optional_inputs = _optional(inputs)
        self.input_counts = range(schema.min_input, schema.max_input + 1)
        self.output_counts = range(schema.min_output, schema.max_output + 1)
        self.optional_outputs = _optional(schema.outputs)
        self.attribute_types = {name: int(attributes[name].type) for name in sorted(attributes)}
        self.needed_attributes = {name for name, each in attributes.items() if each.required}
        self.defaults = {
            name: attribute_value(AttributeProto.FromString(each._default_value))
            for name, each in attributes.items()
            if each._default_value
        }

    def attrs(self, values: Mapping[str, Any]) -> Attrs:
        """Sorted and without defaults, so that equal calls have equal records."""
        given = ((name, values[name]) for name in sorted(values) if values[name] is not None)
        return record((n, v) for n, v in given if v != self.defaults.get(n) or _is_minus_zero(v))

    def fits(self, inputs: Sequence[object], attrs: Attrs, outputs: int) -> bool:
        """Whether a call is well formed, and has no attribute that is a function's."""
        if len(inputs) not in self.input_counts or outputs not in self.output_counts:
            return False
        if None in inputs and not all(
            given is not None or index in self.optional_inputs for index, given in enumerate(inputs)
        ):
            return False
        if attrs or self.needed_attributes:
            typed = all(_is_of_type(value, self.attribute_types.get(name)) for name, value in attrs)
            return typed and self.needed_attributes.issubset(dict(attrs))
        return True

    @cached_property
    def type_names(self) -> tuple[list[str], list[str]]:
        """The type variable (or fixed type) of each input and of each output."""
        field = "type_str" if self.standard else "typeStr"
        inputs, outputs = self.schema.inputs, self.schema.outputs
        return [getattr(i, field) for i in inputs], [getattr(o, field) for o in outputs]

    @cached_property
    def allowed(self) -> dict[str, set[str]]:
        """The dtypes that each of `type_names` stands for."""
        names = [*self.type_names[0], *self.type_names[1]]
        return {name: {dtype_named(name)} for name in names} | {
            each.type_param_str: set(map(dtype_named, each.allowed_type_strs))
            for each in self.schema.type_constraints
        }

    @cached_property
    def kernels(self) -> list[dict[str, str]]:
        """A kernel without a last version serves only the version it was written for."""
        return [
            dtypes
            for first, last, dtypes in _kernels().get(self.kind, ())
            if first == self.since or first <= self.since <= last < OPEN_ENDED
        ]

    def runs(self, dtypes: Mapping[str, str]) -> bool:
        """Whether onnxruntime's CPU provider runs it with these dtypes for its type variables."""
        if not all(dtype in self.allowed[name] for name, dtype in dtypes.items()):
            return False
        # The runtime computes float16 in float32 where it has no kernel for it.
        widened = {name: "f32" if dtype == "f16" else dtype for name, dtype in dtypes.items()}
        if not self.kernels:  # it then runs the operator's definition as a function
            return self.is_function and set(widened.values()) <= {"f32", "i64"}
        return any(
            all(dtype in kernel.get(name, dtype).split() for name, dtype in wanted.items())
            for wanted in (dtypes, widened)
            for kernel in self.kernels
        )

    @property
    def is_function(self) -> bool:
        schema = self.schema
        return self.standard and (schema.has_function or schema.has_context_dependent_function)


def _optional(parameters: Sequence[Any]) -> set[int]:
    return {index for index, each in enumerate(parameters) if each.option.name == "Optional"}


@cache
def signature(kind: str, version: int) -> Signature | None:
    domain, name = split_kind(kind)
    schema: Any
    try:
        schema = defs.get_schema(name, version, domain)
    except (defs.SchemaError, TypeError):
        versions = _runtime_schemas().get(kind, ()) if _is_runtimes_own(kind) else ()
        older = [each for each in versions if each.since_version <= version]
        schema = max(older, key=lambda each: each.since_version, default=None)
    return None if schema is None else Signature(kind, schema)


def _is_runtimes_own(kind: str) -> bool:
    return kind in _kernels() and not defs.has(*reversed(split_kind(kind)))


def known_operators() -> set[str]:
    """The native names that ONNX or onnxruntime's CPU provider defines, such as `onnx.Add`."""
    return {kind_of(each.domain, each.name) for each in defs.get_all_schemas()} | set(_kernels())


def parameter_names(name: str) -> tuple[str, ...]:
    """The inputs, then the attributes, that a known operator has in any opset."""
    kind = kind_of(*split_kind(name))
    versions = [found for n in range(NEWEST_OPSET, 0, -1) if (found := signature(kind, n))]
    if not versions and kind.startswith("com.microsoft."):  # it may have kernels only for GPUs
        versions = [Signature(kind, schema) for schema in _runtime_schemas().get(kind, ())]
    names = [name for each in versions for name in each.inputs]
    return tuple(dict.fromkeys(names + [n for each in versions for n in each.attribute_types]))


@cache
def _kernels() -> dict[str, list[tuple[int, int, dict[str, str]]]]:
    """onnxruntime's registry as a table, which spares its import and makes results repeat."""
    return json.loads(KERNELS.read_text())


@cache
def _runtime_schemas() -> dict[str, list[Any]]:
    native = imported("onnxruntime.capi.onnxruntime_pybind11_state")
    found: dict[str, list[Any]] = {}
    for schema in native.get_all_operator_schema():
        found.setdefault(kind_of(schema.domain, schema.name), []).append(schema)
    return found


SCALAR_TYPES: dict[int, type] = {
    AttributeProto.INT: int,
    AttributeProto.FLOAT: float,
    AttributeProto.STRING: str,
}
LIST_TYPES: dict[int, type] = {
    AttributeProto.INTS: int,
    AttributeProto.FLOATS: float,
    AttributeProto.STRINGS: str,
}


def _is_of_type(value: Any, declared: int | None) -> bool:
    if isinstance(value, Packed):
        proto = value.unpacked()
        return proto.type == declared and not proto.ref_attr_name
    if isinstance(value, tuple):
        return declared in LIST_TYPES and (not value or type(value[0]) is LIST_TYPES[declared])
    return declared in SCALAR_TYPES and type(value) is SCALAR_TYPES[declared]


def may_start_in_padding(attributes: Mapping[str, Any]) -> bool:
    """Of a pool's last window. Before opset 22 ONNX counts such a one, and onnxruntime doesn't."""
    kernel = attributes["kernel_shape"]
    gaps, steps = (attributes.get(name) or [1] * len(kernel) for name in ("dilations", "strides"))
    after = (attributes.get("pads") or [0, 0] * len(kernel))[len(kernel) :]
    return bool(attributes.get("ceil_mode")) and any(
        pad + step > gap * (width - 1) + 1
        for width, gap, step, pad in zip(kernel, gaps, steps, after)
    )
