"""The user's sample inputs, which may be those of the model as it came or as it was edited."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rewritelang.api.opening import open_model
from rewritelang.check.verify.inputs import Arrays, Given, given_arrays
from rewritelang.errors import InputError
from rewritelang.ir.backend import Backend
from rewritelang.ir.semantics import CannotRun


def arrays_for(given: Given, backend: Backend, model: Any, opening: Mapping[str, Any]) -> Arrays:
    """One for each input of `backend`, which is `model` as opened with these options."""
    inputs = backend.graphs[0].inputs
    try:
        return given_arrays(given, inputs)
    except InputError as misfit:
        cut_from, rename = opening.get("cut_from"), opening.get("rename") or {}
        if not (cut_from or rename or opening.get("cut_to")):
            raise
        uncut: Any = {**opening, "shapes": None, "cut_from": (), "cut_to": (), "rename": None}
        uncut["adapt"] = None
        own = open_model(model, **uncut).graphs[0].inputs
        try:
            arrays = dict(zip((value.name for value in own), given_arrays(given, own)))
        except InputError:
            raise misfit from None
    if cut_from:
        arrays = _computed(open_model(model, **uncut | {"cut_to": cut_from}), arrays)
    renamed = {rename.get(name, name): array for name, array in arrays.items()}
    return given_arrays({v.name: renamed[v.name] for v in inputs if v.name in renamed}, inputs)


def _computed(head: Backend, arrays: Mapping[str, Any]) -> dict[str, Any]:
    try:
        outputs = head.runner(original=True)([arrays[v.name] for v in head.graphs[0].inputs])
    except CannotRun as reason:
        raise InputError(f"the original model rejects the given inputs: {reason}") from None
    return dict(zip(head.output_names(), outputs))
