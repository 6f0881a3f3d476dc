"""What a model's name says of it."""

import os
import re
from pathlib import Path
from typing import Any

ONNX_SUFFIXES = (".onnx", ".onnxtxt")
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".ptl", ".jit", ".torchscript")
TORCH_SUFFIXES = (".pt2", *PICKLE_SUFFIXES)
_FUNCTION = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
KINDS = ".onnx, .onnxtxt, .pt2 or package.module:function"


def is_location(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def names_function(location: str | os.PathLike) -> bool:
    """Whether this is `package.module:function`. A file of that name comes first."""
    spelt_so = isinstance(location, str) and _FUNCTION.fullmatch(location)
    return bool(spelt_so) and not os.path.exists(location)


def names_model(location: str | os.PathLike) -> bool:
    suffix = Path(location).suffix.lower()
    return suffix in ONNX_SUFFIXES + TORCH_SUFFIXES or names_function(location)
