"""Checks rewrites one by one, by running what each removes against what it adds."""

from collections.abc import Callable, Collection, Hashable

from rewritelang.check.verify.activations import Activations
from rewritelang.check.verify.findings import Mismatch, TrustedSites, UncheckedSite, Verification
from rewritelang.check.verify.inputs import Arrays
from rewritelang.check.verify.region import converted_nodes, sides_of
from rewritelang.check.verify.site_run import Finding, SiteRun
from rewritelang.ir import Node
from rewritelang.ir.backend import Backend
from rewritelang.rewrite.change import BRANCHING, FOLDING, Change
from rewritelang.rewrite.sites import Site

CONVERSION = "the conversion"


def blame(backend: Backend, change: Change, what: str) -> Mismatch:
    site = _site_of(backend, change)
    rule = change.rule
    who = f"rule '{rule.name}' ({rule.span})" if rule else f"the engine's step '{change.name}'"
    return Mismatch(f"{who} is wrong at node {site}: {what}", change.name, site.node)


def _site_of(backend: Backend, change: Change) -> Site:
    return Site.of(backend, change.root.origin if change.old else next(iter(change.matched)))


def assumptions_of(change: Change) -> Collection[str]:
    """Without a budget, an approximation may be off by no more than rounding."""
    if change.rule is None:
        return ["rounding"] * (change.name == FOLDING)
    return change.rule.assumptions | ({"rounding"} if change.rule.is_inexact else set())


class SiteChecker:
    """Observes a run of the engine, and raises `Mismatch` at the first bad rewrite.

    Each site is checked just before it is made, so nothing of it has to be kept. With the
    model's `inputs`, sites are run on the arrays that reach them; otherwise on made-up ones.
    Where the whole model agreed, only the `wanted` ones are, and last digits are forgiven.

    `rounded` are the loaded nodes whose results may round otherwise now. `deliberate` are the
    rules that changed a result as they say they may, or that say so and couldn't be run.
    """

    def __init__(
        self,
        backend: Backend,
        found: Verification,
        inputs: Arrays | None,
        wanted: Callable[[Change], bool] | None = None,
    ) -> None:
        self._backend = backend
        self._found = found
        self._activations = None if inputs is None else Activations(backend, inputs)
        self._wanted = wanted
        self._findings: dict[Hashable, Finding] = {}
        self.rounded: dict[Node, None] = {}
        self.deliberate: set[str] = set()

    def observe(self, change: Change) -> None:
        if not change.old or (self._wanted and not self._wanted(change)):
            return
        assumptions = assumptions_of(change)
        trusted = "trusted" in assumptions
        finding = self._finding(change)
        difference, unchecked, broken, *_ = finding
        is_idle = not (difference.deviation or unchecked or broken) and self._is_main(change)
        if (trusted and not is_idle) or finding.made_finite:
            self.deliberate.add(change.name)
        if "rounding" in assumptions and (change.rule or difference.deviation):
            self.rounded.update((node.origin, None) for node in (*change.dying, change.root))
        if unchecked or (broken and trusted):
            reason = unchecked or f"the replacement can't be run: {broken}"
            node = _site_of(self._backend, change).node
            self._found.unchecked.append(UncheckedSite(change.name, node, reason))
        elif trusted:
            sites = self._found.trusted.setdefault(change.name, TrustedSites())
            sites.sites += 1
            sites.deviation = max(sites.deviation, difference.deviation)
        elif finding.fault:
            raise blame(self._backend, change, finding.fault + _hint(change, finding))
        else:
            self._found.sites_checked += 1

    def check_conversion(self, given: Backend) -> None:
        """Before any rewrite. A node that stays as it was needs no run that can't be had."""
        for before, after in converted_nodes(given, self._backend):
            finding = self._on_made_up(SiteRun(before, after, ["rounding"]))
            node, site = before.nodes[0], Site.of(given, before.nodes[0])
            is_kept = [(each.kind, each.attrs) for each in after.nodes] == [(node.kind, node.attrs)]
            if finding.fault:
                raise Mismatch(f"{CONVERSION} is wrong at node {site}: {finding.fault}")
            if not finding.unchecked:
                self._found.sites_checked += not is_kept
            elif not is_kept:
                self._found.unchecked.append(
                    UncheckedSite(CONVERSION, site.node, finding.unchecked)
                )

    def _finding(self, change: Change) -> Finding:
        if change.name == BRANCHING:
            return Finding(unchecked="the branch's nodes are moved as they are")
        assumptions = assumptions_of(change)
        site_run = SiteRun(*sides_of(self._backend, change), assumptions, not self._wanted)
        has_data = any(value.contents is None for value in site_run.before.inputs)
        if not (self._activations and change.rule and has_data and self._is_main(change)):
            return self._on_made_up(site_run)
        real = site_run.on_activations(self._activations)
        if real.unchecked:
            return self._on_made_up(site_run)
        if real.is_empty and not real.fault and (made_up := self._on_made_up(site_run)).fault:
            return made_up
        # What is small beside these very numbers may be no rounding: 0.05 beside 1000.
        is_slight = real.difference.deviation and not real.fault and "trusted" not in assumptions
        if is_slight and site_run.key is not None and (made_up := self._on_made_up(site_run)).fault:
            return made_up
        return real

    def _is_main(self, change: Change) -> bool:
        return change.graph is self._backend.graphs[0]

    def _on_made_up(self, site_run: SiteRun) -> Finding:
        if site_run.key is None or site_run.key not in self._findings:
            self._findings[site_run.key] = site_run.on_made_up_inputs()
        return self._findings[site_run.key]


def _hint(change: Change, finding: Finding) -> str:
    if change.rule and finding.broken:
        return "; if only your own runtime has it, say `assume trusted`"
    if change.rule and change.rule.close:
        return "; the rule approximates, so give the error that you accept with --max-error"
    if change.rule and not change.rule.assumptions and finding.difference.deviation < 1e-6:
        return "; if that is meant, say `assume rounding`"
    return ""
