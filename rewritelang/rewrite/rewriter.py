"""Makes changes to one graph, and folds constants, merges subexpressions and drops dead code."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter

from rewritelang.ir import Effect, Graph, Node, Value, depends_on, dims, folding
from rewritelang.ir.builder import Builder
from rewritelang.ir.edit import freed_bytes
from rewritelang.ir.index import Index, call_key, contents_key
from rewritelang.ir.lifting import lift, lift_anew, sizes_known_of
from rewritelang.ir.observation import Observer
from rewritelang.rewrite.change import BRANCHING, DEAD_CODE, FOLDING, MERGING, SHARING, Change
from rewritelang.rewrite.constant_chains import ConstantChains, data_read, result_bytes
from rewritelang.rewrite.legality import Growth, growth_reason
from rewritelang.rewrite.match.transparency import behind
from rewritelang.rewrite.naming import pass_names_on
from rewritelang.rewrite.run import Run
from rewritelang.rewrite.worklist import Worklist


def _tells_more(old: Value, new: Value) -> bool:
    """Whether types that were derived from the old value may be less exact than they could be."""
    if old.shape != new.shape:
        return True
    return old.contents is not None and (
        not dims.is_static(old.contents.flat) and sizes_known_of(old) != sizes_known_of(new)
    )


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
        self._chains = ConstantChains(run.backend, graph)
        self._better_known: set[Node] = set()  # more is known of an operand than when last typed
        self._unaffordable: dict[frozenset[Value], dict[Node, Change]] = {}  # by what they gain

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
        if node in self._better_known:
            self._better_known.remove(node)
            for value in lift_anew(self.backend, self.graph, node):
                self._retype_users(value)
        else:
            lift(self.backend, self.graph, node)
        may_fold = self._may_be_constant(node)
        if not may_fold and self.index.add_if_ordinary(node):
            return
        stays = node.bodies or node.is_unused()
        if stays or not ((may_fold and self.fold(node)) or self._merge(node)):
            self.index.add(node)

    def unsettled(self) -> list[Node]:
        """Any change may have opened a cheaper way to a size, or made room for a constant."""
        unfolded = [node for node in self._chains.unstored if node.live]
        for node in unfolded:
            node.stale = True
        nodes = self.graph.nodes
        return unfolded + [n for n in nodes if n.outputs and n.outputs[0].contents is not None]

    def affords(self, change: Change) -> bool:
        gained = change.gained_bytes()
        small = not gained or max(gained) <= folding.FREE_BYTES
        return (
            small
            or self.run.allowance.spend(gained, change.freed_bytes())
            or self._affords_together(change)
        )

    def _affords_together(self, change: Change) -> bool:
        """Layers with tied weights gain the same new ones, and only together free the old ones."""
        new = frozenset(value for value in change.used if value.const and not value.users)
        alike = self._unaffordable.setdefault(new, {})
        alike[change.root] = change
        weights = (v for node in change.dying for v in node.operands() if v.const)
        heaviest = max(weights, key=attrgetter("const.nbytes"), default=None)
        if heaviest is None or len(alike) < max(len(heaviest.users), 2):
            return False
        standing = [each for each in alike.values() if all(node.live for node in each.dying)]
        return self.run.allowance.spend(change.gained_bytes(), freed_bytes(standing))

    def commit(self, change: Change) -> None:
        for node in change.added:
            node.origin = change.root.origin  # an observer that runs them needs their device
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
            node.rule, node.generation = change.name, generation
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
            if _tells_more(old, new):
                self._retype_users(old)
            self.graph.redirect(old, new)
        self.remove_unused(reversed(change.dying), even=change.matched)

    def _retype_users(self, value: Value) -> None:
        for user in value.users:
            if user.live and not user.bodies and user.outputs:
                user.stale = True
                self._better_known.add(user)
                self.worklist.push(user, self.reach)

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

    def _replace(
        self,
        name: str,
        node: Node,
        values: Sequence[Value],
        chain: Sequence[Node] = (),
        pays: bool = False,
    ) -> bool:
        """Replace the node's first outputs, if no later one is read and nothing objects."""
        pairs = [(old, new) for old, new in zip(node.outputs, values) if old.users]
        if any(value.users for value in node.outputs[len(values) :]) or any(
            self.backend.objection(self.graph, old, new) for old, new in pairs
        ):
            return False
        old, new = zip(*pairs) if pairs else ((), ())
        change = Change(name, self.graph, old, new, chain or (node,))
        if self.backend.review(change):
            return False
        if pays and not self.affords(change):
            self._leave_unfolded(node, growth_reason(change))
            return False
        self.commit(change)
        return True

    def fold(self, node: Node, at_any_size: bool = False) -> bool:
        if node.effects & Effect.NO_FOLD:
            return False
        if (same := behind(node.outputs[0])) is not None and same.const:
            return self._replace(FOLDING, node, [same])
        chain: list[Node] = []
        constants = folding.known_contents(node)
        if not constants and (chain := self._chains.ending_at(node)):
            stored = {v.const for each in chain for v in data_read(each) if v.const}
            room = self.run.allowance.left + sum(constant.nbytes for constant in stored)
            if not at_any_size and result_bytes(node) > room:
                self._leave_unfolded(node, "the result would enlarge the model")
                return False
            constants = self._chains.results_of(chain)
        values = [self.shared(Value.of(constant)) for constant in constants or ()]
        return bool(values) and self._replace(FOLDING, node, values, chain, not at_any_size)

    def _leave_unfolded(self, node: Node, reason: str) -> None:
        self.run.outcome.held.note(node, FOLDING, Growth(reason))
        self._chains.leave(node)

    def _may_be_constant(self, node: Node) -> bool:
        if node.outputs and node.outputs[0].contents is not None:
            return True
        is_constant = self._chains.is_constant
        if node.op and type(first := node.args[0]) is Value and not is_constant(first):
            return False  # nearly always
        return all(map(is_constant, data_read(node)))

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
        self.remove_unused(change.added)
        return True
