"""The library on a decoder layer, as each exporter and dialect spells it."""

import io
import math
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import rewritelang
from tests.traps.check import session

WIDTH, HEADS, GROUPS = 16, 4, 2


class Layer(nn.Module):
    def __init__(self, fused=False, masked=None):
        super().__init__()
        torch.manual_seed(0)
        self.fused, self.masked = fused, masked
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.q, self.up = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.k, self.v = (nn.Linear(WIDTH, WIDTH // 2) for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH)
        self.register_buffer("rates", torch.tensor([1.0, 0.1]))

    def forward(self, x, keep):
        batch, length, _ = x.shape
        wide = x.float()
        h = self.gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)
        places = torch.arange(length)
        angles = places[:, None].float() * self.rates.float()
        angles = torch.cat([angles, angles], -1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

        def heads(t, count):
            return t.view(batch, length, count, 4).transpose(1, 2)

        def turned(t):
            return t * cos + torch.cat([-t[..., 2:], t[..., :2]], -1) * sin

        def repeated(t):
            return (
                t[:, :, None].expand(batch, GROUPS, 2, length, 4).reshape(batch, HEADS, length, 4)
            )

        q, k = turned(heads(self.q(h), HEADS)), repeated(turned(heads(self.k(h), GROUPS)))
        v = repeated(heads(self.v(h), GROUPS))
        allowed = (places[None] <= places[:, None]) & keep[:, None, None]
        if self.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, allowed)
        else:
            zero = torch.tensor(0, dtype=x.dtype)
            mask = torch.where(allowed, zero, self.masked or torch.finfo(x.dtype).min)
            scores = q @ k.transpose(2, 3) * 0.5 + mask
            mixed = functional.softmax(scores, -1, dtype=torch.float32).to(x.dtype) @ v
        y = self.up(self.norm(x + mixed.transpose(1, 2).reshape(batch, length, WIDTH)))
        return 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y.pow(3))))


def inputs(batch, length, dtype):
    """The last row is padded on the left, so its first position may attend to nothing."""
    keep = torch.ones(batch, length, dtype=torch.bool)
    keep[-1, 0] = False
    generator = torch.Generator().manual_seed(1)
    return torch.randn(batch, length, WIDTH, generator=generator).to(dtype), keep


def exported(layer, dtype):
    file, axes = io.BytesIO(), {0: "batch", 1: "length"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            layer, inputs(2, 5, dtype), file, input_names=["x", "keep"], opset_version=14,
            dynamic_axes={"x": axes, "keep": axes}, dynamo=False,
        )  # fmt: skip
    return onnx.load_from_string(file.getvalue())


def assert_same_on_onnxruntime(before, after, dtype):
    feeds = {name: each.numpy() for name, each in zip(["x", "keep"], inputs(3, 7, dtype))}
    want, got = (session(model).run(None, feeds)[0] for model in (before, after))
    np.testing.assert_allclose(got, want, atol=1e-5 if dtype == torch.float32 else 1e-2)


STD = rewritelang.load("std")
BOUNDS = {"batch": (1, None), "length": (1, None)}
VARIANTS = {
    "eager": (torch.float32, {}),
    "half": (torch.float16, {}),
    "infinite mask": (torch.float32, {"masked": -math.inf}),
    "sdpa": (torch.float32, {"fused": True}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_onnx(variant):
    dtype, options = VARIANTS[variant]
    before = exported(Layer(**options).to(dtype).eval(), dtype)
    result = STD.apply(before, opset=23, sizes=BOUNDS)
    fused = {"Attention": 1, "RotaryEmbedding": 2, "RMSNormalization": 1, "Gelu": 1}
    fused |= {"LayerNormalization": 1, "Softmax": 0, "Transpose": 0}
    assert {name: result.operators[f"onnx.{name}"] for name in fused} == fused
    assert_same_on_onnxruntime(before, result.model, dtype)


@pytest.mark.parametrize(
    ("variant", "core"),
    [("eager", False), ("half", False), ("infinite mask", False), ("eager", True), ("sdpa", True)],
)
def test_pytorch(variant, core):
    dtype, options = VARIANTS[variant]
    layer, axes = Layer(**options).to(dtype).eval(), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    program = torch.export.export(layer, inputs(2, 5, dtype), dynamic_shapes=(axes, axes))
    result = STD.apply(program.run_decompositions() if core else program)
    for name in ("scaled_dot_product_attention", "rms_norm", "gelu"):
        assert result.operators[f"aten.{name}.default"] == 1
    example, tolerance = inputs(3, 7, dtype), 1e-5 if dtype == torch.float32 else 1e-2
    got, want = result.model.module()(*example), layer(*example)
    torch.testing.assert_close(got, want, atol=tolerance, rtol=0, equal_nan=True)


def test_lowering_then_fusing_comes_back():
    before = exported(Layer().eval(), torch.float32)
    fused = STD.apply(before, opset=23, sizes=BOUNDS, verify=False)
    lowered = rewritelang.load("std", "std/lower").apply(fused.model)
    assert not {"onnx.Attention", "onnx.Gelu", "onnx.RotaryEmbedding"} & lowered.operators.keys()
    assert_same_on_onnxruntime(before, lowered.model, torch.float32)
    assert STD.apply(lowered.model, sizes=BOUNDS, verify=False).operators == fused.operators


def test_inlining_lets_a_pattern_cross_functions():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[N] x) => (float[N] y) { a = local.Flip(x) b = local.Flip(a) y = Abs(b) }
        <domain: "local", opset_import: ["" : 18]>
        Flip (v) => (out) { out = Neg(v) }
    """)
    assert STD.apply(model).counts == {}
    assert STD.apply(model, inline=True).operators == {"onnx.Abs": 1}
