"""The order of a tensor's axes in memory, as rules ask for it.

Rules choose between forms with the same elements by it, so this is torch's usual behaviour, where
`layouts.py` keeps to what is certain.
"""

import torch

from rewritelang.backends.fx.io.source import recorded
from rewritelang.backends.fx.memory.layouts import Placements
from rewritelang.backends.fx.ops import traits
from rewritelang.backends.fx.ops.calls import Call
from rewritelang.backends.fx.types.tensors import axis_order
from rewritelang.ir import Unknown, Value
from rewritelang.ir.transposes import channels_last

_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


class Formats:
    def __init__(self, placements: Placements) -> None:
        self._placements = placements
        self._found: dict[Value, tuple[int, ...]] = {}

    def forget(self) -> None:
        self._found.clear()

    def order_of(self, value: Value) -> tuple[int, ...]:
        """Raises `Unknown`."""
        chain = [value]
        while chain[-1] not in self._found and (source := self._model_for(chain[-1])):
            chain.append(source)
        order = self._found.get(chain[-1]) or self._own_order(chain[-1])
        self._found.update(dict.fromkeys(chain, order))
        return order

    def _model_for(self, value: Value) -> Value | None:
        """The operand whose format the result takes."""
        node = value.producer
        call = node and node.attrs
        if node is None or not isinstance(call, Call) or call.schema is None:
            return None
        follows = call.name in traits.LIKE_POINTWISE or call.name in traits.KEEP_CONTIGUOUS
        is_preserved = call.argument("memory_format") in (None, torch.preserve_format)
        if not is_preserved or not (follows or "pointwise" in call.schema.tags):
            return None
        alike = [v for v in node.operands() if v.shape is not None and v.rank == value.rank]
        if call.name.startswith("conv") and alike[1:] and alike[1].producer is None:
            return alike[self.order_of(alike[1]) == channels_last(value.rank)]
        return next((v for v in alike if v.shape == value.shape), alike[0] if alike else None)

    def _own_order(self, value: Value) -> tuple[int, ...]:
        call = value.producer and value.producer.attrs
        if isinstance(call, Call) and call.argument("memory_format") in _CHANNELS_LAST:
            return channels_last(value.rank)
        order = self._placements[value].layout
        if not isinstance(order, tuple) and isinstance(example := recorded(value), torch.Tensor):
            order = axis_order(example)
        if not isinstance(order, tuple):
            raise Unknown(f"the strides of {value.name or 'a value'} are unknown")
        return order or tuple(range(value.rank))
