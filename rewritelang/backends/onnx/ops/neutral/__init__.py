"""How ONNX spells each neutral operator: its lifter, and beside that its emitter.

A lifter takes the node's inputs by position and its attributes by name, so that a list which
moved from an attribute to an input needs no second lifter. An attribute that it doesn't name has
to be at its default. It gives the operator's name and arguments, or raises `Unknown`.
An emitter takes those, and adds one node or raises `Refused`.
"""

from rewritelang.backends.forms import import_submodules

import_submodules(__name__, __path__)
