"""Symbolic sizes against plain integers."""

import copy
import operator
import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

from rewritelang.ir import dims

A, B = dims.symbol("a"), dims.symbol("b")
FUNCTIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
]


@st.composite
def sizes(draw, values, depth=3):
    """A size, and the integer that it must stand for."""
    if not depth or draw(st.integers(0, 3)) == 0:
        leaf = draw(st.sampled_from([A, B, -3, -1, 0, 1, 2, 4]))
        return leaf, values.get(leaf, leaf)
    (x, m), (y, n) = draw(sizes(values, depth - 1)), draw(sizes(values, depth - 1))
    divisions = [(operator.floordiv,) * 2, (operator.mod,) * 2] if n else []
    broadcasts = min(m, n) >= 0 and (m == n or 1 in (m, n))
    joins = [(dims.broadcast, lambda m, n: n if m == 1 else m)] if broadcasts else []
    symbolic, plain = draw(st.sampled_from(FUNCTIONS + divisions + joins))
    return symbolic(x, y), plain(m, n)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 6), st.integers(0, 6), st.data())
def test_arithmetic_and_comparisons_are_sound(a, b, data):
    values = {A: a, B: b}
    (x, m), (y, n) = data.draw(sizes(values)), data.draw(sizes(values))
    assert dims.evaluate(x, values) == m
    assert dims.equal(x, y) in (None, m == n)
    assert dims.at_most(x, y) in (None, m <= n)


def test_equal_sizes_get_one_form():
    assert (A * B * 6 + A * 3) // (B * 2 + 1) == 3 * A
    assert (A * 4 + 3) // 2 == 2 * A + 1
    assert dims.broadcast(dims.minimum(A, 512), A) == A
    assert dims.broadcast(dims.minimum(A, 1), 2 * A) == 2 * A
    assert dims.broadcast(dims.minimum(A, 1), A + 1) != A + 1
    assert dims.equal(dims.symbol("a"), A) is None


def test_a_size_is_itself_however_it_was_reached():
    size = (A + 1) * B
    assert size is B + B * A
    assert copy.deepcopy(size) is pickle.loads(pickle.dumps(size)) is size
