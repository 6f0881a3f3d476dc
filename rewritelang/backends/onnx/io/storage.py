"""Opening a model's files. Large tensors stay where they are until somebody reads them."""

import math
import os
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx.parser
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, numpy_helper

from rewritelang.backends.onnx.io import wire
from rewritelang.backends.onnx.io.protos import CODES, DTYPES, tensors_of
from rewritelang.errors import InputError
from rewritelang.ir import Constant, dtypes

TEXT_SUFFIX = ".onnxtxt"
SUFFIXES = (".onnx", TEXT_SUFFIX)


class Stored(NamedTuple):
    """A tensor's bytes in a file. `field` is the one they came in, if that is the model's file."""

    path: Path
    offset: int
    nbytes: int
    field: int = wire.RAW_DATA

    def read(self, limit: int | None = None) -> bytes:
        wanted = min(self.nbytes, limit or self.nbytes)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                data = file.read(wanted)
        except OSError as error:
            raise InputError(f"can't read {self.path}: {error.strerror}") from None
        if len(data) < wanted:
            raise InputError(f"{self.path} changed while it was being read")
        return data


Payload = Stored | Constant


def bytes_of(payload: Payload) -> bytes:
    if isinstance(payload, Stored):
        return payload.read()
    if payload.dtype in dtypes.PACKED:
        return numpy_helper.from_array(payload.array()).raw_data
    return payload.array().tobytes()


class Store:
    """Knows where the data of one model's tensors is. `path` is None for a model in memory."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.data_files: dict[str, Path] = {}
        self._payloads: list[Payload] = []

    def token(self, payload: Payload) -> bytes:
        self._payloads.append(payload)
        return wire.TOKEN_PREFIX + b"%d" % (len(self._payloads) - 1)

    def behind(self, token: bytes) -> Payload:
        return self._payloads[int(token[len(wire.TOKEN_PREFIX) :])]

    def payload(self, tensor: TensorProto) -> Payload | None:
        """The data, unless it is in the tensor itself or in a file that we weren't told of."""
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._external(tensor, self.path) if self.path else None
        if self._payloads and (data := tensor.raw_data).startswith(wire.TOKEN_PREFIX):
            return self.behind(data)
        return None

    def constant(self, tensor: TensorProto) -> Constant | None:
        """None if the data is out of reach."""
        dtype, shape = DTYPES.get(tensor.data_type), tuple(tensor.dims)
        if dtype is None or min(shape, default=0) < 0:
            raise InputError(f"tensor '{tensor.name}' has no valid type")
        stored = self.payload(tensor)
        if isinstance(stored, Constant):
            return Constant(dtype, shape, partial(_parsed, tensor, stored), native=tensor)
        if stored is None:
            if tensor.data_location == TensorProto.EXTERNAL:
                return None
            return Constant(dtype, shape, partial(_parsed, tensor), native=tensor)
        if dtype not in dtypes.COMPUTABLE:
            return Constant(dtype, shape, partial(_parsed, tensor, stored), native=tensor)
        element = dtypes.to_numpy(dtype)
        if stored.nbytes != math.prod(shape) * element.itemsize:
            raise InputError(f"the data of tensor '{tensor.name}' doesn't fit its shape")
        return Constant(
            dtype,
            shape,
            lambda: np.frombuffer(stored.read(), element).reshape(shape),
            peek=lambda: np.frombuffer(stored.read(16 * element.itemsize), element),
            native=tensor,
        )

    def write(self, constant: Constant, tensor: TensorProto) -> None:
        """Fill in an empty tensor. A large constant is computed only when its token is cashed."""
        if constant.native is not None:
            tensor.CopyFrom(constant.native)
            return
        tensor.data_type = CODES[constant.dtype]
        tensor.dims.extend(constant.shape)
        large = constant.nbytes >= wire.LARGE
        tensor.raw_data = self.token(constant) if large else bytes_of(constant)

    def inline(self, tensor: TensorProto) -> None:
        if (payload := self.payload(tensor)) is not None:
            set_inline(tensor, bytes_of(payload))

    def _external(self, tensor: TensorProto, model: Path) -> Stored:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            if location not in self.data_files:
                self.data_files[location] = _data_file(model, location)
            path = self.data_files[location]
            size, offset = path.stat().st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", 0)) or _length(tensor, size - offset)
        except (ValueError, TypeError, OSError, RuntimeError):
            raise InputError(f"tensor '{tensor.name}' has a broken data reference") from None
        if not 0 <= offset <= offset + length <= size:
            _refuse_pointer(path)
            raise InputError(f"the data file {location} is too short for tensor '{tensor.name}'")
        return Stored(path, offset, length)


def set_inline(tensor: TensorProto, data: bytes) -> None:
    if tensor.data_location == TensorProto.EXTERNAL:
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    tensor.raw_data = data


def set_external(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def read_model(path: Path) -> tuple[ModelProto, Store]:
    """The model, with tokens for its large tensors and with its data files checked."""
    store = Store(path)
    model = parse_file(path, store)
    for tensor, _ in tensors_of(model):
        store.payload(tensor)
    return model, store


def parse_file(path: Path, store: Store) -> ModelProto:
    try:
        if not path.is_file():
            raise InputError("there is no such file")
        if not (size := path.stat().st_size):
            raise InputError("the file is empty")
        _refuse_pointer(path)
        if path.suffix.lower() == TEXT_SUFFIX:
            return onnx.parser.parse_model(path.read_text("utf-8-sig"))
        real = path.resolve()
        with path.open("rb") as file:
            data = wire.hollowed(file, 0, size, lambda *place: store.token(Stored(real, *place)))
        return ModelProto.FromString(data)
    except OSError as error:
        raise InputError(f"the file can't be read: {error.strerror}") from None
    except (DecodeError, ValueError, RuntimeError, IndexError, onnx.parser.ParseError) as error:
        text = error.args[0] if isinstance(error, onnx.parser.ParseError) else str(error)
        text = text.decode(errors="replace") if isinstance(text, bytes) else text
        reason = " ".join(text.split())[:200]
        raise InputError(f"the file is damaged, or is no ONNX model ({reason})") from None


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise InputError(f"{path.name} is a Git LFS pointer; fetch it with `git lfs pull`")


def _data_file(model: Path, location: str) -> Path:
    """Links may lead within the model's folder, or to where a link of the model's own leads in
    the Hugging Face cache: there every file is a link into `blobs`."""
    folder, home = model.parent.resolve(), model.resolve().parent
    path = (folder / location).resolve()
    climbs = os.path.isabs(location) or ".." in location.replace("\\", "/").split("/")
    cached = path.parent == home and home.name == "blobs"
    if climbs or not (path.is_relative_to(folder) or cached):
        raise InputError(f"the data file {location} lies outside the model's folder")
    if not path.is_file():
        raise InputError(f"the data file {location} is missing")
    return path


def _length(tensor: TensorProto, available: int) -> int:
    """Every dtype with a fixed width has its bits in its name, but `bool`. Elements are packed."""
    dtype = DTYPES.get(tensor.data_type, "")
    bits = re.search(r"\d+", "8" if dtype == "bool" else dtype)
    return -(-math.prod(tensor.dims) * int(bits[0]) // 8) if bits else available


def _parsed(tensor: TensorProto, payload: Payload | None = None) -> np.ndarray:
    dtype = DTYPES.get(tensor.data_type)
    if isinstance(payload, Constant) and dtype in dtypes.COMPUTABLE:  # in memory, and not copied
        return payload.array().view(dtypes.to_numpy(dtype)).reshape(tensor.dims[:])
    if payload is not None:
        data = bytes_of(payload)
        tensor = TensorProto(
            name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
        )
    try:
        if dtype in dtypes.COMPUTABLE and (data := tensor.raw_data):  # at a third of onnx's cost
            return np.frombuffer(data, dtypes.to_numpy(dtype)).reshape(tensor.dims[:])
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"the data of tensor '{tensor.name}' doesn't fit its shape") from None
