"""A difference is excused by evidence about that difference, and by nothing else."""

import numpy as np
import onnx.parser
import pytest
import torch

import rewritelang
from tests.verify.helpers import RIGHT, model, weight

NO_CLIP = "rule drop_clip(x: float):\n    clip(x, -50, 50) -> x\n"
SCALED = "u = Mul(x, p) v = Mul(u, q)"
SCALES = {"p": 3333.3, "q": 777.7}


def verified(text, proto, **options):
    return rewritelang.parse(text).apply(proto, **options).verification


def blamed(text, proto):
    with pytest.raises(rewritelang.Mismatch) as caught:
        verified(text, proto)
    return caught.value.rule


@pytest.mark.parametrize(
    ("result", "ending", "step"),
    [
        ("float[n, 999] y", "f = Floor(v) y = Mod<fmod = 1>(f, two)", "Floor"),
        ("int32[n, 999] y", "y = Cast<to = 6>(v)", "Cast"),
        ("int64[2, m] y", "f = Floor(v) h = Mod<fmod = 1>(f, two) y = NonZero(h)", "Floor"),
    ],
)
def test_a_step_that_rounding_flips_is_named(result, ending, step):
    proto = model(f"(float[n, 999] x) => ({result})", f"{SCALED} {ending}", two=2.0, **SCALES)
    found = verified(RIGHT, proto)
    assert found.verdict == "Differs by rounding" and not found.complete
    assert f"onnx.{step}" in found.note


def test_a_step_in_a_program():
    class Parity(torch.nn.Module):
        def forward(self, x):
            return torch.floor(x * 3333.3 * 777.7) % 2

    found = verified(RIGHT, torch.export.export(Parity(), (torch.ones(4, 999),)))
    assert found.verdict == "Differs by rounding" and "floor" in found.note


@pytest.mark.parametrize(("p", "verdict"), [(3333.3, "Differs by rounding"), (3.3, "Verified")])
def test_a_smooth_model_is_held_to_its_own_sensitivity(p, verdict):
    proto = model("(float[n, 99] x) => (float[n, 99] y)", f"{SCALED} y = Sin(v)", p=p, q=777.7)
    found = verified(RIGHT, proto)
    assert found.verdict == verdict
    assert all(1e-4 < run.deviation < 4 * run.noise for run in found.runs)


def with_function(body, other, **weights):
    """Sites in a function get made-up arrays, which never reach the bounds of the clip."""
    proto = model(
        "(float[999] x) => (float[999] y)",
        f"a = Mul(x, big) c = my.domain.F(a) {other} y = Add(c, other)",
        big=1000.0,
        **weights,
    )
    proto.functions.append(
        onnx.parser.parse_function(f"""<domain: "my.domain", opset_import: ["": 20]>
        F (x) => (y) {{ low = Constant<value_float = -50.0>() high = Constant<value_float = 50.0>()
            {body} }}""")
    )
    return proto


@pytest.mark.parametrize(
    "other",
    [
        "other = Softsign(x)",
        "other = DequantizeLinear(stored, two)",
        "half = Cast<to = 10>(x) other = Cast<to = 1>(half)",
        "more = Greater(x, two) other = Cast<to = 1>(more)",
        "other = RandomNormalLike(x)",
        # These do make the outputs differ, but not by that much.
        f"{SCALED} f = Floor(v) other = Mod<fmod = 1>(f, two)",
        f"{SCALED} other = Sin(v)",
    ],
)
@pytest.mark.parametrize("assumed", ["", "    assume rounding\n"])
def test_an_unrelated_node_excuses_nothing(other, assumed):
    stored = np.ones(999, np.int8)
    proto = with_function(
        "r = Clip(x, low, high) y = Neg(r)", other, two=2.0, stored=stored, **SCALES
    )
    assert blamed(RIGHT + NO_CLIP + assumed, proto) == "drop_clip"


def test_a_trusted_rule_excuses_no_other():
    rough = "rule rough(x):\n    tanh(x) -> clip(x, -1, 1)\n    assume trusted\n"
    proto = with_function("r = Clip(x, low, high) y = Neg(r)", "other = Tanh(x)")
    assert verified(rough, proto).verdict == "Changed on purpose"
    assert blamed(rough + NO_CLIP, proto) == "drop_clip"


@pytest.mark.parametrize("ending", ["y = Sub(b, big)", "f = Floor(b) y = Sub(f, big)"])
@pytest.mark.parametrize("assumed", ["", "    assume rounding\n"])
def test_an_error_that_is_small_beside_a_large_offset(ending, assumed):
    body = f"a = Add(x, big) r = Relu(a) b = Add(r, small) {ending}"
    proto = model("(float[99] x) => (float[99] y)", body, big=1000.0, small=0.05)
    assert blamed(f"rule sloppy(x: float):\n    x + 0.05 -> x\n{assumed}", proto) == "sloppy"


def test_a_rule_that_does_not_assume_rounding_explains_no_step():
    text = "rule third(x: float):\n    x / 3 -> x * (1 / 3)\n"
    body = "u = Mul(x, p) v = Div(u, three) f = Floor(v) y = Mod<fmod = 1>(f, three)"
    proto = model("(float[999] x) => (float[999] y)", body, p=1e7, three=3.0)
    with pytest.raises(rewritelang.Mismatch, match="say `assume rounding`"):
        verified(text, proto)
    assert verified(text + "    assume rounding", proto).verdict == "Differs by rounding"


def test_a_rule_that_assumes_finite_values_changes_the_others_on_purpose():
    text = "rule cancel(x: float):\n    x - x -> 0\n    assume finite"
    proto = model("(float[99] x) => (float[99] y)", "r = Sqrt(x) y = Sub(r, r)")
    assert verified(text, proto).verdict == "Changed on purpose"


def test_a_quantized_network():
    layers = [
        f"u{i} = Mul(x{i}, p) v{i} = Mul(u{i}, q) n{i} = QuantizeLinear(v{i}, step, zero)"
        f" d{i} = DequantizeLinear(n{i}, step, zero) x{i + 1} = MatMul(d{i}, w)"
        for i in range(6)
    ]
    proto = model(
        "(float[4096, 64] x0) => (float[4096, 64] x6)",
        " ".join(layers),
        p=1.3,
        q=0.77,
        step=0.02,
        zero=np.int8(0),
        w=weight(64, 64),
    )
    found = verified(RIGHT, proto, allow_quantization_noise=True)
    assert found.verdict == "Differs by rounding" and "QuantizeLinear" in found.note


def test_a_step_in_a_function_is_explained_but_excuses_nothing():
    step = "u = Mul(x, x) v = Mul(u, high) w = Div(v, high) f = Floor(w) m = Mod<fmod = 1>(f, high)"
    body = f"{step} r = Clip(x, low, high) y = Add(r, m)"
    proto = with_function(body, "other = Tanh(x)")
    rounds = "rule undo(x: float):\n    x * 50 / 50 -> x\n    assume rounding\n"
    assert verified(rounds, proto).verdict == "Differs by rounding"
    assert blamed(rounds + NO_CLIP, proto) == "drop_clip"


def test_a_trusted_rule_that_changes_nothing_excuses_nothing():
    idle = "rule idle(x):\n    -(-x) -> x\n    assume trusted\n"
    late = "rule drop_clip(x: float):\n    clip(abs(x), -50, 50) -> abs(x)\n"
    body = "a = Abs(x) n = Neg(a) m = Neg(n) y = Clip(m, low, high)"
    assert blamed(idle + late, with_function(body, "other = Tanh(x)")) == "drop_clip"


def test_a_step_in_half_precision_on_onnx():
    scales = {name: np.float16(n) for name, n in {"p": 33.3, "q": 7.77, "two": 2}.items()}
    body = f"{SCALED} f = Floor(v) y = Mod<fmod = 1>(f, two)"
    proto = model("(float16[999] x) => (float16[999] y)", body, **scales)
    assert verified(RIGHT, proto).verdict == "Differs by rounding"


class Gated(torch.nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.ending = ending

    def forward(self, x):
        return self.ending(x * torch.sigmoid(x))


@pytest.mark.parametrize(
    ("ending", "traced"),
    [(lambda y: y.topk(50), True), (lambda y: y.reshape(-1, 4).max(1)[1], False)],
)
def test_indices_are_steps(ending, traced):
    x, std = torch.ones(64, 512, dtype=torch.bfloat16), rewritelang.load("std")
    module = Gated(ending).eval()
    graph = torch.fx.symbolic_trace(module) if traced else torch.export.export(module, (x,))
    assert std.apply(graph, example_inputs=(x,)).verification.verdict == "Differs by rounding"


def test_an_original_that_cancels_within_the_rewritten_nodes():
    class Logarithm(torch.nn.Module):
        def forward(self, x):
            return (x * 0.5 * (1 + torch.erf(x / 2**0.5))).abs().log()

    program = torch.export.export(Logarithm(), (torch.ones(4, 999),))
    assert rewritelang.load("std").apply(program).verification.verdict == "Differs by rounding"
