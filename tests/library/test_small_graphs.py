"""Small graphs that the default rules shorten, each run before and after."""

import numpy as np
import pytest

import rewritelang
from tests.models import op_types
from tests.traps.check import feeds, session
from tests.verify.helpers import model, weight

STD = rewritelang.load("std")
VECTOR = "(float[N] x) => (float[?] y)"
ROWS = "(float[N, 8] x) => (float[?, ?] y)"
SQUARES = "(float[3, 3] a, float[3, 3] b, float[3] c) => (float[3, 3] y)"
IMAGE = "(float[N, 2, 4, 4] x) => (float[?, ?, ?, ?] y)"
PAIR = "a = Sin(x) b = Cos(x)"
STATE = "n = Shape<start=1, end=2>(x) s = Concat<axis=0>(l1, n, l1) z = ConstantOfShape(s)"
STEPS = "(float[T, N, 2] x) => (float[1, N, 1] y)"
CONSTANTS = {
    **{f"i{n}": n for n in range(4)},
    **{f"l{n}": [n] for n in range(4)},
    "space": [2, 3],
    "widths": [8, 8],
    "half": 0.5,
    "three": 3.0,
    "w": weight(3, 2, 3, 3),
    "mask": [True, False] * 4,
    **{f"w{n}": weight(1, n, 2) for n in (1, 3, 4)},
    **{f"r{n}": weight(1, n, 1) for n in (1, 3, 4)},
}
CASES = [
    *(
        (SQUARES, f"p = {f}(a) q = {g}(b) {product}", "Gemm")
        for f, g in [("Transpose", "Identity"), ("Identity", "Transpose"), ("Transpose",) * 2]
        for product in [
            "m = MatMul(p, q) y = Add(m, c)",
            "m = Gemm<transA=1, alpha=2.0>(p, q) y = Add(c, m)",
            "m = Gemm<transB=1, beta=2.0>(p, q, c) y = Mul(m, three)",
            "m = MatMul(p, q) y = Transpose(m)",
        ]
    ),
    (VECTOR, f"{PAIR} s = SequenceConstruct(a, b) y = SequenceAt(s, i1)", "Cos"),
    (
        VECTOR,
        f"{PAIR} e = SequenceEmpty() s = SequenceInsert(e, a) t = SequenceInsert(s, b, i0)"
        " y = ConcatFromSequence<axis=0>(t)",
        "Sin Cos Concat",
    ),
    (
        ROWS,
        "s = SplitToSequence<axis=1>(x, i2) a = SequenceAt(s, i0) b = SequenceAt(s, i3)"
        " y = Sub(a, b)",
        "Split Sub",
    ),
    (ROWS, "s = SplitToSequence<axis=1>(x, i3) y = SequenceAt(s, i2)", "Slice"),
    (
        ROWS,
        f"{PAIR} c = Concat<axis=1>(a, b) p, q = Split<axis=1>(c, widths) y = Sub(p, q)",
        "Sin Cos Sub",
    ),
    (VECTOR, "a = Mul(x, three) b = Mul(half, a) y = Div(b, three)", "Mul"),
    (IMAGE, "a = Mul(x, three) b = Div(a, half) c = Add(b, half) y = Conv(c, w)", "Conv"),
    (IMAGE, "a = Add(x, half) y = Conv<pads=[1, 1, 1, 1]>(a, w)", "Add Conv"),
    (IMAGE, "a = ReduceSum(x, l2) y = ReduceSum(a, l3)", "ReduceSum"),
    (IMAGE, "a = GlobalMaxPool(x) y = ReduceMean(a, space)", "GlobalMaxPool"),
    (IMAGE, "a = ReduceLogSumExp<keepdims=0>(x, l1) y = Unsqueeze(a, l1)", "ReduceLogSumExp"),
    (STEPS, f"{STATE} all, y = RNN<hidden_size=1>(x, w1, r1, , , z)", "RNN"),
    (STEPS, f"{STATE} all, y = GRU<hidden_size=1>(x, w3, r3, , , z)", "GRU"),
    (STEPS, f"{STATE} all, y = LSTM<hidden_size=1>(x, w4, r4, , , z, z)", "LSTM"),
    (
        ROWS,
        "s = Shape(x) n = Gather(s, i0) r = Range(i0, n, i1) at = Unsqueeze(r, l1) u = Tanh(x)"
        " y = ScatterND(x, at, u)",
        "Tanh",
    ),
    (ROWS, "s = Shape(x) a = Abs(s) t = Tanh(x) y = Expand(t, a)", "Tanh"),
    (ROWS, "f = NonZero(mask) c = Squeeze(f, l0) y = Gather<axis=1>(x, c)", "Gather"),
    # The first output of the branch is unread, and so is all that it needs.
    (
        VECTOR,
        "c = Less(half, three) u, y = If<then_branch = t () => (float[N] p, float[N] q)"
        " { p = Sin(x) q = Cos(x) }, else_branch = e () => (float[N] r, float[N] s)"
        " { r = Tan(x) s = Exp(x) }>(c)",
        "Cos",
    ),
    # The item's shape is known only once it is out of the sequence.
    (
        ROWS,
        "s = SequenceConstruct(x, x) a = SequenceAt(s, i0) t = Tanh(a) n = Shape<start=1>(t)"
        " y = Slice(t, l0, n, l1)",
        "Tanh",
    ),
]


def rewritten(before):
    result = STD.apply(before, verify=False)
    sessions = session(before), session(result.model)
    for feed in feeds(before):
        want, got = (each.run(None, feed)[0] for each in sessions)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
    again = STD.apply(result.model, verify=False)
    assert (again.counts, again.nodes_after) == ({}, result.nodes_after)
    return result


@pytest.mark.parametrize(("signature", "body", "left"), CASES)
def test_what_is_left(signature, body, left):
    assert op_types(rewritten(model(signature, body, **CONSTANTS))) == left.split()


def test_a_fill_is_made_in_its_last_dtype_from_a_shape_that_is_given():
    body = "f = ConstantOfShape<value=float[1]{2}>(s) y = Cast<to=6>(f)"
    result = STD.apply(model("(int64[2] s) => (int32[A, B] y)", body), verify=False)
    assert op_types(result) == ["ConstantOfShape"]
    assert session(result.model).run(None, {"s": np.array([1, 2])})[0].tolist() == [[2, 2]]


def test_only_the_end_of_a_chain_of_constants_has_to_fit():
    body = "d = Sub(rows, columns) e = Abs(d) m = ReduceSum<keepdims=0>(e, l1) y = Add(x, m)"
    tables = {"rows": weight(300, 1), "columns": weight(1, 300), "l1": [1]}
    before = model("(float[300] x) => (float[300] y)", body, **tables)
    assert op_types(rewritten(before)) == ["Add"]


@pytest.mark.parametrize("channels", [48, 160])  # large constants are computed only when written
@pytest.mark.parametrize(("second", "left"), [("s", 3), ("t", 5)])
def test_a_tied_weight_takes_in_a_norm_that_all_its_users_share(channels, second, left):
    body = (
        "p = Conv(a, w) m = BatchNormalization(p, s, s, s, s)"
        f" q = Conv(b, w) n = BatchNormalization(q, s, s, s, {second}) y = Sub(m, n)"
    )
    shape = f"float[N, {channels}, 1]"
    norms = {"s": np.linspace(1, 2, channels), "t": np.linspace(2, 3, channels)}
    signature = f"({shape} a, {shape} b) => ({shape} y)"
    before = model(signature, body, w=weight(channels, channels, 1), **norms)
    result = rewritten(before)
    assert result.nodes_after == left
    assert result.model.ByteSize() < before.ByteSize() + 1000


def test_rotary_tables_are_made_at_half_width():
    body = """
        twice = Concat<axis=2>(angles, angles) c = Cos(twice) s = Sin(twice)
        c4 = Unsqueeze(c, l1) s4 = Unsqueeze(s, l1)
        front, back = Split<axis=3, num_outputs=2>(x) minus = Neg(back)
        turned = Concat<axis=3>(minus, front) u = Mul(x, c4) v = Mul(turned, s4) y = Add(u, v)
    """
    signature = "(float[1, 2, T, 4] x, float[1, T, 2] angles) => (float[1, 2, T, 4] y)"
    result = rewritten(model(signature, body, opset=23, l1=[1]))
    assert sorted(op_types(result)) == ["Cos", "RotaryEmbedding", "Sin"]


@pytest.mark.parametrize("step", ["Mul(m, gain)", "BatchNormalization(m, gain, ones, ones, ones)"])
@pytest.mark.parametrize(("alpha", "left"), [(0.001, 2), (-1.0, 1)])
def test_a_weight_takes_no_scale_that_a_small_alpha_would_undo_too_late(step, alpha, left):
    body = f"m = Gemm<alpha={alpha}>(x, w) y = {step}"
    weights = {"w": weight(2, 2), "gain": np.array([1e10, 2.0]), "ones": np.ones(2)}
    result = STD.apply(model("(float[N, 2] x) => (float[N, 2] y)", body, **weights))
    assert result.nodes_after == left
