"""Takes the borders of local functions away, so that rules match across them."""

from __future__ import annotations

from onnx import ModelProto

from rewritelang.errors import InputError


def inlined(proto: ModelProto) -> ModelProto:
    """A copy in which each call of a local function is its body."""
    from onnx import checker, inliner

    try:
        return inliner.inline_local_functions(proto)
    except (RuntimeError, checker.ValidationError) as error:
        raise InputError(f"its functions can't be inlined: {error}") from None
