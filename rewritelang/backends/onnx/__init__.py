"""The ONNX backend."""

from rewritelang.backends.onnx.backend import OnnxBackend
from rewritelang.backends.onnx.ops.schemas import known_operators, parameter_names

__all__ = ["OnnxBackend", "known_operators", "parameter_names"]
