"""Where a result may be written. All of it can be told before any work is done."""

import os
from pathlib import Path
from typing import Any

from rewritelang.backends import BACKENDS, backend_name, is_location, names_function
from rewritelang.errors import InputError
from rewritelang.hosts import host_of


def default_output(model: str) -> Path:
    """`model.rewritten.onnx` beside the input; for `package.module:function`, in this folder."""
    if names_function(model):
        return Path(f"{model.partition(':')[2]}.rewritten.pt2")
    path = Path(model)
    return path.with_suffix(f".rewritten{path.suffix}")


def check_output(path: Path, model: Any) -> None:
    """Refuse a path that can't take the rewritten `model`, or would take the model's place."""
    check_writable(path)
    if is_location(model) and os.path.exists(model) and path.exists() and path.samefile(model):
        raise InputError(f"{path} is the input, which is never altered; name another output")
    if path.suffix.lower() not in (suffixes := _suffixes(model)):
        endings = " or ".join(suffixes)
        raise InputError(f"can't write {path}: the format stays, so the name ends in {endings}")


def check_writable(path: Path) -> None:
    if os.path.isdir(path):
        raise InputError(f"can't write {path}: it is a folder")
    if not os.path.isdir(path.parent):
        raise InputError(f"can't write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise InputError(f"can't write {path}: no permission for the folder {path.parent}")


def _suffixes(model: Any) -> tuple[str, ...]:
    name = "onnx" if host_of(model) == "onnx_ir" else backend_name(model)
    if name != "fx":
        return BACKENDS[name].suffixes
    if is_location(model):
        is_program = names_function(model) or Path(model).suffix.lower() == ".pt2"
    else:
        is_program = hasattr(model, "graph_signature")
    return (".pt2",) if is_program else (".pt", ".pth")
