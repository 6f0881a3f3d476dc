"""What a backend knows of its own nodes: their neutral form, their types and their results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import numpy as np

from rewritelang.ir import Graph, Node, Value
from rewritelang.ir.op import Op
from rewritelang.ir.traits import Trait

Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


class CannotRun(Exception):
    """The runtime rejects a model or an input; the message is the runtime's, shortened."""


class Semantics(ABC):
    name: ClassVar[str]  # "onnx" or "fx"
    lifted_in_context: ClassVar[tuple[str, ...]]  # the operators that no call is plain for
    widens_half: ClassVar[bool] = False  # float16 isn't rounded between one node and the next
    takes_numbers: ClassVar[bool] = True  # a Python number is an operand, and no stored scalar

    @abstractmethod
    def traits_named(self, name: str) -> Trait:
        """Those of a native kind, or those that this runtime adds to a neutral operator's."""

    def traits(self, node: Node) -> Trait:
        native = self.traits_named(node.kind)
        return native | node.op.traits | self.traits_named(node.op.name) if node.op else native

    @abstractmethod
    def lift(self, node: Node, graph: Graph) -> tuple[Op, Sequence[Any]] | None:
        """The node as a neutral operator, with one argument for each of the operator's parameters.

        The engine normalizes the arguments and works out the result types. May raise `Unknown`.
        A plain call is one whose arguments start with all the node's inputs. Its form is reused
        for like nodes, so it may depend only on the node's kind and attrs and on the types of its
        inputs and output. One that looks further has its operator in `lifted_in_context`.
        """

    @abstractmethod
    def infer(self, node: Node) -> None:
        """Fill in what is still unknown of the output types of a node that has no neutral form.

        Called after its bodies were rewritten, and again whenever an input changes.
        """

    def evaluate(self, node: Node) -> list[np.ndarray] | None:
        """The outputs of a node that has constant inputs but no neutral form, if it can be run."""
        return None

    def sharing_key(self, value: Value) -> Hashable | None:
        """Equal constants are merged when their keys are equal; None keeps this one apart."""
        return ()

    @abstractmethod
    def fragment(
        self,
        inputs: Sequence[Value],
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        tuned: bool = False,
    ) -> Runner:
        """Run some nodes, live or removed, apart from the rest. Raises `CannotRun`."""
