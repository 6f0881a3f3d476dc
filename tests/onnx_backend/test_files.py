"""Reading and writing a model's files: weights stay on disk, and nothing is lost."""

import errno
import os
import random
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from rewritelang.backends.onnx import OnnxBackend
from rewritelang.backends.onnx.io import saving
from rewritelang.errors import InputError
from tests.onnx_backend.helpers import (
    DROP_NO_OPS,
    floats,
    op_types,
    parsed,
    rewritten,
    run,
    without_shapes,
)

X = floats(2, 200)


def weighted_model(width=200):
    """Has a weight that passes through, one that is folded and one in a Constant node."""
    model = parsed("""(float[N, W] x) => (float[N, W] y) {
        t = Transpose(folded)
        a = MatMul(x, t)
        b = MatMul(a, kept)
        y = MatMul(b, inside)
    }""")
    weights = floats(3, width, width) / width**0.5
    model.graph.initializer.extend(map(numpy_helper.from_array, weights, ["folded", "kept"]))
    inside = helper.make_node("Constant", [], ["inside"], value=numpy_helper.from_array(weights[2]))
    model.graph.node.insert(0, inside)
    return model


def saved(path, external=None, width=200):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(
        weighted_model(width),
        path,
        "protobuf",
        save_as_external_data=bool(external),
        location=external,
        convert_attribute=True,
    )
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_gives_the_result(path):
    np.testing.assert_allclose(run(path, X)[0], run(weighted_model(), X)[0], atol=1e-5)


@pytest.mark.parametrize("external", [None, "weights.bin"])
def test_the_storage_form_that_came_in_goes_out(tmp_path, external):
    source, target = saved(tmp_path / "in" / "My Model.ONNX", external), tmp_path / "out.onnx"
    backend = rewritten(source)
    backend.save(target, check=assert_gives_the_result)
    assert sorted(os.listdir(tmp_path)) == ["in", "out.onnx", *["out.onnx.data"] * bool(external)]
    assert op_types(onnx.load(target).graph) == ["MatMul"] * 3
    assert_gives_the_result(target)
    assert_gives_the_result(backend.export())
    for original in (True, False):
        np.testing.assert_allclose(backend.runner(original)([X])[0], run(target, X)[0], atol=1e-5)


def test_the_data_file_of_an_output_whose_name_is_not_utf8(tmp_path):
    target = tmp_path / os.fsdecode(b"caf\xe9.onnx")
    rewritten(saved(tmp_path / "in" / "model.onnx", "weights.bin")).save(target)
    assert_gives_the_result(target.rename(tmp_path / "plain.onnx"))


def test_an_untouched_file_is_copied_exactly(tmp_path):
    model = weighted_model()
    listed = helper.make_tensor("kept", TensorProto.FLOAT, [200, 200], floats(40000))
    model.graph.initializer[1].CopyFrom(listed)
    onnx.save(model, tmp_path / "in.onnx")
    OnnxBackend.open(tmp_path / "in.onnx").save(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == model


@pytest.mark.parametrize("external", [None, "weights.bin"])
def test_weights_that_nobody_reads_are_never_loaded(tmp_path, external):
    source = saved(tmp_path / "in.onnx", external, width=1024)
    tracemalloc.start()
    OnnxBackend.open(source).save(tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1024 * 1024 * 4 / 2


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_result_too_large_for_one_file_gets_a_data_file(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(saving, "LARGEST_INLINE", 300_000)
    source = weighted_model() if in_memory else saved(tmp_path / "in.onnx")
    rewritten(source).save(tmp_path / "out.onnx")
    assert (
        (tmp_path / "out.onnx").stat().st_size
        < 300_000
        < (tmp_path / "out.onnx.data").stat().st_size
    )
    assert_gives_the_result(tmp_path / "out.onnx")


def test_text_goes_in_and_out(tmp_path):
    model = parsed("(float[2] x) => (float[2] y) <float c = {0.1}> { a = Neg(c) y = Add(x, a) }")
    (tmp_path / "in.OnnxTxt").write_text(onnx.printer.to_text(model))
    rewritten(tmp_path / "in.OnnxTxt").save(tmp_path / "out.onnxtxt")
    result = onnx.parser.parse_model((tmp_path / "out.onnxtxt").read_text())
    assert op_types(result.graph) == ["Add"]
    np.testing.assert_array_equal(run(result, floats(2)), run(model, floats(2)))


def test_unloaded_references_are_kept(tmp_path):
    model = onnx.load(saved(tmp_path / "in.onnx", "weights.bin"), load_external_data=False)
    assert without_shapes(rewritten(model).export()) == model


@pytest.mark.parametrize(
    "target", ["in.onnx", "link.onnx", "weights.bin", "other.bin", "no/out.onnx", "."]
)
def test_an_output_that_would_do_harm_is_refused(tmp_path, target):
    source = saved(tmp_path / "in.onnx", "weights.bin")
    saved(tmp_path / "other.onnx", "other.bin")
    (tmp_path / "link.onnx").symlink_to(source)
    before = contents(tmp_path)
    with pytest.raises(InputError):
        rewritten(source).save(tmp_path / target)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("user", ["in.onnx", "other.onnx", "other.onnx.bak"])
def test_a_data_file_that_another_model_uses_stays(tmp_path, user):
    saved(tmp_path / "out.onnx", "out.onnx.data")
    (tmp_path / user).write_bytes((tmp_path / "out.onnx").read_bytes())
    source = tmp_path / user if user == "in.onnx" else saved(tmp_path / "in.onnx", "weights.bin")
    before = (tmp_path / "out.onnx.data").read_bytes()
    for _ in range(2):
        rewritten(source).save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").read_bytes() == before
    assert sorted(p.name for p in tmp_path.glob("out.*.data")) == [
        "out.onnx.1.data",
        "out.onnx.data",
    ]
    assert_gives_the_result(tmp_path / "out.onnx")


def test_saving_again_gives_the_same_files(tmp_path):
    source = saved(tmp_path / "in.onnx", "weights.bin")
    rewritten(source).save(tmp_path / "out.onnx")
    first = contents(tmp_path)
    rewritten(source).save(tmp_path / "out.onnx")
    assert contents(tmp_path) == first


@pytest.mark.parametrize(
    ("failure", "seen"),
    [
        (OSError(errno.ENOSPC, "No space left"), InputError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failure_in_mid_write_changes_nothing(tmp_path, monkeypatch, failure, seen):
    source = saved(tmp_path / "in.onnx", "weights.bin")
    OnnxBackend.open(source).save(tmp_path / "out.onnx")
    before = contents(tmp_path)

    def fail(file, _):
        file.write(b"half")
        raise failure

    monkeypatch.setattr(saving, "_write", fail)
    with pytest.raises(seen):
        rewritten(source).save(tmp_path / "out.onnx")
    assert contents(tmp_path) == before


def test_a_kill_before_the_rename_leaves_no_output(tmp_path):
    script = (
        "import os, pathlib; from rewritelang.backends.onnx import OnnxBackend;"
        f"folder = pathlib.Path({str(tmp_path)!r}); backend = OnnxBackend.open(folder / 'in.onnx');"
        "backend.save(folder / 'out.onnx', lambda _: os.kill(os.getpid(), 9))"
    )
    source = saved(tmp_path / "in.onnx", "weights.bin")
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert not list(tmp_path.glob("out*"))
    assert_gives_the_result(source)


def pointing_at(location, path):
    model = parsed("(uint8[6] x) => (uint8[6] y) { y = Add(x, w) }")
    tensor = model.graph.initializer.add(name="w", dims=[6], data_type=TensorProto.UINT8)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("location", ["../marker", "{root}/marker", "link", "linked/marker"])
def test_data_outside_the_models_folder_is_not_read(tmp_path, location):
    (tmp_path / "marker").write_text("marker")
    source = pointing_at(location.format(root=tmp_path), tmp_path / "model" / "in.onnx")
    (source.parent / "link").symlink_to(tmp_path / "marker")
    (source.parent / "linked").symlink_to(tmp_path)
    with pytest.raises(InputError, match="outside the model's folder"):
        OnnxBackend.open(source)


def test_a_model_in_the_hugging_face_cache_opens(tmp_path):
    blob, snapshot = pointing_at("data", tmp_path / "blobs" / "aa"), tmp_path / "snapshots" / "main"
    (tmp_path / "blobs" / "bb").write_text("marker")
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "data").symlink_to("../../blobs/bb")
    (result,) = OnnxBackend.open(snapshot / "model.onnx").runner()([np.zeros(6, np.uint8)])
    assert result.tobytes() == b"marker"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("in.onnx", lambda _: b"", "empty"),
        ("in.onnx", lambda data: data[:-30], "cut short"),
        ("in.onnx", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("in.onnx", lambda _: b"PK\x03\x04 an archive", "no ONNX model"),
        ("weights.bin", None, "weights.bin is missing"),
        ("weights.bin", lambda data: data[:-1], "too short"),
        ("weights.bin", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_damaged_file_gets_one_clear_error(tmp_path, name, damage, message):
    source, path = saved(tmp_path / "in.onnx", "weights.bin"), tmp_path / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(InputError, match=message):
        OnnxBackend.open(source)


def test_a_mangled_model_is_rewritten_or_refused(tmp_path):
    whole = parsed("""(float[N, 4] x) => (float[N, 2, 2] y) <int64[3] s = {0, 2, 2}> {
        a = Identity(x)
        b = Softmax<axis = 1>(a)
        y = Reshape(b, s)
    }""").SerializeToString()
    rng, refused = random.Random(0), 0
    for _ in range(200):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        (tmp_path / "in.onnx").write_bytes(data)
        try:
            rewritten(tmp_path / "in.onnx", DROP_NO_OPS).save(tmp_path / "out.onnx")
        except InputError:
            refused += 1
    assert 0 < refused < 200


def test_packed_data_without_a_length_ends_where_its_shape_says(tmp_path):
    model = parsed("(float x) => (float[7] y) { y = DequantizeLinear(w, x) }", 21)
    weight = model.graph.initializer.add(name="w", data_type=TensorProto.INT4, dims=[7])
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="weights")
    (tmp_path / "weights").write_bytes(bytes(range(64)))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    result = OnnxBackend.open(tmp_path / "m.onnx").export()
    assert result.graph.initializer[0].raw_data == bytes(range(4))
