"""Runs models on onnxruntime, with its own optimizations off unless they are asked for."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from rewritelang.backends.onnx.io.protos import DTYPES, all_graphs, kind_of, tensors_of
from rewritelang.backends.onnx.io.storage import Store, Stored, bytes_of, set_external
from rewritelang.backends.onnx.io.wire import LARGE
from rewritelang.backends.onnx.model import COPY_MARK
from rewritelang.backends.onnx.ops.traits import RANDOM
from rewritelang.interrupts import imported
from rewritelang.ir import Constant, dtypes
from rewritelang.ir.semantics import CannotRun, Runner

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_MOST_INLINE = 1 << 30  # well within protobuf's limit
_WORTH_A_FILE = 16 << 20  # bytes of weights that are in memory
_MANY_NODES = 100  # starting threads costs more than running a smaller graph
# A file and a line, a function's signature, and the condition that failed in it.
_CPP = re.compile(
    r"\S+\.(?:cc|cpp|h|hpp):\d+ (?:.*?\w::\S+\(.*?\)(?: const)?(?: \[with .*?\])? |\w+ )"
    r"(?:.{1,200}? was false\. ?(?=\S))?"
)
_PLAIN_WORDS = {
    r"(\S+):(\S+)\(-?\d+\) is not a registered": r"onnxruntime has no operator \1.\2",
    r"No Op registered for (\S+) with domain_version of (\d+)": (
        r"onnxruntime has no operator \1 at opset \2"
    ),
    r"implementation for (\w+)\((\d+)\) node with name '(.*?)'": (
        r"onnxruntime can't run \1 node '\3' for its dtypes at this opset"
    ),
    r"while running (\w+) node\. Name:'([^']*)' Status Message: (?!Non-zero)(.*)": (
        r"\1 node '\2' fails: \3"
    ),
}


def runner(
    model: ModelProto, store: Store, input_names: Sequence[str], tuned: bool = False
) -> Runner:
    """`model` has tokens and references that `store` knows, and is used up."""
    is_random = _seed(model)
    payloads = (store.payload(tensor) for tensor, _ in tensors_of(model))
    computed = sum(each.nbytes for each in payloads if isinstance(each, Constant))
    if computed < _WORTH_A_FILE or is_random or os.name != "posix":
        return _runner(model, store, input_names, tuned, is_random, None)
    # Inline, a weight is held three times over. A loaded session outlives its file.
    with TemporaryDirectory() as folder:
        return _runner(model, store, input_names, tuned, is_random, Path(folder, "weights"))


def _runner(
    model: ModelProto,
    store: Store,
    input_names: Sequence[str],
    tuned: bool,
    is_random: bool,
    scratch: Path | None,
) -> Runner:
    ort = imported("onnxruntime")
    options = ort.SessionOptions()
    if not tuned:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = tuned
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    lent = {} if scratch else _lend_weights(model, store)
    if folder := _point_at_weights(model, store, lent, scratch):
        options.add_session_config_entry(_WEIGHTS_FOLDER, folder)
        # Packing would copy every weight, which otherwise stays a view of its file. But
        # unpacked, MatMulNBits computes in floats, and so more exactly than it will for users.
        kinds = {node.op_type for graph in all_graphs(model) for node in graph.node}
        if not tuned and "MatMulNBits" not in kinds:
            options.add_session_config_entry("session.disable_prepacking", "1")
    if tuned or len(model.graph.node) < _MANY_NODES:
        options.intra_op_num_threads = 1
    if lent:
        options.add_external_initializers(list(lent), list(lent.values()))

    def new_session(_: Any = lent) -> Any:  # the options don't keep those arrays alive
        try:
            return ort.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its errors have no common base
            raise _in_plain_words(error) from None

    sessions = [new_session()]
    border = (*sessions[0].get_inputs(), *sessions[0].get_outputs())
    has_bfloat16 = any(each.type == "tensor(bfloat16)" for each in border)

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        # Only a new session starts its random draws over.
        session = (sessions.pop() if sessions else new_session()) if is_random else sessions[0]
        feed = {
            name: np.asarray(data) if isinstance(data, np.generic) else data
            for name, data in zip(input_names, inputs, strict=True)
        }
        try:
            return _run_in_bfloat16(session, feed) if has_bfloat16 else session.run(None, feed)
        except Exception as error:
            raise _in_plain_words(error) from None

    return run


def _run_in_bfloat16(session: Any, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """onnxruntime converts this dtype neither from NumPy nor to it."""
    from onnxruntime import OrtValue

    def given(array: np.ndarray) -> Any:
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array, code)

    def taken(value: Any) -> np.ndarray:
        if value.element_type() != TensorProto.BFLOAT16:
            return value.numpy()
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return np.frombuffer(data, dtypes.to_numpy("bf16")).reshape(value.shape())

    arrays = {name: np.asarray(array, order="C") for name, array in feed.items()}
    values = {name: given(array) for name, array in arrays.items()}
    return list(map(taken, session.run_with_ort_values(None, values)))


def _lend_weights(model: ModelProto, store: Store) -> dict[str, Any]:
    """The weights in memory by name, if they are too large to be serialized with the model."""
    from onnxruntime import OrtValue

    held = [(t, p) for t in model.graph.initializer if isinstance(p := store.payload(t), Constant)]
    lent = {}
    for tensor, payload in held if sum(p.nbytes for _, p in held) > _MOST_INLINE else ():
        if DTYPES[tensor.data_type] in dtypes.COMPUTABLE:
            constant: Any = store.constant(tensor)
            array = np.asarray(constant.array(), order="C")
            lent[tensor.name] = OrtValue.ortvalue_from_numpy_with_onnx_type(array, tensor.data_type)
            set_external(tensor, "in memory", 0, payload.nbytes)
    return lent


def _point_at_weights(
    model: ModelProto, store: Store, lent: Mapping[str, Any], scratch: Path | None
) -> str | None:
    """Has the runtime read large weights where they lie. Gives the folder of the references."""
    references = []
    for tensor, is_weight in tensors_of(model):
        if tensor.name in lent and tensor.data_location == tensor.EXTERNAL:
            continue
        payload = store.payload(tensor)
        if scratch and is_weight and isinstance(payload, Constant):
            payload = _appended(scratch, payload)
        if (
            is_weight
            and isinstance(payload, Stored)
            and payload.nbytes >= LARGE
            and str(payload.path).isprintable()  # onnxruntime takes only paths in UTF-8
        ):
            references.append((tensor, payload))
        elif payload is not None:
            store.inline(tensor)
        elif tensor.data_location == tensor.EXTERNAL:
            raise CannotRun(f"the data of tensor '{tensor.name}' wasn't loaded")
    if not references:
        return None
    folder = os.path.commonpath({stored.path.parent for _, stored in references})
    for tensor, stored in references:
        set_external(
            tensor, stored.path.relative_to(folder).as_posix(), stored.offset, stored.nbytes
        )
    return folder


def _appended(path: Path, weight: Constant) -> Stored:
    try:
        with path.open("ab") as file:
            file.write(bytes(-file.tell() % mmap.PAGESIZE))
            return Stored(path, file.tell(), file.write(bytes_of(weight)))
    except OSError as error:
        raise MemoryError(
            f"the temporary folder can't take its weights: {error.strerror}"
        ) from None


def _seed(model: ModelProto) -> bool:
    """Seeds random nodes by their names, which rewriting keeps. Says whether there are any."""
    found = False
    for node in (node for graph in all_graphs(model) for node in graph.node):
        kind = kind_of(node.domain, node.op_type)
        if kind in RANDOM or (kind == "onnx.Dropout" and any(node.input[2:])):
            found = True
            if all(attribute.name != "seed" for attribute in node.attribute):
                seed = zlib.crc32(node.name.partition(COPY_MARK)[0].encode()) % 2**24 + 1
                node.attribute.append(
                    helper.make_attribute("seed", float(seed) if kind in RANDOM else seed)
                )
    return found


def _in_plain_words(error: Exception) -> CannotRun:
    """Without onnxruntime's status codes and its places in the C++ source."""
    message = _CPP.sub("", " ".join(str(error).split()).split(" : ", 3)[-1])
    for pattern, words in _PLAIN_WORDS.items():
        if found := re.search(pattern, message):
            message = found.expand(words).replace(" node ''", "")
            break
    return CannotRun(message if len(message) <= 400 else f"{message[:150]} ... {message[-250:]}")
