"""Constants, inputs and outputs as roots."""

import io
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import rewritelang
from tests.library.test_transformers import WIDTH, Layer, inputs
from tests.models import model, op_types, rules
from tests.traps.check import session

SOFTEN = """
rule soften(c: const f32):
    c -> maximum(c, -1e4)
    where lowest(c) < -1e4
    assume trusted
"""


def border(proto):
    def text(info):
        tensor = info.type.tensor_type
        sizes = ",".join(dim.dim_param or str(dim.dim_value or "?") for dim in tensor.shape.dim)
        return f"{onnx.TensorProto.DataType.Name(tensor.elem_type).lower()}[{sizes}] {info.name}"

    onnx.checker.check_model(proto, full_check=True)
    return " => ".join(
        ", ".join(map(text, each)) for each in (proto.graph.input, proto.graph.output)
    )


def saved(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module()


def test_a_constant_is_replaced_for_all_its_users_and_only_once():
    body = "a = Add(x, m) b = Mul(a, m) y = Add(b, k)"
    given = model("(float[2] x) => (float[2] y)", body, "float[2] m = {1, -1e9}, float k = {3}")
    assert rules(SOFTEN).apply(given).counts == {"soften": 1}
    result = rules("rule twice(c: const f32):\n  c -> c * 2\n  assume trusted").apply(given)
    assert op_types(result) == ["Add", "Mul", "Add"]
    stored = [onnx.numpy_helper.to_array(each).tolist() for each in result.model.graph.initializer]
    assert stored == [[2, -2e9], 6]


def test_a_rule_on_constants_is_verified_fuzzed_and_explained():
    given = model("(float[2] x) => (float[2] y)", "y = Add(x, m)", "float[2] m = {1, -1e9}")
    wrong = rules(SOFTEN.replace("assume trusted", ""))
    with pytest.raises(rewritelang.Mismatch, match="'soften'"):
        wrong.apply(given)
    report = wrong.fuzz(examples=5, seed=0, jobs=1, remember=False)
    assert [result.status for result in report.results] == ["refuted", "refuted"]
    harmless = model("(float[2] x) => (float[2] y)", "y = Add(x, m)", "float[2] m = {1, -1}")
    assert [group.cause for group in wrong.explain(harmless, "soften").misses] == ["guard"]
    assert rules("rule same(c: const):\n  c -> c").apply(given).counts == {}


def test_a_parameter_of_a_program_is_a_constant():
    layer = nn.Linear(2, 2).eval()
    layer.bias.data[0] = -1e9
    result = rules(SOFTEN).apply(torch.export.export(layer, (torch.zeros(1, 2),)))
    assert saved(result.model)(torch.zeros(1, 2))[0, 0] == -1e4


PAIR = model(
    "(int64[N,S] ids, int64[N,S] kinds) => (float[N,S,2] y, int64[N,S] z)",
    "a = Gather(t, ids) b = Gather(t, kinds) s = Add(a, b) y = Relu(s) z = Neg(ids)",
    "float[2,2] t = {1, -2, 3, 4}",
)
EDITS = {
    "retype": 'input("ids", x) -> cast(input("ids", i32, x.shape), i64)',
    "rename": 'input("ids", x) -> input("tokens", i64, x.shape)',
    "drop input": 'input("kinds", x) -> 0',
    "add input": 'input("kinds", x) -> x * input("gain", i64, [])',
    "cut": 'take(_, input("kinds", x)) -> input("extra", f32, [*x.shape, 2])',
    "drop output": 'output("z", x) -> []',
    "add output": 'y := relu(x) -> y, output("inner", x)',
    "reach in": 'output("y", relu(x)) -> output("y", x)',
    "join": 'output("y", x), output("z", w) -> output("both", x * unsqueeze(cast(w, f32), [2]))',
}


def edit(name):
    header = "x, w" if name == "join" else "x"
    return rules(f"rule r({header}):\n  {EDITS[name]}")


@pytest.mark.parametrize(
    ("name", "takes", "gives"),
    [
        ("retype", "int32[N,S] ids, int64[N,S] kinds", None),
        ("rename", "int64[N,S] tokens, int64[N,S] kinds", None),
        ("drop input", "int64[N,S] ids", None),
        ("add input", "int64[N,S] ids, int64[N,S] kinds, int64[] gain", None),
        ("cut", "int64[N,S] ids, float[N,S,2] extra", None),
        ("drop output", None, "float[N,S,2] y"),
        ("add output", None, "float[N,S,2] y, int64[N,S] z, float[N,S,2] inner"),
        ("reach in", None, None),
        ("join", None, "float[N,S,2] both"),
    ],
)
def test_edits_of_an_onnx_border(name, takes, gives):
    result = edit(name).apply(PAIR)
    before = border(PAIR).split(" => ")
    assert border(result.model) == f"{takes or before[0]} => {gives or before[1]}"
    assert result.counts == {"r": 1} and result.verification.complete
    assert "The result takes " in str(result)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.tensor([[1.0, -2], [3, 4]]))

    def forward(self, ids, *, kinds):
        return {"y": (self.table(ids) + self.table(kinds)).relu(), "z": -ids}


@pytest.mark.parametrize("name", EDITS)
def test_a_program_is_edited_as_the_onnx_model_is(name):
    ids, sizes = torch.zeros(2, 3, dtype=torch.int64), {0: torch.export.Dim("n")}
    program = torch.export.export(
        Pair(), (ids,), {"kinds": ids + 1}, dynamic_shapes={"ids": sizes, "kinds": sizes}
    )
    result, twin = edit(name).apply(program), session(edit(name).apply(PAIR).model)
    assert result.verification.complete
    shapes = {"gain": (), "extra": (4, 3, 2)}
    dtypes = {"tensor(int32)": np.int32, "tensor(int64)": np.int64, "tensor(float)": np.float32}
    random = np.random.default_rng(1)
    feed = {
        each.name: np.asarray(
            random.integers(0, 2, shapes.get(each.name, (4, 3))), dtypes[each.type]
        )
        for each in twin.get_inputs()
    }
    given = {key: torch.from_numpy(array) for key, array in feed.items()}
    keywords = {key: given.pop(key) for key in ("kinds", "extra") if key in given}
    found = saved(result.model)(*given.values(), **keywords)
    assert list(found) == [each.name for each in twin.get_outputs()]
    for tensor, expected in zip(found.values(), twin.run(None, feed)):
        np.testing.assert_array_equal(tensor, expected)


def test_the_adapter_is_what_the_rule_says():
    feed = {"ids": np.array([[0, 1]])}
    found = session(edit("drop input").apply(PAIR).model).run(None, feed)
    expected = session(PAIR).run(None, feed | {"kinds": np.zeros((1, 2), np.int64)})
    for a, b in zip(found, expected):
        np.testing.assert_array_equal(a, b)


def test_other_rules_are_still_verified():
    wrong = rules("rule wrong(x):\n  relu(x) -> x")
    with pytest.raises(rewritelang.Mismatch, match="'wrong'"):
        (edit("retype") + wrong).apply(PAIR)


@pytest.mark.parametrize(
    ("rewrite", "reason"),
    [
        ('input("ids", x) -> input("ids", i32, x.shape)', "is i32[N, S], but"),
        ('input("ids", x) -> input("kinds", i64, x.shape)', "two inputs or outputs named 'kinds'"),
        ('relu(x) -> tanh(x), output("inner", x)', "only a new input may"),
        ('output("y", x), output("z", _) -> []', "no output left"),
    ],
)
def test_what_can_not_be_done_is_held_back(rewrite, reason):
    result = rules(f"rule r(x):\n  {rewrite}").apply(PAIR)
    assert not result.counts and reason in result.held_back[0]["reason"]


def test_explain_names_the_border():
    text = str(rules('rule r(x):\n  output("logits", x) -> []').explain(PAIR, "r"))
    assert "never fired" in text and "y: f32[N, S, 2], z: i64[N, S]" in text


@pytest.mark.parametrize(
    ("rewrite", "complaint"),
    [
        ("x -> -x", "a `const` alone"),
        ("-input(_, x) -> x", "where is_input"),
        ("-output(_, x) -> x", "only be a root"),
        ("input(_, -x) -> x", "isn't computed"),
        ("input(x) -> x", r'takes \("name", x\)'),
        ('input(_, x) -> input("x", i32)', r"takes \(name, dtype, shape\)"),
        ("input(_, x) -> -x\n  phase fuse", "before all phases"),
        ('input(x, "a") -> 0', "the name comes first"),
        ("input(1, x) -> 0", "the name comes first"),
        ('output("a", x) -> output(-x, "a")', "takes a string as 'name'"),
        ('input("a", x) -> input("a", x.shape, i32)', "takes a dtype as 'dtype'"),
        ('output("a", x) -> -x', r"write `output\(name, value\)`"),
        ('input("a", x) -> []', "give its users a value"),
        ('-x -> x\n  where input("a", i32, []) > 0', "did you mean 'is_input'"),
    ],
)
def test_a_misuse_is_an_error(rewrite, complaint):
    with pytest.raises(rewritelang.RuleError, match=complaint):
        rules(f"rule r(x):\n  {rewrite}")


def test_the_names_are_still_free():
    text = "pattern output(x) = -x\nrule r(input):\n  output(-input) -> input"
    given = model("(float[2] x) => (float[2] y)", "a = Neg(x) b = Neg(a) y = Relu(b)")
    assert op_types(rules(text).apply(given)) == ["Relu"]


def test_bounds_follow_the_sizes_to_their_new_places():
    given = model("(float[N,3,H,8] x) => (float[N,3,H,8] y)", "y = Relu(x)", opset=13)
    edits = rewritelang.load("std", "std/border/channels_last")
    result = edits.apply(given, sizes={"N": 2, "H": (4, 6)}, opset=18)
    assert border(result.model) == "float[2,H,8,3] x => float[2,H,8,3] y"
    assert op_types(result) == ["Relu"]
    assert {run.inputs["x"] for run in result.verification.runs} <= {
        f"f32[2, {height}, 8, 3]" for height in (4, 5, 6)
    }


def test_a_named_input_that_stays_is_fuzzed_with_dynamic_sizes():
    scaled = rules("""
        rule r(x: f32[_, _]):
            input("image", x) -> x * input("gain", f32, [])
            example x: f32[N, 3]
    """)
    assert scaled.check(backends=["onnx"]).ok


def test_a_program_takes_images_with_their_channels_last():
    module = nn.Sequential(nn.Flatten(2), nn.Unflatten(2, (6, 5)), nn.Conv2d(3, 2, 3)).eval()
    x = torch.randn(2, 3, 6, 5)
    result = rewritelang.load("std/border/channels_last").apply(torch.export.export(module, (x,)))
    found = saved(result.model)(x.permute(0, 2, 3, 1).contiguous())
    torch.testing.assert_close(found.permute(0, 3, 1, 2), module(x))


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = Layer(), nn.Linear(WIDTH, 50)

    def forward(self, x, keep):
        return self.head(self.layer(x, keep))


def test_only_the_keys_and_values_are_computed_for_all_tokens():
    module, example = Generator().eval(), inputs(2, 5, torch.float32)
    length = {1: torch.export.Dim("length")}
    program = torch.export.export(module, example, dynamic_shapes=(length, length))
    result = rewritelang.load("std", "std/border/last_token").apply(program)
    assert result.verification.complete
    longer = inputs(2, 7, torch.float32)
    torch.testing.assert_close(saved(result.model)(*longer), module(*longer)[:, -1:])
    nodes = list(result.model.graph.nodes)
    (attention,) = (node for node in nodes if "attention" in str(node.target))
    later = [node for node in nodes[nodes.index(attention) :] if "linear" in str(node.target)]
    rows = [attention.meta["val"].shape[2], *(node.meta["val"].shape[1] for node in later)]
    assert later and all(
        torch.fx.experimental.symbolic_shapes.optimization_hint(n) == 1 for n in rows
    )


def test_the_command_verifies_the_file_that_it_writes(tmp_path):
    onnx.save(PAIR, tmp_path / "m.onnx")
    command = [sys.executable, "-m", "rewritelang", "apply", "std/border/i32", "m.onnx"]
    done = subprocess.run(
        [*command, "--rename", "z=w"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "Verified" in done.stdout, done
    written = border(onnx.load(tmp_path / "m.rewritten.onnx"))
    assert written == "int32[N,S] ids, int32[N,S] kinds => float[N,S,2] y, int32[N,S] w"
