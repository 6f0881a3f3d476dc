"""Opening PyTorch model files without running anything that they contain.

`torch.export.load` is never called. One zip reader reads each record once, and the objects that
passed the checks are the ones handed to torch's deserializer, so there is no second reading that
could differ from the first.
"""

from __future__ import annotations

import dataclasses
import io
import re
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.export.pt2_archive import constants as layout
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from rewritelang.backends.fx.archive.schema import SchemaReader
from rewritelang.backends.fx.archive.strings import Unsafe, check_quotable, shown
from rewritelang.backends.fx.archive.trees import StandIn, container_classes, loadable_spec
from rewritelang.backends.fx.archive.unusable import HOW_TO_EXPORT, explain_unusable
from rewritelang.backends.fx.memory.devices import is_absent
from rewritelang.errors import InputError

__all__ = ["explain_unusable", "load_archive", "load_pickled"]

# torch stores records uncompressed; this leaves room for an archive that was zipped again.
MAX_EXPANSION = 100

_PLAIN_RECORD = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|extra/.*|(.*/)?"
    r"|models/[^/]+\.json|data/sample_inputs/[^/]+\.pt"
    r"|data/(weights|constants)/(weight_\d+|tensor_\d+|[^/]+_config\.json)"
)
_SAMPLE_TYPES = (torch.Tensor, torch.nn.Parameter, int, float, bool, str, type(None))
_FAKE_TENSOR = "torch._export.serde.serialize._reconstruct_fake_tensor"


def load_archive(path: Path) -> tuple[ExportedProgram, dict[str, str]]:
    """The program in a `.pt2` archive that is plain data, and the archive's extra files."""
    if not path.is_file():
        raise InputError(explain_unusable(path))
    try:
        with path.open("rb") as file:
            records = _open_archive(file, path)
            return _read_program(records), records.extra_files()
    except InputError:
        raise
    except Unsafe as reason:
        raise InputError(f"{path} is refused: {reason}") from None
    except Exception as error:  # torch reports damage with every kind of exception
        raise InputError(f"{path} is damaged or can't be loaded: {_cause(error)}") from error


def load_pickled(path: Path) -> GraphModule:
    """A GraphModule saved with `torch.save`. This runs whatever the file asks for."""
    try:
        with path.open("rb") as file:
            module = torch.load(file, weights_only=False)
    except (ImportError, AttributeError) as error:
        raise InputError(f"{path} needs code that can't be imported: {_cause(error)}") from error
    except Exception as error:
        raise InputError(explain_unusable(path, failure=_cause(error))) from error
    if isinstance(module, GraphModule):
        return module
    found = f"it holds a {type(module).__name__}, not a torch.fx.GraphModule; {HOW_TO_EXPORT}"
    raise InputError(explain_unusable(path, failure=found))


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return textwrap.shorten(f"{type(error).__name__}: {first_line}", 240)


class _Records:
    """The entries of a zip file, as torch's own reader sees them."""

    def __init__(self, file: BinaryIO) -> None:
        self.file_size = file.seek(0, io.SEEK_END)
        file.seek(0)
        self.reader: Any = torch._C.PyTorchFileReader(file)
        self.names: list[str] = self.reader.get_all_records()

    def check(self) -> None:
        # The reader ignores case when it looks a name up.
        for name, count in Counter(name.lower() for name in self.names).items():
            if count > 1:
                raise Unsafe(f"it has {count} entries named {shown(name)}")
        if sum(map(self.reader.get_record_size, self.names)) > MAX_EXPANSION * self.file_size:
            raise Unsafe(f"it unpacks to over {MAX_EXPANSION} times its size")

    def read(self, name: str) -> bytes:
        return self.reader.get_record(self._existing(name))

    def storage(self, name: str) -> torch.UntypedStorage:
        size = self.reader.get_record_size(self._existing(name))
        if size == 0:
            return torch.UntypedStorage(0)
        return self.reader.get_storage_from_record(name, size, torch.uint8).untyped_storage()

    def extra_files(self) -> dict[str, str]:
        return {
            name.removeprefix(layout.EXTRA_DIR): self.read(name).decode()
            for name in self.names
            if name.startswith(layout.EXTRA_DIR) and not name.endswith("/")
        }

    def _existing(self, name: str) -> str:
        if not self.reader.has_record(name):
            raise ValueError(f"the entry {shown(name)} is missing")
        return name


def _open_archive(file: BinaryIO, path: Path) -> _Records:
    try:
        records = _Records(file)
    except (RuntimeError, OSError, UnicodeError) as error:
        raise InputError(explain_unusable(path, failure=_cause(error))) from error
    if layout.ARCHIVE_FORMAT_PATH not in records.names:
        raise InputError(explain_unusable(path))
    records.check()
    for name in records.names:
        if name.startswith((layout.AOTINDUCTOR_DIR, layout.EXECUTORCH_DIR)):
            raise Unsafe(f"it holds compiled code ({shown(name)}); save the exported program alone")
        if not _PLAIN_RECORD.fullmatch(name):
            raise Unsafe(f"the entry {shown(name)} is neither a graph nor raw tensor data")
    version = records.read(layout.ARCHIVE_VERSION_PATH).decode()
    if version != layout.ARCHIVE_VERSION_VALUE:
        raise Unsafe(f"torch {torch.__version__} doesn't read archive version {shown(version)}")
    return records


def _read_program(records: _Records) -> ExportedProgram:
    models = [m[1] for name in records.names if (m := re.fullmatch(r"models/(.+)\.json", name))]
    if not models:
        raise ValueError("there is no program in it, as when torch.export.save fails midway")
    if len(models) > 1:
        raise Unsafe(f"it holds {len(models)} programs; save just one with torch.export.save")
    reader = SchemaReader()

    def parse(kind: type, name_format: str) -> Any:
        return reader.parse(kind, records.read(name_format.format(models[0])))

    program = parse(schema.ExportedProgram, layout.MODELS_FILENAME_FORMAT)
    weights = parse(schema.PayloadConfig, layout.WEIGHTS_CONFIG_FILENAME_FORMAT)
    constants = parse(schema.PayloadConfig, layout.CONSTANTS_CONFIG_FILENAME_FORMAT)
    reader.check_attribute_paths()

    module = program.graph_module
    fields = {name: entry.field_names for name, entry in module.treespec_namedtuple_fields.items()}
    for entry in module.module_call_graph:
        if call := entry.signature:
            call.in_spec = loadable_spec(call.in_spec, fields, is_call=True)
            call.out_spec = loadable_spec(call.out_spec, fields, is_call=False)
    samples = _read_samples(
        records.read(layout.SAMPLE_INPUTS_FILENAME_FORMAT.format(models[0])),
        pytree.treespec_loads(module.module_call_graph[0].signature.in_spec),
    )
    # Given objects rather than bytes, the deserializer unpickles nothing.
    return serialize.ExportedProgramDeserializer().deserialize(
        program,
        _read_tensors(records, weights, layout.WEIGHTS_DIR),
        _read_tensors(records, constants, layout.CONSTANTS_DIR),
        samples,
    )


def _read_tensors(
    records: _Records, payloads: schema.PayloadConfig, folder: str
) -> dict[str, torch.Tensor]:
    storages: dict[tuple[str, torch.device], torch.UntypedStorage] = {}  # tied weights share one
    tensors = {}
    for name, payload in payloads.config.items():
        meta = payload.tensor_meta
        if payload.use_pickle or meta is None:
            raise Unsafe(f"{shown(name)} is a pickled object (a tensor subclass, say), not data")
        dtype = serialize.deserialize_scalar_type(meta.dtype)
        device = serialize.deserialize_device(meta.device)
        sizes = serialize.deserialize_size(meta.sizes)
        strides = serialize.deserialize_stride(meta.strides)
        offset = serialize.deserialize_storage_offset(meta.storage_offset)
        if len(sizes) != len(strides) or min((offset, *sizes, *strides)) < 0:
            raise ValueError(f"{shown(name)} has impossible sizes or strides")
        if is_absent(device):
            raise Unsafe(
                f"its weights are on {device}, which this machine lacks; open it on one that has "
                "that device, or export the model from the CPU"
            )
        if device.type == "meta" or 0 in sizes:
            tensor = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
        else:
            key = (payload.path_name, device)
            if key not in storages:
                stored = torch.empty(0, dtype=torch.uint8).set_(records.storage(folder + key[0]))
                storages[key] = stored.to(device).untyped_storage()
            last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides))
            needed, held = (last + 1) * dtype.itemsize, storages[key].nbytes()
            if needed > held:
                raise ValueError(f"{shown(name)} needs {needed} bytes, but {held} are stored")
            tensor = torch.empty(0, dtype=dtype, device=device)
            tensor.set_(storages[key], offset, sizes, strides)
        if payload.is_param:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        tensors[name] = tensor.requires_grad_(meta.requires_grad)
    return tensors


def _read_samples(data: bytes, in_spec: pytree.TreeSpec) -> Any:
    """The sample `(args, kwargs)`, or None if there are none that this process can build."""
    classes = container_classes(in_spec)
    if not data or any(issubclass(cls, StandIn) for cls in classes):
        return None
    _Records(io.BytesIO(data)).check()
    # The program's own input classes are the only ones that its samples may build.
    wanted = {
        f"{cls.__module__}.{cls.__qualname__}": cls
        for cls in classes
        if dataclasses.is_dataclass(cls) or pytree.is_namedtuple_class(cls)
    }
    named = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    if others := sorted(set(named) - set(wanted) - {_FAKE_TENSOR}):
        raise Unsafe(f"its sample inputs are a pickle that would call {shown(others[0])}")
    if _FAKE_TENSOR in named:
        return None
    with torch.serialization.safe_globals([wanted[name] for name in named]):
        args, kwargs = torch.load(io.BytesIO(data), weights_only=True)
    for key_path, leaf in pytree.tree_leaves_with_path((args, kwargs)):
        if type(leaf) not in _SAMPLE_TYPES:
            raise Unsafe(f"a sample input is a {type(leaf).__name__}, not a tensor or a scalar")
        if isinstance(leaf, torch.Tensor):
            vars(leaf).clear()  # pickled attributes could hide the tensor's methods
        for step in key_path:  # guards are written with these keys
            if isinstance(step, pytree.MappingKey):
                check_quotable(str(step.key), "input key")
    return args, kwargs
