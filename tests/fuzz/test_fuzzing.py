import json
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis.database import InMemoryExampleDatabase

from rewritelang.check.fuzz import Status, campaign, check_example, fuzz_rules
from rewritelang.check.fuzz.generate.generators import GENERATORS
from rewritelang.check.fuzz.samples import sample_cases
from rewritelang.check.fuzz.search import Explorer
from rewritelang.errors import CheckError, InputError
from rewritelang.ir.ops import OPS, Kind
from rewritelang.lang.compile.loader import load_rules, rules_from_text
from rewritelang.rewrite.driver import rewrite

HERE = Path(__file__).parent
WRONG = {rule.name: rule for rule in load_rules([HERE / "wrong.rw"])}
SUBTLE = {rule.name: rule for rule in load_rules([HERE / "subtle.rw"])}


def fuzz(text, backends=("onnx",), **options):
    options = {"examples": 12, "seed": 0, "jobs": 1, "remember": False} | options
    return fuzz_rules(rules_from_text(text) if isinstance(text, str) else text, backends, **options)


def checked(text, backend="onnx", **options):
    (rule,) = rules_from_text(text)
    return [check_example(rule, line, backend, **options) for line in rule.examples]


def test_sound_rules_pass_without_an_example_line():
    seen = []
    report = fuzz(
        load_rules([HERE / "sound.rw"]), ["onnx", "fx"], examples=8, jobs=2, on_result=seen.append
    )
    report.raise_on_failure()
    others = [r for r in report.results if r.status is not Status.PASSED]
    assert all(re.search(r"has no (aten|onnx)\.", result.reason) for result in others)
    assert sorted(map(str, seen)) == sorted(map(str, report.results))
    passed = [result for result in report.results if result.status is Status.PASSED]
    assert sum(r.fired for r in passed) > 0.8 * sum(r.generated for r in passed)


def test_every_operator_that_changes_shapes_has_a_generator():
    plain = {"softmax", "log_softmax", "cumsum", "lp_normalize"}
    shaped = {name for name, op in OPS.items() if not op.elementwise}
    assert shaped - plain == GENERATORS.keys()


def test_every_operator_is_generated():
    def rule(op):
        call = f"{op.name}({', '.join('_' for _ in op.params)})"
        call += "[1]" * op.multiple
        return f"rule of_{op.name}():\n    -(-(y := cast({call}, f64))) -> y\n"

    operators = [op for op in OPS.values() if op.params[0].kind is not Kind.SIZES]
    rules = rules_from_text("".join(map(rule, operators)))
    missed = [
        each.name
        for each in rules
        if not any(any(sample_cases(each, backend, 1)) for backend in ("onnx", "fx"))
    ]
    assert missed == []


def test_a_rule_that_never_fires_is_untested():
    report = fuzz("rule rare(x):\n    -(-x) -> x\n    where x.size == 7919 * x.rank + 1000003")
    (result,) = report.results
    assert (result.status, result.fired, report.ok) == (Status.UNTESTED, 0, False)
    with pytest.raises(CheckError, match="(?s)rare on onnx: untested.*7919.*seed 0"):
        report.raise_on_failure()


def test_a_replacement_that_the_engine_refuses_is_no_counterexample():
    (result,) = fuzz("rule grows(x):\n    -x -> unsqueeze(x, [0])").results
    assert result.status is Status.UNTESTED
    assert "the replacement is" in result.reason


def test_a_trusted_rule_is_listed_as_not_checked():
    report = fuzz("rule swap(x):\n    relu(x) -> gelu(x)\n    assume trusted")
    assert [str(result) for result in report.results] == ["swap on onnx: trusted, not checked"]
    assert report.ok


@pytest.mark.parametrize(
    "line", ["aten.neg(x) -> 0 - x", '-(-x) -> x\n    where backend == "fx"', "-x -> aten.neg(x)"]
)
def test_a_rule_fails_if_no_backend_can_express_it(line):
    text = f"rule torch_only(x):\n    {line}"
    report = fuzz(text)
    assert report.results[0].status is Status.UNSUPPORTED
    assert (report.untestable, report.ok) == (["torch_only"], False)


def test_guards_are_solved():
    text = """rule narrow(x, c: number, a: integer):
    slice(x * c, [0], [a], [0]) -> x * 0.3712
    where c == 0.3712 and a == x.shape[0] and x.rank == 3 and x.dtype == f64
"""
    assert fuzz(text).results[0].status is Status.PASSED


@pytest.mark.parametrize("least, status", [(0, Status.PASSED), (-2, Status.REFUTED)])
def test_a_guard_on_the_values_is_met_by_bounded_tensors(least, status):
    rule = f"rule r(x: float):\n    relu(x) -> x\n    where lowest(x) >= {least}"
    assert fuzz(rule, examples=30).results[0].status is status


def test_a_result_that_does_not_run_refutes():
    text = "rule beyond(x: float[N], i: i64[_]):\n    take(x, i) -> take(x, i + N)"
    found = fuzz(text).results[0].counterexample
    assert "the rewritten model doesn't run" in found.reason
    assert found.after == []


def test_undefined_cases_are_not_judged():
    text = """rule halves(a: int, b):
    -(-(a / b)) -> a / b

rule there(x: float):
    cast(-(-x), i32) -> cast(x, i32)
"""
    assert fuzz(text, examples=30).ok


def test_a_seed_repeats_a_run_whatever_the_jobs():
    def findings(seed, jobs):
        rules = [WRONG["reassociate"], WRONG["merge_disjoint_clips"]]
        results = fuzz(rules, examples=60, seed=seed, jobs=jobs).to_json()["results"]
        return json.dumps([result | {"seconds": 0} for result in results])

    assert findings(5, 1) == findings(5, 2) != findings(6, 1)


def test_a_counterexample_is_shrunk():
    found = fuzz([WRONG["times_zero"]]).results[0].counterexample
    assert found.example in {
        f"example x: f32[1] = {number}, opset = 23" for number in ("inf", "-inf", "nan")
    }
    assert (found.before, found.after) == (["f32[1] = [nan]"], ["f32[1] = [0.0]"])


@pytest.mark.parametrize(
    "name, backend",
    [
        ("equals_itself", "onnx"),
        ("reassociate", "onnx"),
        ("multiply_and_divide", "onnx"),
        ("cast_there_and_back", "onnx"),
        ("reflection_into_conv", "onnx"),
        ("shift_before_padded_conv", "onnx"),
        ("batch_norm_without_eps", "onnx"),
        ("concat_tail_reversed", "onnx"),
        ("count_in_a_byte", "onnx"),
        ("permutes_in_wrong_order", "fx"),
        ("rsub_without_alpha", "fx"),
    ],
)
def test_the_printed_example_fails_the_check(name, backend):
    rule = (WRONG | SUBTLE)[name]
    found = fuzz([rule], [backend], examples=60).results[0].counterexample
    (result,) = checked(f"{rule.definition.text.rstrip()}\n    {found.example}\n", backend)
    assert result.status is Status.REFUTED
    assert result.counterexample is not None


def test_a_failure_is_remembered(monkeypatch):
    database = InMemoryExampleDatabase()
    monkeypatch.setattr(campaign, "_database", lambda: database)
    text = "rule clamp(x: float, c: number):\n    relu(x * c) -> relu(x) * c\n    assume rounding\n"
    first = fuzz(text, examples=60, remember=True).results[0]
    again = fuzz(text, seed=99, remember=True).results[0]
    assert first.generated > 1 == again.generated
    assert again.counterexample == first.counterexample
    assert fuzz(f"{text}    where 0 < c < inf\n", remember=True).ok
    assert not any(database.data.values())


def test_example_and_reject_lines():
    text = """rule fuse(a: float[M, K], b: float[K, N], c):
    a @ b + c -> addmm(c, a, b)
    where broadcasts_to(c.shape, [M, N])
    assume rounding
    example a: f32[B, 3], b: f32[3, 4], c: f32[4]
    example K = 5
    example a: f32[2, 3], b: f32[3, 4], c: f32[5, 2, 4]
    reject a: f32[2, 3], b: f32[3, 4], c: f32[5, 2, 4]
    reject a: i64[2, 3], b: i64[3, 4], c: i64[4]
    reject a: f32[2, 3], b: f32[3, 4]
    reject a: f32[2, 3], b: f32[5, 4]
"""
    for backend in ("onnx", "fx"):
        statuses = " ".join(result.status for result in checked(text, backend))
        assert statuses == "passed passed refuted passed passed refuted unsupported"


def test_a_line_may_pin_an_opset():
    text = """rule fuse(x):
    x * 0.5 * (1 + erf(x / sqrt(2))) -> gelu(x)
    assume rounding
    example x: f32[3], opset = 20
    reject x: f32[3], opset = 17
    reject x: f32[3], opset = 20
"""
    assert [result.status for result in checked(text)] == ["passed", "passed", "refuted"]
    assert {result.status for result in checked(text, "fx")} == {Status.UNSUPPORTED}


@pytest.mark.parametrize("backend", ["onnx", "fx"])
def test_sampled_models_are_fresh_and_fire(backend):
    rule = WRONG["permutes_in_wrong_order"]
    models = [case.sketch.emitted() for case in sample_cases(rule, backend, 3, seed=4)]
    assert [rewrite(model, [rule]).counts[rule.name] for model in models] == [1, 1, 1]


def scaled_swish(x, gain=1.0):
    return (gain * x / (1 + np.exp(-x.astype(np.float64)))).astype(x.dtype)


@pytest.mark.parametrize(
    "line, status",
    [
        ('x * sigmoid(x) * 2 -> call("my.Swish", x, gain=2.0)', Status.PASSED),
        ('x * sigmoid(x) * 2 -> call("my.Swish", x)', Status.REFUTED),
        ('call("my.Swish", x, gain=2.0) -> x * sigmoid(x) * 2', Status.PASSED),
        ('-call("my.Swish", x) -> call("my.Swish", -x)', Status.REFUTED),
    ],
)
def test_custom_operators(line, status):
    text = f"rule custom(x: f32):\n    {line}\n    assume rounding\n    example x: f32[N, 2]"
    operators = {"my.Swish": scaled_swish}
    assert fuzz(text, operators=operators).results[0].status is status
    assert checked(text, operators=operators)[0].status is status
    unaided = fuzz(text)
    assert not unaided.ok
    assert "`operators`" in unaided.results[0].reason


@pytest.mark.parametrize("options", [{"backends": ["onxx"]}, {"examples": 0}, {"jobs": 0}])
def test_bad_arguments(options):
    with pytest.raises(InputError):
        fuzz([WRONG["times_zero"]], **options)


def test_an_example_with_data_refutes_a_less_stable_replacement():
    text = """rule one_pass(x: f32[N, M]):
    aten.var(x, [1], correction=0, keepdim=True) -> mean(x * x, [1], True) - mean(x, [1], True) ** 2
    assume rounding, finite
    example x: f32[1, 2] = [[1, 2]]
    example x: f32[1, 2] = [[10000, 10001]]
"""
    assert [result.status for result in checked(text, "fx")] == ["passed", "refuted"]


def test_a_case_without_elements_does_not_count():
    (result,) = fuzz("rule hollow(x: f32[N]):\n    relu(x) -> x\n    where N == 0").results
    assert (result.status, result.fired) == (Status.UNTESTED, 0)
    assert result.reason == "its results are empty"


def test_an_example_gives_a_list_of_tensors():
    text = """rule tail_reversed(xs: tensors, d: axis):
    concat(xs, d) -> concat([concat(xs[:2], d), *xs[2:][::-1]], d)
    where len(xs) > 2
    example xs: [f32[N], f32[2], const f32[1] = 5], d = 0
    example xs: [f32[1], f32[2], f32[1] = 3, f32[1] = 3], d = 0
    example xs: [f32[1], f32[2], f32[1] = 3, f32[1] = 4], d = 0
    reject xs: [f32[1], f32[2]], d = 0
"""
    assert [result.status for result in checked(text)] == ["passed", "passed", "refuted", "passed"]


def test_an_example_has_dynamic_sizes_of_at_least_one_and_a_reject_has_any():
    text = """rule filled(x: f32[N]):
    -(-x) -> x
    where N > 0
    example x: f32[N]
    reject x: f32[N]
"""
    for backend in ("onnx", "fx"):
        assert [result.status for result in checked(text, backend)] == ["passed", "passed"]


def test_a_counterexample_shows_native_arguments():
    text = "rule r(x: f32[N], shift: integer):\n    aten.roll(x, [shift], [0]) -> x"
    found = fuzz(text, ["fx"]).results[0].counterexample
    assert re.fullmatch(r"t0 = aten.roll.default\(x, shifts=\[-?\d\], dims=\[0\]\)", found.graph[0])


def test_torch_does_not_warn_of_generated_models(capfd):
    text = "rule r(x: f32[N, 1]):\n    aten.std(-x, [1], True) -> aten.std(x, [1], True)"
    assert fuzz(text, ["fx"]).ok
    assert capfd.readouterr().err == ""


def test_a_step_that_overflows_half_precision_is_found_on_onnxruntime():
    found = fuzz([SUBTLE["half_mean_as_sum"]], examples=60).results[0].counterexample
    assert found.reason.startswith("with each step in f16")


def test_a_fault_in_the_fuzzer_costs_only_its_own_rule(monkeypatch):
    def attempt(explorer, drawn, real=Explorer.attempt):
        return {"a": real}[explorer.problem.rule.name](explorer, drawn)

    monkeypatch.setattr(Explorer, "attempt", attempt)
    rules = rules_from_text("".join(f"rule {name}(x: f32):\n    -(-x) -> x\n" for name in "ab"))
    other, broken = fuzz_rules(rules, ["onnx"], 4, 0, 1, remember=False).results
    assert (broken.status, other.status) == (Status.UNTESTED, Status.PASSED)
    assert broken.reason.startswith("the fuzzer itself failed") and "KeyError: 'b'" in broken.reason


@pytest.mark.parametrize(("count", "examples"), [(1, 600), (5, 300), (40, 60)])
def test_fewer_rules_get_more_models(monkeypatch, count, examples):
    monkeypatch.setattr(campaign, "fuzz_rule", lambda _, given, *rest: given)
    rules = rules_from_text("".join(f"rule r{n}(x):\n    x + {n} -> x\n" for n in range(count)))
    assert fuzz_rules(rules, ["onnx"], jobs=1).results == [examples] * count


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forks")
def test_a_crash_costs_only_its_own_rule():
    text = "".join(f"rule {name}(x: f32):\n    -(-x) -> x\n" for name in "acd")
    text += 'rule b(x: f32):\n    abs(x) -> call("my.Abs", x)\n'
    operators = {"my.Abs": lambda _: os.kill(os.getpid(), signal.SIGKILL)}
    report = fuzz_rules(
        rules_from_text(text), ["onnx"], 4, 0, 2, remember=False, operators=operators
    )
    assert [(each.rule, each.reason) for each in report.failures] == [
        ("b", "the runtime crashed on one of its models")
    ]
    assert len(report.results) == 4


def test_no_case_has_more_axes_than_numpy_takes():
    text = "rule r(x: f32, a: axes):\n    unsqueeze(x, a) * 1 -> unsqueeze(x, a)\n"
    (result,) = fuzz(f"{text}    where len(a) > 32").results
    assert result.status is Status.UNTESTED and "the fuzzer itself failed" not in result.reason


def test_arguments_that_the_runtime_rejects_at_first_don_t_make_a_rule_unsupported():
    rules = [r for r in load_rules(["std/lower"]) if r.name == "lower_packed_attention"]
    (result,) = fuzz(rules, seed=937).results
    assert result.status is Status.PASSED
