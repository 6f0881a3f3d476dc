"""Finds the memory that a loaded graph mutates, and freezes every node that touches it."""

from collections.abc import Collection, Iterable, Sequence

import torch

from rewritelang.backends.fx.memory import effects
from rewritelang.backends.fx.memory.effects import Sharing
from rewritelang.backends.fx.ops import traits
from rewritelang.backends.fx.ops.calls import Call, overloads
from rewritelang.ir import Effect, Graph, Node, Value

# Calls between these run in another mode, so they must stay there.
_MODE_SWITCHES = ("set_grad_enabled", "_autocast", "_nesting", "_dual_level")


class _Memory:
    """A set of values that may share storage."""

    def __init__(self, value: Value, private: bool) -> None:
        self.values = {value}
        self.private = private  # allocated by this graph, and not shown to unknown code
        self.mutated = False
        self.exposed_until = -1  # the position of the last Python code that is given it
        self.observed = False  # whether what that code writes could be seen, but by its results
        self.last_read = max((user.position for user in value.users), default=-1)


class _Memories(dict[Value, _Memory]):
    def __missing__(self, value: Value) -> _Memory:
        self[value] = _Memory(value, private=value.producer is not None)
        return self[value]

    def join(self, values: Iterable[Value]) -> _Memory:
        *others, largest = sorted({self[value] for value in values}, key=lambda m: len(m.values))
        for other in others:
            largest.values |= other.values
            largest.private &= other.private
            largest.mutated |= other.mutated
            largest.observed |= other.observed
            largest.exposed_until = max(largest.exposed_until, other.exposed_until)
            largest.last_read = max(largest.last_read, other.last_read)
            self.update(dict.fromkeys(other.values, largest))
        return largest


def freeze_mutation(
    graph: Graph, tied: Iterable[Sequence[Value]], writers: Collection[Node]
) -> tuple[set[Value], set[Value]]:
    """Gives the values in mutated memory, and those in memory that Python code may write to.

    `writers` are taken to write to all their inputs.
    An in-place call whose effect nobody else can see becomes its functional form instead.
    """
    _freeze_other_modes(graph)
    writes = {}
    for node in graph.nodes:
        inputs = node.operands()
        if node in writers:
            writes[node] = inputs
        elif node.attrs.name in traits.READ_STORAGE:
            writes[node] = inputs[:1]
        elif found := effects.written(node.attrs, inputs):
            writes[node] = found
    if not writes and not any(map(_is_foreign, graph.nodes)):
        return set(), set()
    memories = _Memories()
    for values in tied:
        memories.join(values)
    for node in graph.nodes:
        _follow(node, writes.get(node, []), memories)
    mutated = {value for value, memory in memories.items() if memory.mutated}
    for value in mutated:
        for node in (*value.users, *filter(None, [value.producer])):
            node.effects = Effect.FROZEN
    exposed = {value for value, memory in memories.items() if memory.exposed_until >= 0}
    for value in exposed:
        _keep_ahead_of_python(value, memories[value])
    # A traced module was read before the writes were known. The engine derives what still holds.
    for value in (value for node in graph.nodes for value in node.outputs if value.is_tensor):
        value.contents = None
    return mutated, exposed


def _is_foreign(node: Node) -> bool:
    is_guard = node.native is not None and node.native.node.target == "_guards_fn"
    return not is_guard and effects.is_foreign(node.attrs.target)


def _keep_ahead_of_python(value: Value, memory: _Memory) -> None:
    """What reads the memory before the last such call stays before it.

    The calls themselves can still be matched, by rules that know what they do.
    """
    earlier = [
        node
        for node in (*value.users, *filter(None, [value.producer]))
        if node.position < memory.exposed_until and not _is_foreign(node)
    ]
    for node in earlier:
        only_makes_it = not memory.observed and node.outputs[0] in memory.values
        node.effects |= Effect.OPAQUE if only_makes_it else Effect.FROZEN


def _follow(node: Node, targets: list[Value], memories: _Memories) -> None:
    inputs = node.operands()
    if len(targets) == 1:
        memory = memories[targets[0]]
        unseen = memory.private and not memory.mutated and memory.last_read <= node.position
        if unseen and node.effects != Effect.FROZEN and _make_functional(node):
            return
    tensors = [value for value in inputs if value.is_tensor or value.shape is None]
    for value in targets:
        memories[value].mutated |= value in tensors
    for value in tensors if _is_foreign(node) else ():
        memory = memories[value]
        memory.observed |= not memory.private or memory.last_read > node.position
        memory.exposed_until = node.position
    sharing = effects.sharing(node.attrs, inputs, node.outputs[0])
    if sharing is Sharing.UNKNOWN or (node.attrs.schema is None and not inputs):
        memories.join([*tensors, *node.outputs]).private = False
    elif sharing is not Sharing.FRESH:
        memories.join([inputs[0], *node.outputs])


def _make_functional(node: Node) -> bool:
    call: Call = node.attrs
    name = call.name.removesuffix("_")
    if call.schema is None or name == call.name or name not in traits.HAVE_FUNCTIONAL_FORM:
        return False
    dtypes = [value.dtype for value in node.operands() if value.is_tensor]
    if name != "masked_fill" and len(dtypes) > 1 and (None in dtypes or len(set(dtypes)) > 1):
        return False
    signature = call.schema.names, call.schema.types
    twin = next((s for s in overloads(f"aten.{name}") if (s.names, s.types) == signature), None)
    if twin is None:
        return False
    if isinstance(node.native.node.target, torch._ops.OpOverload):
        node.kind = twin.kind
    node.attrs = Call(twin.overload, call.args, call.kwargs, False)
    node.native = node.native._replace(in_place=True)
    node.effects, node.stale = Effect.NONE, True
    return True


def _freeze_other_modes(graph: Graph) -> None:
    nodes = list(graph.nodes)
    switches = [
        index
        for index, node in enumerate(nodes)
        if node.kind.startswith("torch.") and node.kind.endswith(_MODE_SWITCHES)
    ]
    if switches:
        for node in nodes[switches[0] : switches[-1] + 1 if len(switches) > 1 else None]:
            node.effects = Effect.FROZEN
