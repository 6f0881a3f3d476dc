"""The commands and their options. Each imports what it needs itself, so that all start quickly."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rewritelang.backends import BACKENDS, names_model
from rewritelang.cli.terminal import Terminal
from rewritelang.errors import CheckError, InputError
from rewritelang.version import __version__

if TYPE_CHECKING:
    from rewritelang.api.rules import Rules

Decorator = Callable[[Any], Any]
_LOCATION = click.Path(readable=False)  # only so that shells complete it; checked on use
_NEIGHBOURHOOD = ("nth", "depth", "below")
_FILE = click.Path(readable=False, path_type=Path)


def _together(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _set_json(context: click.Context, _: click.Parameter, value: bool) -> None:
    if context.obj:  # there is none while a shell completes
        context.obj.as_json = value


def _assignments(
    *names: str, form: str, example: str, parse: Callable[..., Any], pattern: str, help: str
) -> Decorator:
    """A repeatable `NAME=VALUE`, as a dict. `parse` gets the groups of the value's `pattern`."""

    def collect(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for text in given:
            if (parts := re.fullmatch(f"(.+)=(?:{pattern})", text)) is None:
                raise click.BadParameter(f"'{text}' isn't {form}, as in {example}")
            name, value = parts[1], parse(*parts.groups()[1:])
            if found.setdefault(name, value) != value:
                raise click.BadParameter(f"'{name}' is given twice")
        return found

    settings = {"metavar": form.split()[-1], "help": f"{help} Repeatable."}
    return click.option(*names, multiple=True, callback=collect, **settings)  # type: ignore[arg-type]


def _size(*numbers: str | None) -> Any:
    exact, low, high = (int(each) if each else None for each in numbers)
    return (low, high) if exact is None else exact


def _shape(text: str) -> list[int | None]:
    return [None if size == "_" else int(size) for size in re.findall(r"\d+|_", text)]


def _flag(*names: str, help: str) -> Decorator:
    return click.option(*names, is_flag=True, help=help)


def _number(
    name: str, help: str, least: int = 0, most: int | None = None, **settings: Any
) -> Decorator:
    return click.option(name, type=click.IntRange(least, most), metavar="N", help=help, **settings)


def _names(name: str, metavar: str, help: str, *parameter: str) -> Decorator:
    return click.option(
        name, *parameter, multiple=True, metavar=metavar, help=f"{help} Repeatable."
    )


def _locations(metavar: str, required: bool = True) -> Decorator:
    return click.argument("locations", nargs=-1, required=required, type=_LOCATION, metavar=metavar)


_reporting = _together(
    click.option(
        "--json", is_flag=True, expose_value=False, callback=_set_json, help="Print JSON."
    ),
    click.pass_obj,
)
_choosing = _together(
    _names("--select", "NAME", "Use only these rules: a name or a glob."),
    _names("--ignore", "NAME", "Leave these rules out: a name or a glob."),
)
_opening = _together(
    _number("--opset", "Convert an ONNX model to this opset first.", least=1),
    _flag("--inline", help="Inline an ONNX model's local functions first."),
    _assignments(
        "--size",
        "sizes",
        form="NAME=N or NAME=LOW..HIGH",
        example="batch=1..",
        pattern=r"(\d{1,18})|(\d{0,18})\.\.(\d{0,18})",
        parse=_size,
        help="Bound a dynamic size (either end optional), or pin it with NAME=N.",
    ),
    _assignments(
        "--shape",
        "shapes",
        form="INPUT=SIZES",
        example="image=1,3,_,_",
        pattern=r"\[?((?:(?:\d{1,18}|_)(?:, ?|(?=\]?$)))*)\]?",
        parse=_shape,
        help="Pin an input's axes, as in x=1,3,224,224; _ leaves one as it is.",
    ),
    _names("--from", "VALUE", "Cut the model: these values become its inputs.", "cut_from"),
    _names("--to", "VALUE", "Cut the model: these values become its outputs.", "cut_to"),
    _assignments(
        "--rename",
        form="OLD=NEW",
        example="input.1=image",
        pattern="(.+)",
        parse=str,
        help="Rename an input or an output.",
    ),
    _flag("--training", help="Keep a PyTorch model's parameters and their gradients."),
    _flag("--trust", help="Allow a pickled GraphModule (.pt), which can run any code."),
)
_target = click.option(
    "--target", metavar="NAME", help="A target of RULES or of the library, or a file with one."
)
_optional = _flag("--all", "optional", help="Include the optional files in subfolders.")
_backends = click.option(
    "--backend",
    "backends",
    multiple=True,
    type=click.Choice(list(BACKENDS)),
    help="Only this backend. By default, all that are installed.",
)


def _load(
    locations: Sequence[str],
    select: Sequence[str],
    ignore: Sequence[str],
    optional: bool = False,
    target: str | None = None,
) -> Rules:
    from rewritelang.api.rules import load

    rules = load(*locations, optional=optional)
    everything = rules.aimed_at(target)
    unwanted = set(everything.names) - set(everything.ignore(*ignore).names)
    rules = rules.select(*select).aimed_at(target) if select else everything
    return rules.ignore(*unwanted.intersection(rules.names))


def _load_for(model: str, *choice: Any, target: str | None = None) -> Rules:
    """A model that a function makes brings its own operators."""
    rules = _load(*choice, target=target)  # type: ignore[misc]
    return _told_to_torch(rules, ["fx"]) if Path(model).suffix.lower() == ".pt2" else rules


def _told_to_torch(rules: Rules, backends: Sequence[str]) -> Rules:
    """The command imports no library of operators, so their declarations have to do."""
    declared = [rule.declared for rule in rules.declarations if rule.declared]
    if declared and "fx" in (backends or ["fx"]) and find_spec("torch"):
        from rewritelang.backends.fx.ops.declared import define_missing

        define_missing(declared)
    return rules


def _rules_and_model(arguments: Sequence[str]) -> tuple[Sequence[str], str]:
    *locations, model = arguments
    misplaced = next(filter(names_model, locations), None)
    if misplaced and names_model(model):
        raise InputError(f"{misplaced} and {model} are both models; name the output with -o")
    if misplaced:
        right = " ".join([*(each for each in arguments if each != misplaced), misplaced])
        raise InputError(f"the rules come first and the model last: {right}")
    if not locations and names_model(model):
        raise InputError(f"name rules before the model, such as the standard ones: std {model}")
    if not locations:
        raise InputError(f"name a model after the rules: {model} MODEL")
    return locations, model


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="%(prog)s %(version)s")
def commands() -> None:
    """Rewrite ONNX and PyTorch graphs with rules.

    \b
    RULES are .rw files, folders, or `std`, the standard library.
    MODEL is .onnx, .onnxtxt, .pt2, or package.module:function.
    The exit status is 0 when done, 1 if a check failed, and 2 for bad input.
    """


@commands.command()
@_locations("RULES... MODEL")
@click.option("-o", "--output", type=_FILE, help="By default model.rewritten.onnx, beside MODEL.")
@_flag("--dry-run", help="Do everything but write the model.")
@_flag("--no-verify", help="Don't run the original and the result to compare them.")
@click.option("--inputs", multiple=True, type=_FILE, help="Verify on this .npz file. Repeatable.")
@_number("--timeout", "Seconds that verification waits for one run.", least=1, most=999_999)
@_choosing
@_opening
@_target
@_flag("--allow-quantization-noise", help="Let rules change rounding ahead of a quantizer.")
@click.option(
    "--max-error", type=float, metavar="E", help="How far approximations may move the outputs."
)
@_flag("--smallest", help="Spend --max-error on the smallest file, and not on speed.")
@_names("--expect", "RULE[=N]", "Fail unless the rule fired (N times).")
@_names("--forbid", "OPERATOR", "Fail if this operator, neutral or native, remains.")
@click.option("--report", type=_FILE, help="Write an HTML page that shows the changes.")
@_flag("--profile", help="Show time and hits for each stage and rule.")
@_reporting
def apply(
    terminal: Terminal,
    locations: Sequence[str],
    select: Sequence[str],
    ignore: Sequence[str],
    target: str | None,
    **options: Any,
) -> None:
    """Rewrite a model, verify the result and write it."""
    locations, model = _rules_and_model(locations)
    from rewritelang.cli.applying import Application

    Application(model, **options).run(
        terminal, partial(_load_for, model, locations, select, ignore, target=target)
    )


@commands.command()
@_locations("RULES...")
@_backends
@_number("--examples", "Models for each rule and backend; by default 60 to 600.", least=1)
@_number("--seed", "Repeat the run that had this seed.")
@_number("--jobs", "Rules to test at once. By default, one for each core.", least=1)
@_choosing
@_optional
@_reporting
def fuzz(
    terminal: Terminal,
    examples: int | None,
    seed: int | None,
    jobs: int | None,
    backends: Sequence[str],
    **choice: Any,
) -> None:
    """Test each rule on generated ONNX and PyTorch models."""
    from rewritelang.cli.fuzzing import run_fuzzer

    rules = _told_to_torch(_load(**choice), backends)
    run_fuzzer(terminal, rules, backends, examples=examples, seed=seed, jobs=jobs)


@commands.command()
@_locations("RULES...")
@_backends
@_choosing
@_optional
@_reporting
def check(terminal: Terminal, backends: Sequence[str], **choice: Any) -> None:
    """Find mistakes in rules, and run their examples."""
    rules = _told_to_torch(_load(**choice), backends)
    with terminal.progress() as progress:
        checked = rules.check(
            backends=backends or None, progress=lambda *work: progress("checking", *work)
        )
    terminal.report(checked, checked.ok)


@commands.command()
@_locations("[RULES]...", required=False)
@_choosing
@_optional
@_reporting
def rules(terminal: Terminal, locations: Sequence[str], **choice: Any) -> None:
    """List the rules of a set, by default the standard one."""
    from rewritelang.tools.listing import list_rules

    terminal.report(list_rules(list(_load(locations or ["std"], **choice))))


@commands.command()
@click.argument("pattern")
@click.argument("model", type=_LOCATION)
@_number("--expect", "Fail unless there are exactly N matches.")
@_opening
@_reporting
def find(terminal: Terminal, pattern: str, model: str, expect: int | None, **opening: Any) -> None:
    """Search a model for a pattern such as 'relu(x)'."""
    from rewritelang.api import inspecting

    if names_model(pattern) and not names_model(model):
        raise InputError(f"the pattern comes first and the model last: '{model}' {pattern}")
    found = inspecting.find(pattern, model, **opening)
    terminal.report(found, ok := expect in (None, found.count))
    if not ok:
        raise CheckError(f"expected {expect}, but found {found.count}")


@commands.command()
@_locations("[RULES]... MODEL [NODE]")
@_number("--nth", "Which of an operator's nodes, from 1.", least=1)
@_number("--depth", "Levels of operators up to the node.", least=1)
@_number("--below", "Levels of operators after the node.", default=0)
@_opening
@_target
@_reporting
def show(terminal: Terminal, locations: Sequence[str], target: str | None, **options: Any) -> None:
    """Count operators, or print a node's surroundings as a rule.

    NODE is the name of a node or of its result, or an operator such as `rsqrt` or `onnx.Pow`.
    With --target, list what that lacks and what `std` and RULES can't lower.
    """
    from rewritelang.api import inspecting

    if target is None:
        if locations[2:]:
            raise InputError("name a model and at most one node; rules go with --target")
        terminal.report(inspecting.show(*locations, **options))
        return
    locations, model = _rules_and_model(["std", *locations])
    opening = {name: value for name, value in options.items() if name not in _NEIGHBOURHOOD}
    terminal.report(_load_for(model, locations, (), ()).fit(model, target, **opening))


@commands.command()
@click.argument("first", type=_LOCATION, metavar="MODEL")
@click.argument("second", type=_LOCATION, metavar="MODEL")
@click.option("--inputs", multiple=True, type=_FILE, help="Compare on this .npz file. Repeatable.")
@click.option("--max-error", type=float, metavar="E", help="How far the outputs may be apart.")
@_flag("--time", help="Also time both on their runtime, with its optimizations on.")
@_flag("--trust", help="Allow a pickled GraphModule (.pt), which can run any code.")
@_reporting
def diff(terminal: Terminal, first: str, second: str, **options: Any) -> None:
    """Compare two models: interface, operators, size, outputs."""
    from rewritelang.api import inspecting

    found = inspecting.diff(first, second, **options)
    terminal.report(found, found.ok)


@commands.command()
@_locations("RULES... MODEL")
@click.option("--rule", required=True, metavar="NAME", help="The rule to explain.")
@_choosing
@_opening
@_reporting
def explain(
    terminal: Terminal,
    locations: Sequence[str],
    rule: str,
    select: Sequence[str],
    ignore: Sequence[str],
    **opening: Any,
) -> None:
    """Say where a rule nearly matches, and what is in its way."""
    locations, model = _rules_and_model(locations)
    terminal.report(_load_for(model, locations, select, ignore).explain(model, rule, **opening))


@commands.command()
@_locations("RULES...")
@_flag("--check", help="Change nothing, and fail if a file would change.")
@_reporting
def fmt(terminal: Terminal, locations: Sequence[str], check: bool) -> None:
    """Lay rule files out in the canonical way."""
    from rewritelang.cli.formatting import format_files

    changed = list(map(str, format_files(locations, write=not check)))
    lines = [f"{'would reformat' if check else 'reformatted'} {path}" for path in changed]
    terminal.show("\n".join(lines), lambda: {"changed": changed}, ok=not (check and changed))


@commands.command()
@click.option("--stdio", is_flag=True, hidden=True, expose_value=False)  # some editors pass it
def lsp() -> None:
    """Serve editors over the Language Server Protocol."""
    from rewritelang.tools.lsp import serve

    serve()
