"""The HTML of a report. Everything from a model or a rule file goes through `_text`."""

import re
from html import escape
from importlib.resources import files
from pathlib import Path

from rewritelang.backends.files import replacing
from rewritelang.check.budget.findings import Approximation
from rewritelang.check.verdicts import Verdict
from rewritelang.rewrite.wording import counted, printable
from rewritelang.tools.report.drawing import svg
from rewritelang.tools.report.plot import plot
from rewritelang.tools.report.record import Report, RuleRecord

_STYLES = {Verdict.VERIFIED: "passed", Verdict.FAILED: "failed"}
_OPERATORS_SHOWN = 28
_USUAL_PARTS = re.compile(r"^(onnx|aten)\.|\.default$")


def write_page(report: Report, path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_text(page(report), encoding="utf-8", errors="backslashreplace")


def page(report: Report) -> str:
    """One page that needs no other file and runs no script."""
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    before, after = sum(report.before.values()), sum(report.after.values())
    share = f"{after / before - 1:+.0%}".replace("-", "−") if before else ""
    rewrites = sum(rule.count for rule in report.rules)
    style_class = _STYLES.get(report.verdict, "unchecked")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(report.model)} · rewritelang</title>
<style>{style}</style>
<h1>{_text(report.model)} <small>rewritten by rewritelang</small></h1>
<div class="cards">
<div><b>{before:,} → {after:,}</b>nodes <span>{share}</span></div>
<div><b>{counted(rewrites, "rewrite")}</b>by {counted(len(report.rules), "rule")}</div>
<div class="verdict {style_class}"><b>{report.verdict}</b><p>{_lines(report.verification)}</p></div>
</div>
{_budget(report.approximation) if report.approximation else ""}
<main>
<aside><h2>Operators</h2>{_operators(report)}{_cleanups(report)}</aside>
<section><h2>Rules</h2>{_rules(report)}</section>
</main>
</html>
"""


def _text(text: str) -> str:
    return escape(printable(text))


def _lines(text: str) -> str:
    return "\n".join(map(_text, text.expandtabs(4).split("\n")))


def _budget(found: Approximation) -> str:
    figure = (
        f"<figure>{plot(found)}<figcaption>The error as sites are added. The line is an estimate, "
        "the dots were run, and the large one was taken.</figcaption></figure>"
    )
    lists = "".join(
        f"<details><summary>{counted(len(names), 'site')} left exact {reason}</summary>"
        f"<p class=sites>{'<br>'.join(map(_text, names))}</p></details>"
        for reason, names in found.exact_sites().items()
        if names
    )
    text = _lines("\n".join([*found.figures(), *found.notes()]))
    return (
        f"<h2>Budget</h2><div class=budget><div>{figure}</div><div><p>{text}</p>{lists}</div></div>"
    )


def _operators(report: Report) -> str:
    """Those whose count changed most come first."""
    counts = [
        (kind, report.before.get(kind, 0), report.after.get(kind, 0))
        for kind in report.before | report.after
    ]
    counts.sort(key=lambda row: (-abs(row[1] - row[2]), -row[1], row[0]))
    largest = max((max(before, after) for _, before, after in counts), default=1)
    rows = [
        f"<tr><th>{_text(_USUAL_PARTS.sub('', kind))}<td>{before:,}"
        f"<td class={_trend(before, after)}>{after:,}<td class=bars>"
        f'<i style="width:{before / largest:.1%}"></i><i style="width:{after / largest:.1%}"></i>'
        for kind, before, after in counts
    ]
    shown, rest = "".join(rows[:_OPERATORS_SHOWN]), rows[_OPERATORS_SHOWN:]
    table = f"<table><tr class=head><th><td>before<td>after<td>{shown}</table>"
    more = f"<details><summary>{len(rest)} more</summary><table>{''.join(rest)}</table></details>"
    return table + more if rest else table


def _trend(before: int, after: int) -> str:
    return "same" if before == after else "fewer" if after < before else "more"


def _cleanups(report: Report) -> str:
    rows = "".join(f"<tr><th>{name}<td>{count:,}" for name, count in report.cleanups.items())
    return f"<h2>Clean-up</h2><table>{rows}</table>" if rows else ""


def _rules(report: Report) -> str:
    if not report.rules:
        return "<p>No rule fired. <code>rewritelang explain</code> says why.</p>"
    # The page opens on the rule that did the most.
    rules = sorted(report.rules, key=lambda rule: rule.count * (len(rule.after) - len(rule.before)))
    return "".join(_rule(rule, rule is rules[0]) for rule in rules)


def _rule(rule: RuleRecord, is_open: bool) -> str:
    tags = "".join(f"<em>assumes {level}</em>" for level in rule.assumptions)
    figures = "".join(
        f"<figure><figcaption>{when}</figcaption>{svg(boxes, f'{rule.name}, {when}')}</figure>"
        for when, boxes in (("before", rule.before), ("after", rule.after))
    )
    sites = "".join(
        f"<tr><th>{_text(site.node)}<td>{_text(site.kind)}<td>{_text(site.location)}"
        for site in rule.sites
    )
    listed = "" if len(rule.sites) == rule.count else f"The first {len(rule.sites)} of "
    return (
        f"<details class=rule{' open' * is_open}><summary><b>{rule.count:,}×</b>"
        f"<code>{_text(rule.name)}</code><span>{_text(rule.description)}</span>{tags}</summary>"
        f"<div class=figures>{figures}</div>"
        f"<details><summary>{listed}{counted(rule.count, 'site')}</summary>"
        f"<table class=sites>{sites}</table></details>"
        f"<details><summary>The rule</summary><pre>{_lines(rule.text)}</pre></details></details>"
    )
