"""Rules and models that would take for ever, or all the memory, were it not for the limits."""

import pytest

import rewritelang
from rewritelang.errors import RuleError
from tests.models import model, op_types

RELU = "(float[a, b, c] x) => (float[a, b, c] y)", "y = Relu(x)"


def lets(first, step, count):
    steps = (f"let v{i + 1} = {step.replace('$', f'v{i}')}" for i in range(count))
    return [f"let v0 = {first}", *steps]


def fires(clauses):
    text = "\n    ".join(["rule r(x: float[N, M, K]):", "relu(x) -> -x", *clauses])
    return bool(rewritelang.parse(text).apply(model(*RELU), verify=False).counts)


@pytest.mark.parametrize(
    ("clauses", "small", "huge"),
    [
        (lambda n: [f"where len([range({n}) for i in range({n})]) > 0"], 100, 10**5),
        (lambda n: [f"where len([[0] * {n}] * {n}) > 0"], 100, 10**5),
        (lambda n: [f"let all_ = range({n})", "where all([i in all_ for i in all_])"], 100, 10**5),
        (lambda n: [f"where len(swapped({n}, 0, 1)) > 0"], 100, 10**10),
        (lambda n: [f"where prod([2 ** 40] * {n}) > 0"], 10, 10**5),
        (lambda n: [*lets("[1]", "[$, $]", n), f"where len(v{n}) == 2"], 5, 60),
        (lambda n: [*lets("N + M + K + 1", "$ * $", n), f"where v{n} > 0"], 2, 40),
        (lambda n: [*lets("N", "$ // M + $ // K", n), f"where v{n} >= 0"], 2, 60),
        (lambda n: [*lets("1", "$" + " + 1" * 80, n), f"where v{n} > 0"], 2, 60),
    ],
)
def test_a_guard_past_a_limit_does_not_fire(clauses, small, huge):
    assert fires(clauses(small))
    assert not fires(clauses(huge))


def test_backtracking_through_alternatives_ends():
    items = ", ".join(["x | _"] * 40)
    rules = rewritelang.parse(f"rule r(x = None):\n    concat([{items}, -x], 0) -> x")
    wide = model("(float[1] x) => (float[41] y)", f"y = Concat<axis = 0>(x{', x' * 40})")
    assert not rules.apply(wide).counts


@pytest.mark.parametrize("size", ["n", "3"])
def test_a_model_that_squares_a_size_again_and_again(size):
    steps = (
        f"t{i} = Transpose(v{i}) p{i} = Mul(v{i}, t{i}) q{i} = Reshape(p{i}, column) "
        f"v{i + 1} = Concat<axis = 0>(q{i}, v{i})"
        for i in range(60)
    )
    body = f"{' '.join(steps)} negated = Neg(v60) y = Neg(negated)"
    given = model(f"(float[{size}, 1] v0) => (float[?, 1] y)", body, "int64[2] column = {-1, 1}")
    result = rewritelang.parse("rule r(x):\n    -(-x) -> x").apply(given, verify=False)
    assert op_types(result).count("Mul") == 60


def test_a_long_chain_of_imports(tmp_path):
    for i in range(101):
        (tmp_path / f"{i}.rw").write_text(f'from "{i + 1}.rw" import p')
    (tmp_path / "101.rw").write_text("pattern p(x) = relu(x)")
    with pytest.raises(RuleError, match="imports are nested more than 100 deep"):
        rewritelang.load(tmp_path / "0.rw")
