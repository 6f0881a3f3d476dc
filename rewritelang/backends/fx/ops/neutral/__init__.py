"""How ATen spells each neutral operator: its lifters, and beside those its emitter."""

from rewritelang.backends.forms import import_submodules

import_submodules(__name__, __path__)
