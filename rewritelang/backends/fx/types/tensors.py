"""Tensors and dtypes, between torch and NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from rewritelang.ir import Constant, dtypes

TORCH_DTYPES: dict[str, torch.dtype] = {
    "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64,
    "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64,
    "u8": torch.uint8, "u16": torch.uint16, "u32": torch.uint32, "u64": torch.uint64,
    "bool": torch.bool,
}  # fmt: skip
_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
CPU = torch.device("cpu")


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype | None:
    found = TORCH_DTYPES.get(name) or vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else None


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Shares the memory of a CPU tensor."""
    if tensor.dtype == torch.bfloat16:
        return to_array(tensor.detach().resolve_neg().view(torch.int16)).view(
            dtypes.to_numpy("bf16")
        )
    return tensor.numpy(force=True)


def to_tensor(array: np.ndarray, device: torch.device = CPU) -> torch.Tensor:
    """A contiguous copy."""
    array = np.array(array, order="C")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def has_data(tensor: Any) -> bool:
    """False for meta, fake, sparse and quantized tensors, and for subclasses."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype in _NAMES
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested)
    )


def stored_constant(tensor: torch.Tensor) -> Constant:
    def peek() -> np.ndarray:
        return to_array(tensor.detach().view(-1)[:16] if tensor.is_contiguous() else tensor)

    dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
    return Constant(dtype, shape, lambda: to_array(tensor), peek=peek, native=tensor)


def axis_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the outermost in memory to the innermost; empty if that is their own order."""
    if (steps := strides(tensor)) is None or None in steps:
        return None
    sizes = list(map(_example, tensor.shape))
    placed = [axis for axis, size in enumerate(sizes) if size != 1 and steps[axis]]
    moved = dict(zip(placed, sorted(placed, key=lambda axis: -steps[axis])))
    return simplest_order([moved.get(axis, axis) for axis in range(len(sizes))])


def strides(example: Any) -> list[Any] | None:
    """Those of a strided tensor, at the sizes that it was traced with."""
    if (
        not isinstance(example, torch.Tensor)
        or example.layout != torch.strided
        or example.is_nested
    ):
        return None
    return [_example(stride) for stride in example.stride()]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill their memory without gaps or repeats."""
    order, step = axis_order(tensor), 1
    if order is None:
        return False
    for axis in reversed(order or range(tensor.ndim)):
        size = _example(tensor.shape[axis])
        if size is None or (size != 1 and _example(tensor.stride(axis)) != step):
            return False
        step *= size
    return True


def simplest_order(order: list[int]) -> tuple[int, ...]:
    return () if order == sorted(order) else tuple(order)


def inverse_order(order: tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _example(size: Any) -> Any:
    """Comparing a symbolic size itself would add a guard to its program."""
    return size if isinstance(size, int) else size.node.hint
