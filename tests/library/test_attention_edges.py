"""Fused attention on inputs that are empty or not finite."""

import numpy as np
import onnx
import pytest
import torch

import rewritelang
from rewritelang.backends import open_model
from rewritelang.cli import run as command
from tests.verify.helpers import model

STD = rewritelang.load("std")
SCORES = "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) w = Softmax(s)"
SIGNATURE = (
    "(float[B, 2, S, 4] q, float[B, 2, T, 4] k, float[B, 2, T, 4] v) => (float[B, 2, S, 4] y)"
)
BOUNDS = dict.fromkeys("BST", (1, None))


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return (q @ k.transpose(-1, -2) * 0.5).softmax(-1) @ v


def run(proto, *arrays):
    return open_model(proto).runner(original=True)(arrays)[0]


def invalid(which, number, place):
    arrays = np.abs(np.random.default_rng(0).standard_normal((3, 2, 2, 5, 4), np.float32))
    arrays[which][place] = number
    return arrays


def test_the_fusion_waits_for_the_bounds_that_the_summary_prints(tmp_path):
    proto = model(SIGNATURE, f"{SCORES} y = MatMul(w, v)", opset=23)
    held = STD.apply(proto)
    assert held.held_for_sizes == {"fuse_attention": 1}
    assert run(held.model, *np.ones((3, 0, 2, 3, 4), np.float32)).shape == (0, 2, 3, 4)
    flags = "--size B=1.. --size S=1.. --size T=1.."
    assert f"With {flags}, these would fire too" in str(held)
    onnx.save(proto, path := tmp_path / "model.onnx")
    assert command(["apply", "std", str(path), *flags.split(), "--expect", "fuse_attention"]) == 0


@pytest.mark.parametrize("place", [..., (0, 1, 2), (1, 0, 0, 3)])
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("which", range(3))
def test_what_is_not_finite_comes_out_as_it_did(which, number, place, fused):
    arrays = invalid(which, number, place)
    for original, result in fused:
        np.testing.assert_allclose(result(*arrays), original(*arrays), atol=1e-5)


@pytest.fixture(scope="module")
def fused():
    pairs = []
    for ending in ("y = MatMul(w, v)", "n = IsNaN(w) u = Where(n, zero, w) y = MatMul(u, v)"):
        proto = model(SIGNATURE, f"{SCORES} {ending}", opset=23, zero=0.0)
        result = STD.apply(proto, sizes=BOUNDS)
        assert result.operators["onnx.Attention"] == 1
        pairs.append([lambda *a, each=each: run(each, *a) for each in (proto, result.model)])
    result = STD.apply(
        torch.export.export(Attention(), tuple(torch.ones(2, 2, 5, 4) for _ in "qkv"))
    )
    assert result.operators["aten.scaled_dot_product_attention.default"] == 1
    modules = Attention(), result.model.module()
    return [*pairs, [lambda *a, each=each: each(*map(torch.tensor, a)) for each in modules]]


def test_the_relaxed_rules_drop_the_tests():
    example = tuple(torch.ones(2, 2, 5, 4) for _ in range(3))
    result = rewritelang.load("std", "std/relaxed").apply(torch.export.export(Attention(), example))
    assert not {"aten.where.self", "aten.sum.dim_IntList"} & result.operators.keys()
    assert result.nodes_after <= 2


def test_a_program_with_a_mask_runs_without_keys():
    class Masked(torch.nn.Module):
        def forward(self, q, k, v, bias):
            return (q @ k.transpose(-1, -2) + bias).softmax(-1) @ v

    def inputs(keys):
        shapes = (2, 2, 3, 4), (2, 2, keys, 4), (2, 2, keys, 4), (3, keys)
        return tuple(map(torch.ones, shapes))

    keys = torch.export.Dim("keys", min=0)
    sizes = None, {2: keys}, {2: keys}, {1: keys}
    result = STD.apply(torch.export.export(Masked(), inputs(5), dynamic_shapes=sizes))
    assert result.counts["fuse_attention"] == 1
    torch.testing.assert_close(result.model.module()(*inputs(0)), Masked()(*inputs(0)))


def test_values_of_zero_get_their_gradient():
    q, k = torch.randn(2, 2, 2, 5, 4).unbind()
    v = torch.zeros(2, 2, 5, 4, requires_grad=True)
    fused = STD.apply(torch.export.export(Attention(), (q.clone(), k.clone(), v))).model.module()
    got, want = (torch.autograd.grad(f(q, k, v).sum(), v) for f in (fused, Attention()))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_of_the_least_finite_number_survives_cudas_kernels(dtype):
    """They multiply the mask by log2(e), and give zeros for a row that overflows throughout."""

    class Masked(torch.nn.Module):
        def forward(self, q, mask):
            return (q @ q.mT * 0.5 + mask).softmax(-1) @ q

    class LikeCuda(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is torch.ops.aten.scaled_dot_product_attention.default:
                args = *args[:3], args[3] * 1.4427 / 1.4427, *args[4:]
            return super().call_function(target, args, kwargs)

    least = torch.finfo(dtype).min
    q = torch.linspace(-1, 1, 12, dtype=dtype).reshape(1, 1, 3, 4)
    mask = torch.tensor([[least] * 3, [least, least * 0.9, least], [0, least, 0]], dtype=dtype)
    result = STD.apply(torch.export.export(Masked(), (q, mask)), verify=False)
    assert result.counts["fuse_attention"] == 1
    (got,) = LikeCuda(result.model.graph_module).run(q, mask)
    torch.testing.assert_close(got, Masked()(q, mask), atol=0.02, rtol=0)


def test_onnxruntimes_rotary_takes_an_empty_batch():
    body = """r = Reshape(x, shape) h = Transpose<perm=[0, 2, 1, 3]>(r)
        a, b = Split<axis=3>(h) n = Neg(b) t = Concat<axis=3>(n, a)
        w = Concat<axis=-1>(angles, angles) c = Cos(w) s = Sin(w)
        p = Mul(h, c) q = Mul(t, s) y = Add(p, q)"""
    signature = "(float[n, 3, 8] x, float[3, 2] angles) => (float[n, 2, 3, 4] y)"
    source = model(signature, body, 17, shape=[0, 3, 2, 4])
    inputs = {"x": np.zeros((0, 3, 8), np.float32), "angles": np.ones((3, 2), np.float32)}
    result = rewritelang.load("std/onnxruntime/rotary").apply(source, inputs=inputs)
    assert result.counts == {"contrib_rotary": 1} and result.verification.runs[0].agrees
