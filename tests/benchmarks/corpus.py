"""The model corpus: real pretrained models, saved the ways users bring them.

Each model gets FOLDER/NAME/model.onnx or model.pt2, and two input sets (a.npz, b.npz)
whose dynamic dimensions differ from each other and from the export's example.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

Feeds = dict[str, np.ndarray]
RNG = np.random.default_rng(0)


def tokens(*names: str) -> Callable[[int, int], Feeds]:
    def make(batch: int, length: int) -> Feeds:
        mask = np.ones((batch, length), np.int64)
        mask[1:2, -3:] = 0  # one row padded on the right, the rest on the left
        mask[2:, :3] = 0
        feeds = {
            "input_ids": RNG.integers(100, 20000, (batch, length)),
            "attention_mask": mask,
            "token_type_ids": np.zeros((batch, length), np.int64),
        }
        return {name: feeds[name] for name in names}

    return make


def floats(name: str, *shape: int) -> Callable[[int, int], Feeds]:
    return lambda batch, _: {name: RNG.standard_normal((batch, *shape), np.float32)}


def phonemes(_: int, length: int) -> Feeds:
    # Both noise scales are zero, which makes the voice deterministic.
    return {
        "input": RNG.integers(1, 100, (1, length)),
        "input_lengths": np.array([length]),
        "scales": np.array([0, 1, 0], np.float32),
    }


@dataclass
class Source:
    repo: str
    form: str  # a file in the repo, or an exporter: "torchscript", "dynamo" or "pt2"
    feeds: Callable[[int, int], Feeds]
    part: str = ""  # the submodule to export, when not the whole model
    dynamic_axes: int = 2  # how many leading axes of every input are dynamic
    options: dict = field(default_factory=dict)


TEXT = tokens("input_ids", "attention_mask")
BERT = tokens("input_ids", "attention_mask", "token_type_ids")
IMAGE = floats("pixel_values", 3, 224, 224)
EAGER = {"attn_implementation": "eager"}
DECODER = {**EAGER, "use_cache": False}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

MODELS = {
    "minilm": Source("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", BERT),
    "minilm-int8": Source("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", BERT),
    "piper": Source(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", phonemes
    ),
    "resnet50": Source("microsoft/resnet-50", "torchscript", IMAGE, dynamic_axes=1),
    "vit": Source("google/vit-base-patch16-224", "torchscript", IMAGE, "", 1, EAGER),
    "whisper-encoder": Source(
        "openai/whisper-tiny", "dynamo", floats("input_features", 80, 3000), "encoder", 1, EAGER
    ),
    "distilgpt2": Source("distilbert/distilgpt2", "dynamo", TEXT, options=DECODER),
    "smollm2": Source(SMOLLM, "dynamo", TEXT, options=DECODER),
    "resnet50-fx": Source("microsoft/resnet-50", "pt2", IMAGE, dynamic_axes=1),
    "minilm-fx": Source(MINILM, "pt2", BERT, options=EAGER),
    "distilgpt2-fx": Source("distilbert/distilgpt2", "pt2", TEXT, options=DECODER),
    "smollm2-fx": Source(SMOLLM, "pt2", TEXT, options=DECODER),
}


def export(source: Source, folder: Path) -> None:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(source.repo, dtype=torch.float32, **source.options)
    feeds = source.feeds(2, 16)
    names = list(feeds)

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(model, source.part) if source.part else model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(names, inputs)))[0]

    module = FirstOutput().eval()
    example = tuple(torch.from_numpy(array) for array in feeds.values())
    axes = dict(enumerate(["batch", "length"][: source.dynamic_axes]))
    dims = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    shapes = (tuple(dims for _ in names),)
    if source.form == "pt2":
        program = torch.export.export(module, example, dynamic_shapes=shapes)
        torch.export.save(program, folder / "model.pt2")
    elif source.form == "dynamo":
        torch.onnx.export(
            module, example, folder / "model.onnx", input_names=names, output_names=["output"],
            dynamic_shapes=(tuple(axes for _ in names),), opset_version=23, optimize=False,
        )  # fmt: skip
    else:
        torch.onnx.export(
            module, example, folder / "model.onnx", input_names=names, output_names=["output"],
            dynamic_axes=dict.fromkeys(names, axes), opset_version=14, dynamo=False,
            do_constant_folding=False,
        )  # fmt: skip


def build(source: Source, folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    folder.mkdir(parents=True, exist_ok=True)
    if source.form.endswith(".onnx"):
        shutil.copyfile(hf_hub_download(source.repo, source.form), folder / "model.onnx")
    else:
        export(source, folder)
    np.savez(folder / "a.npz", **source.feeds(1, 64))
    np.savez(folder / "b.npz", **source.feeds(3, 23))  # written last: marks the model as built


def build_missing(root: Path, names: list[str]) -> None:
    for name in names:
        if not (root / name / "b.npz").exists():
            build(MODELS[name], root / name)


def input_sets(model: Path) -> list[Feeds]:
    return [dict(np.load(model.with_name(name))) for name in ("a.npz", "b.npz")]
