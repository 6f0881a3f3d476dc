import numpy as np
import pytest
import torch

import rewritelang
from rewritelang.backends import open_model
from rewritelang.check.verify.whole import original_cases
from rewritelang.rewrite.driver import rewrite
from tests.verify.helpers import RIGHT, model, simple, weight


def made_up(proto):
    backend = open_model(proto)
    nodes = list(backend.graphs[0].nodes)
    rewrite(backend, [])
    return [case.inputs for case in original_cases(backend, [], nodes)]


def test_each_dynamic_dimension_gets_two_sizes_of_its_own():
    first, second = made_up(model("(float[a, b, c] x) => (float[a, b, c] y)", "y = Neg(x)"))
    assert len(set(first[0].shape)) == 3
    assert 1 not in first[0].shape
    assert all(a != b for a, b in zip(first[0].shape, second[0].shape))


def test_tokens_masks_lengths_and_settings():
    proto = model(
        "(int64[b, s] tokens, int64[b, s] attention_mask, int64[b] lengths, float temperature)"
        " => (float[b, s, 4] y)",
        "t = Identity(tokens) e = Gather(table, t) y = Div(e, temperature)",
        table=weight(5, 4),
    )
    (tokens, mask, lengths, temperature), _ = made_up(proto)
    assert tokens.min() >= 0 and 1 < tokens.max() < 5
    assert mask[0, 0] == mask[1, -1] == 1
    assert mask[0, -1] == mask[1, 0] == 0
    assert lengths.max() == tokens.shape[1] > lengths.min()
    assert temperature > 0


def test_sizes_follow_from_the_weights_that_they_meet():
    proto = model(
        "(float[b, c, h, w] x) => (float[b, 2, 25] y)",
        "p = Conv<strides = [4, 4]>(x, kernel) f = Reshape(p, flat) y = Add(f, positions)",
        kernel=weight(2, 3, 4, 4),
        flat=[0, 2, -1],
        positions=weight(2, 25),
    )
    assert [inputs[0].shape for inputs in made_up(proto)] == [(2, 3, 20, 20), (1, 3, 20, 20)]


def test_a_mask_spans_the_cache_and_the_new_tokens():
    proto = model(
        "(float[b, old] past, float[b, new] x, float[b, total] mask) => (float[b, total] y)",
        "all = Concat<axis = 1>(past, x) y = Mul(all, mask)",
    )
    for past, x, mask in made_up(proto):
        assert mask.shape[1] == past.shape[1] + x.shape[1]


@pytest.mark.parametrize(
    "lookup",
    [
        "picked = Gather<axis = 1>(mask, columns)",
        "t = Transpose(mask) i = Unsqueeze(columns, last) picked = GatherND(t, i)",
    ],
)
def test_a_mask_that_is_read_by_index(lookup):
    proto = model(
        "(float[b, new] x, float[b, total] mask, float[b, old] past) => (float[?, ?] y)",
        "all = Concat<axis = 1>(past, x) s = Shape(all) n = Gather(s, one)"
        f" columns = Range(zero, n, one) {lookup} y = Neg(picked)",
        zero=0,
        one=1,
        last=[1],
    )
    for x, mask, past in (cases := made_up(proto)):
        assert mask.shape[1] >= past.shape[1] + x.shape[1] and 1 < x.shape[1] != past.shape[1] > 1
    assert len(cases) == 2


@pytest.mark.parametrize("rows", [147, 101, 2048])
def test_a_flattened_size_is_factored(rows):
    proto = model(
        "(float[n, c, h, w] x) => (float[n, 2] y)",
        "f = Flatten(x) y = MatMul(f, dense)",
        dense=weight(rows, 2),
    )
    assert [inputs[0][0].size for inputs in made_up(proto)] == [rows, rows]


def test_sizes_that_have_to_divide_and_to_hold_a_window():
    proto = model(
        "(float[1, 1, n] x) => (float[1, 1, m] y)",
        "down = Conv<strides = [13]>(x, kernel) up = ConvTranspose<strides = [13]>(down, kernel)"
        " sum = Add(x, up) y = Conv(sum, wide)",
        kernel=weight(1, 1, 13),
        wide=weight(1, 1, 700),
    )
    assert [inputs[0].shape[2] for inputs in made_up(proto)] == [702, 702]


def test_sizes_divide_into_an_operators_blocks():
    proto = model(
        "(float[b, 1, h, w] x) => (float[b, 256, m, n] y)", "y = SpaceToDepth<blocksize = 16>(x)"
    )
    assert [inputs[0].shape[2:] for inputs in made_up(proto)] == [(16, 16), (16, 16)]


def test_round_sizes_are_tried_for_native_operators():
    body = "y = MaxUnpool<kernel_shape = [1], strides = [1]>(x, places)"
    proto = model(
        "(float[1, 1, h] x) => (float[1, 1, m] y)", body, places=np.zeros((1, 1, 16), int)
    )
    assert made_up(proto)[0][0].shape == (1, 1, 16)


def test_a_programs_ranges_and_example_masks_are_respected():
    class Masked(torch.nn.Module):
        def forward(self, a, b):
            return a * b

    size = torch.export.Dim("n", min=10, max=12)
    example = torch.randn(2, 11), torch.ones(2, 11, dtype=torch.int64)
    cases = made_up(torch.export.export(Masked(), example, dynamic_shapes=[{1: size}] * 2))
    assert {a.shape[1] for a, _ in cases} == {11, 12}
    assert all(set(b.flat) == {0, 1} for _, b in cases)


def test_given_inputs_are_the_ones_used(tmp_path):
    np.savez(tmp_path / "a.npz", np.ones((9, 4)))
    given = [tmp_path / "a.npz", {"x": np.ones((5, 4), np.float32)}]
    runs = rewritelang.parse(RIGHT).apply(simple(), inputs=given).verification.runs
    assert [(run.source, run.inputs) for run in runs] == [
        ("given", {"x": "f32[9, 4]"}),
        ("given", {"x": "f32[5, 4]"}),
    ]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tokens": [0], "maks": [1.0]}, "no input 'maks'; did you mean 'mask'"),
        ({"tokens": [0]}, "no array is named 'mask'"),
        ({"tokens": [0.5], "mask": [1.0]}, r"'tokens' is f64\[1\], but the model takes i64\[n\]"),
        ({"tokens": [[0]], "mask": [1.0]}, r"'tokens' is i64\[1, 1\]"),
        ({"tokens": [99], "mask": [1.0]}, "the original model rejects the given inputs"),
    ],
)
def test_unusable_inputs(given, message):
    proto = model(
        "(int64[n] tokens, float[n] mask) => (float[n] y)",
        "e = Gather(table, tokens) a = Neg(e) b = Neg(a) y = Mul(b, mask)",
        table=weight(5),
    )
    with pytest.raises(rewritelang.InputError, match=message):
        rewritelang.parse(RIGHT).apply(proto, inputs=given)
