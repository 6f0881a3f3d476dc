"""The tree against the plain interpreter: trying every rule at every node."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rewritelang.backends.onnx import OnnxBackend
from rewritelang.lang.compile.loader import rules_from_text
from rewritelang.rewrite.driver import rewrite, survey
from rewritelang.rewrite.match.tree import DecisionTree
from tests.models import model

NUMBERS = ["0", "1", "2", "0.5", "0.5001"]
CONSTANTS = ", ".join(f"float c{i} = {{{number}}}" for i, number in enumerate(NUMBERS))
UNARY = {
    "Neg": "-({})",
    "Relu": "relu({})",
    "Identity": "identity({})",
    "Cast<to=1>": "cast({}, _)",
}
BINARY = {"Add": "({}) + ({})", "Mul": "({}) * ({})", "Sub": "({}) - ({})"}

leaves = st.sampled_from(["x", "_", "_", "w", "n", "~0.5", *NUMBERS])


def calls(inner):
    unary = [*UNARY.values(), "onnx.Neg({})", "onnx.Identity({})", "f({})"]
    binary = [*BINARY.values(), "onnx.Add({}, {})"]
    return st.builds(str.format, st.sampled_from(unary), inner) | st.builds(
        str.format, st.sampled_from(binary), inner, inner
    )


operands = st.recursive(
    leaves,
    lambda inner: calls(inner) | st.builds("(({}) | ({}))".format, inner, inner),
    max_leaves=3,
)


@st.composite
def rule_texts(draw):
    header = {"x": "x", "w": "w: const", "n": "n: number", "f": "f: unary"}
    lines = []
    for index in range(draw(st.integers(3, 12))):
        pattern = draw(st.sampled_from(list(BINARY.values()))).format(draw(operands), "_")
        pattern = draw(st.sampled_from([pattern, f"relu({pattern})", f"({pattern}) * _"]))
        words = pattern.replace("(", " ").replace(")", " ").replace(",", " ").split()
        declared = ", ".join(text for name, text in header.items() if name in words)
        assume = draw(st.sampled_from(["", "assume rounding"]))
        lines.append(f"rule r{index}({declared}):\n  {pattern} -> 0\n  {assume}\n")
    return "".join(lines)


@st.composite
def graphs(draw):
    values, lines = ["x"], []
    for index in range(draw(st.integers(4, 20))):
        operator = draw(st.sampled_from([*UNARY, *BINARY, *BINARY]))
        inputs = [draw(st.sampled_from(values[-3:]))]
        if operator in BINARY:
            other = draw(st.sampled_from([*values[-3:], *(f"c{i}" for i in range(len(NUMBERS)))]))
            inputs.insert(draw(st.integers(0, 1)), other)
        values.append(f"v{index}")
        lines.append(f"v{index} = {operator}({', '.join(inputs)})")
    outputs = ", ".join(f"float[N] {name}" for name in values[1:])
    return model(f"(float[N] x) => ({outputs})", " ".join(lines), CONSTANTS)


def test_the_tree_offers_every_rule_that_matches_and_few_others():
    tally = {"matched": 0, "offered": 0, "pairs": 0}

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(rule_texts(), graphs())
    def compare(text, graph):
        rules, backend = rules_from_text(text), OnnxBackend.open(graph)
        rewrite(backend, [])
        tree = DecisionTree(rules)
        for rule in rules:
            for attempt in survey(backend, rule):
                offered = rule in tree.candidates(attempt.node, backend.native_names)
                assert offered or attempt.match is None
                tally["matched"] += attempt.match is not None
                tally["offered"] += offered
                tally["pairs"] += 1

    compare()
    assert tally["matched"] > 100
    assert tally["offered"] < tally["pairs"] / 4
