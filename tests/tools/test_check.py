import json

from rewritelang.lang.compile.loader import rules_from_text
from rewritelang.tools.duplicates import duplicates
from rewritelang.tools.lint import check
from rewritelang.tools.listing import list_rules
from rewritelang.tools.natives import misspelt_natives

FUSE = "rule fuse(x):\n    x * sigmoid(x) -> silu(x)\n    assume rounding\n"
LOWER = "rule split(x):\n    silu(x) -> x * sigmoid(x)\n    assume rounding\n"


def checked(text, *backends):
    return check(rules_from_text(text, "my.rw"), backends)


def kinds(result):
    return [(problem.kind, problem.rules) for problem in result.problems]


def test_misspelt_native_names_get_suggestions():
    rules = rules_from_text("""\
pattern first(x) = onnx.TopKK(x, _)[0]
pattern unused(x) = onnx.Nothing(x)
rule a(x, w):
    onnx.Gemm(first(x), w, transb=1) -> onnx.matmul(x, w)
rule b(x):
    aten.rsubb(x, 1) | aten.add.Tensor(x, 1, alfa=2) -> call("my.domain.Any", x, any=1)
""")
    found = [
        (m.span.text, m.message.split("; ")[1]) for m in misspelt_natives(rules, ["onnx", "fx"])
    ]
    assert found == [
        ("onnx.TopKK", "did you mean 'TopK'?"),
        ("transb=1", "did you mean 'transB'?"),
        ("onnx.matmul", "did you mean 'MatMul'?"),
        ("aten.rsubb", "did you mean 'rsub'?"),
        ("alfa=2", "did you mean 'alpha'?"),
    ]
    assert len(list(misspelt_natives(rules, ["onnx"]))) == 3


def test_a_misspelt_native_name_fails_the_check():
    result = checked("rule r(x):\n    onnx.Rellu(x) -> x\n")
    assert not result.ok and kinds(result) == [("native", ["r"])]


def test_duplicates_are_found_under_other_names():
    text = """\
rule a(x, c: number):
    x - c -> x + -c
    where c > 0 and x.rank > 1
rule b(k: number, y):
    "The same."
    (y - k) -> y + -k  # spelt otherwise
    where y.rank > 1 and k > 0
rule swapped(x, c: number):
    c - x -> x + -c
    where c > 0 and x.rank > 1
rule guarded(x, c: number):
    x - c -> x + -c
    where c > 1 and x.rank > 1
"""
    assert [(a.name, b.name) for a, b in duplicates(rules_from_text(text))] == [("b", "a")]
    result = checked("rule a(x):\n    -(-x) -> x\nrule b(y):\n    -(-y) -> y\n", "onnx")
    assert result.ok and kinds(result) == [("duplicate", ["b", "a"])]


def test_a_rule_is_shadowed_only_if_it_always_loses():
    general = "rule general(x):\n    abs(-x) -> abs(x)\n"
    special = "rule special(x: f32):\n    abs(-x) -> abs(x)\n"
    result = checked(general + special, "onnx")
    assert result.ok and kinds(result) == [("shadowed", ["special", "general"])]
    assert "my.rw:3:6: warning: 'special' is shadowed" in str(result)
    assert not checked(general + special + "    priority 1\n", "onnx").problems


def test_a_winner_that_only_its_name_makes_is_a_tie():
    a = "rule a(x: f32):\n    abs(-x) -> abs(x)\n    where x.rank > 0\n"
    b = "rule b(x: f32):\n    abs(-x) -> maximum(x, -x)\n    where x.rank < 2\n"
    result = checked(a + b, "onnx")
    assert result.ok and kinds(result) == [("tie", ["b", "a"])]
    assert "only its name makes 'a' win" in str(result)
    assert not checked(a + b + "    priority 1\n", "onnx").problems


def test_rules_that_undo_each_other_fail_unless_their_phases_differ():
    result = checked(FUSE + LOWER, "onnx")
    assert not result.ok and kinds(result) == [("loop", ["fuse", "split"])]
    assert not checked(f"{FUSE}    phase fuse\n{LOWER}    phase lower\n", "onnx").problems


def test_backends_and_opsets_served():
    result = checked("""\
rule everywhere(x: f32):
    -(-x) -> x
rule from_20(x: f32):
    -erf(x) -> gelu(x)
rule until_12(x: f32):
    abs(abs(x)) -> abs(x)
    where opset <= 12
rule torch_only(x: f32):
    aten.relu(aten.relu(x)) -> relu(x)
rule no_neutral_form(x: f32, c: number):
    aten.rsub(x, c) -> c - x
rule never(x: f32):
    exp(x) -> x
    where x.rank < 0
""")
    assert {each.rule: each.targets for each in result.served} == {
        "everywhere": "onnx (opset 7 and later) and fx",
        "from_20": "onnx (opset 20 and later) and fx",
        "until_12": "onnx (opsets 7 to 12)",
        "torch_only": "fx",
        "no_neutral_form": "fx",
        "never": "no backend",
    }
    assert kinds(result) == [("idle", ["never"])]


def test_examples_and_rejects_run_on_both_backends():
    result = checked("""\
rule r(x: float):
    abs(x) -> x
    where x.rank == 1
    example x: f32[2] = [1, 2]
    example x: f32[2] = [1, -2]
    example x: f32[2, 2]
    reject x: f32[2, 2]
    reject x: f32[2]
""")
    problems = json.loads(json.dumps(result.to_json()))["problems"]
    assert not result.ok and [problem["at"]["line"] for problem in problems] == [5, 6, 8]
    assert all("on onnx and fx" in problem["message"] for problem in problems)
    assert str(result).endswith("5 examples checked on onnx and fx: 3 errors, 0 warnings")


def test_an_example_for_a_backend_that_is_left_out_is_skipped():
    result = checked("rule r(x):\n    aten.neg(-x) -> x\n    example x: f32[2]\n", "onnx")
    assert result.ok and result.skipped == 1


def test_many_rules_are_shared_out_and_come_back_in_order():
    rules = rules_from_text(
        "".join(f"rule r{n}(x: f32):\n    x + {n} - {n} -> x\n" for n in range(1, 17))
    )
    steps = []
    result = check(rules, ["onnx"], lambda *step: steps.append(step))
    assert [each.rule for each in result.served] == [rule.name for rule in rules]
    assert result.ok and steps[-1] == (16, 16)


def test_the_listing():
    text = f'{FUSE}    "One operator."\n    phase fuse\nrule a(x):\n    -(-x) -> x\n'
    listing = list_rules(rules_from_text(text, "my.rw"))
    assert listing.to_json()["rules"][0]["assumptions"] == ["rounding"]
    assert str(listing) == (
        "my.rw\n"
        "  fuse  fuse      rounding  One operator.\n"
        "  a     simplify  exact\n\n"
        "2 rules in 1 file"
    )
