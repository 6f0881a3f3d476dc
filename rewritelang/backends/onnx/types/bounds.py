"""The dynamic sizes of a model's inputs, and the bounds that the user gives them."""

from __future__ import annotations

from onnx import GraphProto, ValueInfoProto

from rewritelang.backends.border import Bounds
from rewritelang.backends.onnx.io.protos import type_proto
from rewritelang.errors import InputError, suggestion
from rewritelang.ir import Dim, Shape, TensorType, dims

_NO_NAMES = ("", "?", "-1", "None")


def dynamic_axes(graph: GraphProto) -> dict[str, str]:
    """Each as `INPUT:AXIS`, with the name that it declares."""
    return {
        f"{declared.name}:{axis}": dim.dim_param
        for declared in graph.input
        for axis, dim in enumerate(declared.type.tensor_type.shape.dim)
        if not dim.HasField("dim_value") or dim.dim_value < 0
    }


class InputSizes:
    """A size is a symbol within its bounds, or the number that they pin it to."""

    def __init__(self, graph: GraphProto, bounds: Bounds) -> None:
        names = dynamic_axes(graph)
        # Only a declared name ties two axes together.
        keys = {place: (place, 0) if n in _NO_NAMES else (str(n), 1) for place, n in names.items()}
        spellings = keys | {key[0]: key for key in keys.values() if key[1]}
        ranges = dict.fromkeys(keys.values(), (0, dims.LARGEST_SIZE))
        for name, (low, high) in bounds.items():
            if name not in spellings:
                listed = f"; there are {', '.join(n for n, _ in ranges)}" if ranges else ""
                hint = suggestion(name, spellings, 3) or listed
                raise InputError(f"no input has a dynamic size '{name}'{hint}")
            least, most = ranges[spellings[name]]
            least, most = max(least, low), most if high is None else min(most, high)
            if least > most:
                raise InputError(f"the bounds of '{name}' leave it no size")
            ranges[spellings[name]] = least, most
        sizes: dict[tuple[str, int], Dim] = {
            key: low if low == high else dims.symbol(key[0], low, high)
            for key, (low, high) in ranges.items()
        }
        self._at = {place: sizes[key] for place, key in keys.items()}
        # By one name for each size, whichever the user gave.
        self.bounds = {spellings[name][0]: ranges[spellings[name]] for name in bounds}
        self._pinned = {key[0]: size for key, size in sizes.items() if isinstance(size, int)}

    def shape_of(self, declared: ValueInfoProto) -> Shape | None:
        """Of one of the main graph's inputs."""
        tensor = declared.type.tensor_type
        if not tensor.HasField("shape"):
            return None
        axes = enumerate(tensor.shape.dim)
        return tuple(self._at.get(f"{declared.name}:{axis}", dim.dim_value) for axis, dim in axes)

    def declare_pinned(self, declared: ValueInfoProto, derived: Shape | None) -> None:
        """Writes numbers for the dynamic sizes that pinning has settled."""
        tensor = declared.type.tensor_type
        if self._pinned and derived is not None and not tensor.HasField("shape"):
            tensor.shape.CopyFrom(type_proto(TensorType("f32", derived)).tensor_type.shape)
        axes = tensor.shape.dim if self._pinned else ()
        for axis, dim in enumerate(axes):
            known = derived[axis] if derived and len(derived) == len(axes) else None
            size = known if isinstance(known, int) else self._pinned.get(dim.dim_param)
            if size is not None:
                dim.dim_value = size
