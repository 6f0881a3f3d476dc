"""What an error budget buys. Forms are chosen on b.npz, and judged on a.npz, on one thread."""

import time
from functools import cache, partial
from pathlib import Path

import numpy as np

from rewritelang.check.error import output_error
from tests.benchmarks import corpus, decoder, sentences
from tests.benchmarks.measuring import bytes_in, command, measure, script, speedups

BUDGET = 0.1
ONNX = ("minilm", "distilgpt2", "whisper-encoder", "vit", "smollm2")
TORCH = ("minilm-fx", "smollm2-fx")
_LONGEST_APPLY = 1800
_TIMING_SECONDS = 10
_QUANTIZE_DYNAMIC = """
import sys
from onnxruntime.quantization import QuantType, quantize_dynamic
quantize_dynamic(
    *sys.argv[1:], ["MatMul", "Gemm"], per_channel=True, reduce_range=True,
    weight_type=QuantType.QInt8,
)
"""
# quantize_dynamic passes over a weight that is transposed as the model runs.
_FOLD = """
import sys, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
options.optimized_model_filepath = sys.argv[2]
# Or the result would point at weights in the source's folder.
key = "session.optimized_model_external_initializers_file_name"
options.add_session_config_entry(key, "folded.data")
ort.InferenceSession(sys.argv[1], options)
"""


def budget(setting):
    for source in (*setting.models(".onnx"), *setting.models(".pt2")):
        if source.parent.name in (*ONNX, *TORCH):
            with setting.scratch() as folder:
                yield from _rows(source, Path(folder))


def token(setting):
    source = setting.folder / decoder.NAME / "model.onnx"
    if "smollm2" in setting.names:
        if not source.with_name("b.npz").exists():
            decoder.build(source.parent)
        with setting.scratch() as folder:
            target = Path(folder, "result.onnx")
            results = {target: _applied(source, target, BUDGET, "std/int4")}
            yield from _judged(source, results)


def _rows(source, folder):
    target = folder / f"budget{source.suffix}"
    results = {target: _applied(source, target, BUDGET)}
    if source.suffix == ".onnx":
        folded, peer, half = (folder / f"{name}.onnx" for name in ("folded", "peer", "half"))
        _once(script(_FOLD, source, folded))
        results[peer] = {"case": "quantize_dynamic"} | _once(
            script(_QUANTIZE_DYNAMIC, folded, peer)
        )
        if "failure" not in results[peer]:
            feeds = corpus.input_sets(source)[0]
            error = output_error(_runner(source)(feeds), _runner(peer)(feeds))
            results[half] = _applied(source, half, error / 2) | {"case": "half"}
    yield from _judged(source, results)


def _once(arguments):
    return measure({"": arguments}, limits={"": _LONGEST_APPLY}, rounds=1)[""]


def _applied(source, target, max_error, *more_rules, inputs=None):
    inputs = inputs or source.with_name("b.npz")
    options = ["--inputs", inputs, "--max-error", max_error, "-o", target]
    options += ["--target", "onnxruntime"] * (source.suffix == ".onnx")
    found = _once(command("apply", "std", "std/int8", *more_rules, source, *options))
    return {"case": "budget", "budget": max_error} | found


def _judged(source, results):
    about = {"model": source.parent.name, "model_mb": bytes_in(source.parent, "model.*") >> 20}
    feeds = corpus.input_sets(source)[0]
    paths = [path for path, row in results.items() if "failure" not in row]
    original, *others = (partial(_runner(path), feeds) for path in (source, *paths))
    timed = speedups(original, others, _TIMING_SECONDS, time.process_time)
    for path, run, speed in zip(paths, others, timed):
        results[path] |= speed | {"error": output_error(original(), run())}
    yield from (about | row for row in results.values())


def _runner(path):
    if path.suffix == ".onnx":
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        return partial(ort.InferenceSession(path, options).run, None)
    import torch

    torch.set_num_threads(1)
    module = torch.export.load(path).module()
    return torch.no_grad()(lambda feeds: [module(*map(torch.from_numpy, feeds.values())).numpy()])


def agreement(setting):
    """How often a user would get the same answer, on real sentences."""
    for source in setting.models(".onnx"):
        if (name := source.parent.name) in _ANSWERS:
            repo, names, what, answers = _ANSWERS[name]
            with setting.scratch() as folder:
                target, inputs = Path(folder, "result.onnx"), Path(folder, "inputs.npz")
                np.savez(inputs, **_tokenized(repo, sentences.CHOOSING, names))
                row = {"model": name, "what": what} | _applied(
                    source, target, BUDGET, inputs=inputs
                )
                if "failure" not in row:
                    each = [_tokenized(repo, [text], names) for text in sentences.JUDGING]
                    runs = map(_runner, (source, target))
                    before, after = (answers([run(feeds)[0][0] for feeds in each]) for run in runs)
                    row |= {"same": int((before == after).sum()), "of": len(before)}
                yield row


@cache
def _tokenizer(repo):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repo)
    assert len(tokenizer) > 1000, f"the vocabulary of {repo} is missing"  # all words would be alike
    return tokenizer


def _tokenized(repo, texts, names):
    found = _tokenizer(repo)(texts, padding=True, return_token_type_ids=True)
    return {name: np.array(found[name], np.int64) for name in names}


def _nearest_sentences(states):
    vectors = np.array([each.mean(0) for each in states])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors @ vectors.T - 2 * np.eye(len(vectors))).argmax(1)


def _next_tokens(states):
    """The corpus's model ends before the head, which is the embedding table."""
    from transformers import AutoModel

    table = AutoModel.from_pretrained(corpus.SMOLLM).get_input_embeddings().weight
    return (np.concatenate(states) @ table.detach().float().numpy().T).argmax(1)


_TEXT = ("input_ids", "attention_mask")
_ANSWERS = {
    "minilm": (corpus.MINILM, (*_TEXT, "token_type_ids"), "nearest sentence", _nearest_sentences),
    "smollm2": (corpus.SMOLLM, _TEXT, "next token", _next_tokens),
}
