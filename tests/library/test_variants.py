"""The library on the ways in which architectures vary attention, masks and norms."""

import pytest
import torch
from torch import nn

from tests.library.test_transformers import (
    BOUNDS,
    STD,
    assert_same_on_onnxruntime,
    exported,
    inputs,
)

LOWEST = torch.finfo(torch.float32).min
HEADS, WIDTH = 2, 8


def projections(x):
    batch, length, _ = x.shape
    return [t.view(batch, length, HEADS, WIDTH).transpose(1, 2) for t in (x, x.sin(), x.cos())]


def flat(x):
    return x.reshape(x.shape[0] * HEADS, x.shape[2], WIDTH)


def padding(keep):
    return torch.where(keep[:, None, None], 0, LOWEST)


def biased(x, keep):
    q, k, v = projections(x)
    places = torch.arange(x.shape[1]).float()
    scores = q @ k.transpose(2, 3) / 4 + (places[:, None] - places)
    return (scores + padding(keep)).softmax(-1) @ v


def twice_masked(x, keep):
    q, k, v = projections(x)
    places = torch.arange(x.shape[1])
    scores = torch.where(places[:, None] >= places, q @ k.transpose(2, 3), LOWEST)
    return (scores + padding(keep)).softmax(-1) @ v


def biased_then_filled(x, keep):
    q, k, v = projections(x)
    scores = q @ k.transpose(2, 3) * 0.5 + torch.linspace(-1, 0, 64)[64 - x.shape[1] :]
    return (
        scores.masked_fill(~keep[:, None, None] | ~keep[:, None, :, None], LOWEST).softmax(-1) @ v
    )


def disentangled(x, keep):
    (batch, length, _), (q, k, v) = x.shape, projections(x)
    scores = torch.bmm(flat(q), flat(k).transpose(1, 2)) + flat(q)[..., :1] * x[:1, None, :, 0]
    scores = scores.view(batch, HEADS, length, length)
    return scores.masked_fill(~keep[:, None, None], LOWEST).softmax(-1) @ v


def capped(x, keep):
    q, k, v = projections(x)
    return ((q @ k.transpose(2, 3) * 0.5 / 3).tanh() * 3 + padding(keep)).softmax(-1) @ v


def heads_in_batch(x, keep):
    (batch, length, _), (q, k, v) = x.shape, map(flat, projections(x))
    scores = torch.bmm(q, k.transpose(1, 2)).view(batch, HEADS, length, length) + padding(keep)
    weights = scores.view(batch * HEADS, length, length).softmax(-1)
    return torch.bmm(weights, v).view(batch, HEADS, length, WIDTH)


def one_head(x, keep):
    scores = x @ x.sin().transpose(1, 2) / 4 + padding(keep)[:, 0]
    return scores.softmax(-1) @ x.cos()


def indexed_mask(x, keep):
    q, k, v = projections(x)
    rows, columns = torch.arange(x.shape[0]), torch.arange(x.shape[1])
    seen = keep[rows[:, None, None, None], columns[None, None, None]]
    seen = (columns[None, None, :, None] >= 0) & seen
    return (q @ k.transpose(2, 3) + torch.where(seen, 0, LOWEST)).softmax(-1) @ v


def partly_rotated(x, keep):
    q = projections(x * keep[..., None])[0]
    angles = torch.arange(x.shape[1])[:, None].float() * torch.tensor([1.0, 0.1])
    angles, part = torch.cat([angles, angles], -1), q[..., :4]
    turned = torch.cat([-part[..., 2:], part[..., :2]], -1)
    return torch.cat([part * angles.cos() + turned * angles.sin(), q[..., 4:]], -1)


def rotated_in_pairs(x, keep):
    q = projections(x * keep[..., None])[0].transpose(1, 2)
    angles = torch.arange(x.shape[1])[None, :, None, None].float() * torch.linspace(0.1, 1, 4)
    cos, sin = (torch.stack([t, t], 4).flatten(3) for t in (angles.cos(), angles.sin()))
    return q * cos + torch.stack([-q[..., 1::2], q[..., ::2]], 4).flatten(3) * sin


def channel_norm(x, keep):
    image, gain = projections(x * keep[..., None])[0], torch.tensor([2.0, 3.0])[:, None, None]
    centred = image - image.mean(1, keepdim=True)
    return gain * (centred / (centred.pow(2).mean(1, keepdim=True) + 0.1).sqrt()) + (gain - 1)


def flattened_batch_norm(x, keep):
    rows = ((x * keep[..., None]) @ torch.eye(16).flip(0)).flatten(0, 1)
    return nn.functional.batch_norm(rows, torch.linspace(0, 1, 16), torch.linspace(1, 2, 16))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, keep):
        return self.function(x, keep)


ATTENTIONS = [
    biased,
    twice_masked,
    biased_then_filled,
    disentangled,
    heads_in_batch,
    one_head,
    indexed_mask,
]


@pytest.mark.parametrize(
    ("function", "fused", "gone"),
    [
        *((each, "Attention", ["Softmax"]) for each in ATTENTIONS[:-1]),
        (indexed_mask, "Attention", ["Softmax", "Range", "Gather"]),
        (capped, "Attention", ["Softmax", "Tanh"]),
        (partly_rotated, "RotaryEmbedding", ["Neg", "Split"]),
        (rotated_in_pairs, "RotaryEmbedding", ["Neg"]),
        (channel_norm, "LayerNormalization", ["ReduceMean"]),
        (flattened_batch_norm, "Gemm", ["BatchNormalization"]),
    ],
)
def test_onnx(function, fused, gone):
    before = exported(Calling(function), torch.float32)
    result = STD.apply(before, opset=23, sizes=BOUNDS, verify=False)
    assert result.operators[f"onnx.{fused}"] == 1
    assert [name for name in gone if result.operators[f"onnx.{name}"]] == []
    assert_same_on_onnxruntime(before, result.model, torch.float32)


@pytest.mark.parametrize("function", ATTENTIONS)
def test_pytorch(function):
    axes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    example = inputs(2, 5, torch.float32)
    program = torch.export.export(Calling(function), example, dynamic_shapes=(axes, axes))
    result = STD.apply(program, verify=False)
    assert result.operators["aten.scaled_dot_product_attention.default"] == 1
    assert not result.operators["aten.index.Tensor"]
    example = inputs(3, 7, torch.float32)
    torch.testing.assert_close(result.model.module()(*example), function(*example))
