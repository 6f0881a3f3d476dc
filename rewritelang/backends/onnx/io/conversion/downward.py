"""A node in an older opset, where that has a form of it with the same meaning."""

from __future__ import annotations

from itertools import chain, repeat
from typing import Any

import numpy as np
from onnx import numpy_helper

from rewritelang.backends.onnx.io import protos
from rewritelang.backends.onnx.io.conversion.step import INPUT_NAMES, SOFTMAXES, Step
from rewritelang.backends.onnx.ops.schemas import LIST_TYPES, Signature, may_start_in_padding
from rewritelang.backends.onnx.types.emptiness import may_be_zero
from rewritelang.ir import Value, dims, dtypes

_ATTRIBUTE_NAMES = {name: attribute for attribute, name in INPUT_NAMES.items()}
# Without meaning for the dtypes that older opsets have, or at inference.
_IGNORED = ("saturate", "round_mode", "seed")
_NEUTRAL_ELEMENTS = {"dilations": 1, "steps": 1, "training_mode": 0}
# Values of an attribute that came later than the attribute did.
_SINCE = {
    ("mode", "wrap"): 19,
    ("reduction", "max"): 18,
    ("reduction", "min"): 18,
    ("coordinate_transformation_mode", "half_pixel_symmetric"): 19,
}
_CHANGED = {"Resize": 11, "DFT": 20, "GridSample": 20}


class Downward(Step):
    def _move_arguments(self, old: Signature, new: Signature, attributes: dict[str, Any]) -> None:
        node = self.node
        if self._crosses(_CHANGED.get(node.op_type, 0)):
            raise self._refusal("its meaning changed on the way")
        for name, default in old.defaults.items():
            if new.defaults.get(name, default) != default:
                attributes.setdefault(name, default)
        is_typed = all(self.lookup(name).dtype for name in node.input if name)
        self._keep_meaning(attributes)
        self._inputs_to_attributes(old, new, attributes)
        for name, value in list(attributes.items()):
            if type(value) is str and self._crosses(_SINCE.get((name, value), 0)):
                raise self._refusal(f"its {name} can't be '{value}' by then")
            if name not in new.attribute_types:
                del attributes[name]
                is_neutral = set(np.ravel(value)) == {_NEUTRAL_ELEMENTS.get(name)}
                if not (name in _IGNORED or is_neutral or value == old.defaults.get(name)):
                    raise self._refusal(f"it has no '{name}' by then")
        if self._crosses(11):
            self._count_axes_from_front(attributes)
        if len(node.input) not in new.input_counts or len(node.output) not in new.output_counts:
            raise self._refusal("it has other numbers of inputs or outputs by then")
        if not protos.bodies_of(node) and not is_typed:
            raise self._refusal("it takes fewer dtypes by then, and an input's isn't known")

    def _operand(self, index: int) -> Value:
        return self.lookup(self.node.input[index]) if any(self.node.input[index:][:1]) else Value()

    def _inputs_to_attributes(
        self, old: Signature, new: Signature, attributes: dict[str, Any]
    ) -> None:
        kept = len(self.node.input) if new.variadic else len(new.inputs)
        for name, given in list(zip(old.inputs, self.node.input))[kept:]:
            if not given:
                continue
            if (constant := self.lookup(given).const) is None:
                raise self._refusal(f"its '{name}' has to be a constant by then")
            name, numbers = _ATTRIBUTE_NAMES.get(name, name), constant.array().ravel().tolist()
            if constant.dtype == "f64" and (np.float32(numbers) != np.array(numbers)).any():
                raise self._refusal(f"its '{name}' is a float32 by then")
            if numbers:
                is_list = new.attribute_types.get(name) in LIST_TYPES or numbers[1:]
                attributes[name] = tuple(numbers) if is_list else numbers[0]
        del self.node.input[kept:]

    def _keep_meaning(self, attributes: dict[str, Any]) -> None:
        node, name, x = self.node, self.node.op_type, self._operand(0)
        if name in SOFTMAXES and self._crosses(13):
            axis = self._plain(attributes["axis"])
            if axis != -1 and (x.shape is None or set(x.shape[axis:][1:]) - {1}):
                raise self._refusal("it takes only the last axis by then")
        elif name == "Reshape" and attributes.get("allowzero") and self._crosses(14):
            self._require_no_zero()
            del attributes["allowzero"]
        elif name == "Split" and self._crosses(18) and attributes.pop("num_outputs", None):
            self._split_unevenly(attributes)
        elif name.startswith("Reduce") and (axes := self._operand(1).const) and axes.size:
            attributes.pop("noop_with_empty_axes", None)
        elif name == "Resize" and self._crosses(13):  # nothing is optional but the sizes
            empty = np.zeros(0, np.float32)
            node.input[1:3] = [each or self._constant(empty) for each in node.input[1:3]]
        elif name == "Gemm" and self._crosses(11) and not any(node.input[2:]):
            node.input[2:] = [self._constant(np.zeros(1, dtypes.to_numpy(x.dtype or "f32")))]
        elif name == "RoiAlign" and self._crosses(16):
            if attributes.pop("coordinate_transformation_mode", None) != "output_half_pixel":
                raise self._refusal("it shifts no coordinates by then")
        elif name.endswith("uantizeLinear") and self._crosses(13):
            if self._operand(1).shape not in ((), (1,)):
                raise self._refusal("it has one scale for the whole tensor by then")
            attributes.pop("axis", None)
        elif name.endswith("Pool") and self._crosses(22) and attributes.get("ceil_mode"):
            if may_start_in_padding({k: self._plain(v) for k, v in attributes.items()}):
                raise self._refusal("its ceil mode gives another window by then")
        elif name == "Mod" and self._crosses(28) and not attributes.get("fmod"):
            if x.dtype not in dtypes.INTEGERS:
                raise self._refusal("its remainder of floats has the dividend's sign by then")
        elif name in ("Max", "Min", "Sum", "Mean") and self._crosses(8):
            if x.shape is None or {self.lookup(each).shape for each in node.input} != {x.shape}:
                raise self._refusal("it doesn't broadcast by then")
        elif name == "If" and self._crosses(11):
            shapes = [self.lookup(each).shape for each in node.output]
            if not all(shape is not None and dims.is_static(shape) for shape in shapes):
                raise self._refusal("its branches have to give equal shapes by then")
        elif name == "Constant" and self._crosses(12, 9):
            constant = self.lookup(node.output[0]).const
            if self._crosses(9) and (constant is None or constant.dtype not in dtypes.FLOATS):
                raise self._refusal("it holds only floats by then")
            if constant is not None and "value" not in attributes:
                attributes.clear()
                attributes["value"] = numpy_helper.from_array(constant.array())

    def _require_no_zero(self) -> None:
        """A 0 would copy the input's size."""
        have, wanted = self._operand(0).shape or (), self.lookup(self.node.output[0]).shape
        if (constant := self._operand(1).const) is not None:
            wanted = tuple(1 if size < 0 else size for size in constant.array().tolist())
        pairs = zip(wanted or (), chain(have, repeat(1)))
        if wanted is None or any(may_be_zero({}, *pair) for pair in pairs):
            raise self._refusal("no size may be 0 by then; bound the input's sizes with --size")

    def _split_unevenly(self, attributes: dict[str, Any]) -> None:
        """Without sizes, an older Split takes only an axis that its results share equally."""
        axis = self._plain(attributes.get("axis", 0))
        shapes = [self.lookup(name).shape for name in self.node.output]
        sizes = [shape[axis] if shape else dims.symbol() for shape in shapes]
        if len(set(sizes)) > 1:
            if not dims.is_static(sizes):
                raise self._refusal("its pieces have to be equal, or of known sizes, by then")
            if self.target < 13:
                attributes["split"] = tuple(sizes)
            else:
                self.node.input[1:] = [self._constant(np.array(sizes, np.int64))]

    def _count_axes_from_front(self, attributes: dict[str, Any]) -> None:
        for name in {"axis", "axes"}.intersection(attributes):
            given = np.array(self._plain(attributes[name]))
            if (given < 0).any():
                if (shape := self._operand(0).shape) is None:
                    raise self._refusal("it takes no negative axis by then")
                rank = len(shape) + given.size * (self.node.op_type == "Unsqueeze")
                attributes[name] = np.where(given < 0, given + rank, given).tolist()
