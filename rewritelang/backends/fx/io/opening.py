"""Turns whatever the user names as a model into a source."""

import dataclasses
import pkgutil
import sys
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from rewritelang.backends import names_function
from rewritelang.backends.fx.io.modules import module_source
from rewritelang.backends.fx.io.programs import program_source
from rewritelang.backends.fx.io.source import Source
from rewritelang.errors import InputError


def open_source(model: Any, trust: bool) -> Source:
    if isinstance(model, ExportedProgram):
        return program_source(model, {})
    if isinstance(model, fx.GraphModule):
        return module_source(model)
    if isinstance(model, str) and names_function(model):
        return _built_by(model)
    if isinstance(model, str | Path):
        return _from_file(Path(model), trust)
    raise InputError(
        f"a {type(model).__name__} has no graph to rewrite; "
        "pass it through torch.export.export or torch.fx.symbolic_trace first"
    )


def _from_file(path: Path, trust: bool) -> Source:
    from rewritelang.backends.fx.archive import loader

    if path.suffix.lower() == ".pt2":
        return program_source(*loader.load_archive(path))
    if not trust:
        raise InputError(
            f"{path} would be unpickled, which can run any code; pass --trust if you trust it, "
            "or save the model with torch.export.save"
        )
    return module_source(loader.load_pickled(path))


def _built_by(name: str) -> Source:
    """`package.module:function` returns a module, its example inputs and perhaps dynamic shapes."""
    sys.path.insert(0, directory := str(Path.cwd()))
    try:
        built = pkgutil.resolve_name(name)()
    except Exception as failure:  # the user's own code
        raise InputError(f"{name} failed: {type(failure).__name__}: {failure}") from None
    finally:
        sys.path.remove(directory)
    fits = isinstance(built, tuple) and len(built) in (2, 3)
    if not fits or not isinstance(built[0], torch.nn.Module):
        raise InputError(
            f"{name} must return (module, example_inputs), then perhaps dynamic_shapes"
        )
    module, examples, dynamic_shapes = built[0], built[1], built[2] if built[2:] else None
    kwargs = examples if isinstance(examples, dict) else {}
    args = () if kwargs else examples if isinstance(examples, tuple | list) else (examples,)
    try:
        program = torch.export.export(module, tuple(args), kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as failure:  # likewise
        raise InputError(f"torch can't export the module from {name}: {failure}") from None
    source = program_source(program, {})
    return dataclasses.replace(source, trained=source.trained or module.training)
