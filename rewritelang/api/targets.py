"""Finds a target by its name, and the rules that lead to it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from rewritelang.backends import BACKENDS
from rewritelang.errors import InputError, suggestion
from rewritelang.lang.compile.loader import load_rules
from rewritelang.lang.compile.rule import LOWERING_PHASES, Rule, RuleSet
from rewritelang.lang.compile.target import Target
from rewritelang.lang.sources import standard_library

_DECLARATION = "target.rw"  # in the library's folder of the target's name, beside its own rules


def find_target(name: str, declared: Mapping[str, Target]) -> tuple[Target, list[Rule]]:
    """`name` is one of `declared`, one of the library's, or a file that declares just one."""
    if not isinstance(name, str):
        raise InputError(f"a target is given by its name, not as {name!r}")
    shipped = sorted(path.parent.name for path in standard_library().glob(f"*/{_DECLARATION}"))
    if name in declared:
        found = RuleSet([], {}, {name: declared[name]})
    elif name in shipped:
        found = load_rules([f"std/{name}"])
    elif name.lower().endswith(".rw"):
        found = load_rules([name])
        if len(found.targets) != 1:
            raise InputError(f"{name} declares {len(found.targets)} targets; name one of them")
    else:
        known = list(dict.fromkeys([*declared, *shipped]))
        hint = suggestion(name, known) or f"; there are {', '.join(known)}"
        raise InputError(f"there is no target '{name}'{hint}")
    (target,) = found.targets.values()
    # Editing the border means opening the model twice, which only a limit on dtypes may ask for.
    useful = (rule for rule in _lowerings() if target.dtypes or not rule.edits_border)
    return target, [*found, *useful]


def require_operators_for(backend: str, target: Target) -> None:
    if target.operators and all(map(BACKENDS[backend].lacks, target.operators)):
        raise InputError(
            f"target {target.name} lists only another framework's operators; "
            "neutral names such as `add` serve both"
        )


@cache
def _lowerings() -> list[Rule]:
    return load_rules([f"std/{phase}" for phase in LOWERING_PHASES])
