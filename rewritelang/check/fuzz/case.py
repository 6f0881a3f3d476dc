"""One attempt at a model on which a rule fires, and what it teaches if it fails."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from rewritelang.backends import BackendEntry
from rewritelang.check.fuzz.generate.choices import (
    EXAMPLE,
    NEAR_MISS,
    OPSET,
    Choices,
    amounts_among,
)
from rewritelang.check.fuzz.generate.guards import GuardTrace
from rewritelang.check.fuzz.generate.inputs import input_sets
from rewritelang.check.fuzz.generate.left_side import LeftSide
from rewritelang.check.fuzz.generate.parameters import operator_names
from rewritelang.check.fuzz.generate.sketch import Feed, Inexpressible, Sketch
from rewritelang.check.fuzz.interpreter import Interpreter, Operators, Undefined, is_sequence
from rewritelang.ir import Refused, TensorType, Unknown, Value, dtypes
from rewritelang.ir.backend import Backend, NeedsOpset
from rewritelang.ir.semantics import CannotRun
from rewritelang.lang.compile.border import OUTPUT
from rewritelang.lang.compile.rule import ExampleTensor, Rule
from rewritelang.lang.compile.scope import Expression
from rewritelang.lang.syntax import tree
from rewritelang.rewrite.border import border_change
from rewritelang.rewrite.legality import legal_change
from rewritelang.rewrite.match.matcher import matches
from rewritelang.rewrite.match.search import Miss

Transform = Callable[[Any], Any]  # from model to model
# A generator that is handed an operand of an unsuitable rank fails in any of these ways.
MISFITS = (LookupError, ValueError, TypeError, ZeroDivisionError)


class Stage(enum.IntEnum):
    """The step that comes next, or at which the attempt failed."""

    BUILDING = 0
    MATCHING = 1
    REPLACING = 2
    RUNNING = 3
    WRITING = 4
    DONE = 5


@dataclass
class Problem:
    """A rule on a backend. `pinned` and `opset` come from a line that is being checked.

    Unless it `runs`, its models are only rewritten, so they may have any custom operator.
    `least_size` bounds the dynamic sizes that a line names. A `transform` is tested in place of the
    rule, also on near misses: models on which the rule doesn't fire. With a `probe`, which
    tells whether the rule fires, a case's model is a backend that hasn't been exported.
    """

    rule: Rule
    target: BackendEntry
    operators: Operators
    pinned: Mapping[str, Any] = field(default_factory=dict)
    opset: int | None = None
    runs: bool = True
    least_size: int = 1
    transform: Transform | None = None
    probe: Callable[[Case, Backend], bool] | None = None


class Case:
    """Built and matched at once; `write` then gives it its `model`.

    On failure, `reason` says why, `blamed` has the choices most worth changing, and `solutions`
    has values worth forcing. `misfits` says that the replacement has another type, or none.
    """

    def __init__(self, problem: Problem, choices: Choices) -> None:
        self.problem = problem
        self.choices = choices
        variant = problem.opset or choices.forced.get(OPSET)
        variant = variant or choices.pick("variant", problem.target.variants)
        self.sketch = Sketch(problem.target, variant, problem.operators if problem.runs else None)
        self.sketch.declare(problem.rule)
        self.sketch.least_size = problem.least_size
        pinned = problem.pinned or _varied_example(problem.rule, choices)
        self.left = LeftSide(problem.rule, pinned, self.sketch, choices)
        self.stage = Stage.BUILDING
        self.progress = 0
        self.reason = ""
        self.model: Any = None
        self.blamed: list[str] = []
        self.solutions: list[tuple[str, Any]] = []
        self.backend_at_fault = False
        self.misfits = False
        with self._noting_failure():
            self._build()
            self.stage = Stage.MATCHING
            if NEAR_MISS not in choices.forced:
                self._match()
            self.stage, self.progress = Stage.RUNNING, 0

    @property
    def score(self) -> tuple[int, int]:
        return self.stage, self.progress

    @cached_property
    def types(self) -> tuple[TensorType, ...]:
        """Of the tensors in the graph. Cases that agree in these test much the same."""
        values = (value for node in self.sketch.graph.nodes for value in node.operands())
        return tuple(value.type for value in values if not value.const or value.const.size > 1)

    @cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(self.sketch.backend, self.sketch.graph, self.problem.operators)

    def write(self) -> Case:
        if self.reason:
            return self
        with self._noting_failure():
            if self.problem.runs:
                self.blamed = amounts_among(self.choices.asked) + self.choices.named("given")
                self.interpreter.as_typed(next(input_sets(self.left)))
            self.stage = Stage.WRITING
            self.blamed = self.choices.named("dtype", "option", "variant", "rank", "negative axes")
            emitted = self.sketch.emitted(self.sketch.replacement)
            self.model = emitted if self.problem.probe else emitted.export()
            self.stage = Stage.DONE
        return self

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (Refused, Unknown, Undefined, CannotRun) as failure:
            self.reason = str(failure) or "a size or a type is unknown"
            if isinstance(failure, NeedsOpset) and not self.problem.opset:
                self.solutions = [(OPSET, failure.opset)]
            else:
                refused = isinstance(failure, Inexpressible | NeedsOpset | CannotRun)
                self.backend_at_fault |= refused or self.stage is Stage.WRITING

    def _build(self) -> None:
        builder, choices = self.sketch.builder, self.choices
        try:
            self.left.build()
        except MISFITS as misfit:
            raise Refused(str(misfit)) from None
        finally:
            self.progress, self.blamed = len(builder.nodes), self.left.blamed
        roots = self.left.roots
        inner = [node.outputs[0] for node in builder.needed_for(roots)]
        inner = [value for value in inner if value not in roots and value.is_tensor and value.dtype]
        read = [*dict.fromkeys(roots)]
        # The engine compares the types only of those results that are read.
        if (
            read[1:]
            and len({root.producer for root in read}) == 1
            and choices.one_in("one read", 3)
        ):
            read = [choices.pick("one read.result", read)]
        outputs = [value for root in read for value in self._as_tensors(root)]
        if self.problem.rule.on_constants:
            outputs = list(map(self._joined, outputs))
        elif self.problem.rule.edits_border:
            outputs = [
                v if v.producer and v.producer.op is OUTPUT else self._used(v) for v in outputs
            ]
            if _only_drops(self.problem.rule):  # a model keeps at least one output
                outputs.append(self._used(self.sketch.add_input("other", "f32", (1,), Feed())))
        elif choices.one_in("read", 2):
            outputs = list(map(self._used, outputs))
        if inner and choices.one_in("shared", 6):
            outputs.append(choices.pick("shared.value", inner))
        builder.finish(outputs)
        if not self.problem.pinned and not self.sketch.is_small({}):
            self.blamed = ["long", *amounts_among(choices.asked)]
            raise Refused("this would be too large to test")
        is_empty = all(0 in (root.shape or ()) for root in roots)
        if is_empty and not self.problem.pinned and not choices.one_in("empty results", 3):
            raise Refused("its results are empty")

    def _joined(self, constant: Value) -> Value:
        """With an input, so that it isn't folded into another constant."""
        sketch = self.sketch
        if not constant.dims:
            chosen = sketch.add_input("chosen", "bool", (1,), Feed([True]))
            return sketch.builder.apply("where", chosen, constant, constant)
        nothing = sketch.add_input("rest", constant.dtype or "f32", (0, *constant.dims[1:]), Feed())
        return sketch.builder.apply("concat", (constant, nothing))

    def _used(self, value: Value) -> Value:
        """By an operator that can't become part of a match."""
        names = " ".join(operator_names(self.problem.rule)).lower()
        if "squeeze" not in names:
            return self.sketch.builder.apply("unsqueeze", value, 0)
        joins = "cat" not in names and value.shape
        return self.sketch.builder.apply("concat", (value, value)) if joins else value

    def _as_tensors(self, value: Value) -> list[Value]:
        """A sequence is compared by its length and one of its items."""
        if not is_sequence(value):
            return [value]
        place = self.choices.pick("item", (0, -1, 1, -2, 2))
        reads: dict[str, list] = {"onnx.SequenceLength": [value], "onnx.SequenceAt": [value, place]}
        emit = partial(self.sketch.emit_native, self.sketch.builder)
        return [emit(name, args, {}, 1)[0] for name, args in reads.items()]

    def _match(self) -> None:
        sketch, root = self.sketch, self.left.roots[0].producer
        assert root is not None
        misses: list[Miss] = []
        rule, refusal = self.problem.rule, None
        found = matches(sketch.backend, sketch.graph, rule, root, sketch.new_builder, misses.append)
        for match in found:
            self.stage, self.progress = Stage.REPLACING, 0
            try:
                if rule.edits_border:
                    border_change(sketch.backend, match)
                else:
                    sketch.replacement = legal_change(sketch.backend, match).added
                return
            except (Refused, Unknown) as reason:
                refusal = refusal or reason
        if refusal is not None:
            self.blamed = ["shared"] if "shared.value" in self.choices.asked else []
            self.misfits = type(refusal) is Refused and not self.blamed
            raise refusal
        if not misses:
            raise Refused("two roots are the same node")
        raise self._missed(max(misses, key=lambda miss: miss.progress))

    def _missed(self, miss: Miss) -> Refused:
        self.progress = miss.progress
        if not isinstance(miss.pattern, Expression):
            origins = self.left.parameters.origins.get(getattr(miss.pattern, "name", ""))
            self.blamed = origins or self.choices.named(".form")  # a literal may not broadcast
            return Refused(f"{miss.span}: `{miss.span.text}` doesn't match")
        self.sketch.settings_read.clear()
        trace = GuardTrace(self.left, miss)
        self.blamed, self.solutions = trace.blamed(), trace.solutions()
        if settings := self.sketch.settings_read:
            self.blamed.append("variant")
            self.backend_at_fault = True
            if not trace.reads_variables and "opset" not in settings:
                self.stage, self.progress = Stage.REPLACING, 0  # no case can come further
        return Refused(f"{miss.span}: `{miss.span.text}` doesn't hold")


def _only_drops(rule: Rule) -> bool:
    results = rule.rewrite.replacements
    return all(isinstance(each, tree.ListOf) and not each.items for each in results)


def _varied_example(rule: Rule, choices: Choices) -> dict[str, Any]:
    """The example line that the case descends from, if any, less what it has moved away from."""
    if EXAMPLE not in choices.forced or not rule.examples:
        return {}

    def changed(key: str, options: tuple) -> Any:
        choices.made.setdefault(f"example.{key}", 0)
        return choices.pick(f"example.{key}", options)

    def size(given: int | str, place: str) -> int | str:
        """Equal sizes change together, since the pattern may need them equal; or one alone."""
        if isinstance(given, str):
            return given
        options = given + 1, 2 * given, max(given // 2, 1), 1, 0, f"n{given}"
        shared = changed(f"from{given}", (given, *options))
        return changed(f"from.{place}", (shared, *options))

    def varied(name: str, given: Any) -> Any:
        if not isinstance(given, ExampleTensor):
            return tuple(varied(name, t) for t in given) if isinstance(given, tuple) else given
        shape = tuple(size(n, f"{name}.{axis}") for axis, n in enumerate(given.shape))
        dtype = changed("dtype", (None, "f16", "f64")) if given.dtype in dtypes.FLOATS else None
        data = given.data if given.const and changed(f"{name}.data", (True, False)) else None
        return ExampleTensor(given.const, dtype or given.dtype, shape, data)

    values = rule.examples[choices.forced[EXAMPLE] % len(rule.examples)].values
    return {n: varied(n, given) for n, given in values.items() if changed(n, (True, False))}
