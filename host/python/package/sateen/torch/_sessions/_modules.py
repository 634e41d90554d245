"""Finds the model that an embedding or a parameter is a part of.

A module does not know its parent, so this notes every module that is given a child or a tensor.
"""

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

_known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
revision = 0
"""It rises whenever a model may have another structure."""


class Place(NamedTuple):
    """Where a module keeps a tensor. It does not keep the module alive."""

    holder: dict[str, Tensor | None]
    key: str
    is_buffer: bool


def note(module: nn.Module, name: str = "", member: object = True) -> None:
    global revision
    if member is not None and not torch.compiler.is_compiling():
        _known[id(module)] = module
        revision += 1


def roots() -> list[nn.Module]:
    """The modules that are no part of another, with the largest first."""
    known = list(_known.values())
    inner = {id(it) for module in known for child in module.children() for it in child.modules()}
    sizes = {id(it): sum(1 for _ in it.modules()) for it in known if id(it) not in inner}
    return sorted((it for it in known if id(it) in sizes), key=lambda it: -sizes[id(it)])


def parents(module: nn.Module) -> list[nn.Module]:
    return [
        it for it in list(_known.values()) if any(own is module for own in it._modules.values())
    ]


def ancestors(module: nn.Module, path: str) -> list[nn.Module]:
    """The modules that have `module` under the dotted name `path`."""

    def leads_there(start: nn.Module | None) -> bool:
        for name in filter(None, path.split(".")):
            start = None if start is None else start._modules.get(name)
        return start is module

    return list(filter(leads_there, [*_known.values()]))


def parts(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, with repeats, and under the names that they have without a wrapper."""
    yield name, module
    is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for key, child in module._modules.items():
        # `torch.compile` keeps what it wraps as `_orig_mod`.
        is_wrapped = key == "_orig_mod" or (is_parallel and key == "module")
        if child is not None:
            yield from parts(child, name if is_wrapped else _dotted(name, key))


def places(module: nn.Module) -> Iterator[tuple[str, Place]]:
    """The parameters and the persistent buffers of its `parts`."""
    for name, part in parts(module):
        parameters: dict[str, Tensor | None] = part._parameters  # type: ignore[assignment]
        for key in parameters:
            yield _dotted(name, key), Place(parameters, key, is_buffer=False)
        for key in part._buffers:
            if key not in part._non_persistent_buffers_set:
                yield _dotted(name, key), Place(part._buffers, key, is_buffer=True)


def _dotted(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key


hooks.register_module_module_registration_hook(note)
hooks.register_module_parameter_registration_hook(note)
hooks.register_module_buffer_registration_hook(note)
