"""Rewrite ONNX and PyTorch graphs with one file of fuzz-tested rules.

Names are imported on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rewritelang.version import __version__ as __version__

if TYPE_CHECKING:
    from rewritelang.api.inspecting import diff as diff
    from rewritelang.api.inspecting import find as find
    from rewritelang.api.inspecting import show as show
    from rewritelang.api.result import Result as Result
    from rewritelang.api.rules import Rules as Rules
    from rewritelang.api.rules import load as load
    from rewritelang.api.rules import parse as parse
    from rewritelang.check.verify import Mismatch as Mismatch
    from rewritelang.check.verify import Verification as Verification
    from rewritelang.errors import CheckError as CheckError
    from rewritelang.errors import InputError as InputError
    from rewritelang.errors import RewritelangError as RewritelangError
    from rewritelang.errors import RuleError as RuleError
    from rewritelang.rewrite.targets.leftovers import TargetMissed as TargetMissed

_EXPORTS = {
    "rewrite.targets.leftovers": ("TargetMissed",),
    "api.inspecting": ("diff", "find", "show"),
    "api.result": ("Result",),
    "api.rules": ("Rules", "load", "parse"),
    "errors": ("CheckError", "InputError", "RewritelangError", "RuleError"),
    "check.verify": ("Mismatch", "Verification"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
