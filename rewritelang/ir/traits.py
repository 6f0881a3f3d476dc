"""What passes need to know of an operator, so that none of them keeps a list of names."""

import enum
from collections.abc import Iterable, Mapping


class Trait(enum.Flag):
    """Each is a promise or an excuse, so an operator without any is treated with most care."""

    NONE = 0
    # Each of these three includes those above it. Without any, the kernel is an approximation.
    STEADY = 1  # an element's digits don't depend on where it lies in its tensor
    CORRECTLY_ROUNDED = 2 | STEADY  # IEEE 754 leaves it no freedom
    EXACT = 4 | CORRECTLY_ROUNDED  # it never rounds
    BIT_EXACT = enum.auto()  # the reference gives the runtime's bits, down to the sign of a zero
    PRECISE = enum.auto()  # a kernel that keeps its digits near 0, as C's math library does
    DISCONTINUOUS = enum.auto()
    MONOTONE = enum.auto()  # in each operand, so its extremes lie at those of its operands
    SELECTS = enum.auto()  # each element is an operand's element, perhaps in another dtype
    CONVERTS = enum.auto()  # to the dtype that it is given
    MAKES_NO_NAN = enum.auto()  # from operands that hold none
    KEEPS_SHAPE = enum.auto()  # of its first operand
    ANY_LAYOUT = enum.auto()  # treats all axes alike, so a transpose can move below it
    PADS = enum.auto()  # no runtime takes every padding, so only a kernel may fold it
    SCALES = enum.auto()  # makes one factor of others
    DIVIDES = enum.auto()  # by its last operand
    WRAPS = enum.auto()  # on integers, round their range
    ORDERS = enum.auto()  # compares elements, which runtimes do differently with NaN
    SUMS_SQUARES = enum.auto()  # in float32 at least, which may overflow
    SUMS = enum.auto()  # its operand's elements, in any order
    AVERAGES = enum.auto()  # or gives the weights for it; by way of a sum, which may overflow
    SUMS_IN_HALF = enum.auto()  # keeps partial sums in its own dtype, where others use float32
    SCALES_LATE = enum.auto()  # only the finished product of two operands, which may overflow
    MAY_FAIL = enum.auto()  # for some elements, such as an index out of range
    SIZED_BY_DATA = enum.auto()  # its operands' elements decide its size, and their sizes bound it
    CRASHES_IF_EMPTY = enum.auto()  # an empty operand kills the process
    QUANTIZES = enum.auto()  # rounds to a few levels, which magnifies any change in rounding
    PHASE_ANGLE = enum.auto()  # jumps by a whole turn, which does so too
    QUANTIZED = enum.auto()  # computes on quantized data, so folding it would undo that


def by_name(names_with: Mapping[Trait, Iterable[str]]) -> dict[str, Trait]:
    table: dict[str, Trait] = {}
    for trait, names in names_with.items():
        table |= {name: table.get(name, Trait.NONE) | trait for name in names}
    return table
