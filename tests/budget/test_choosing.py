import gc
import json

import numpy as np
import onnx
import pytest

import rewritelang
from rewritelang import CheckError, InputError, Mismatch, RuleError
from rewritelang.api.opening import open_model
from rewritelang.backends.onnx.io import writing
from rewritelang.check.budget import timing
from rewritelang.check.budget.ladder import Candidate, Form, Ladder
from rewritelang.check.budget.sensitivity import Probes
from tests.budget.helpers import WIDTH, error_of, layers, rows
from tests.cli.conftest import command  # noqa: F401
from tests.verify.helpers import model

# Each is off by the same share wherever it fires.
SLIGHT = """
rule slight(x: f32, w: const):
    x @ w -> x @ (w * 1.01)
    assume close(0.02)
    phase approximate
"""
COARSE = SLIGHT.replace("slight", "coarse").replace("1.01", "1.1").replace("0.02", "0.2")


def branches(*shares):
    """Products that make up these shares of the output."""
    random = np.random.default_rng(0)
    weights = {f"w{n}": random.normal(0, s, (WIDTH, WIDTH)) for n, s in enumerate(shares)}
    body = " ".join(f"[branch{n}] p{n} = MatMul(h0, w{n})" for n in range(len(shares)))
    body += f" y = Sum({', '.join(f'p{n}' for n in range(len(shares)))})"
    return model(f"(float[n, {WIDTH}] h0) => (float[n, {WIDTH}] y)", body, **weights)


def test_without_a_budget_nothing_is_degraded_and_the_summary_says_why():
    result = rewritelang.load("std/int8", "std/int4", "std/half").apply(layers(1))
    assert not result.counts and result.error is None and result.verification.complete
    assert "With --max-error E, these would fire too" in str(result)


def test_the_sensitive_sites_stay_exact():
    shares = [10 if n in (7, 21) else 0.2 for n in range(30)]
    result = rewritelang.parse(COARSE).apply(branches(*shares), inputs=rows(), max_error=0.02)
    assert result.counts == {"coarse": 28}
    assert [name.split()[0] for name in result.approximation.sensitive] == ["branch7", "branch21"]
    assert 0.005 < result.error <= 0.02


def test_each_site_takes_the_form_that_it_can_afford():
    rules = rewritelang.parse(SLIGHT + COARSE)
    result = rules.apply(branches(1, 0.05), inputs=rows(), max_error=0.02)
    assert result.counts == {"coarse": 1, "slight": 1}
    assert result.error == pytest.approx(0.011, rel=0.1)


def test_a_budget_that_buys_nothing_leaves_a_verified_model():
    result = rewritelang.parse(COARSE).apply(layers(), inputs=rows(), max_error=0)
    assert not result.counts and result.error is None and result.verification.complete
    assert len(result.approximation.sensitive) == 3


def test_a_form_that_is_no_faster_is_taken_only_for_its_size(monkeypatch):
    monkeypatch.setattr(timing, "seconds", lambda contestants, _: [1.0] * len(contestants))
    rules, settings = rewritelang.load("std/int8"), {"inputs": rows(), "max_error": 0.1}
    result = rules.apply(layers(), **settings)
    assert not result.counts and len(result.approximation.gainless) == 3
    found = rules.apply(layers(), smallest=True, **settings).approximation
    assert found.sites == 3 and found.bytes_after < 0.35 * found.bytes_before


def test_the_error_is_also_measured_on_held_out_rows():
    result = rewritelang.parse(SLIGHT).apply(layers(), inputs=rows(9), max_error=0.1)
    sizes = {run.source: run.inputs["h0"] for run in result.verification.runs}
    assert sizes == {"given": "f32[9, 64]", "held-out": "f32[3, 64]"}
    assert not result.approximation.caveat


def test_whole_files_are_held_out_of_a_fixed_batch():
    inputs = [rows(4, seed) for seed in range(3)]
    result = rewritelang.parse(SLIGHT).apply(layers(batch=4), inputs=inputs, max_error=0.1)
    assert [run.source for run in result.verification.runs] == ["given", "given", "held-out"]


@pytest.mark.parametrize(
    "inputs, caveat",
    [
        ((), "made-up"),
        (rows(1), "too little data"),
        ([rows(1), rows(1)], "too little data"),
        ({"h0": rows(1)["h0"].repeat(6, 0)}, "too little data"),
    ],
)
def test_a_lack_of_data_is_pointed_out(inputs, caveat):
    assert caveat in str(rewritelang.parse(SLIGHT).apply(layers(1), inputs=inputs, max_error=0.1))


def test_rows_that_depend_on_each_other_are_no_samples():
    body = "p = MatMul(h0, w) y = Softmax<axis=0>(p)"
    mixing = model("(float[n, 64] h0) => (float[n, 64] y)", body, w=np.eye(WIDTH))
    result = rewritelang.parse(SLIGHT).apply(mixing, inputs=rows(), max_error=0.1)
    assert "too little data" in result.approximation.caveat


def test_held_out_rows_can_refuse_a_choice():
    rules = rewritelang.parse("""
rule clamped(x: f32, w: const):
    x @ w -> minimum(x, observed_highest(x, None)) @ w * 1.001
    assume close(0.5)
    phase approximate
""")
    inputs = rows(3)
    inputs["h0"][1] *= 50
    result = rules.apply(branches(1), inputs=inputs, max_error=0.05)
    assert not result.counts and "refused the first choice" in result.approximation.caveat


def test_rules_read_what_was_observed_on_the_rows_to_choose_on():
    rules = rewritelang.parse("""
rule constant(x: f32):
    relu(x) -> x * 0 + observed_max(x, -1) + observed_lowest(x, None) * observed_mean(x, 1)
        + observed_rms(x, -1) + observed_highest(x, -1)
    assume close(0.5)
    phase approximate
""")
    source = model("(float[n, 2] h0) => (float[n, 2] y)", "a = Neg(h0) y = Relu(a)")
    inputs = {"h0": -np.float32([[-7, 1], [100, 100], [1, 7]])}
    result = rules.apply(source, inputs=inputs, max_error=100)
    constants = [onnx.numpy_helper.to_array(each) for each in result.model.graph.initializer]
    assert sum(constants).tolist() == [7 + 21 + 5 + 1, 7 - 28 + 5 + 7]


def test_only_an_offer_can_read_observed_values():
    with pytest.raises(RuleError, match="phase approximate"):
        rewritelang.parse("rule r(x: f32):\n    relu(x) -> observed_max(x, None)\n")


def test_a_close_rule_of_any_phase_fires_where_the_budget_allows():
    rules = rewritelang.parse("""
rule rough(x: f32, w: const):
    x @ w -> einsum("ij,jk->ik", [x, w * 1.1])
    assume close(0.2)
""")
    source = branches(1, 0.05, 0.05)
    assert rules.apply(source, inputs=rows(), max_error=0.2).counts == {"rough": 3}
    assert rules.apply(source, inputs=rows(), max_error=0.02).counts == {"rough": 2}


def test_what_must_be_lowered_counts_against_the_budget():
    lowering = "rule own(x):\n    tanh(x) -> sigmoid(x * 2) * 2.1 - 1.05\n    assume close(0.06)\n"
    rules = rewritelang.parse(f"{COARSE}{lowering}    phase lower\n")
    assert rules.apply(layers(1), inputs=rows(), max_error=0.07).counts == {"own": 1}
    with pytest.raises(Mismatch, match="above --max-error"):
        rules.apply(layers(1), inputs=rows(), max_error=0.01)


def test_labels_count_by_the_share_that_differs():
    body = "p = MatMul(h0, w) y = ArgMax<axis=1, keepdims=0>(p)"
    source = model("(float[n, 64] h0) => (int64[n] y)", body, w=rows(WIDTH, 5)["h0"])
    result = rewritelang.load("std/int8").apply(source, inputs=rows(300), max_error=0.2)
    assert result.counts and 0 < error_of(source, result.model, rows(300)) <= result.error <= 0.2


def test_bad_settings():
    rules = rewritelang.parse(SLIGHT)
    with pytest.raises(InputError, match="give --max-error too"):
        rules.apply(layers(1), smallest=True)
    custom = model("(float[n, 2] x) => (float[n, 2] y)", "y = my.domain.Unknown(x)")
    with pytest.raises(CheckError, match="needs to run the model"):
        rules.apply(custom, max_error=0.1)


def test_the_command_writes_a_summary_and_a_report(command, tmp_path):  # noqa: F811
    source = branches(1, 0.05)
    source.graph.node[0].name = "<b>touchy"
    onnx.save(source, "model.onnx")
    np.savez("inputs.npz", **rows())
    (tmp_path / "coarse.rw").write_text(COARSE)
    line = "apply coarse.rw model.onnx --inputs inputs.npz --max-error 0.02 --report r.html"
    ran = command(line)
    for words in ("1 of 2 sites", "weights: ", "time: ", "for their error: <b>touchy", "held-out"):
        assert words in ran.out
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "<polyline" in page and "&lt;b&gt;touchy" in page and "<b>touchy" not in page
    found = json.loads(command(f"{line} --json").out, parse_constant=pytest.fail)
    assert found["approximation"]["sites"] == 1
    assert error_of(source, onnx.load("model.rewritten.onnx"), rows()) <= found["error"] <= 0.02


def test_few_probes_tell_many_sites_apart():
    random = np.random.default_rng(0)
    sizes = random.lognormal(0, 1, 200)
    effects = random.normal(size=(200, 20_000)) * sizes[:, None] * 1e-4
    probes, plain = Probes(200), np.ones(20_000)
    probes.note_output(plain, list(plain + probes.signs @ effects))
    found = np.sqrt(probes.effects(list(range(200)))) / (sizes * 1e-4)
    assert probes.count < 40
    assert abs(found[sizes > 3] - 1).max() < 0.15 and found.min() > 0.5


def test_overlapping_sites_exclude_each_other_and_small_steps_fill_up():
    def site(place, covers, *forms):
        return Candidate(place, "", frozenset(covers), [Form(*form) for form in forms])

    sites = [
        site(0, [0], ("fine", 5, 1), ("poor", 4, 3), ("rough", 6, 9)),
        site(1, [0, 1], ("wide", 4, 1)),
        site(2, [2], ("large", 100, 50)),
        site(3, [3], ("small", 1, 1)),
    ]
    assert [form.rule for form in Ladder(sites).within(3).values()] == ["fine", "small"]
    assert [form.rule for form in Ladder(sites).within(60).values()] == ["rough", "large", "small"]


def test_a_target_never_lowers_by_a_form():
    rules = rewritelang.parse("""
target plain:
    operators onnx.Mul, onnx.MatMul

rule straight(x: f32):
    tanh(x) -> x * 0.7
    assume close(0.5)
    phase approximate
""")
    with pytest.raises(CheckError, match="Tanh"):
        rules.apply(layers(1), target="plain")


def test_a_model_that_was_run_is_freed_without_a_collection():
    """Or the weights of every form that was tried would pile up."""
    backend = open_model(layers(1))
    gc.collect()
    gc.disable()
    try:
        backend.runner(tuned=True)
        assert not [each for each in gc.get_objects() if type(each) is writing._Writer]
    finally:
        gc.enable()


def smallest(source, budget=0.1, **inputs):
    rules = rewritelang.load("std/int8")
    return rules.apply(source, inputs=inputs, max_error=budget, smallest=True)


def test_a_model_without_weights_has_nothing_to_shrink():
    source = model("(float[n, 64] h0) => (float[n, 64] y)", "y = Relu(h0)")
    assert smallest(source, **rows()).approximation.sites == 0


def test_a_weight_that_has_to_stay_is_not_stored_twice():
    source = layers(1)
    source.graph.output.append(onnx.helper.make_tensor_value_info("w0", 1, [64, 64]))
    assert not smallest(source, **rows()).counts


def test_one_row_is_not_learnt_by_heart():
    assert not smallest(layers(2), **rows(1), budget=1e-5).counts


def test_inputs_that_tell_nothing():
    assert "too little data" in str(smallest(layers(1), h0=rows()["h0"] * 0))
    with pytest.raises(InputError, match="empty or not finite"):
        smallest(layers(1), h0=rows()["h0"] * np.nan)
