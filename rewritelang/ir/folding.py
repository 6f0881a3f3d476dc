"""Which calls on constants are folded, and the limit on how much that may enlarge a model."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rewritelang.ir import Constant, Node, TensorType, dims, dtypes, tensors_in
from rewritelang.ir.op import has_symbolic_parameter

# A constant this small takes about as much room as the node that it replaces.
FREE_BYTES = 256
LEAST_ALLOWANCE = 8 << 10
ALLOWANCE_SHARE = 0.005
LARGEST_FOLD = 2 << 30
ROOM_KEY = "rewritelang.room"


class Allowance:
    """How many bytes of constants the model may still gain. An earlier rewrite left `room`."""

    def __init__(self, weight_bytes: int, room: int | None = None) -> None:
        share = max(LEAST_ALLOWANCE, int(weight_bytes * ALLOWANCE_SHARE))
        self.left = self.granted = share if room is None else min(share, room)

    def spend(self, gained: Iterable[int], freed: Sequence[int]) -> bool:
        """What is freed comes back, but each step of a chain of folds has to fit."""
        # Small constants that are joined into a large one pay for it, but earn nothing.
        growth = max(_counted(gained) - sum(freed), -_counted(freed))
        if growth > self.left:
            return False
        self.left -= growth
        return True


def recorded_room(metadata: Mapping[str, Any]) -> int | None:
    text = str(metadata.get(ROOM_KEY))
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def _counted(sizes: Iterable[int]) -> int:
    return sum(size for size in sizes if size > FREE_BYTES)


def static_bytes(result: TensorType) -> int | None:
    """The size of a result that can be stored as a constant."""
    if result.dtype not in dtypes.NAMED or result.shape is None or not dims.is_static(result.shape):
        return None
    return dtypes.byte_count(result.dtype, dims.product(result.shape))  # type: ignore[arg-type]


def is_computable(args: Sequence[Any], results: Sequence[TensorType]) -> bool:
    for value in tensors_in(args):
        if value.const is None or value.dtype not in dtypes.NAMED:
            return False
    return not has_symbolic_parameter(args) and all(
        (size := static_bytes(each)) is not None and size <= LARGEST_FOLD for each in results
    )


def inflates(args: Sequence[Any], results: Sequence[TensorType]) -> bool:
    """Whether a replacement is better off keeping this call than storing its results."""
    given = sum(value.const.nbytes for value in tensors_in(args) if value.const)
    return sum(static_bytes(each) or 0 for each in results) > max(LEAST_ALLOWANCE, 4 * given)


def known_contents(node: Node) -> list[Constant] | None:
    """The outputs of a node whose symbolic elements all turned out to be numbers."""
    constants = []
    for value in node.outputs:
        if value.contents is None or not value.is_tensor or not dims.is_static(value.contents.flat):
            return None
        assert value.dtype is not None
        try:
            constants.append(Constant.of(value.contents.astype(dtypes.to_numpy(value.dtype))))
        except OverflowError:
            return None
    return constants
