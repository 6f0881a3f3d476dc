"""What the engine, the verifier and the fuzzer need from a backend."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from rewritelang.ir import Dim, Graph, Node, Refused, TensorType, Value, dims
from rewritelang.ir.builder import Emitter
from rewritelang.ir.edit import Edit
from rewritelang.ir.lifting import lift
from rewritelang.ir.semantics import Runner


class NeedsOpset(Refused):
    """The model's ONNX opset lacks an operator that `opset` has."""

    def __init__(self, what: str, opset: int) -> None:
        super().__init__(f"{what} needs opset {opset}")
        self.opset = opset
        self.remedy = f"--opset {opset}"


class NativeCall(NamedTuple):
    """A node's arguments under their native names, as patterns such as `aten.add(...)` see them.

    `values` is in positional order, with defaults filled in: a `Value`, a tuple, a Python scalar,
    a string, a dtype name or None. `optional` names those at their default, which a pattern may
    leave out. Variadic operands have an entry each.
    """

    values: dict[str, Any]
    optional: frozenset[str]


class Port(NamedTuple):
    """An input or an output, with the place among the model's own that it takes, if any."""

    name: str
    value: Value
    place: int | None


class Backend(Emitter):
    """One opened model: its graphs, and how to read, extend, run and write them.

    Opening never alters the model that was given, and nothing here does later.
    """

    graphs: list[Graph]  # the main graph first, then function bodies
    declarations: Mapping[str, Sequence[Any]] = {}  # the rules' own; see `rewrite.declared`
    # What was left of the allowance for growth when that ran short. The model's metadata keeps it,
    # so that rewriting the result again doesn't enlarge it again.
    room: int | None = None

    # Reading

    def enter_bodies(self, node: Node) -> None:  # noqa: B027
        """Type the inputs of the node's bodies, now that its own inputs are typed."""

    def type_graphs(self) -> None:
        """Lifts every node, for a backend that is asked about its values but not rewritten."""
        for graph in (inner for top in self.graphs for inner in top.walk()):
            for node in graph.ordered():
                lift(self, graph, node)

    @abstractmethod
    def output_names(self) -> list[str]:
        """The names of the main graph's outputs; empty for an update of state."""

    def weight_bytes(self) -> int:
        graphs = (inner for top in self.graphs for inner in top.walk())
        return sum(v.const.nbytes for graph in graphs for v in graph.constants() if v.const)

    @abstractmethod
    def native_names(self, kind: str) -> tuple[str, ...]:
        """The names by which a pattern may ask for this kind: `aten.add.Tensor` and `aten.add`."""

    @abstractmethod
    def native_call(self, node: Node) -> NativeCall: ...

    @abstractmethod
    def location(self, node: Node) -> str:
        """Where a loaded node came from (module path or source line), or an empty string."""

    # Rewriting

    @abstractmethod
    def objection(self, graph: Graph, old: Value, new: Value) -> str | None:
        """Why the users of `old` can't be given `new`, though it has the same elements.

        Asked for rules, folds and merges alike; `new` may come from a builder's nodes.
        """

    def review(self, change: Edit) -> str | None:
        """Why a rewrite, fold or merge may not be made, for what isn't a matter of one value."""
        return None

    def note(self, change: Edit) -> None:  # noqa: B027
        """The change is about to be made."""

    def remarks(self) -> list[str]:
        """What the user has to be told of the result."""
        return []

    def required_sizes(self, node: Node) -> Sequence[Dim]:
        """The sizes for which the node's kernel fails at 0, though its operator is defined."""
        return ()

    def may_be_zero(self, graph: Graph, size: Dim) -> bool:
        """In a run in which the model as it came succeeds."""
        return dims.bounds(size)[0] <= 0

    def opset_objection(self, node: Node) -> str | None:
        """Why the node has no form in the older opset that the model is to be written in."""
        return None

    def only_checks(self, node: Node) -> bool:
        """Whether it does nothing but fail on inputs that the model doesn't take."""
        return False

    def written_copies(self) -> list[tuple[str, str, str]]:
        """Each copy that writing adds: its kind, the neutral operator that it amounts to, where."""
        return []

    def taken_branch(self, node: Node) -> Graph | None:
        """The body that a conditional with a constant condition runs; it has captures only."""
        return None

    # Writing

    @abstractmethod
    def node_count(self) -> int:
        """The operator calls that the model would have if written now, constants aside."""

    @abstractmethod
    def export(self) -> Any:
        """The graphs as a new model of the type that was opened."""

    @abstractmethod
    def save(self, path: Path, check: Callable[[Path], None] | None = None) -> None:
        """Write the model whole or not at all. `check` sees it first, under a temporary name."""

    @abstractmethod
    def reopen(self) -> Self:
        """The model as it was opened, with fresh graphs."""

    @abstractmethod
    def with_border(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> Self:
        """The main graph as it is now, as a newly opened model with these inputs and outputs.

        This backend is used up. Raises `InputError`.
        """

    # Running

    @abstractmethod
    def runner(self, original: bool = False, tuned: bool = False) -> Runner:
        """Run the graphs as they are now, or the model as it was given, with optimizations off.

        It takes one array for each of `graphs[0].inputs`, and returns the outputs followed by any
        state that the run mutated. Random operators repeat their draws. Raises `CannotRun`.
        A `tuned` run is as users deploy it, optimizations on, and on one thread so as to be timed.
        """

    @abstractmethod
    def has_kernel(self, kind: str) -> bool:
        """Whether the runtime here knows the operator. If not, it runs as it is declared."""

    def prepare_fork(self) -> bool:
        """Import what running needs, once for all children. False if a child couldn't run."""
        return True

    def sample_inputs(self) -> list[np.ndarray] | None:
        """Inputs that came with the model."""
        return None

    @classmethod
    @abstractmethod
    def blank(cls, inputs: Mapping[str, TensorType], **target: Any) -> Self:
        """A model with these inputs and no node, for a builder to fill.

        `target` is `opset=N` for ONNX and `dialect=NAME` for FX.
        """
