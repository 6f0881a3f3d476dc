"""`std/gpu`, beside the default set."""

import numpy as np
import onnx
import pytest
import torch

import rewritelang
from tests.models import model, op_types


def test_a_large_weight_is_stored_padded_and_widened():
    given = model("(float16[N,70] x) => (float16[N,90] y)", "y = MatMul(x, w)")
    weight = np.random.default_rng(0).standard_normal((70, 90)).astype(np.float16)
    given.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    result = rewritelang.load("std", "std/gpu").apply(given)
    assert op_types(result) == ["Pad", "Cast", "MatMul", "Cast"] and result.verification.complete
    stored = [(each.data_type, list(each.dims)) for each in result.model.graph.initializer]
    assert (onnx.TensorProto.FLOAT, [72, 90]) in stored


@pytest.mark.parametrize(("width", "fires"), [(3, False), (9, True)])
def test_one_strided_column_of_one_channel_keeps_its_layout(width, fires):
    torch.manual_seed(0)
    conv, x = torch.nn.Conv2d(1, 16, 3, (1, 2), (1, 0)), torch.randn(2, 1, 3, width)
    result = rewritelang.load("std/gpu").apply(torch.export.export(conv, (x,)), verify=False)
    assert ("channels_last_conv" in result.counts) == fires
    torch.testing.assert_close(result.model.module()(x), conv(x))
