"""Takes the large tensors' bytes out of a serialized model, and puts them back, without parsing it.

In between, a tensor's `raw_data` is a short token that stands for its payload.
"""

import io
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeVar

LARGE = 1 << 14
RAW_DATA, FLOAT_DATA = 9, 4
# Random, so that no file can hold a token by chance or design. It is never written out.
TOKEN_PREFIX = os.urandom(16)

# For each message, the fields that lead to tensors.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_FIXED_WIDTHS = {1: 8, 5: 4}
_DELIMITED = 2
Payload = TypeVar("Payload")


def hollowed(
    file: BinaryIO, start: int, end: int, token: Callable[..., bytes], message: str = "model"
) -> bytes:
    """The message with `token(offset, length, field)` for each large payload."""
    pieces, copied = [], start
    fields = _fields(file, start, end)
    if message == "tensor":
        data = [field for field in fields if field[0] in (RAW_DATA, FLOAT_DATA)]
        fields = iter(data if len(data) == 1 else ())
    for number, head, body, tail in fields:
        if tail - body < LARGE:
            continue
        if message == "tensor":
            number, inner = RAW_DATA, token(body, tail - body, number)
        elif number in _ROUTES[message]:
            inner = hollowed(file, body, tail, token, _ROUTES[message][number])
        else:
            continue
        file.seek(copied)
        pieces += [file.read(head - copied), header(number, len(inner)), inner]
        copied = tail
    file.seek(copied)
    return b"".join([*pieces, file.read(end - copied)])


def filled(
    data: bytes, payload: Callable[[bytes], tuple[int, int, Payload]], message: str = "model"
) -> tuple[int, list[bytes | Payload]]:
    """The length and the pieces of the whole message. `payload` gives (field, length, piece)."""
    pieces: list[bytes | Payload] = []
    size, copied = len(data), 0
    found = data.find(TOKEN_PREFIX)
    for number, head, body, tail in _fields(io.BytesIO(data), 0, len(data)):
        if found < 0:
            break
        if found >= tail:
            continue
        inner: list[bytes | Payload]
        if message == "tensor":
            number, length, piece = payload(data[body:tail])
            inner = [piece]
        else:
            length, inner = filled(data[body:tail], payload, _ROUTES[message][number])
        front = header(number, length)
        pieces += [data[copied:head], front, *inner]
        size += len(front) + length - (tail - head)
        copied, found = tail, data.find(TOKEN_PREFIX, tail)
    return size, [*pieces, data[copied:]]


def _fields(file: BinaryIO, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, where its contents start and where it ends."""
    while at < end:
        file.seek(at)
        window = file.read(20)
        tag, used = _varint(window, 0)
        if tag & 7 in _FIXED_WIDTHS:
            length = _FIXED_WIDTHS[tag & 7]
        elif tag & 7 in (0, _DELIMITED):
            number, used = _varint(window, used)
            length = number if tag & 7 == _DELIMITED else 0
        else:
            raise ValueError("it isn't a protocol buffer")
        tail = at + used + length
        if tail > end:
            raise ValueError("it is cut short")
        yield tag >> 3, at, at + used, tail
        at = tail


def _varint(window: bytes, start: int) -> tuple[int, int]:
    number = 0
    for index in range(start, len(window)):
        number |= (window[index] & 0x7F) << 7 * (index - start)
        if window[index] < 0x80:
            return number, index + 1
    raise ValueError("it is cut short")


def header(field: int, length: int) -> bytes:
    encoded = bytearray()
    for number in (field << 3 | _DELIMITED, length):
        while number >= 0x80:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)
