"""Telling what a PyTorch file that we can't use holds, without unpickling it."""

import io
import pickletools
import zipfile
from pathlib import Path
from typing import BinaryIO

HOW_TO_EXPORT = (
    "build the model in Python and save it with "
    "torch.export.save(torch.export.export(model, example_inputs), 'model.pt2')"
)
_DAMAGED = "is truncated or damaged; download or save it again"
_MAX_PICKLE_BYTES = 16 << 20  # tensor data lies outside the pickle
_OLD_FORMAT_MARK = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def explain_unusable(path: Path, failure: str | None = None) -> str:
    """One message that says what the file is and what to do instead.

    `failure` is why loading went wrong, for a file of a kind that should have loaded.
    """
    if not path.is_file():
        return f"{path} {'is not a file' if path.exists() else 'does not exist'}"
    try:
        with path.open("rb") as file:
            return f"{path} {_describe(file, failure and f'cannot be used: {failure}')}"
    except PermissionError:
        return f"{path} can't be read: permission denied"
    except Exception:  # the zip and pickle parsers report damage with many kinds of exception
        return f"{path} {_DAMAGED}"


def _describe(file: BinaryIO, failure: str | None) -> str:
    head = file.read(64)
    file.seek(0)
    if not head:
        return "is empty"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself; fetch the model with `git lfs pull`"
    if head.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            # In a cut file, the last zip directory may be that of a zip nested inside it.
            if min(entry.header_offset for entry in archive.infolist()) != 0:
                return _DAMAGED
            return _describe_zip(archive, failure)
    if head.startswith(b"\x80"):
        stream = io.BytesIO(file.read(_MAX_PICKLE_BYTES))
        if _OLD_FORMAT_MARK in head:  # three pickles of header come before the object's
            for _ in range(3):
                _pickled_words(stream)
        return _describe_pickle(_pickled_words(stream), failure)
    return f"is not a PyTorch model file; {HOW_TO_EXPORT}"


def _describe_zip(archive: zipfile.ZipFile, failure: str | None) -> str:
    entries = {name.partition("/")[2]: name for name in archive.namelist()}
    if "archive_format" in entries:
        return failure or "is a torch.export archive; give it a name that ends in .pt2"
    if "serialized_exported_program.json" in archive.namelist():
        return (
            "is in the format of torch 2.7 and older, whose weights are pickled; if you trust it, "
            "load it with torch.export.load and save it again with torch.export.save"
        )
    if "constants.pkl" in entries:
        return f"is a TorchScript file, which has no FX graph; {HOW_TO_EXPORT}"
    if "data.pkl" in entries:
        with archive.open(entries["data.pkl"]) as entry:
            stream = io.BytesIO(entry.read(_MAX_PICKLE_BYTES))
        return _describe_pickle(_pickled_words(stream), failure)
    return f"is a zip file with no PyTorch model in it; {HOW_TO_EXPORT}"


def _pickled_words(stream: BinaryIO) -> set[str]:
    """The strings and global names in the next pickle, which is parsed but not run."""
    return {
        argument.rpartition(" ")[2] if "GLOBAL" in opcode.name else argument
        for opcode, argument, _ in pickletools.genops(stream)
        if isinstance(argument, str)
    }


def _describe_pickle(words: set[str], failure: str | None) -> str:
    if "reduce_graph_module" in words:
        return failure or (
            "is a pickled GraphModule, and loading a pickle can run any code; "
            f"pass --trust if you trust it (as a .pt file), or {HOW_TO_EXPORT}"
        )
    if {"_modules", "_parameters"} <= words:
        return (
            "is a pickled module with no FX graph (--trust loads only a pickled GraphModule); "
            + HOW_TO_EXPORT
        )
    if any(word.startswith("_rebuild_") for word in words):
        return f"is a state dict or checkpoint, with weights but no graph; {HOW_TO_EXPORT}"
    return f"is a pickle with no model in it; {HOW_TO_EXPORT}"
