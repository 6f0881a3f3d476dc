"""A node in a newer opset."""

from __future__ import annotations

from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import numpy as np
from onnx import helper

from rewritelang.backends.onnx.io.conversion.step import INPUT_NAMES, SOFTMAXES, Step
from rewritelang.backends.onnx.ops.dialect import only_softmax_axis
from rewritelang.backends.onnx.ops.schemas import Signature
from rewritelang.backends.onnx.types.emptiness import may_be_zero
from rewritelang.ir import Unknown, dims, dtypes

_IGNORED = ("consumed_inputs", "is_test")
_SUCCESSORS = {"Upsample": (10, "Resize"), "Scatter": (11, "ScatterElements")}


class Upward(Step):
    def _op_type(self) -> str:
        since, successor = _SUCCESSORS.get(self.node.op_type, (0, self.node.op_type))
        return successor if self.target >= since else self.node.op_type

    def _move_arguments(self, old: Signature, new: Signature, attributes: dict[str, Any]) -> None:
        self._keep_meaning(old, attributes)
        for name in [name for name in attributes if name not in new.attribute_types]:
            value = attributes.pop(name)
            if INPUT_NAMES.get(name, name) in new.inputs:
                self._set_input(new.inputs.index(INPUT_NAMES.get(name, name)), name, value)
            elif name not in _IGNORED and value != old.defaults.get(name):
                raise self._refusal(f"its attribute '{name}' is gone by then")

    def _keep_meaning(self, old: Signature, attributes: dict[str, Any]) -> None:
        node, name = self.node, self.node.op_type
        if name in SOFTMAXES and self._crosses(13):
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
        elif name in ("ArgMax", "ArgMin") and self._crosses(11):
            if self.lookup(node.input[0]).shape == ():
                raise self._refusal("it takes no scalar by then")
        elif name == "RoiAlign" and self._crosses(16):
            attributes["coordinate_transformation_mode"] = "output_half_pixel"
        elif name == "GridSample" and self._crosses(20) and "mode" in attributes:
            attributes["mode"] = str(self._plain(attributes["mode"])).removeprefix("bi")
        elif name == "DFT" and self._crosses(20):
            attributes.setdefault("axis", 1)
        elif "is_test" in old.attribute_types and not attributes.get("is_test"):
            raise self._refusal("it is in training mode")
        if "broadcast" in old.attribute_types:  # the same as NumPy's way, unless an axis is given
            attributes.pop("broadcast", None)
        if attributes.get(
            "coordinate_transformation_mode"
        ) == "tf_half_pixel_for_nn" and self._crosses(13):
            raise self._refusal("its coordinate mode is gone by then")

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
