"""What the parts of the backend share about one opened model."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from onnx import FunctionProto, GraphProto, ModelProto

from rewritelang.backends.border import Bounds
from rewritelang.backends.onnx.io.protos import domain_of, split_kind
from rewritelang.backends.onnx.io.storage import Store
from rewritelang.backends.onnx.ops import traits
from rewritelang.backends.onnx.ops.schemas import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    Attrs,
    Signature,
    signature,
)
from rewritelang.backends.onnx.types.bounds import InputSizes
from rewritelang.errors import InputError
from rewritelang.ir import Dim, Effect, Graph, Node, Shape, Sym, Value, dtypes
from rewritelang.ir.traits import Trait
from rewritelang.lang.compile.target import Target

COPY_MARK = "#inlined"


@dataclass
class Scope:
    """A graph as it came (`Graph.native`).

    `values` are those it defined. `fixed` ones keep their name and stay in the file: initializers
    that aren't constant, and whatever training or quantization records refer to.
    A body's `least` includes that of the graphs round it.
    """

    proto: GraphProto | FunctionProto
    values: dict[str, Value] = field(default_factory=dict)
    fixed: dict[Value, None] = field(default_factory=dict)
    least: ChainMap[Dim, int] = field(default_factory=ChainMap)  # see `emptiness.Least`


class Model:
    """`proto` is never altered. A constant's `Value.native` is its initializer or Constant node."""

    def __init__(self, proto: ModelProto, store: Store, bounds: Bounds) -> None:
        self.proto = proto
        self.main = proto.graph
        self.store = store
        self.sizes = InputSizes(self.main, bounds)
        imports = [entry for each in (*proto.functions, proto) for entry in each.opset_import]
        self.opsets = {domain_of(entry.domain): entry.version for entry in imports}
        self.opset: int = self.opsets.get("", OLDEST_OPSET)
        if self.opset > NEWEST_OPSET:
            raise InputError(f"opset {self.opset} is newer than the installed onnx; upgrade it")
        self.target: Target | None = None
        self.functions: dict[str, Graph] = {}  # by kind, callers first
        self.function_kinds: set[str] = set()
        self.unclear_functions: dict[str, str] = {}  # why a call may not mean the body
        self.names: set[str] = set()  # of values, in any graph
        self.node_names: set[str] = set()
        self.constants_before: dict[Node, list[Value]] = {}  # the Constant nodes just above it
        self.declared_dtypes: dict[Value, str] = {}
        self.annotated: set[Value] = set()  # named by a quantization annotation
        self.reshapes: dict[Hashable, tuple[Shape, list[Dim]]] = {}  # what their user found
        self.fails_at: Callable[[frozenset[Sym]], bool] = lambda _: False  # see `Bodies.fails_at`
        training = proto.training_info
        bindings = [b for t in training for b in (*t.initialization_binding, *t.update_binding)]
        self.trained = {binding.key for binding in bindings}  # initializers, by name
        self.effects: dict[str, Effect] = {}  # by kind
        self._signatures: dict[str, Signature | None] = {}

    @property
    def written_opset(self) -> int:
        return (self.target and self.target.opset) or self.opset

    def require_free_border(self) -> None:
        if self.proto.training_info:
            raise InputError(
                "its training graphs refer to its inputs and outputs, which have to stay"
            )

    def target_has(self, op_type: str) -> bool:
        """Before opset 9 a Constant holds only floats, so it counts as lacking."""
        if self.target is None:
            return True
        is_limited = op_type == "Constant" and self.written_opset < 9
        return not is_limited and self.target.has_operator([f"onnx.{op_type}", op_type.lower()])

    def signature(self, kind: str) -> Signature | None:
        """None for a local function, an unknown operator, or a version from before opset 7."""
        if kind not in self._signatures:
            domain = split_kind(kind)[0]
            found = signature(kind, self.opsets.get(domain, 1) if domain else self.opset)
            if found and not domain and self.opset < OLDEST_OPSET:
                later = signature(kind, OLDEST_OPSET)
                found = found if later and later.since == found.since else None
            self._signatures[kind] = None if kind in self.function_kinds else found
        return self._signatures[kind]

    def effects_of(
        self, kind: str, inputs: Sequence[Value | None], attrs: Attrs, outputs: int
    ) -> Effect:
        if kind not in self.effects:
            known = self.signature(kind)
            quantized = traits.named(kind) & (Trait.QUANTIZES | Trait.QUANTIZED)
            plain = known and known.standard and kind not in traits.RANDOM and not quantized
            self.effects[kind] = Effect.NONE if plain else Effect.OPAQUE
        return Effect.OPAQUE if is_training(kind, inputs, attrs, outputs) else self.effects[kind]


def is_training(kind: str, inputs: Sequence[Value | None], attrs: Attrs, outputs: int) -> bool:
    """Whether a Dropout or BatchNormalization may be in training mode."""
    if kind == "onnx.Dropout":
        switch = inputs[2] if len(inputs) > 2 else None
        return switch is not None and (switch.const is None or bool(switch.const.array().any()))
    return kind == "onnx.BatchNormalization" and (outputs > 1 or "training_mode" in dict(attrs))


def steering_data(value: Value) -> bytes | None:
    """The elements of a constant that is small enough to steer a shape."""
    constant = value.const
    if constant is None or constant.size > 64 or constant.dtype not in dtypes.COMPUTABLE:
        return None
    return constant.array().tobytes()


def own_inputs(node: Node) -> list[Value | None]:
    """The inputs that the native node lists, without what its bodies capture."""
    if not node.bodies:
        return node.inputs
    return node.inputs[: len(node.inputs) - len(node.bodies[0].captures)]
