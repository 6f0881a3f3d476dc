"""SmolLM2 as it makes one token at a time: with its head, and a cache of keys and values."""

import numpy as np

from tests.benchmarks.corpus import EAGER, SMOLLM, TEXT

NAME = "smollm2-token"


def build(folder):
    """As the corpus's models, but the last token of each input set is new, and the rest cached."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, **EAGER).eval()

    def flat(cache):
        return [part for layer in cache.layers for part in (layer.keys, layer.values)]

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask, past):
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            found = self.model(input_ids, attention_mask, past_key_values=cache)
            return found.logits, *flat(cache)

    @torch.no_grad()
    def arguments(batch, length):
        ids, mask = map(torch.from_numpy, TEXT(batch, length).values())
        mask[:, -3:] = 1
        cache = model(ids[:, :-1], mask[:, :-1]).past_key_values
        return ids[:, -1:].clone(), mask, [part.contiguous() for part in flat(cache)]

    example = arguments(2, 16)
    parts = [f"{kind}_{n}" for n in range(len(example[2]) // 2) for kind in ("key", "value")]
    names = ["input_ids", "attention_mask", *(f"past_{part}" for part in parts)]
    shapes = {0: "batch"}, {0: "batch", 1: "length"}, [{0: "batch", 2: "past"}] * len(parts)
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        Step().eval(), example, folder / "model.onnx", input_names=names,
        output_names=["logits", *parts], dynamic_shapes=shapes, opset_version=23, optimize=False,
    )  # fmt: skip
    for name, sizes in (("a.npz", (1, 64)), ("b.npz", (3, 23))):
        ids, mask, past = arguments(*sizes)
        np.savez(folder / name, **dict(zip(names, (each.numpy() for each in (ids, mask, *past)))))
