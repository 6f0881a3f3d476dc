"""A set of rules, and all that can be done with one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from inspect import signature
from typing import TYPE_CHECKING, Any

from rewritelang import hosts
from rewritelang.api.job import Job, listed_inputs
from rewritelang.api.opening import Size, open_model
from rewritelang.api.result import Result
from rewritelang.api.targets import find_target
from rewritelang.backends import is_location
from rewritelang.errors import InputError, suggestion
from rewritelang.lang.compile.loader import library_operators, load_rules, rules_from_text
from rewritelang.lang.compile.rule import LOWERING_PHASES, Rule, RuleSet
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.run import Options
from rewritelang.rewrite.targets.leftovers import Leftover, TargetMissed

if TYPE_CHECKING:
    from rewritelang.check.fuzz import FuzzReport, Operators, RuleResult, Transform
    from rewritelang.check.verify.inputs import Given
    from rewritelang.lang.compile.target import Target
    from rewritelang.tools.explain import Explanation
    from rewritelang.tools.fit import Fit
    from rewritelang.tools.lint import Checked


def load(*locations: str | os.PathLike, optional: bool = False) -> Rules:
    """The rules of `.rw` files, folders and `std`, the library that comes with the package.

    `optional` also takes the optional files in subfolders.
    """
    if not locations:
        raise InputError('name a rule file, a folder or "std"')
    return Rules(load_rules(locations, everything=optional))


def parse(text: str) -> Rules:
    """The rules in a string."""
    return Rules(rules_from_text(text))


class Rules:
    """Checked rules in order of precedence. Immutable; `+` joins two sets."""

    def __init__(self, rules: Iterable[Rule], target: Target | None = None) -> None:
        """`target` is the one that the rules are aimed at."""
        self._rules = rules if isinstance(rules, RuleSet) else RuleSet(rules, {})
        self.target = target

    def _with(self, rules: Iterable[Rule], target: Target | None = None) -> Rules:
        own = self._rules
        return Rules(RuleSet(rules, own.operators, own.targets), target or self.target)

    @property
    def declarations(self) -> Rules:
        """For each operator that these files declare, the rule from a call to its meaning."""
        return Rules(self._rules.declarations)

    @property
    def lowerings(self) -> Rules:
        """Those and the library's. They are in phase `lower`, and fire only if they are applied."""
        return Rules(RuleSet([], {**library_operators(), **self._rules.operators}).declarations)

    @property
    def names(self) -> list[str]:
        return [rule.name for rule in self._rules]

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __repr__(self) -> str:
        return f"<{len(self)} rules>"

    def __add__(self, other: Rules) -> Rules:
        if both := set(self.names) & set(other.names):
            raise InputError(f"both sets have a rule named '{min(both)}'")
        ours, theirs = self._rules.operators, other._rules.operators
        for name in sorted(ours.keys() & theirs.keys()):
            if _texts(ours[name]) != _texts(theirs[name]):
                raise InputError(f"the two sets declare the operator '{name}' differently")
        if both := self._rules.targets.keys() & other._rules.targets.keys():
            raise InputError(f"both sets have a target named '{min(both)}'")
        targets = self._rules.targets | other._rules.targets
        joined = RuleSet([*self, *other], {**ours, **theirs}, targets)
        return Rules(joined, self.target or other.target)

    def aimed_at(self, target: str | None) -> Rules:
        """With the target's own rules and all lowerings, unless their names are taken."""
        if target is None:
            return self
        found, further = find_target(target, self._rules.targets)
        rules = {rule.name: rule for rule in (*self.lowerings, *reversed(further), *self)}
        return self._with(rules.values(), found)

    @property
    def active(self) -> list[Rule]:
        """Those that run: without a target, nothing would say where to legalize."""
        return [rule for rule in self if self.target or rule.phase != LOWERING_PHASES[-1]]

    def select(self, *names: str) -> Rules:
        """Only these rules. A name may be a glob, and has to match some rule."""
        chosen = self._matching(names)
        return self._with(rule for rule in self if rule.name in chosen)

    def ignore(self, *names: str) -> Rules:
        """All but these rules. A name may be a glob, and has to match some rule."""
        dropped = self._matching(names)
        return self._with(rule for rule in self if rule.name not in dropped)

    def _matching(self, globs: Iterable[str]) -> set[str]:
        found: set[str] = set()
        for glob in globs:
            if not (names := [name for name in self.names if fnmatchcase(name, glob)]):
                raise InputError(f"there is no rule '{glob}'{suggestion(glob, self.names)}")
            found.update(names)
        return found

    def apply(
        self,
        model: Any,
        *,
        verify: bool = True,
        inputs: Given | Sequence[Given] = (),
        timeout: float | None = None,
        opset: int | None = None,
        inline: bool = False,
        sizes: Mapping[str, Size] | None = None,
        shapes: Mapping[str, Sequence[int | None]] | None = None,
        cut_from: Sequence[str] = (),
        cut_to: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
        target: str | None = None,
        training: bool = False,
        example_inputs: Any = None,
        trust: bool = False,
        allow_quantization_noise: bool = False,
        max_error: float | None = None,
        smallest: bool = False,
    ) -> Result:
        """Rewrite a path, or a model of onnx, onnx_ir or torch, leaving it as it was.

        Verification raises `Mismatch`. It runs on `inputs` (arrays by name, an .npz file, or a
        list of those), or else on made-up ones, for at most `timeout` seconds a run.
        `opset` converts an ONNX model first, and `inline` replaces the calls of its local functions
        by their bodies. `sizes` gives dynamic sizes a number, or bounds such as `(1, None)`.
        `shapes` pins an input's axes, `cut_from` and `cut_to` make values the inputs and the
        outputs, and `rename` gives those other names.
        `target` lowers the model to what that declares, or raises `TargetMissed`.
        `training` keeps a PyTorch model's parameters and their gradients.
        `example_inputs` type a traced module, and `trust` allows a pickled one.
        `allow_quantization_noise` lets rules change rounding ahead of a quantizer.
        `max_error` is how far rules that approximate may move the outputs. It is spent on
        speed, or with `smallest` on size.
        """
        given = listed_inputs(inputs)
        if given and not verify:
            raise InputError("inputs are only used to verify, which is switched off")
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e6):
            raise InputError(f"the timeout is a number of seconds above 0, not {timeout!r}")
        opening = {
            "sizes": sizes,
            "shapes": shapes,
            "cut_from": cut_from,
            "cut_to": cut_to,
            "rename": rename,
            "training": training,
            "opset": opset,
            "inline": inline,
            "example_inputs": example_inputs,
            "trust": trust,
        }
        rules = self.aimed_at(target)
        options = Options(
            allow_quantization_noise=allow_quantization_noise,
            max_error=max_error,
            target=rules.target,
        )
        job = Job(
            rules.active, model, given if verify else None, options, timeout, smallest, **opening
        )
        with job:
            result = job.rewrite()
            job.finish(result)
        if not is_location(model):
            _ = result.model  # built now, since the caller may go on to change the argument
        return result

    def fit(self, model: Any, target: str, **opening: Any) -> Fit:
        """What a target lacks of the model, and what lowering would leave. Opens it as `apply`."""
        from rewritelang.tools.fit import fit

        rules = self.aimed_at(target)
        assert rules.target is not None
        job = Job(rules.active, model, None, Options(target=rules.target), **opening)
        left: Sequence[Leftover] = ()
        try:
            job.rewrite()
        except TargetMissed as missed:
            left = missed.left
        fired = [rule for rule in rules if rule.name in job.outcome.counts]
        return fit(open_model(model, **opening, target=rules.target), rules.target, fired, left)

    def explain(self, model: Any, rule: str, **opening: Any) -> Explanation:
        """Where and why one rule misses, with the others at work. Opens the model as `apply`."""
        from rewritelang.tools.explain import explain

        self._matching([rule])
        return explain(open_model(model, **opening), self._rules, rule)

    def check(
        self,
        *,
        backends: Sequence[str] | None = None,
        operators: Operators | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Checked:
        """Mistakes that need no model, and the rules' own examples. The result has `ok`.

        `operators` is as for `fuzz`. `progress` is told the rules done and in all.
        """
        from rewritelang.tools.lint import check

        targets = self._rules.targets.values()
        return check(self._with_declarations(), backends, progress, operators, targets)

    def fuzz(
        self,
        *,
        backends: Sequence[str] | None = None,
        examples: int | None = None,
        seed: int | None = None,
        jobs: int | None = None,
        operators: Operators | None = None,
        remember: bool = True,
        on_result: Callable[[RuleResult], None] | None = None,
        transform: Transform | None = None,
    ) -> FuzzReport:
        """Test each rule on generated models. The report has `ok` and `raise_on_failure()`.

        `operators` has a NumPy function, by name, for each operator that no runtime knows.
        With `remember`, cases that failed are stored, and tried first next time. `transform`, a
        function from model to model, is tested in place of the rules: on their models and on near
        misses, under their assumptions.
        """
        from rewritelang.check.fuzz import fuzz_rules

        rules = self if transform else self._with_declarations()
        return fuzz_rules(
            rules, backends, examples, seed, jobs, on_result, remember, operators, transform
        )

    def _with_declarations(self) -> list[Rule]:
        return [*self, *(each for each in self.declarations if each.name not in self.names)]

    def backend(
        self,
        compiler: str | Callable[..., Any] | None = None,
        *,
        allow_quantization_noise: bool = False,
    ) -> Callable[..., Any]:
        """A backend for `torch.compile` that applies these rules, unverified, to each graph.

        `compiler` is the backend that then compiles it, such as "inductor". Without one, the
        forward and the backward graph are rewritten and run eagerly.
        """
        inductor = hosts.adapter("inductor")
        from rewritelang.backends.fx.compiler import compile_backend

        options = Options(allow_quantization_noise=allow_quantization_noise)
        if compiler is None:
            return compile_backend(lambda graphs: rewrite(graphs, self.active, options))
        return inductor.RewritingBackend(inductor.InductorPass(self.active, options), compiler)

    def inductor_pass(self, *, allow_quantization_noise: bool = False) -> Any:
        """A pass for Inductor's pre-grad, joint and post-grad hooks. It doesn't verify."""
        options = Options(allow_quantization_noise=allow_quantization_noise)
        return hosts.adapter("inductor").InductorPass(self.active, options)

    def executorch_pass(self, **options: Any) -> Any:
        """A pass for ExecuTorch's edge programs. The options are those of `apply`."""
        return hosts.adapter("executorch").EdgePass(self._applying(options))

    def onnx_ir_pass(self, **options: Any) -> Any:
        """A functional pass for `onnx_ir`. The options are those of `apply`."""
        return hosts.adapter("onnx_ir").IrPass(self._applying(options))

    def _applying(self, options: Mapping[str, Any]) -> Callable[[Any], tuple[Result, bool]]:
        """`apply` for a host's pass, which also has to say whether the model may have changed."""
        signature(self.apply).bind(None, **options)  # a misspelt option fails here, not in the host
        edits = bool(options.keys() - {"verify", "inputs", "timeout"})

        def apply(model: Any) -> tuple[Result, bool]:
            result = self.apply(model, **options)
            return result, edits or bool(result.counts or result.cleanups)

        return apply


def _texts(rules: Iterable[Rule]) -> list[str]:
    return [rule.definition.text for rule in rules]
