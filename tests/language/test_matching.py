"""What patterns match, and what they leave alone."""

import pytest

from tests.models import model, op_types, rules

VECTOR = "(float[N,3] x) => (float[N,3] y)"


def fires(rule, body, constants="", signature=VECTOR, opset=18):
    graph = model(signature, body, constants, opset)
    return sum(rules(rule).apply(graph, verify=False).counts.values())


@pytest.mark.parametrize(
    ("literal", "stored", "count"),
    [
        ("3", "3.0", 1),
        ("0.1", "0.1", 1),
        ("0", "1e-9", 0),
        ("0", "-0.0", 0),
        ("0.7979", "0.79788456", 0),
        ("~0.7979", "0.79788456", 1),
        ("~0.7979", "0.7981", 0),
        ("~2", "2.1", 0),
        ("sqrt(2)", "1.41421356", 1),
    ],
)
def test_literals(literal, stored, count):
    rule = f"rule r(x):\n  x / {literal} -> x"
    assert fires(rule, "y = Div(x, c)", f"float c = {{{stored}}}") == count


def test_a_filled_tensor_is_a_literal_only_if_it_does_not_broadcast():
    rule = "rule r(x):\n  sum(x * 1) -> sum(x)"
    body = "m = Mul(c, x) y = ReduceSum<keepdims=0>(m)"
    for shape, count in (("N,3", 1), ("N,1", 0)):
        signature = f"(float[{shape}] x) => (float y)"
        assert fires(rule, body, "float[3] c = {1,1,1}", signature) == count


def test_a_failed_guard_tries_the_other_order():
    rule = "rule r(a, b):\n  a + b -> b - a\n  where b.rank == 2 and a.rank == 1"
    for body in ("y = Add(x, c)", "y = Add(c, x)"):
        assert fires(rule, body, "float[3] c = {1,2,3}") == 1


@pytest.mark.parametrize(
    ("assume", "count"), [("", 0), ("assume rounding", 1), ("assume trusted", 1)]
)
def test_chains_regroup_only_where_rounding_may_change(assume, count):
    rule = f"rule r(x):\n  (x * 2) * tanh(x) -> x\n  {assume}"
    assert fires(rule, "t = Tanh(x) m = Mul(c, t) y = Mul(m, x)", "float c = {2}") == count


@pytest.mark.parametrize(
    ("guard", "count"),
    [
        ("x.shape[0] == 4", 0),
        ("x.shape[0] != 4", 0),
        ("not x.shape[0] == 4", 0),
        ("x.shape[0] == 4 or x.shape[1] == 3", 1),
        ("not known(x.shape[0] == 4)", 1),
        ("x.shape[0] + 1 > x.shape[0]", 1),
        ("x.shape[5] == 1", 0),
        ("9 ** 9 ** 9 > 0", 0),
        ("len(range(10 ** 12)) > 0", 0),
    ],
)
def test_only_a_true_guard_fires(guard, count):
    assert fires(f"rule r(x):\n  -x -> abs(x)\n  where {guard}", "y = Neg(x)") == count


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("mean(x, [-1], True)", 1),
        ("mean(x, [1], True)", 1),
        ("mean(x, -1, keepdim=True)", 1),
        ("mean(x, [0], True)", 0),
        ("mean(x, [-1])", 0),
        ("mean(x, **rest)", 1),
        ("onnx.ReduceMean(x, [-1])", 1),
        ("onnx.ReduceMean(x)", 0),
        ("onnx.ReduceMean(x, axes=[-1], keepdims=0)", 0),
    ],
)
def test_parameters(pattern, count):
    rule = f"rule r(x):\n  {pattern} -> amax(x, [1], True)"
    signature = "(float[N,3] x) => (float[N,1] y)"
    assert fires(rule, "y = ReduceMean(x, a)", "int64[1] a = {-1}", signature) == count


@pytest.mark.parametrize("pattern", ["-(-x)", "-cast(-x, f32)", "-onnx.Identity(-x)"])
def test_no_ops_may_be_named_or_left_out(pattern):
    body = "a = Neg(x) b = Cast<to=1>(a) c = Identity(b) y = Neg(c)"
    assert fires(f"rule r(x):\n  {pattern} -> abs(x)", body) == 1


def test_an_operator_variable_keeps_its_parameters():
    rule = rules("rule r(x, f: unary):\n  f(transpose(x, 0, 1)) -> transpose(f(x), 0, 1)")
    graph = model("(float[2,3] x) => (float[3,2] y)", "t = Transpose(x) y = Elu<alpha=0.3>(t)")
    assert op_types(rule.apply(graph)) == ["Elu", "Transpose"]


@pytest.mark.parametrize("argument", ["_", "abs(_) | -_"])
@pytest.mark.parametrize(("second", "count"), [("a", 1), ("b", 0)])
def test_a_parameter_used_twice_is_one_value(argument, second, count):
    rule = f"pattern squared(v) = v * v\nrule r():\n  squared({argument}) -> 1"
    assert fires(rule, f"a = Abs(x) b = Neg(x) y = Mul(a, {second})") == count


def test_several_roots():
    rule = rules("""
        rule share_input(x, u: const float[K, A], v: const float[K, B]):
            x @ u, x @ v -> split(x @ concat([u, v], 1), [A, B], -1)
            assume rounding
    """)
    graph = model(
        "(float[N,2] x) => (float[N,1] y, float[N,2] z)",
        "a = MatMul(x, u) y = Neg(a) z = MatMul(x, v)",
        "float[2,1] u = {1,2}, float[2,2] v = {3,4,5,6}",
    )
    assert op_types(rule.apply(graph)) == ["MatMul", "Split", "Neg"]


def test_custom_operators_on_either_side():
    there = rules('rule r(x):\n  tanh(x) -> call("my.Tanh", x, mode="fast")\n  assume trusted')
    back = rules('rule r(x):\n  call("my.Tanh", x, mode="fast") -> tanh(x)\n  assume trusted')
    custom = there.apply(model(VECTOR, "y = Tanh(x)"), verify=False)
    assert custom.operators == {"my.Tanh": 1}
    assert back.apply(custom.model, verify=False).operators == {"onnx.Tanh": 1}


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [
        ("-_ -> 1", "-_ -> 2", "a"),
        ("-_ -> 1", "-abs(_) -> 2", "b"),
        ("-_ -> 1\n  priority 1", "-abs(_) -> 2", "a"),
        ("-_ -> 1\n  priority 1", "-_ -> 2\n  phase first", "b"),
    ],
)
def test_precedence_ignores_file_order(first, second, winner):
    a, b = f"rule a():\n  {first}\n", f"rule b():\n  {second}\n"
    graph = model(VECTOR, "m = Abs(x) y = Neg(m)")
    for text in (a + b, b + a):
        assert rules(text).apply(graph, verify=False).counts == {winner: 1}


@pytest.mark.parametrize(
    ("pattern", "body", "count"),
    [
        ("onnx.Add(onnx.Relu(x), _)", "r = Relu(x) y = Add(x, r)", 1),
        ("onnx.Sub(onnx.Relu(x), _)", "r = Relu(x) y = Sub(x, r)", 0),
        ("onnx.Softmax(x, axis=-1)", "y = Softmax<axis=1>(x)", 1),
        ("onnx.Softmax(x, 1)", "y = Softmax<axis=-1>(x)", 1),
        ("onnx.Softmax(x, axis=-1)", "y = Softmax<axis=0>(x)", 0),
        ("onnx.Softmax(x, axis=3)", "y = Softmax<axis=1>(x)", 0),
        ("onnx.Cast(onnx.Cast(x, to=f16), to=1)", "h = Cast<to=10>(x) y = Cast<to=1>(h)", 1),
        ('onnx.Cast(onnx.Cast(x, to="f64"), to=1)', "h = Cast<to=10>(x) y = Cast<to=1>(h)", 0),
    ],
)
def test_native_names_match_other_spellings_of_the_same_call(pattern, body, count):
    assert fires(f"rule r(x):\n  {pattern} -> abs(x)", body) == count


@pytest.mark.parametrize(
    ("pattern", "count"), [("f(abs(x))", 3), ("f(abs(x), _)", 2), ("f(_, abs(x))", 1)]
)
def test_any_operator_carries_what_its_call_leaves_out(pattern, count):
    body = "a = Abs(x) s = Softmax<axis=0>(a) m = MatMul(a, w) d = Sub(a, a) y = Sum(s, m, d)"
    graph = model(VECTOR, body, "float[3,3] w = {1,2,3,4,5,6,7,8,9}")
    same = pattern.replace("abs(x)", "maximum(x, -x)").replace("_", "y")
    header = "x, y" if "_" in pattern else "x"
    rule = f"rule r({header}, f: operator):\n  {pattern.replace('_', 'y')} -> {same}"
    assert rules(rule).apply(graph).counts == {"r": count}


def test_the_fuzzer_reads_every_result_that_a_native_root_is_given():
    rule = """
    rule r(x: f32[_]):
        onnx.Dropout(x) -> [x, full(x.shape, {}, bool)]
        where opset >= 12  # before that, onnxruntime's mask is false
    """
    settings = {"backends": ["onnx"], "examples": 10, "seed": 1, "jobs": 1, "remember": False}
    assert rules(rule.format(True)).fuzz(**settings).ok
    assert rules(rule.format(False)).fuzz(**settings).results[0].counterexample


def test_a_file_s_own_names_shadow_operators():
    own = rules(
        "pattern flip(var) = -var\n"
        "pattern resize(sign, put) = sign + put\n"
        "rule r(roll, var, tan: unary):\n"
        "  tan(flip(flip(resize(roll, var)))) -> tan(resize(var, roll))"
    )
    body = "a = Add(x, z) b = Neg(a) c = Neg(b) y = Relu(c)"
    assert own.apply(model("(float[2] x, float[2] z) => (float[2] y)", body)).counts == {"r": 1}


@pytest.mark.parametrize(("elements", "fired"), [("2, 2", {"r": 1}), ("2, 3", {})])
def test_full_matches_a_constant_with_one_value(elements, fired):
    scaled = rules(
        "rule r(x: f32[2], c: number):\n  x @ full([2], c, f32) -> sum(x) * c\n  assume rounding"
    )
    graph = model("(float[2] x) => (float y)", "y = MatMul(x, w)", f"float[2] w = {{{elements}}}")
    assert scaled.apply(graph).counts == fired
