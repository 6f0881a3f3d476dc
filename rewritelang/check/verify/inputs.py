"""Makes up inputs for a model or a site, and reads those that the user gives."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rewritelang.check.verify.compare import type_of
from rewritelang.check.verify.memory import require_room
from rewritelang.check.verify.sizes import SizeChooser, Sizes, evaluated
from rewritelang.errors import InputError, suggestion
from rewritelang.ir import Dim, Value, dims, dtypes
from rewritelang.ir.ops.analysis import uniform_value, value_range
from rewritelang.ir.ops.indexing import INDICES, indexed_axis
from rewritelang.ir.traits import Trait

Arrays = list[np.ndarray]
Given = str | os.PathLike | Mapping[str, Any]

_MOST_ELEMENTS = 1 << 27
_MOST_USERS_FOLLOWED = 200
_UNKNOWN_SHAPE = (2, 3)
_SPREAD = (1.0, 3.0)  # by draw; the wider one reaches the bounds of clamps
_SETTING = re.compile(r"scale|temperature|speed|sigma|rate|ratio|alpha|eps")
_LENGTH = re.compile(r"len(gths?|s)?(\b|_)")


class CannotGuess(Exception):
    pass


class MadeUp(NamedTuple):
    """`tame` data is positive, or 0 and 1, for models that reject anything else."""

    sizes: Sizes
    arrays: Arrays
    tame: bool


def generated(
    inputs: Sequence[Value],
    computed: Sequence[Value],
    chooser: SizeChooser,
    draw: int,
    roles: Sequence[str] = (),
) -> Iterator[MadeUp]:
    """Ever more cautious inputs, for the caller to take the first that runs. `draw` is 0 or 1.

    The values `computed` from them have to fit in memory. Only a whole model's inputs have
    `roles`: names that tell what they hold. Raises `CannotGuess`.
    """
    too_large, fitted = "", False
    for sizes in chooser.candidates(draw, guess=bool(roles)):
        makers = [_Maker(inputs, sizes, draw, tame) for tame in (False, True)]
        try:
            if sum(math.prod(makers[0].shape(value)) for value in inputs) > _MOST_ELEMENTS:
                raise MemoryError("its inputs are too large to make up")
            require_room(computed, sizes)
        except MemoryError as reason:
            too_large = too_large or str(reason)
            continue
        fitted = True
        for maker, tame in zip(makers, (False, True)):
            yield MadeUp(sizes, list(map(maker.array, inputs, roles or [""] * len(inputs))), tame)
    if too_large and not fitted:
        raise CannotGuess(too_large)


def roles_of(inputs: Sequence[Value], samples: Arrays | None) -> list[str]:
    """The inputs' names, unless an example shows one to be a mask."""
    roles = [value.name.lower() for value in inputs]
    for place, sample in enumerate(samples or ()):
        if sample.ndim > 1 and sample.dtype.kind in "biu" and sample.any():
            roles[place] = "mask" if np.isin(sample, (0, 1)).all() else roles[place]
    return roles


class _Maker:
    def __init__(self, inputs: Sequence[Value], sizes: Sizes, draw: int, tame: bool) -> None:
        self._inputs = inputs
        self._sizes = sizes
        self._draw = draw
        self._tame = tame
        self._random = np.random.default_rng(draw)
        self._masks = itertools.count()

    def shape(self, value: Value) -> tuple[int, ...]:
        shape = _UNKNOWN_SHAPE if value.shape is None else value.shape
        return tuple(dims.evaluate(dim, self._sizes) for dim in shape)

    def array(self, value: Value, name: str) -> np.ndarray:
        dtype, shape = value.dtype or "f32", self.shape(value)
        if dtype not in dtypes.COMPUTABLE or not (value.is_tensor or value.dtype):
            raise CannotGuess(f"no data can be made up for '{value.name}' ({value.dtype})")
        count = math.prod(shape)
        data: Any
        if value.contents is not None:
            data = np.reshape([evaluated(n, self._sizes) for n in value.contents.flat], shape)
        elif (number := uniform_value(value)) is not None:
            data = np.array(number)
        elif "mask" in name and shape and count:
            data = self._mask(shape)
        elif dtype == "bool":
            data = self._random.random(shape) < 0.7 if count > 1 else self._draw == 0
        elif dtype in dtypes.FLOATS:
            data = np.clip(self._floats(shape, name), *_bounds(value))
        else:
            data = np.clip(self._integers(value, shape, name), *_bounds(value))
        return np.broadcast_to(data, shape).astype(dtypes.to_numpy(dtype), order="C")

    def _mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """Rows are padded on the right, on the left and not at all, in turn.

        Each further mask moves a 1 of its own to the padding. The first 1 is common to all.
        """
        kinds, serial = np.ones((3, shape[-1])), next(self._masks)
        if (padding := (shape[-1] + 1) // 3) and not self._tame:
            kinds[0, -padding:] = kinds[1, :padding] = 0
            for row in kinds if serial else ():
                ones, zeros = np.flatnonzero(row), np.flatnonzero(row == 0)
                row[ones[serial : serial + 1]], row[zeros[:1]] = 0, 1
        rows = kinds[np.arange(math.prod(shape[:-1])) % 3]
        return (rows[:, ::-1] if self._draw else rows).reshape(shape)

    def _floats(self, shape: tuple[int, ...], name: str) -> np.ndarray:
        is_setting = name and (not shape or (len(shape) == 1 and _SETTING.search(name)))
        if self._tame or is_setting:
            return self._random.uniform(0.5, 1.0, shape)
        return self._random.standard_normal(shape, np.float32) * _SPREAD[self._draw]

    def _integers(self, value: Value, shape: tuple[int, ...], name: str) -> np.ndarray:
        limits = [evaluated(size, self._sizes) for size in _indexed_sizes(value)]
        limit = min(filter(None, limits), default=None)
        if _LENGTH.search(name) and (length := self._sequence_length()):
            return np.maximum(length - np.arange(math.prod(shape)).reshape(shape), 1)
        if "position" in name and shape:
            return np.arange(shape[-1]) % (limit or shape[-1] or 1)
        if name in ("sr", "sample_rate", "sampling_rate"):
            return np.array(16000)
        if self._tame:
            return self._random.integers(0, 2, shape) if math.prod(shape) > 1 else np.array(1)
        if limit or name.endswith("ids"):
            return self._random.integers(0, limit or 20, shape)
        if value.dtype in ("u8", "i8") and shape:  # pixels, or quantized numbers
            return self._random.integers(0, 256, shape) + int(dtypes.limits(value.dtype)[0])
        return self._random.integers(-20, 21, shape) if shape else np.array(3 + self._draw)

    def _sequence_length(self) -> int | None:
        """The first dynamic size after a batch axis."""
        later = (dim for value in self._inputs for dim in (value.shape or ())[1:])
        ranked = sorted(later, key=lambda dim: isinstance(dim, int))
        return evaluated(ranked[0], self._sizes) if ranked else None


def _bounds(value: Value) -> np.ndarray:
    """What the graph says of the elements, which a guard may have relied on."""
    return np.array(value_range(value), np.float64)


def _indexed_sizes(value: Value) -> Iterator[Dim]:
    """The lengths of the tables that this value's elements select from."""
    carriers = [value]
    for carrier in carriers:
        for node in carrier.users:
            if (op := node.op) is None or len(carriers) > _MOST_USERS_FOLLOWED:
                continue
            if INDICES in op.params and node.args[1].current() is carrier:
                yield from indexed_axis(op, node.args)
            elif Trait.SELECTS in op.traits:
                carriers += node.outputs


def given_arrays(given: Given, inputs: Sequence[Value]) -> Arrays:
    """One array for each input, from a mapping or an .npz file: by name, or else in order."""
    source = "the inputs" if isinstance(given, Mapping) else str(given)
    found = given if isinstance(given, Mapping) else read_npz(given)
    names = [value.name for value in inputs]
    if len(found) == len(names) and not found.keys() & names:
        found = dict(zip(names, found.values()))  # positional arguments have no telling names
    if stray := [name for name in found if name not in names]:
        hint = suggestion(str(stray[0]), names) or f"; its inputs are {', '.join(names)}"
        raise InputError(f"{source}: the model has no input '{stray[0]}'{hint}")
    if missing := [name for name in names if name not in found]:
        raise InputError(f"{source}: no array is named '{missing[0]}', which the model needs")
    return [_fitted(found[value.name], value, source) for value in inputs]


def _fitted(given: Any, value: Value, source: str) -> np.ndarray:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{source}: '{value.name}' is no array: {error}") from None
    wanted = dtypes.to_numpy(value.dtype) if value.dtype in dtypes.COMPUTABLE else array.dtype
    kind = np.float64 if value.dtype in dtypes.FLOATS else wanted
    fits = value.shape is None or (
        value.rank == array.ndim and False not in map(dims.equal, value.shape, array.shape)
    )
    if not fits or not np.can_cast(array.dtype, kind, "same_kind"):
        raise InputError(
            f"{source}: '{value.name}' is {type_of(array)}, but the model takes {value.type}"
        )
    converted = array.astype(wanted, copy=False)
    if value.dtype in dtypes.INTEGERS and converted is not array and (converted != array).any():
        raise InputError(f"{source}: '{value.name}' has numbers that {value.dtype} can't hold")
    return converted


def read_npz(path: str | os.PathLike) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}") from None
    except Exception as error:  # zipfile, zlib and NumPy each have their own kinds
        how = "write it with numpy.savez(file, input_name=array)"
        raise InputError(f"{path} is no .npz file of plain arrays ({error}); {how}") from None
