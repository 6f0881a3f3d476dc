"""ONNX nodes as neutral operators.

A reader takes the node's inputs by position and its attributes by name, so that a list which
moved from an attribute to an input needs no second reader. An attribute that it doesn't name has
to be at its default. It gives the operator's name and arguments, or raises `Unknown`.
"""

from rewritelang.backends.onnx.readers import arithmetic, layout, reshape, windows
from rewritelang.backends.onnx.readers.registry import ints, read, sizes

__all__ = ["arithmetic", "ints", "layout", "read", "reshape", "sizes", "windows"]
