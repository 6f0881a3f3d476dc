"""The mistakes in the text that is being edited."""

from pathlib import Path

from rewritelang.check.fuzz import installed_backends
from rewritelang.errors import Diagnostic, InputError, RuleError, Source, Span
from rewritelang.lang.compile.loader import rules_from_text
from rewritelang.lang.syntax import tree
from rewritelang.lang.syntax.parser import parse_file
from rewritelang.tools.natives import misspelt_natives, misspelt_operators


def diagnostics(source: Source, path: Path | None) -> list[Diagnostic]:
    """Each has a span in this text: a mistake in an imported file is shown at the import."""
    try:
        rules = rules_from_text(source.text, source.name, path)
        backends = installed_backends()
        found = list(misspelt_natives([*rules, *rules.declarations], backends))
        found += misspelt_operators(rules.targets.values(), backends)
    except RuleError as error:
        found = error.diagnostics
    except InputError as error:
        return [Diagnostic(_import_of(source, str(error)), str(error))]
    return [
        each
        if each.span.source.name == source.name
        else Diagnostic(_import_of(source, each.span.source.name), f"{each.span}: {each.message}")
        for each in found
    ]


def _import_of(source: Source, mention: str) -> Span:
    """The import of the file that is mentioned; the first, if that file was reached indirectly."""
    imports = [item for item in parse_file(source)[0].items if isinstance(item, tree.Import)]
    direct = [item for item in imports if Path(item.path).name in mention]
    return next((item.span for item in (*direct, *imports)), Span(source, 0, 0))
