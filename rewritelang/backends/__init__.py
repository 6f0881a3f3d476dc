"""Choosing the backend for a model. Neither onnx nor torch is imported before it is needed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewritelang.backends.locations import (
    KINDS,
    ONNX_SUFFIXES,
    PICKLE_SUFFIXES,
    TORCH_SUFFIXES,
    is_location,
    names_function,
)
from rewritelang.errors import InputError

if TYPE_CHECKING:
    from rewritelang.ir.backend import Backend


def open_model(
    model: Any,
    *,
    opset: int | None = None,
    inline: bool = False,
    example_inputs: Any = None,
    trust: bool = False,
    training: bool = False,
    sizes: Mapping[str, tuple[int, int | None]] | None = None,
) -> Backend:
    """Open a path, `package.module:function`, ModelProto, ExportedProgram or GraphModule.

    `training` keeps a PyTorch model's parameters and gradients. `sizes` has inclusive bounds for
    dynamic sizes, each named by its symbol or as `INPUT:AXIS`.
    """
    name = backend_name(model)
    if is_location(model) and not names_function(model):
        model = Path(model)
    if name == "onnx":
        if example_inputs is not None:
            raise InputError("example_inputs is for PyTorch models; to verify on them, use inputs")
        if training:
            raise InputError("training applies to PyTorch models only")
        from rewritelang.backends.onnx import OnnxBackend

        return OnnxBackend.open(model, opset=opset, inline=inline, sizes=sizes)
    if opset is not None or inline:
        raise InputError(f"{'inlining' if inline else 'an opset'} applies to ONNX models only")
    if find_spec("torch") is None:
        raise InputError(f"{model} needs PyTorch: pip install 'rewritelang[torch]'")
    from rewritelang.backends.fx import FxBackend
    from rewritelang.backends.fx.archive.unusable import explain_unusable

    if isinstance(model, Path) and model.suffix.lower() in PICKLE_SUFFIXES and not trust:
        raise InputError(explain_unusable(model))
    return FxBackend.open(model, example_inputs, trust, training, sizes)


def backend_name(model: Any) -> str:
    """Which backend opens the model, told without reading it."""
    if not is_location(model):
        classes = {(cls.__module__.split(".")[0], cls.__name__) for cls in type(model).__mro__}
        if any(name == "ModelProto" for _, name in classes):
            return "onnx"
        if classes & {("torch", "ExportedProgram"), ("torch", "GraphModule")}:
            return "fx"
        if ("torch", "Module") in classes:
            raise InputError("a module has no graph yet: pass torch.export.export(module, inputs)")
        wanted = "a path, a ModelProto, an ExportedProgram or a GraphModule"
        raise InputError(f"a model is {wanted}, not {type(model).__name__}")
    if names_function(model):
        return "fx"
    path = Path(model)
    suffix = path.suffix.lower()
    if not os.path.exists(path):
        raise InputError(f"there is no model file {path}")
    if not path.is_file():
        raise InputError(f"{path} isn't a file; a model is {KINDS}")
    if suffix not in ONNX_SUFFIXES + TORCH_SUFFIXES:
        raise InputError(f"{path} is no model file: a model is {KINDS}")
    return "onnx" if suffix in ONNX_SUFFIXES else "fx"
