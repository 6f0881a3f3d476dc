"""Adds ONNX nodes to a builder, if the opset has them and onnxruntime can run them."""

import math
from collections.abc import Mapping, Sequence
from ctypes import c_float
from functools import cache
from typing import Any

import numpy as np

from rewritelang.backends.onnx.io.protos import Packed
from rewritelang.backends.onnx.model import Model
from rewritelang.backends.onnx.ops.schemas import (
    LAST_OPSETS,
    LIST_TYPES,
    NEWEST_OPSET,
    OLDEST_OPSET,
    SCALAR_TYPES,
    Attrs,
    Signature,
    signature,
)
from rewritelang.ir import Refused, Value, dtypes
from rewritelang.ir.backend import NeedsOpset
from rewritelang.ir.builder import Builder

Inputs = Sequence[Value | None]
Dtypes = tuple[str | None, ...]
_ABSENT = ""  # in place of the dtype of an input that is left out
_NEED_ELEMENTS = ("Normalization", "Attention", "RotaryEmbedding", "Einsum")


class Emission:
    def __init__(self, model: Model, builder: Builder) -> None:
        self.model = model
        self.builder = builder
        self.opset = model.opset

    def node(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        """A standard operator's one output. An attribute that is None is left out."""
        return self.add(f"onnx.{op_type}", inputs, attributes)[0]

    def ints(self, numbers: Any) -> Value:
        return self.builder.constant(np.array(numbers, np.int64))

    def needs(self, opset: int, what: str) -> None:
        if self.opset < opset:
            raise NeedsOpset(what, opset)

    def takes_input(self, op_type: str, name: str) -> bool:
        known = self.model.signature(f"onnx.{op_type}")
        return known is not None and name in known.inputs

    def with_list(
        self, op_type: str, x: Value, name: str, numbers: Sequence[int] | None, **attributes: Any
    ) -> Value:
        """For a list that is an attribute in older opsets, and the second input in newer ones."""
        if numbers is not None and self.takes_input(op_type, name):
            return self.node(op_type, x, self.ints(numbers), **attributes)
        return self.node(op_type, x, **{name: numbers}, **attributes)

    def add(
        self, kind: str, inputs: Inputs, attributes: Mapping[str, Any], outputs: int = 1
    ) -> tuple[Value, ...]:
        """An operator that ONNX or onnxruntime defines."""
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        given = {name: value for name, value in attributes.items() if value is not None}
        if self.opset > LAST_OPSETS.get(kind, NEWEST_OPSET):
            raise Refused(f"onnxruntime runs {kind} only up to opset {LAST_OPSETS[kind]}")
        try:
            attrs = self._checked(self.model.signature(kind), kind, inputs, given, outputs)
        except Refused:
            self._name_later_opset(kind, inputs, given, outputs)
            raise
        effects = self.model.effects_of(kind, inputs, attrs, outputs)
        return self.builder.add(kind, inputs, attrs, outputs, effects)

    def _name_later_opset(self, kind: str, *call: Any) -> None:
        later = range(max(self.opset + 1, OLDEST_OPSET), NEWEST_OPSET + 1)
        for version in later if kind.startswith("onnx.") else ():
            known = signature(kind, version)
            if known is not None and version in (known.since, OLDEST_OPSET):
                try:
                    self._checked(known, kind, *call)
                except Refused:
                    continue
                raise NeedsOpset(kind, version) from None

    def _checked(
        self,
        known: Signature | None,
        kind: str,
        inputs: Inputs,
        given: dict[str, Any],
        outputs: int,
    ) -> Attrs:
        if known is None or known.schema.deprecated:
            raise Refused(f"opset {self.opset} has no {kind}")
        if stray := given.keys() - known.attribute_types.keys():
            raise Refused(f"{kind} has no attribute '{min(stray)}'")
        attrs = known.attrs(
            {n: _stored(v, known.attribute_types[n], inputs) for n, v in given.items()}
        )
        if not known.fits(inputs, attrs, outputs):
            raise Refused(f"the arguments don't fit {kind}")
        given_dtypes = _dtypes_of(inputs)
        if not self._runs_already(kind, given_dtypes):
            _require_kernel(known, given_dtypes)
            if kind.endswith(_NEED_ELEMENTS) and any(v and 0 in (v.shape or ()) for v in inputs):
                raise Refused(f"onnxruntime can't run {kind} on an empty tensor")
        return attrs

    def _runs_already(self, kind: str, given: Dtypes) -> bool:
        """A call like the one it replaces is no harder to run, whichever runtime that takes."""
        return given in [
            _dtypes_of(root.inputs) for root in self.builder.roots if root.kind == kind
        ]


def _dtypes_of(inputs: Inputs) -> Dtypes:
    return tuple([_ABSENT if value is None else value.dtype for value in inputs])


@cache
def _require_kernel(known: Signature, given: Dtypes) -> None:
    variables = known.type_names[0]
    bound: dict[str, str] = {}
    unknown = set()
    for index, dtype in enumerate(given):
        variable = variables[min(index, len(variables) - 1)]
        if dtype is None:
            unknown.add(variable)
        elif dtype != _ABSENT and bound.setdefault(variable, dtype) != dtype:
            raise Refused(f"{known.kind} can't mix {bound[variable]} and {dtype}")
    if not known.runs(bound):
        names = " and ".join(dict.fromkeys(bound.values()))
        raise Refused(f"onnxruntime can't run {known.kind} on {names} in this opset")
    for variable in unknown - bound.keys():
        possible = known.allowed[variable].intersection(dtypes.COMPUTABLE) - {"bf16"}
        if not all(known.runs({**bound, variable: dtype}) for dtype in possible):
            raise Refused(f"{known.kind} doesn't run on every dtype, and this one is unknown")


def _stored(value: Any, declared: int, inputs: Inputs) -> Any:
    """An attribute as it will read back."""
    if declared in LIST_TYPES and isinstance(value, list | tuple) and not isinstance(value, Packed):
        return tuple(stored_scalar(each, LIST_TYPES[declared], inputs) for each in value)
    return stored_scalar(value, SCALAR_TYPES.get(declared), inputs)


def stored_scalar(value: Any, wanted: type | None, inputs: Inputs = ()) -> Any:
    if wanted is float and isinstance(value, int | float):
        # An attribute is a float32. It may round no more than the call's own arithmetic does.
        stored, is_wide = c_float(value).value, "f64" in _dtypes_of(inputs)
        if math.isnan(value) or math.isclose(
            stored, value, rel_tol=2.0 ** (-52 if is_wide else -23)
        ):
            return stored
        raise Refused(f"a float32 attribute can't hold {value}")
    if wanted is int and isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise Refused(f"{value} is too large for an attribute")
        return int(value)
    if isinstance(value, Packed if wanted is None else wanted):
        return value
    raise Refused(f"an attribute can't hold {value!r}")
