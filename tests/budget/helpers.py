import numpy as np
import onnxruntime as ort

from rewritelang.check.error import output_error
from tests.verify.helpers import model

WIDTH = 64


def layers(count=3, opset=21, batch="n"):
    random = np.random.default_rng(0)
    weights = {f"w{n}": random.normal(0, 1 / 8, (WIDTH, WIDTH)) for n in range(count)}
    body = " ".join(
        f"[layer{n}] p{n} = MatMul(h{n}, w{n}) h{n + 1} = Tanh(p{n})" for n in range(count)
    )
    signature = f"(float[{batch}, {WIDTH}] h0) => (float[{batch}, {WIDTH}] h{count})"
    return model(signature, body, opset, **weights)


def rows(count=24, seed=1):
    return {"h0": np.random.default_rng(seed).normal(size=(count, WIDTH)).astype(np.float32)}


def error_of(original, result, feeds):
    protos = (each.SerializeToString() for each in (original, result))
    return output_error(*(ort.InferenceSession(each).run(None, feeds) for each in protos))
