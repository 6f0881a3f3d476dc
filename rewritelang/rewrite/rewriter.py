"""Makes changes to one graph, and folds constants, merges subexpressions and drops dead code."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from rewritelang.ir import Constant, Effect, Graph, Node, Value, depends_on, folding, tensors_in
from rewritelang.ir.builder import Builder
from rewritelang.ir.evaluation import evaluate, evaluate_native
from rewritelang.ir.index import Index, call_key, contents_key
from rewritelang.ir.lifting import lift
from rewritelang.ir.observation import Observer
from rewritelang.rewrite.change import BRANCHING, DEAD_CODE, FOLDING, MERGING, SHARING, Change
from rewritelang.rewrite.legality import Growth, growth_reason
from rewritelang.rewrite.match.transparency import behind
from rewritelang.rewrite.naming import pass_names_on
from rewritelang.rewrite.run import Run
from rewritelang.rewrite.worklist import Worklist


def _data_read(node: Node) -> list[Value]:
    """Without an input that gives only a dtype or known sizes, as CastLike's second does."""
    return node.operands() if node.op is None else tensors_in(node.args)


def _may_be_constant(node: Node) -> bool:
    if node.outputs and node.outputs[0].contents is not None:
        return True
    if node.op and type(first := node.args[0]) is Value and first.const is None:  # nearly always
        return False
    return all(value.const for value in _data_read(node))


def _extent(nodes: Collection[Node]) -> tuple[int, int]:
    """A long list that loses one operand at a time shrinks too."""
    return len(nodes), sum(len(node.inputs) for node in nodes)


class Rewriter:
    """After a change, whatever it may have enabled within `reach` levels is on the worklist."""

    def __init__(self, run: Run, graph: Graph, rewrite_body: Callable[[Graph], None]) -> None:
        self.run = run
        self.backend = run.backend
        self.graph = graph
        self.index = Index()
        self.worklist = Worklist()
        self.reach = 0
        self.observer: Observer | None = None
        self._rewrite_body = rewrite_body
        self._constants_entered: dict[Node, int] = {}

    def prepare(self) -> None:
        """Drop what is dead, share equal weights, and queue the rest."""
        graph = self.graph
        self.index.add_values([*graph.inputs, *graph.captures])
        count = len(graph.nodes)
        self.remove_unused(filter(Node.is_unused, graph.nodes))
        if count > len(graph.nodes):
            self.run.outcome.cleanups[DEAD_CODE] += count - len(graph.nodes)
        for value in graph.constants():
            first = self.shared(value)
            if first is not value and not self.backend.objection(graph, value, first):
                graph.redirect(value, first)
                self.run.outcome.cleanups[SHARING] += 1
        for node in graph.nodes:
            node.stale = True
        self.worklist.start(graph.ordered())

    def new_builder(self, roots: Sequence[Node], matched: dict[Node, None]) -> Builder:
        builder = Builder(self.backend, self.graph, self.index, roots, matched)
        builder.observer = self.observer
        return builder

    def simplify(self, node: Node) -> None:
        """Lift a node afresh; it is gone afterwards if it was constant or computed already."""
        if node.bodies:
            if self._inline_branch(node):
                return
            self._enter_bodies(node)
        lift(self.backend, self.graph, node)
        may_fold = _may_be_constant(node)
        if not may_fold and self.index.add_if_ordinary(node):
            return
        stays = node.bodies or node.is_unused()
        if stays or not ((may_fold and self.fold(node)) or self._merge(node)):
            self.index.add(node)

    def affords(self, change: Change) -> bool:
        gained = change.gained_bytes()
        small = not gained or max(gained) <= folding.FREE_BYTES
        return small or self.run.allowance.spend(gained, change.freed_bytes())

    def commit(self, change: Change) -> None:
        self.run.announce(change)
        self.backend.note(change)
        if change.added:
            self._note_descent(change)
        self._swap_in(change)

    def _note_descent(self, change: Change) -> None:
        """The new nodes and results take over what is known of those they replace."""
        root = change.root
        generation = root.generation + (_extent(change.added) >= _extent(change.dying))
        for node in change.added:
            node.rule, node.origin, node.generation = change.name, root.origin, generation
            if root.meta:
                node.meta = root.meta | (node.meta or {})
        pass_names_on(change)
        for old, new in zip(change.old, change.new):
            if new.producer in change.added:
                new.dtype = old.dtype or new.dtype
                new.shape = new.shape if old.shape is None else old.shape
                new.contents = new.contents if old.contents is None else old.contents

    def _swap_in(self, change: Change) -> None:
        for node, position in change.hoisted.items():
            node.position = position
        for node in change.added:
            node.stale = True
            self.graph.insert(node)
            self.worklist.push(node, self.reach)
        for old, new in zip(change.old, change.new):
            self.run.quantizers.note_replacement(old, new)
            for user in old.users:
                if user.live:
                    self.worklist.push(user, self.reach)
            self.graph.redirect(old, new)
        self.remove_unused(reversed(change.dying), even=change.matched)

    def remove_unused(self, nodes: Iterable[Node], even: Collection[Node] = ()) -> None:
        """Also what only they read. Nodes with effects stay, `even` those aside."""
        stack = list(nodes)
        while stack:
            node = stack.pop()
            if not node.live or not node.is_unused():
                continue
            if node.effects and node.effects & Effect.NO_REMOVE and node not in even:
                continue
            self.graph.remove(node)
            for value in filter(None, node.inputs):
                if value.producer is not None and not value.users:
                    stack.append(value.producer)
                elif value.const is not None and len(value.users) == 1:
                    self._retry_folding(*value.users)

    def _retry_folding(self, node: Node) -> None:
        """Folding frees a weight that has become this node's alone."""
        if node.live and all(value.const for value in node.operands()):
            node.stale = True
            self.worklist.push(node)

    def shared(self, value: Value) -> Value:
        return self.index.shared(value, self.backend)

    def _replace(self, name: str, node: Node, values: Sequence[Value], pays: bool = False) -> bool:
        """Replace the node's first outputs, if no later one is read and nothing objects."""
        pairs = [(old, new) for old, new in zip(node.outputs, values) if old.users]
        if any(value.users for value in node.outputs[len(values) :]) or any(
            self.backend.objection(self.graph, old, new) for old, new in pairs
        ):
            return False
        old, new = zip(*pairs) if pairs else ((), ())
        change = Change(name, self.graph, old, new, (node,))
        if self.backend.review(change):
            return False
        if pays and not self.affords(change):
            self.run.outcome.held.note(node, FOLDING, Growth(growth_reason(change)))
            return False
        self.commit(change)
        return True

    def fold(self, node: Node, at_any_size: bool = False) -> bool:
        if node.effects & Effect.NO_FOLD:
            return False
        if (same := behind(node.outputs[0])) is not None and same.const:
            return self._replace(FOLDING, node, [same])
        constants = folding.known_contents(node) or self._computed(node, at_any_size) or ()
        values = [self.shared(Value.of(constant)) for constant in constants]
        return bool(values) and self._replace(FOLDING, node, values, pays=not at_any_size)

    def _computed(self, node: Node, at_any_size: bool) -> list[Constant] | None:
        operands = _data_read(node)
        outputs = node.outputs if node.op is None or node.op.multiple else node.outputs[:1]
        types = [value.type for value in outputs]
        sizes = [folding.static_bytes(each) for each in types]
        if None in sizes or not all(v.const for v in operands) or not outputs[0].is_tensor:
            return None
        room = self.run.allowance.left + sum(v.const.nbytes for v in operands if v.const)
        if not at_any_size and sum(n for n in sizes if n and n > folding.FREE_BYTES) > room:
            self.run.outcome.held.note(node, FOLDING, Growth("the result would enlarge the model"))
            return None
        if (op := node.op) is None:
            return evaluate_native(self.backend, node)
        if not folding.is_computable(node.args, types):
            return None

        def emit(args: tuple) -> list[Node]:
            if args is node.args and all(value.const for value in node.operands()):
                return [node]
            return self.new_builder((), {node: None}).apart(op, args)

        return evaluate(self.backend, op, node.args, types, emit)

    def _merge(self, node: Node) -> bool:
        if node.effects & Effect.NO_MERGE:
            return False
        twin = self.index.caller(call_key(node))
        if twin is not None and twin is not node:
            twin.position = min(twin.position, node.position)
            return self._replace(MERGING, node, twin.outputs)
        value = node.outputs[0]
        if value.contents is None or node.outputs[1:]:
            return False
        first = self.index.with_contents(contents_key(value.contents, value.dtype, value.is_tensor))
        return (
            first is not None
            and (first.producer is None or first.producer.position <= node.position)
            and not depends_on(first, node)
            and self._replace(MERGING, node, [first])
        )

    def _captured(self, node: Node) -> list[Value]:
        count = len(node.bodies[0].captures)
        return node.inputs[len(node.inputs) - count :]  # type: ignore[return-value]

    def _enter_bodies(self, node: Node) -> None:
        """Bodies are rewritten once, and again only when more of what they read is constant."""
        captured = self._captured(node)
        constants = sum(value.const is not None for value in captured)
        if self._constants_entered.get(node, -1) >= constants:
            return
        for body in node.bodies:
            for stand_in, outer in zip(body.captures, captured):
                stand_in.learn_type(outer.type)
                stand_in.const, stand_in.contents = outer.const, outer.contents
        self.backend.enter_bodies(node)
        for body in node.bodies:
            self._rewrite_body(body)
        places = range(len(captured))
        kept = [i for i in places if any(body.captures[i].users for body in node.bodies)]
        if len(kept) < len(captured):
            for body in node.bodies:
                body.captures = [body.captures[i] for i in kept]
            own = node.inputs[: len(node.inputs) - len(captured)]
            self.graph.set_inputs(node, [*own, *(captured[i] for i in kept)])
            self.remove_unused(value.producer for value in captured if value.producer)
        self._constants_entered[node] = sum(captured[i].const is not None for i in kept)

    def _inline_branch(self, node: Node) -> bool:
        body = self.backend.taken_branch(node)
        if body is None or node.is_unused():
            return False
        outer = dict(zip(body.captures, self._captured(node)))
        pairs = [(old, outer.get(new, new)) for old, new in zip(node.outputs, body.outputs)]
        if any(self.backend.objection(self.graph, old, new) for old, new in pairs):
            return False
        old, new = zip(*pairs)
        change = Change(BRANCHING, self.graph, old, new, (node,), body.ordered())
        self.run.announce(change)
        body.set_outputs([])
        for stand_in, value in outer.items():
            body.redirect(stand_in, value)
        for inner in change.added:
            inner.position = node.position
        self._swap_in(change)
        return True
