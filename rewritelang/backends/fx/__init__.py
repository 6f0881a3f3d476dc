"""The PyTorch FX backend. Importing it imports torch."""

from rewritelang.backends.fx.backend import FxBackend
from rewritelang.backends.fx.ops.names import known_operators, parameter_names, register

__all__ = ["FxBackend", "known_operators", "parameter_names", "register"]
