"""A tensor's type, and the two ways in which a question or a rewrite can fail."""

from typing import NamedTuple

from rewritelang.ir.dims import Shape


class Unknown(Exception):
    """The answer depends on something that the graph doesn't say."""


class Refused(Exception):
    """A replacement can't be built or used here; the message says why, for `explain`."""

    remedy = ""  # the option of `apply` that would overcome it


def need(condition: object) -> None:
    """For lifters and shape functions, which give up on a call that they aren't sure of."""
    if not condition:
        raise Unknown("the native call isn't known to mean the neutral one")


class TensorType(NamedTuple):
    """None stands for unknown. An unknown size of a known rank is a symbol of its own."""

    dtype: str | None = None
    shape: Shape | None = None

    def __str__(self) -> str:
        sizes = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.dtype or 'tensor'}{sizes}"
