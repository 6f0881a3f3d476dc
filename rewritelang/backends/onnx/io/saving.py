"""Writing a model's files, a tensor at a time, without harming any file that is in use."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import numpy as np
import onnx.parser
import onnx.printer
from onnx import ModelProto, TensorProto

from rewritelang.backends.files import replacing
from rewritelang.backends.onnx.io import wire
from rewritelang.backends.onnx.io.protos import tensors_of
from rewritelang.backends.onnx.io.storage import (
    SUFFIXES,
    TEXT_SUFFIX,
    Payload,
    Store,
    Stored,
    bytes_of,
    parse_file,
    set_external,
)
from rewritelang.errors import InputError
from rewritelang.ir import Constant, dtypes

LARGEST_INLINE = 2**31 - 1  # protobuf's limit
_ALIGNMENT = 64
_CHUNK = 1 << 20
_BAND = 16


def save(model: ModelProto, store: Store, path: Path, check: Callable[[Path], None] | None) -> None:
    """`model` has tokens and references that `store` knows, and is used up."""
    with (
        replacing(path) as finished,
        TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder,
    ):
        _refuse_target(path, store)
        staged, data = Path(folder, path.name), None
        if path.suffix.lower() == TEXT_SUFFIX:
            staged.write_text(_as_text(model, store), "utf-8")
        else:
            _set_aside(model, store)
            size, pieces = _pieces(model, store) if not store.data_files else (None, [])
            if size is None or size > LARGEST_INLINE:
                data = _data_path(path, store)
                _write_data(model, store, staged.with_name(data.name))
                pieces = _pieces(model, store)[1]
            with staged.open("wb") as file:
                for piece in pieces:
                    _write(file, piece)
        if check is not None:
            check(staged)
        staged.replace(finished)
        if data is not None:
            if data.exists():
                path.unlink()  # the earlier output must never be seen with the new data
            staged.with_name(data.name).replace(data)


def _refuse_target(path: Path, store: Store) -> None:
    if not path.exists():
        return
    if store.path and store.path.exists() and path.samefile(store.path):
        raise InputError(f"{path} is the input, which is never altered; name another output")
    if any(path.samefile(data) for data in store.data_files.values()):
        raise InputError(f"{path} holds the input's weights; name another output")
    if path.suffix.lower() not in SUFFIXES and path.stat().st_size:
        raise InputError(f"{path} exists and may hold a model's weights; name another output")


def _as_text(model: ModelProto, store: Store) -> str:
    for tensor, _ in tensors_of(model):
        store.inline(tensor)
    text = onnx.printer.to_text(model)
    try:
        onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, RuntimeError, IndexError, ValueError):
        raise InputError("ONNX's text form can't hold this model; write a .onnx file") from None
    return text


def _set_aside(model: ModelProto, store: Store) -> None:
    """Tokens for the large weights of a model in memory, which may be too large to serialize."""
    if store.path is None:
        for tensor in model.graph.initializer:
            if len(data := tensor.raw_data) >= wire.LARGE:
                tensor.raw_data = store.token(Constant.of(np.frombuffer(data, np.uint8)))


def _pieces(model: ModelProto, store: Store) -> tuple[int, list[bytes | Payload]]:
    def payload(token: bytes) -> tuple[int, int, Payload]:
        found = store.behind(token)
        return found.field if isinstance(found, Stored) else wire.RAW_DATA, found.nbytes, found

    return wire.filled(model.SerializeToString(), payload)


def _write_data(model: ModelProto, store: Store, path: Path) -> None:
    offsets: dict[Payload, int] = {}
    with path.open("wb") as file:
        for tensor, is_weight in tensors_of(model):
            payload = store.payload(tensor)
            if payload is None or not (is_weight or tensor.data_location == TensorProto.EXTERNAL):
                continue
            if payload not in offsets:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offsets[payload] = file.tell()
                _write(file, payload)
            set_external(tensor, path.name, offsets[payload], payload.nbytes)


def _write(file: BinaryIO, piece: bytes | Payload) -> None:
    if isinstance(piece, bytes):
        file.write(piece)
    elif isinstance(piece, Constant) and piece.dtype in dtypes.PACKED:
        file.write(bytes_of(piece))
    elif isinstance(piece, Constant):
        file.write(_contiguous(piece.array()).reshape(-1).view(np.uint8).data)
    else:
        for done in range(_copy_in_kernel(file, piece), piece.nbytes, _CHUNK):
            size = min(_CHUNK, piece.nbytes - done)
            file.write(Stored(piece.path, piece.offset + done, size).read())


def _contiguous(array: np.ndarray) -> np.ndarray:
    """A transposed weight is copied in bands that stay in the cache, at twice the speed."""
    if array.ndim != 2 or array.flags.c_contiguous or len(array) < _BAND**2:
        return np.ascontiguousarray(array)
    result = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _BAND):
        result[:, start : start + _BAND] = array[:, start : start + _BAND]
    return result


def _copy_in_kernel(file: BinaryIO, piece: Stored) -> int:
    """Says how many bytes it managed: none on some systems, and between some file systems."""
    file.flush()
    with suppress(OSError, AttributeError), piece.path.open("rb") as source:
        copied = os.copy_file_range(source.fileno(), file.fileno(), piece.nbytes, piece.offset)
        file.seek(0, os.SEEK_END)
        return copied
    return 0


def _data_path(path: Path, store: Store) -> Path:
    """OUT.data, or a numbered name if that may be another model's."""

    def is_free(data: Path) -> bool:
        if not os.path.lexists(data):
            return True
        if data.is_symlink() or data.resolve() in store.data_files.values():
            return False
        return list(_models_using(data)) == [path]

    stem = os.fsencode(path.name).decode(errors="replace")  # a model can only name it in UTF-8
    numbered = (f"{stem}.{number}.data" for number in itertools.count(1))
    names = itertools.chain([f"{stem}.data"], numbered)
    return next(filter(is_free, map(path.with_name, names)))


def _models_using(data: Path) -> Iterator[Path]:
    for other in data.parent.iterdir():
        suffixes = [suffix.lower() for suffix in other.suffixes]
        if not set(suffixes).isdisjoint(SUFFIXES) and suffixes[-1] != ".data":
            try:
                model = parse_file(other, Store())
            except InputError:
                continue
            entries = (entry for t, _ in tensors_of(model) for entry in t.external_data)
            locations = {str(entry.value) for entry in entries if entry.key == "location"}
            paths = (data.parent / name for name in locations)
            if any(os.path.exists(path) and path.samefile(data) for path in paths):
                yield other
