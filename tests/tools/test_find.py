import json

from rewritelang.lang.compile.loader import query_from_text
from rewritelang.tools.find import find
from tests.tools.models import fx_norm, onnx_norm, opened

NORM = "w * (x * rsqrt(mean(x ** 2, -1, True) + eps))"


def found(backend, pattern):
    return find(backend, query_from_text(pattern))


def test_a_match_has_bindings_shapes_and_a_location():
    result = found(onnx_norm(), NORM)
    (match,) = json.loads(json.dumps(result.to_json()))["matches"]
    assert match["site"]["location"] == "/block/norm"
    assert match["bindings"]["x"]["shape"] == ["batch", 4]
    assert "eps: const f32[] = 1e-05" in str(result) and str(result).endswith("1 match")


def test_fx_names_the_module_and_the_source_line():
    (match,) = found(fx_norm(), NORM).matches
    assert match.site.location.startswith("0 (") and "models.py:" in match.site.location
    assert match.bindings["w"].shape == [4]


def test_guards_count_and_nothing_is_rewritten():
    backend = onnx_norm()
    assert found(backend, "a * b").count == 2
    assert found(backend, "a * b where a.rank == 1").count == 1
    assert str(found(backend, "relu(x)")) == "0 matches"
    assert backend.node_count() == 7


def test_roots_that_can_swap_places_are_one_match():
    signature = "(float[2, 2] x, float[2, 2] u, float[2, 2] v) => (float[2, 2] a, float[2, 2] b)"
    assert found(opened(signature, "a = MatMul(x, u) b = MatMul(x, v)"), "x @ u, x @ v").count == 1


def test_bodies_are_searched():
    body = """y = If(c) <then_branch = t () => (float[2] a) { a = Relu(x) },
                         else_branch = e () => (float[2] b) { b = Neg(x) }>"""
    assert found(opened("(bool c, float[2] x) => (float[2] y)", body), "relu(x)").count == 1
