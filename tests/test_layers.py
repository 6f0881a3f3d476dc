"""Imports run downward only and never in a circle, also in functions and under TYPE_CHECKING."""

import ast
import graphlib
from pathlib import Path

import rewritelang

PACKAGE = Path(rewritelang.__file__).parent
# Lowest first. A module may import from its own part and from the layers below it.
LAYERS = [
    {"errors", "interrupts", "threads", "version"},
    {"ir"},
    {"lang"},
    {"rewrite"},
    {"backends"},
    {"check"},
    {"tools", "hosts"},
    {"api", "testing"},
    {"pytest_plugin"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in FILES else node.module


IMPORTS = {name: set(imported_by(path)) for name, path in FILES.items()}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def test_imports_run_downward():
    upward = [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        for other in others & FILES.keys()
        if part_of(other) != part_of(module) and LEVELS[part_of(other)] >= LEVELS[part_of(module)]
    ]
    assert not upward


def test_no_import_runs_in_a_circle():
    order = graphlib.TopologicalSorter({k: v & FILES.keys() for k, v in IMPORTS.items()})
    assert set(order.static_order()) == set(FILES)


def test_the_backends_do_not_import_each_other():
    for own, other in [("onnx", "fx"), ("fx", "onnx")]:
        inside = [name for name in FILES if name.startswith(f"rewritelang.backends.{own}")]
        imported = set().union(*map(IMPORTS.get, inside))
        assert not [name for name in imported if name.startswith(f"rewritelang.backends.{other}")]


def test_the_layers_below_the_backends_import_no_framework():
    for module, others in IMPORTS.items():
        if LEVELS[part_of(module)] < LEVELS["backends"]:
            assert not {name.split(".")[0] for name in others} & {"onnx", "onnxruntime", "torch"}
