"""The input and output structures of an archive (pytree specs), loaded without any import.

A container class that this process hasn't registered gets a stand-in, which is saved under the
original's name. The program then loads, runs and saves, and its author's code finds the real class.
"""

import functools
import json
from collections import namedtuple
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils import _pytree as pytree

from rewritelang.backends.fx.archive.strings import Unsafe, check_identifier, shown

_DEFAULT_FACTORIES = ("list", "dict", "set", "tuple", "int", "float", "bool", "str")


class StandIn:
    """Takes the place of a container class that isn't registered in this process."""


class _Container(StandIn):
    def __init__(self, children: Iterable[Any], context: str) -> None:
        self.children = list(children)
        self.context = context  # the JSON that was saved, never interpreted


def loadable_spec(text: str, tuple_fields: Mapping[str, Sequence[str]], *, is_call: bool) -> str:
    """A checked spec that names registered types only. `is_call` means `(args, kwargs)`."""
    protocol, root = json.loads(text)
    _prepare(root, tuple_fields)
    text = json.dumps([protocol, root])
    if is_call:
        spec = pytree.treespec_loads(text)
        if [spec.type, *(child.type for child in spec.children())] != [tuple, tuple, dict]:
            raise ValueError("the inputs aren't described as positional and keyword arguments")
        for keyword in spec.child(1).context:
            check_identifier(keyword)
    return text


def container_classes(spec: pytree.TreeSpec) -> set[type]:
    if spec.is_leaf():
        return set()
    own = spec.context if spec.type is namedtuple else spec.type
    return {own}.union(*map(container_classes, spec.children()))


def _prepare(node: dict[str, Any], tuple_fields: Mapping[str, Sequence[str]]) -> None:
    name, context = node["type"], node["context"]
    known = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    if name is None:
        return
    if name not in known:
        node["type"] = _container_stand_in(name)
    elif known[name] is namedtuple or pytree.is_namedtuple_class(known[name]):
        if context not in known:
            node["context"] = _tuple_stand_in(context, tuple(tuple_fields[context]))
        elif not pytree.is_namedtuple_class(known[context]):  # torch would call it
            raise Unsafe(f"it passes {shown(context)} off as a named tuple")
    elif name == "collections.defaultdict":
        module, factory = context["default_factory_module"], context["default_factory_name"]
        if module != "builtins" or factory not in _DEFAULT_FACTORIES:
            raise Unsafe(f"a defaultdict in it would import {shown(f'{module}.{factory}')}")
    elif pytree.SUPPORTED_SERIALIZED_TYPES[known[name]].from_dumpable_context is None:
        json.loads(context, object_hook=_refuse_enum)
    for child in node["children_spec"]:
        _prepare(child, tuple_fields)


def _refuse_enum(entry: dict[str, Any]) -> dict[str, Any]:
    if "__enum__" in entry:
        raise Unsafe(f"an enum key in it would import {shown(str(entry.get('fqn')))}")
    return entry


@functools.cache
def _container_stand_in(name: str) -> str:
    cls = type(name.rpartition(".")[2], (_Container,), {})
    pytree._private_register_pytree_node(
        cls,
        lambda node: (node.children, node.context),
        cls,
        serialized_type_name=name,
        to_dumpable_context=json.loads,
        from_dumpable_context=json.dumps,
        flatten_with_keys_fn=lambda node: (
            [(pytree.SequenceKey(i), child) for i, child in enumerate(node.children)],
            node.context,
        ),
    )
    return _move_to_alias(name)


@functools.cache
def _tuple_stand_in(name: str, fields: tuple[str, ...]) -> str:
    base = namedtuple("Fields", fields, rename=True)  # type: ignore[misc]
    cls = type(name.rpartition(".")[2], (base, StandIn), {})
    pytree._register_namedtuple(cls, serialized_type_name=name)
    return _move_to_alias(name)


def _move_to_alias(name: str) -> str:
    """Leave the name free for the real class: only specs that we load find the stand-in."""
    known = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    alias = f"rewritelang stand-in {len(known)} for {name}"
    known[alias] = known.pop(name)
    return alias
