"""The backends that rules are fuzzed on, and what differs between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from rewritelang.errors import InputError, suggestion
from rewritelang.ir import Sym, TensorType, Value
from rewritelang.ir.backend import Backend


class Target(NamedTuple):
    """`setting` is the keyword of `Backend.blank` that takes the `variants`.

    `foreign` are the prefixes of other backends' native operators.
    """

    name: str
    runtime: str
    class_name: str
    setting: str
    variants: tuple[Any, ...]
    foreign: tuple[str, ...]

    def module(self) -> Any:
        return import_module(f"rewritelang.backends.{self.name}")

    def blank(self, inputs: Mapping[str, TensorType], variant: Any) -> Backend:
        return getattr(self.module(), self.class_name).blank(inputs, **{self.setting: variant})

    def open(self, model: Any, inputs: Sequence[Value] = ()) -> Backend:
        """An ONNX model doesn't record the bounds of its `inputs`' sizes, so they are given."""
        sizes = {
            f"{value.name}:{axis}": (int(size.low), None)
            for value in (inputs if self.name == "onnx" else ())
            for axis, size in enumerate(value.dims)
            if isinstance(size, Sym)
        }
        options = {"sizes": sizes} if sizes else {}
        return getattr(self.module(), self.class_name).open(model, **options)


_OPSETS = (23, 13, 17, 11, 18, 24, 9, 20, 14, 21, 12, 15, 7, 10, 19)
_DIALECTS = ("default", "core", "functional")
TARGETS = {
    "onnx": Target("onnx", "onnxruntime", "OnnxBackend", "opset", _OPSETS, ("aten.", "torch.")),
    "fx": Target("fx", "torch", "FxBackend", "dialect", _DIALECTS, ("onnx.", "com.microsoft.")),
}


def installed_backends() -> list[str]:
    return [name for name, target in TARGETS.items() if find_spec(target.runtime)]


def target_named(name: str) -> Target:
    if name not in TARGETS:
        hint = suggestion(name, TARGETS) or f"; choose {' or '.join(TARGETS)}"
        raise InputError(f"there is no backend '{name}'{hint}")
    if not find_spec(TARGETS[name].runtime):
        raise InputError(f"the {name} backend needs {TARGETS[name].runtime}, which isn't installed")
    return TARGETS[name]


@cache
def scratch_backend(target: Target, variant: Any) -> Backend:
    """An empty model that only serves to spell and type native calls."""
    return target.blank({}, variant)
