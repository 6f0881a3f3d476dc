import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from rewritelang import backends
from rewritelang.backends.onnx.io import saving
from rewritelang.check.verify import Verifier
from tests.verify.helpers import simple

EXAMPLE = Path(__file__).parents[2] / "examples" / "model.onnxtxt"


def test_the_summary_and_the_default_output(command):
    ran = command("apply right.rw model.onnx")
    assert (ran.status, ran.err, ran.new_files) == (0, "", ["model.rewritten.onnx"])
    for part in ("1  merge_scales", "Verified:", "x: f32[2, 4]", "Nodes: 6 -> 3", "Wrote model."):
        assert part in ran.out
    assert len(onnx.load("model.rewritten.onnx").graph.node) == 3


def test_the_example_model_with_the_standard_library(command):
    shutil.copy(EXAMPLE, "a b.ONNXTXT")
    ran = command("apply std 'a b.ONNXTXT' --json")
    assert ran.new_files == [ran.json["output"]] == ["a b.rewritten.ONNXTXT"]
    assert ran.json["operators"].keys() >= {"onnx.Conv", "onnx.Gelu"}
    assert (ran.json["nodes_before"], ran.json["nodes_after"]) == (11, 3)
    assert ran.json["verification"]["written_file"]


def test_a_mismatch_names_the_rule_and_keeps_the_earlier_output(command):
    Path("out.onnx").write_text("earlier")
    ran = command("apply right.rw wrong.rw model.onnx -o out.onnx --json --report r.html")
    assert (ran.status, ran.new_files) == (1, ["r.html"])
    assert (ran.json["ok"], ran.json["rule"], ran.json["node"]) == (False, "sloppy_half", "halve")
    assert "rule 'sloppy_half' (wrong.rw:1:6) is wrong at node halve" in ran.err
    assert Path("out.onnx").read_text() == "earlier"
    assert "Verification failed" in Path("r.html").read_text()


def test_the_written_file_is_what_is_verified(command, monkeypatch):
    save = saving.save

    def spoil(model, *rest):
        model.graph.node[-1].op_type = "Relu"
        save(model, *rest)

    monkeypatch.setattr(saving, "save", spoil)
    ran = command("apply right.rw model.onnx")
    assert (ran.status, ran.new_files) == (1, [])
    assert "writing the file went wrong" in ran.err


def test_switches(command):
    assert command("apply wrong.rw model.onnx --dry-run").status == 1
    ran = command("apply wrong.rw model.onnx --dry-run --no-verify --json")
    assert (ran.status, ran.new_files, ran.json["verification"]) == (0, [], None)
    ran = command(
        "apply . model.onnx --select '*e_*' --ignore sloppy_half --ignore 'merge*' --json"
    )
    assert ran.json["counts"] == {"double_negation": 1}
    np.savez("in.npz", x=np.ones((9, 4), np.float32))
    assert "given inputs (x: f32[9, 4])" in command("apply right.rw model.onnx --inputs in.npz").out


def test_profile(command):
    profile = command("apply right.rw model.onnx --profile --json").json["profile"]
    assert list(profile["stages"]) == ["load rules", "read model", "rewrite", "verify", "write"]
    assert profile["rules"]["merge_scales"]["hits"] == 1
    assert "tries" in command("apply right.rw model.onnx --profile").out


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--expect double_negation --expect merge_scales=1 --forbid neg --forbid onnx.Neg", ""),
        ("--expect merge_scales=2", "fired 1 time, not 2"),
        ("--expect merge_scales=0", "fired 1 time, not 0"),
        ("--forbid div", "'div' remains at 1 node, first at halve"),
        ("--forbid onnx.Tanh", "'onnx.Tanh' remains"),
    ],
)
def test_expectations(command, options, complaint):
    ran = command(f"apply right.rw model.onnx {options}")
    assert complaint in ran.err
    assert (ran.status, len(ran.new_files)) == ((1, 0) if complaint else (0, 1))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.onnx right.rw", "the rules come first and the model last: right.rw model.onnx"),
        ("right.rw model.onnx out.onnx", "name the output with -o"),
        ("model.onnx", "name rules before the model"),
        ("right.rw", "name a model after the rules"),
        ("right.rw wrong.rw", "wrong.rw is no model file"),
        ("right.rw gone.onnx", "there is no model file gone.onnx"),
        ("right.rw model.onnx -o ./model.onnx", "is the input"),
        ("right.rw model.onnx -o out.pt2", "ends in .onnx"),
        ("right.rw model.onnx -o .", "it is a folder"),
        ("gone.rw model.onnx -o gone/out.onnx", "there is no folder gone"),
        ("right.rw model.onnx --report model.onnx", "ends in .html"),
        ("right.rw model.onnx --select merge_scale", "did you mean 'merge_scales'"),
        ("right.rw model.onnx --expect merge_scale", "did you mean 'merge_scales'"),
        ("right.rw model.onnx --expect merge_scales=x", "RULE=N"),
        ("right.rw model.onnx --forbid gleu", "did you mean 'gelu'"),
        ("right.rw model.onnx --forbid Gelu", "did you mean 'gelu'"),
        ("right.rw model.onnx --forbid onnx.gelu", "did you mean 'onnx.Gelu'"),
        ("right.rw model.onnx --forbid onnx.Gleu", "did you mean 'onnx.Gelu'"),
        ("right.rw model.onnx --inputs gone.npz", "can't read gone.npz"),
        ("right.rw model.onnx --inputs right.rw", "no .npz file"),
        ("right.rw model.onnx --inputs in.npz --no-verify", "switches off"),
    ],
)
def test_mistakes(command, line, message):
    ran = command(f"apply {line}")
    assert (ran.status, ran.out, ran.new_files) == (2, "", [])
    assert message in ran.err and ran.err.count("\n") == 1
    assert onnx.load("model.onnx") == simple()


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


def test_inputs_are_never_unpickled(command):
    np.savez("in.npz", x=np.array([Marker()], object))
    ran = command("apply right.rw model.onnx --inputs in.npz")
    assert (ran.status, ran.new_files) == (2, [])


def test_an_interrupt_leaves_no_file(command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Verifier, "verify", interrupt)
    ran = command("apply right.rw model.onnx")
    assert (ran.status, ran.err.strip(), ran.new_files) == (130, "error: interrupted", [])


def test_names_from_a_model_stay_text(command):
    proto = simple()
    proto.graph.node[4].name = "\x1b[2J[red]half\nWrote"
    onnx.save(proto, "model.onnx")
    for line in ("apply wrong.rw model.onnx", "apply right.rw model.onnx --forbid div"):
        assert r"\x1b[2J[red]half\nWrote" in command(line).err


def build():
    class Twice(torch.nn.Module):
        def forward(self, x):
            return torch.neg(torch.neg(x)).relu()

    return Twice().eval(), (torch.ones(3),)


def test_a_function_and_then_its_archive(command):
    ran = command("apply right.rw tests.cli.test_apply:build --json")
    assert (ran.new_files, ran.json["nodes_after"]) == (["build.rewritten.pt2"], 1)
    assert ran.json["verification"]["runs"][0]["agrees"]
    assert torch.export.load("build.rewritten.pt2").module()(-torch.ones(3)).sum() == 0
    assert (
        "is the input" in command("apply right.rw build.rewritten.pt2 -o build.rewritten.pt2").err
    )


def test_pickles_need_trust(command):
    torch.save(torch.fx.symbolic_trace(build()[0]), "module.pt")
    torch.save(torch.nn.Linear(1, 1).state_dict(), "weights.PTH")
    assert "state dict" in command("apply right.rw weights.PTH").err
    assert "--trust" in command("apply right.rw module.pt").err
    assert command("apply right.rw module.pt --trust").new_files == ["module.rewritten.pt"]


def test_an_archive_without_torch(command, monkeypatch):
    monkeypatch.setattr(backends, "find_spec", lambda _: None)
    Path("model.pt2").touch()
    ran = command("apply right.rw model.pt2")
    assert ran.status == 2 and "rewritelang[torch]" in ran.err
