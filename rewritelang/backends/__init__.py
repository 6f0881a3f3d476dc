"""The list of backends, and which opens a model. None is imported before it is needed."""

import inspect
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from rewritelang.errors import InputError, suggestion
from rewritelang.interrupts import imported

PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".ptl", ".jit", ".torchscript")
_FUNCTION = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_KINDS = ".onnx, .onnxtxt, .pt2 or package.module:function"
_FOREIGN_OPTIONS = {
    "example_inputs": "example_inputs is for PyTorch models; to verify on them, use inputs",
    "training": "training applies to PyTorch models only",
    "inline": "inlining applies to ONNX models only",
    "opset": "an opset applies to ONNX models only",
}


class BackendEntry(NamedTuple):
    """What is known of a backend without importing `rewritelang.backends.NAME`."""

    name: str
    class_name: str
    runtime: str  # the package that runs its models
    suffixes: tuple[str, ...]
    model_classes: tuple[str, ...]
    prefixes: tuple[str, ...]  # of its native names; it knows every operator under them
    setting: str  # the keyword of `Backend.blank` that takes the variants
    variants: tuple[Any, ...]  # in the order that the fuzzer tries them

    def lacks(self, native_name: str) -> bool:
        """Whether the name is another backend's."""
        owner = "fx" if native_name.startswith("torch.") else backend_of(native_name)
        return owner not in ("", self.name)

    def module(self) -> Any:
        return imported(f"{__name__}.{self.name}")

    def backend_class(self) -> Any:
        return getattr(self.module(), self.class_name)

    def blank(self, inputs: Any, variant: Any) -> Any:
        return self.backend_class().blank(inputs, **{self.setting: variant})


BACKENDS = {
    "onnx": BackendEntry(
        "onnx", "OnnxBackend", "onnxruntime", (".onnx", ".onnxtxt"), ("ModelProto",),
        ("onnx.", "com.microsoft."),
        "opset", (23, 13, 17, 11, 18, 24, 9, 20, 14, 21, 12, 15, 7, 10, 19),
    ),
    "fx": BackendEntry(
        "fx", "FxBackend", "torch", (".pt2", *PICKLE_SUFFIXES), ("ExportedProgram", "GraphModule"),
        ("aten.",), "dialect", ("default", "core", "functional"),
    ),
}  # fmt: skip


def installed_backends() -> list[str]:
    return [name for name, entry in BACKENDS.items() if find_spec(entry.runtime)]


def backend_named(name: str) -> BackendEntry:
    if name not in BACKENDS:
        hint = suggestion(name, BACKENDS) or f"; choose {' or '.join(BACKENDS)}"
        raise InputError(f"there is no backend '{name}'{hint}")
    if not find_spec(runtime := BACKENDS[name].runtime):
        raise InputError(f"the {name} backend needs {runtime}, which isn't installed")
    return BACKENDS[name]


def backend_of(native_name: str) -> str:
    """An empty string for a model's own domain or package, of which nothing is known here."""
    return next((n for n, each in BACKENDS.items() if native_name.startswith(each.prefixes)), "")


def open_model(model: Any, backend_class: Any = None, /, **options: Any) -> Any:
    """Open a path, `package.module:function`, ModelProto, ExportedProgram or GraphModule.

    The options are those of the backends' `open`. In `sizes`, inclusive bounds go by a dynamic
    size's symbol or by `INPUT:AXIS`. A host may give a subclass of the model's backend.
    """
    name = backend_name(model)
    if is_location(model) and not names_function(model):
        model = Path(model)
    if name == "fx" and find_spec("torch") is None:
        raise InputError(f"{model} needs PyTorch: pip install 'rewritelang[torch]'")
    opener = (backend_class or BACKENDS[name].backend_class()).open
    given = {key: each for key, each in options.items() if each is not None and each is not False}
    own = inspect.signature(opener).parameters
    for option in given:
        if option not in own and option in _FOREIGN_OPTIONS:
            raise InputError(_FOREIGN_OPTIONS[option])
    return opener(model, **{key: given[key] for key in given if key in own or key != "trust"})


def backend_name(model: Any) -> str:
    """Which backend opens the model, told without reading it."""
    if not is_location(model):
        classes = {cls.__name__ for cls in type(model).__mro__}
        for name, entry in BACKENDS.items():
            if classes.intersection(entry.model_classes):
                return name
        if "Module" in classes:
            raise InputError("a module has no graph yet: pass torch.export.export(module, inputs)")
        wanted = "a path, a ModelProto, an onnx_ir.Model, an ExportedProgram or a GraphModule"
        raise InputError(f"a model is {wanted}, not {type(model).__name__}")
    if names_function(model):
        return "fx"
    if not os.path.exists(path := Path(model)):
        raise InputError(f"there is no model file {path}")
    if not path.is_file():
        raise InputError(f"{path} isn't a file; a model is {_KINDS}")
    if not (name := _by_suffix(path)):
        raise InputError(f"{path} is no model file: a model is {_KINDS}")
    return name


def _by_suffix(path: Path) -> str:
    return next((n for n, each in BACKENDS.items() if path.suffix.lower() in each.suffixes), "")


def is_location(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def names_function(location: str | os.PathLike) -> bool:
    """Whether this is `package.module:function`. A file of that name comes first."""
    spelt_so = isinstance(location, str) and _FUNCTION.fullmatch(location)
    return bool(spelt_so) and not os.path.exists(location)


def names_model(location: str | os.PathLike) -> bool:
    return bool(_by_suffix(Path(location))) or names_function(location)
