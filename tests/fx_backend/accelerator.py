"""A stand-in for a GPU: a torch device with memory and random draws of its own, and CUDA's rules.

Importing this registers the device for good, so only a process of its own may do so.
"""

from functools import partial

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
DEVICE = "gpu"
_generator = torch.Generator()
_memory = {}  # the host storage behind each address
_CROSSING = (aten._copy_from, aten._copy_from_and_resize, aten.index)
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ON_METADATA = (
    aten.as_strided.default, aten.view.default, aten._reshape_alias.default,
    aten.set_.source_Storage, aten.set_.source_Storage_storage_offset,
)  # fmt: skip


class _Module(_DummyBackendModule):
    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=0):
        return _generator.get_state()

    def set_rng_state(self, state, device=0):
        _generator.set_state(state)


def _to_device(host):
    storage = _memory[host.untyped_storage().data_ptr()] = host.untyped_storage()
    relabelled = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device(DEVICE, 0), storage.nbytes()
    )
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return tensor.set_(relabelled, host.storage_offset(), host.shape, host.stride())


def _to_host(arg):
    if isinstance(arg, torch.device):
        return torch.device("cpu")
    if not isinstance(arg, torch.Tensor) or arg.is_cpu:
        return arg
    storage = _memory[arg.untyped_storage().data_ptr()]
    host = torch.empty(0, dtype=arg.dtype)
    return host.set_(storage, arg.storage_offset(), arg.shape, arg.stride())


def _run(operator, *args, **kwargs):
    tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    if operator.overloadpacket not in _CROSSING and any(t.is_cpu and t.ndim for t in tensors):
        raise RuntimeError(f"{operator} expected all tensors to be on the same device")
    given, named = pytree.tree_map(_to_host, (args, kwargs))
    if operator is aten._copy_from.default:
        given[1].copy_(given[0])
        return args[1]
    if "generator" in (each.name for each in operator._schema.arguments):
        named["generator"] = _generator
    if operator is aten.convolution_overrideable.default:
        operator = aten.convolution.default
    result = operator(*given, **named)
    if operator._schema.is_mutable and operator._schema.returns[0].alias_info:
        return args[0]
    return pytree.tree_map_only(torch.Tensor, _to_device, result)


def _needs_kernel(name):
    """Without one, torch would call the `out` overloads, which resize their results."""
    keys = "CPU", "CompositeExplicitAutogradNonFunctional"
    has_both = all(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)
    return name == "aten::convolution_overrideable" or (name.startswith("aten::") and has_both)


_setup_privateuseone_for_python_backend(DEVICE, _Module())
_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
for _operator in _ON_METADATA:
    _kernels.impl(_operator, partial(_operator.redispatch, _CPU_KERNEL), "PrivateUse1")
for _name in filter(_needs_kernel, torch._C._dispatch_get_all_op_names()):
    _packet, _, _overload = _name.removeprefix("aten::").partition(".")
    _operator = getattr(getattr(aten, _packet), _overload or "default")
    _kernels.impl(_operator, partial(_run, _operator), "PrivateUse1")
