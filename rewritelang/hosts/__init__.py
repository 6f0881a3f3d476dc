"""Adapters that run rules inside other tools. Each imports its host, and only when it is used."""

from __future__ import annotations

import re
from importlib import import_module, metadata
from types import ModuleType
from typing import Any, NamedTuple

from rewritelang.errors import InputError


class _Host(NamedTuple):
    """`package` is served from version `oldest` up to, but without, `unknown`."""

    package: str
    oldest: tuple[int, int]
    unknown: tuple[int, int]


_HOSTS = {
    "inductor": _Host("torch", (2, 13), (2, 15)),
    "executorch": _Host("executorch", (1, 4), (2, 0)),
    "onnx_ir": _Host("onnx_ir", (1, 0), (2, 0)),
}


def host_of(model: Any) -> str:
    """The host whose adapter has to open the model, if any; told without importing it."""
    classes = {(cls.__module__.split(".")[0], cls.__name__) for cls in type(model).__mro__}
    if classes & {("onnx_ir", "Model"), ("torch", "ONNXProgram")}:
        return "onnx_ir"
    return (
        "executorch" if ("torch", "ExportedProgram") in classes and model.dialect == "EDGE" else ""
    )


def adapter(name: str) -> ModuleType:
    """Raises `InputError` if the host is missing, or of a version that isn't served."""
    package, oldest, unknown = _HOSTS[name]
    wanted = f"pip install '{package}>={_dotted(oldest)},<{_dotted(unknown)}'"
    try:
        import_module(package)
        version = metadata.version(package)
        if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) < unknown:
            raise InputError(f"{package} {version} isn't supported: {wanted}")
        return import_module(f"{__name__}.{name}")
    except ImportError as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"this needs {package} ({reason}): {wanted}") from None


def _dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
