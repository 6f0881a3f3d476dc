"""Small models, and rules, from text."""

import onnx.parser
import torch

from rewritelang.backends import open_model


def onnx_model(signature, body, opset=18, weights=""):
    imports = f'"": {opset}, "my.domain": 1'
    text = f"<ir_version: 10, opset_import: [{imports}]> g {signature} {weights} {{ {body} }}"
    return onnx.parser.parse_model(text)


def opened(*args, **kwargs):
    return open_model(onnx_model(*args, **kwargs))


def onnx_norm():
    return opened(
        "(float[batch, 4] x) => (float[batch, 4] y)",
        """
        [square] s = Pow(x, two)
        m = ReduceMean<keepdims = 1>(s, axes)
        e = Add(eps, m)
        r = Sqrt(e)
        i = Reciprocal(r)
        n = Mul(x, i)
        ["/block/norm/Mul"] y = Mul(gain, n)
        """,
        weights="<float two = {2}, float eps = {1e-5}, int64[1] axes = {1},"
        " float[4] gain = {1, 2, 3, 4}>",
    )


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.arange(4.0))

    def forward(self, x):
        x = x.to(torch.float32)
        return self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def exported(module, *inputs):
    batch = torch.export.Dim("batch", min=2, max=64)
    dynamic = tuple({0: batch} for _ in inputs)
    return torch.export.export(module.eval(), inputs, dynamic_shapes=dynamic)


def fx_norm():
    return open_model(exported(torch.nn.Sequential(Norm()), torch.ones(3, 4)))
