"""Moves a model to another opset, node by node, so that all else in it stays as it is.

ONNX's own converter rebuilds the whole model and drops functions and metadata on the way.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from itertools import chain, repeat
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from rewritelang.backends.onnx.io import probing, protos
from rewritelang.backends.onnx.io.naming import FreshNames
from rewritelang.backends.onnx.io.protos import Packed, domain_of, kind_of
from rewritelang.backends.onnx.ops.dialect import only_softmax_axis
from rewritelang.backends.onnx.ops.schemas import (
    LAST_OPSETS,
    NEWEST_OPSET,
    OLDEST_OPSET,
    Signature,
    signature,
)
from rewritelang.backends.onnx.types.emptiness import may_be_zero
from rewritelang.errors import InputError
from rewritelang.ir import Unknown, Value, dims, dtypes

Lookup = Callable[[str], Value]
_INPUT_NAMES = {
    "value": "constant_value",
    "k": "K",
}  # of attributes that were renamed as they moved
_IGNORED = ("consumed_inputs", "is_test")
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
# Versions that changed a meaning in a way that nothing here adapts.
_BREAKS = {"Scan": 9, "GroupNormalization": 21}


def converted(source: ModelProto, target: int, lookup: Lookup, names: set[str]) -> ModelProto:
    """`lookup` gives a named value with its type, and `names` are those in use."""
    if not OLDEST_OPSET <= target <= NEWEST_OPSET:
        raise InputError(f"the opset must be between {OLDEST_OPSET} and {NEWEST_OPSET}")
    model = ModelProto()
    model.CopyFrom(source)
    fresh = FreshNames(names)
    for owner, root in [(model, model.graph), *((each, each) for each in model.functions)]:
        entries = [entry for entry in owner.opset_import if not domain_of(entry.domain)]
        roots = [root, *(protos.training_graphs(model) if owner is model else ())]
        for graph in list(protos.graphs_in(roots)) if entries else ():
            _convert_graph(graph, entries[0].version, target, lookup, fresh)
        for entry in entries or [owner.opset_import.add(domain="")]:
            entry.version = target
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", target)])
    if model.ir_version < 4 <= needed:  # from then on, a listed initializer could be overridden
        for graph in protos.graphs_in([model.graph]):
            constant = {tensor.name for tensor in graph.initializer}
            for index in reversed(range(len(graph.input))):
                if graph.input[index].name in constant:
                    del graph.input[index]
    model.ir_version = max(model.ir_version, needed)
    return model


def _convert_graph(
    graph: Any, version: int, target: int, lookup: Lookup, fresh: FreshNames
) -> None:
    # Nodes are edited in place and sorted at the end, since their bodies are being held on to.
    places: dict[str, float] = {}
    count = len(graph.node)
    for index in range(count):
        node = graph.node[index]
        change = _Change(node, version, target, lookup, fresh)
        if not domain_of(node.domain):
            change.make()
        for offset, added in ((-0.5, change.before), (0.5, change.after)):
            graph.node.extend(added)
            places.update((each.output[0], index + offset) for each in added)
        places[next(filter(None, node.output), "")] = index
    if len(graph.node) > count:
        graph.node.sort(key=lambda node: places[next(filter(None, node.output), "")])


class _Change:
    """The conversion of one node; `before` and `after` are nodes that it adds."""

    def __init__(
        self, node: NodeProto, version: int, target: int, lookup: Lookup, fresh: FreshNames
    ) -> None:
        self.node = node
        self.version = version
        self.target = target
        self.lookup = lookup
        self.fresh = fresh
        self.before: list[NodeProto] = []
        self.after: list[NodeProto] = []

    def make(self) -> None:
        node = self.node
        old = signature(kind_of("", node.op_type), self.version)
        if old is None or not old.standard or old.since <= self.target <= self.version:
            return
        if self.target < self.version:
            raise self._refusal(f"this form of it needs opset {old.since}")
        given = copy(node)
        if node.op_type == "Upsample" and self.target >= 10:
            node.op_type = "Resize"
        elif node.op_type == "Scatter" and self.target >= 11:
            node.op_type = "ScatterElements"
        new = signature(kind_of("", node.op_type), self.target)
        assert new is not None
        has_kernel = new.kernels or new.is_function or not old.kernels
        last = LAST_OPSETS.get(new.kind, self.target) if has_kernel else new.since - 1
        if self.version <= last < self.target:
            raise self._refusal(f"onnxruntime can't run it beyond opset {last}")
        is_same = (new.kind, new.since) == (old.kind, old.since)
        if not is_same:
            self._adapt(old, new)
        if not is_same or new.is_function:  # a definition is expanded anew for each opset
            self._require_accepted(given, new)

    def _require_accepted(self, given: NodeProto, new: Signature) -> None:
        inputs = {name: self.lookup(name) for name in given.input if name}
        if not inputs or protos.bodies_of(given) or not all(v.dtype for v in inputs.values()):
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

    def _adapt(self, old: Signature, new: Signature) -> None:
        node = self.node
        if self._crosses(_BREAKS.get(node.op_type, 0)) or new.schema.deprecated:
            raise self._refusal("its meaning changed on the way")
        if len(node.input) not in old.input_counts or len(node.output) not in old.output_counts:
            raise self._refusal("it is malformed")
        given = {a.name: protos.attribute_value(a) for a in node.attribute if not a.HasField("g")}
        attributes = dict(given)
        self._keep_meaning(old, attributes)
        for name in [name for name in attributes if name not in new.attribute_types]:
            value = attributes.pop(name)
            if _INPUT_NAMES.get(name, name) in new.inputs:
                self._set_input(new.inputs.index(_INPUT_NAMES.get(name, name)), name, value)
            elif name not in _IGNORED and value != old.defaults.get(name):
                raise self._refusal(f"its attribute '{name}' is gone by then")
        self._set_attributes(given, attributes)

    def _crosses(self, version: int) -> bool:
        return self.version < version <= self.target

    def _is_read(self, names: Sequence[str]) -> bool:
        return any(self.lookup(name).users for name in names if name)

    def _keep_meaning(self, old: Signature, attributes: dict[str, Any]) -> None:
        node, name = self.node, self.node.op_type
        if name in _SOFTMAXES and self._crosses(13):
            attributes["axis"] = self._softmax_axis(attributes.get("axis", 1))
        elif name == "Split" and self._crosses(18):
            if "split" not in attributes and not any(node.input[1:]):
                attributes["num_outputs"] = len(node.output)
        elif name == "Resize" and self._crosses(11):
            self._resize_coordinates(attributes)
        elif name == "Resize" and self._crosses(13):
            if len(node.input) == 4 and node.input[3]:  # the empty scales have to be left out
                node.input[2] = ""
        elif name == "MeanVarianceNormalization":  # the checker can't expand it with the default
            attributes.setdefault("axes", old.defaults["axes"])
        elif name == "Attention" and self._crosses(25):
            if attributes.get("is_causal") and any(node.input[4:]):
                raise self._refusal("onnxruntime aligns its causal mask differently by then")
        elif name in ("ArgMax", "ArgMin") and self._crosses(11):
            if self.lookup(node.input[0]).shape == ():
                raise self._refusal("it takes no scalar by then")
        elif name in ("AveragePool", "LpPool", "MaxPool"):
            self._require_window_fits(attributes)
        elif name == "RoiAlign" and self._crosses(16):
            attributes["coordinate_transformation_mode"] = "output_half_pixel"
        elif name == "GridSample" and self._crosses(20) and "mode" in attributes:
            attributes["mode"] = str(self._plain(attributes["mode"])).removeprefix("bi")
        elif name == "DFT" and self._crosses(20):
            attributes.setdefault("axis", 1)
        elif name == "BatchNormalization" and self._crosses(14) and any(node.output[1:]):
            raise self._refusal("its training outputs changed on the way")
        elif name == "Dropout" and self.version < 12 and self._is_read(node.output[1:]):
            change = "another dtype" if self._crosses(10) else "other elements in onnxruntime"
            raise self._refusal(f"its mask has {change} by then")
        elif "is_test" in old.attribute_types and not attributes.get("is_test"):
            raise self._refusal("it is in training mode")
        if "broadcast" in old.attribute_types:  # the same as NumPy's way, unless an axis is given
            attributes.pop("broadcast", None)
        if attributes.get(
            "coordinate_transformation_mode"
        ) == "tf_half_pixel_for_nn" and self._crosses(13):
            raise self._refusal("its coordinate mode is gone by then")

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

    def _softmax_axis(self, first: Any) -> int:
        node = self.node
        with suppress(Unknown):
            return only_softmax_axis(self.lookup(node.input[0]).shape, self._plain(first))
        shape, flat, result = (self.fresh.after(stem) for stem in ("shape", "flat", "flat"))
        self.before += [
            helper.make_node("Shape", node.input, [shape]),
            helper.make_node("Flatten", node.input, [flat], axis=first),
        ]
        exact: dict[str, Any] = {"allowzero": 1} if self.target >= 14 else {}
        source = result if exact or self._copies_alike(first) else self._with_zeros(result, shape)
        self.after.append(helper.make_node("Reshape", [source, shape], node.output, **exact))
        node.input[0], node.output[0] = flat, result
        return -1

    def _copies_alike(self, axis: int) -> bool:
        """Whether a 0 in the input's shape would copy a 0 from the flattened input."""
        if (shape := self.lookup(self.node.input[0]).shape) is None:
            return False
        flat = chain([dims.product(shape[:axis]), dims.product(shape[axis:])], repeat(1))
        return not any(may_be_zero({}, *pair) for pair in zip(shape, flat))

    def _with_zeros(self, name: str, shape: str) -> str:
        """The same elements, with a size of 0 wherever `shape` has one."""
        vector, signs, result = (self.fresh.after(stem) for stem in ("flat", "signs", "flat"))
        self.after += [
            helper.make_node("Reshape", [name, self._constant(np.array([-1], np.int64))], [vector]),
            helper.make_node("Min", [shape, self._constant(np.array(1, np.int64))], [signs]),
            helper.make_node("Expand", [vector, signs], [result]),
        ]
        return result

    def _resize_coordinates(self, attributes: dict[str, Any]) -> None:
        node = self.node
        attributes["coordinate_transformation_mode"] = "asymmetric"
        if attributes.get("mode", "nearest") == "nearest":
            # onnxruntime rounds down where it enlarges and up where it shrinks.
            scales = self.lookup(node.input[1]).const if self.version >= 10 else None
            enlarges = self.version < 10 or (scales and (scales.array() >= 1).all())
            if not enlarges and not (scales and (scales.array() <= 1).all()):
                raise self._refusal("its rounding depends on its scales")
            attributes["nearest_mode"] = "floor" if enlarges else "ceil"
        node.input.insert(1, "" if self.target >= 13 else self._constant(np.zeros(0, np.float32)))

    def _set_input(self, index: int, name: str, value: Any) -> None:
        node, data = self.node, np.array(self._plain(value))
        if data.dtype.kind == "f" and data.size:
            dtype = self.lookup(node.input[0]).dtype if name in ("min", "max", "value") else "f32"
            if dtype not in dtypes.FLOATS:
                raise self._refusal("the dtype of its input is unknown")
            with np.errstate(over="ignore"):
                data = data.astype(dtypes.to_numpy(dtype))
        else:
            data = data.astype(np.int64).reshape(-1 if name == "k" else data.shape)
        node.input.extend([""] * (index + 1 - len(node.input)))
        node.input[index] = self._constant(data)

    def _set_attributes(self, given: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        attributes = self.node.attribute
        for index in reversed(range(len(attributes))):
            name = attributes[index].name
            if name in given and wanted.get(name) is not given[name]:
                del attributes[index]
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

    def _refusal(self, reason: str) -> InputError:
        node = f"{self.node.op_type} '{self.node.name}'" if self.node.name else self.node.op_type
        return InputError(f"can't convert {node} to opset {self.target}: {reason}")
