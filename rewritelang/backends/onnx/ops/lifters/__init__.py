"""ONNX nodes as neutral operators.

A lifter takes the node's inputs by position and its attributes by name, so that a list which
moved from an attribute to an input needs no second lifter. An attribute that it doesn't name has
to be at its default. It gives the operator's name and arguments, or raises `Unknown`.
"""

from rewritelang.backends.onnx.ops.lifters import arithmetic, layout, reshape, windows
from rewritelang.backends.onnx.ops.lifters.registry import ints, lift, sizes

__all__ = ["arithmetic", "ints", "layout", "lift", "reshape", "sizes", "windows"]
