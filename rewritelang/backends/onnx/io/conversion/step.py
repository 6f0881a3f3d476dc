"""What the conversion of a node to a newer opset and to an older one have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from rewritelang.backends.onnx.io import probing, protos
from rewritelang.backends.onnx.io.naming import FreshNames
from rewritelang.backends.onnx.io.protos import Packed, kind_of
from rewritelang.backends.onnx.model import steering_data
from rewritelang.backends.onnx.ops.schemas import LAST_OPSETS, Signature, signature
from rewritelang.errors import InputError
from rewritelang.ir import Value, dims

Lookup = Callable[[str], Value]
INPUT_NAMES = {"value": "constant_value", "k": "K"}  # of attributes that were renamed as they moved
SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
# Versions that changed a meaning in a way that nothing here adapts.
_BREAKS = {"Scan": 9, "GroupNormalization": 21}


class Unconvertible(InputError):
    def __init__(self, node: NodeProto, target: int, reason: str) -> None:
        name = f"{node.op_type} '{node.name}'" if node.name else node.op_type
        super().__init__(f"can't convert {name} to opset {target}: {reason}")
        self.reason = reason


@dataclass
class Route:
    """From one opset to another. `accepted` has the calls that were probed, as layers repeat."""

    version: int
    target: int
    lookup: Lookup
    fresh: FreshNames
    accepted: set[Hashable] = field(default_factory=set)


class Step(ABC):
    """The conversion of one node, in place; `before` and `after` are nodes that it adds."""

    def __init__(self, node: NodeProto, route: Route) -> None:
        self.node = node
        self.version, self.target = route.version, route.target
        self.lookup, self.fresh, self.accepted = route.lookup, route.fresh, route.accepted
        self.before: list[NodeProto] = []
        self.after: list[NodeProto] = []

    def make(self) -> None:
        node = self.node
        old = signature(kind_of("", node.op_type), self.version)
        if old is None or not old.standard or old.since <= self.target <= self.version:
            return
        given = copy(node)
        node.op_type = self._op_type()
        if (new := signature(kind_of("", node.op_type), self.target)) is None or not new.standard:
            versions = range(self.target, self.version + 1)
            first = next(n for n in versions if (s := signature(old.kind, n)) and s.standard)
            raise self._refusal(f"it needs opset {first}")
        has_kernel = new.kernels or new.is_function or not old.kernels
        last = LAST_OPSETS.get(new.kind, self.target) if has_kernel else new.since - 1
        if self.version <= last < self.target:
            raise self._refusal(f"onnxruntime can't run it beyond opset {last}")
        is_same = (new.kind, new.since) == (old.kind, old.since)
        if not is_same:
            self._adapt(old, new)
        if not is_same or new.is_function:  # a definition is expanded anew for each opset
            self._require_accepted(given, old, new)

    def _op_type(self) -> str:
        return self.node.op_type

    @abstractmethod
    def _move_arguments(self, old: Signature, new: Signature, attributes: dict[str, Any]) -> None:
        """Changes the node's inputs, and the attributes that it is to get."""

    def _adapt(self, old: Signature, new: Signature) -> None:
        node = self.node
        if self._crosses(_BREAKS.get(node.op_type, 0)) or new.schema.deprecated:
            raise self._refusal("its meaning changed on the way")
        if len(node.input) not in old.input_counts or len(node.output) not in old.output_counts:
            raise self._refusal("it is malformed")
        given = {a.name: protos.attribute_value(a) for a in node.attribute if not a.HasField("g")}
        attributes = dict(given)
        name = node.op_type
        if name in ("AveragePool", "LpPool", "MaxPool"):
            self._require_window_fits(attributes)
        elif name == "Attention" and self._crosses(25):
            if attributes.get("is_causal") and any(node.input[4:]):
                raise self._refusal("onnxruntime aligns its causal mask differently by then")
        elif name == "BatchNormalization" and self._crosses(14) and any(node.output[1:]):
            raise self._refusal("its training outputs changed on the way")
        elif name == "Dropout" and self._crosses(12, 10) and self._is_read(node.output[1:]):
            change = "another dtype" if self._crosses(10) else "other elements in onnxruntime"
            raise self._refusal(f"its mask has {change} by then")
        self._move_arguments(old, new, attributes)
        self._set_attributes(given, attributes)

    def _require_accepted(self, given: NodeProto, old: Signature, new: Signature) -> None:
        inputs = {name: self.lookup(name) for name in given.input if name}
        is_typed = all(value.dtype for value in inputs.values())
        can_probe = is_typed and not any(each.ref_attr_name for each in given.attribute)
        # onnxruntime runs an operator's definition on the dtypes that its kernels lack.
        if old.is_function and not new.is_function and not can_probe:
            raise self._refusal("onnxruntime may lack a kernel for it by then; try --inline")
        if not inputs or protos.bodies_of(given) or not is_typed:
            return
        attributes = (each.SerializeToString() for each in given.attribute)
        operands = ((v.type, steering_data(v)) for v in map(self.lookup, given.input))
        likeness = given.op_type, len(given.output), *attributes, *operands
        if likeness in self.accepted:
            return
        before = probing.model_of([given], inputs, self.version)
        after = probing.model_of([*self.before, self.node, *self.after], inputs, self.target)
        is_valid = probing.is_well_typed(after)
        if not is_valid and probing.is_well_typed(before):
            raise self._refusal("its inputs aren't valid by then")
        variables = zip(new.type_names[0], self.node.input)
        bound = {each: inputs[name].dtype or "" for each, name in variables if name in inputs}
        has_kernel = is_valid and new.kernels and new.runs(bound)
        if not has_kernel and not probing.loads(after) and probing.loads(before):
            raise self._refusal(
                f"onnxruntime can't run it on {inputs[given.input[0]].type} by then"
            )
        self.accepted.add(likeness)

    def _crosses(self, *versions: int) -> bool:
        low, high = sorted((self.version, self.target))
        return any(low < version <= high for version in versions)

    def _is_read(self, names: Sequence[str]) -> bool:
        return any(self.lookup(name).users for name in names if name)

    def _require_window_fits(self, attributes: Mapping[str, Any]) -> None:
        """onnxruntime pools less than a window too, but not alike in all opsets."""
        lists = [
            attributes.get(name, ()) for name in ("kernel_shape", "pads", "dilations", "strides")
        ]
        if str(attributes.get("auto_pad")).startswith("SAME") or set(map(type, lists)) != {tuple}:
            return
        kernel, pads, dilations, strides = lists
        shape = self.lookup(self.node.input[0]).shape
        space = shape[2:] if shape else [dims.symbol() for _ in kernel]
        counts_all = attributes.get("count_include_pad") and not attributes.get("ceil_mode")
        axes = zip(space, kernel, chain(dilations, repeat(1)), chain(strides, repeat(1)))
        for axis, (size, width, gap, step) in enumerate(axes):
            needed = gap * (width - 1) + 1 - sum(pads[axis :: len(kernel)])
            fits = needed <= 1 or dims.at_most(needed, size)
            if fits is False or (fits is None and counts_all and step > 1 and self._crosses(19)):
                hint = "" if fits is False else "; bound the input's sizes with --size"
                raise self._refusal(f"its result changes if a size is below {needed}{hint}")

    def _set_attributes(self, given: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        attributes = self.node.attribute
        protos.drop(
            attributes, lambda a: a.name in given and wanted.get(a.name) is not given[a.name]
        )
        changed = (item for item in wanted.items() if item[1] is not given.get(item[0]))
        attributes.extend(helper.make_attribute(*item) for item in changed)

    def _constant(self, data: np.ndarray) -> str:
        name = self.fresh.after("constant")
        self.before.append(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(data))
        )
        return name

    def _plain(self, value: Any) -> Any:
        if isinstance(value, Packed):
            raise self._refusal("it takes an attribute from its function's caller")
        return value

    def _refusal(self, reason: str) -> Unconvertible:
        return Unconvertible(self.node, self.target, reason)
