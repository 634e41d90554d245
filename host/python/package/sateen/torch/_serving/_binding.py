"""Finds which of a read-only model's dense tensors belong to which tensors of a module."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from sateen import _native
from sateen._serving._parameters import elements
from sateen.torch._serving._export import fill
from sateen.torch._sessions import _modules
from sateen.torch._sessions._modules import Place
from sateen.torch._table._weight import Weight


@dataclass
class Binding:
    """The tensors of some modules, each with its stored name and with every place that has it."""

    bound: list[tuple[str, list[Place]]] = field(default_factory=list)
    lacking: dict[str, str] = field(default_factory=dict)
    """For each parameter that has no stored tensor, why."""

    @classmethod
    def of(
        cls, roots: Iterable[nn.Module], holders: Container[nn.Module], snapshot: _native.Snapshot
    ) -> "Binding":
        binding, stored = cls(), snapshot.versions()
        for root in roots:
            binding._add(_best(root, holders, stored, snapshot))
        return binding

    def _add(self, other: "Binding") -> None:
        self.bound += other.bound
        self.lacking |= other.lacking


def _best(
    module: nn.Module,
    holders: Container[nn.Module],
    stored: Container[str],
    snapshot: _native.Snapshot,
) -> Binding:
    """A service may have put the trained model into another module, which changes all names."""
    own, inner = _match(module, stored, snapshot), Binding()
    for child in (it for it in module.children() if it in holders):
        inner._add(_best(child, holders, stored, snapshot))
    return inner if len(inner.bound) > len(own.bound) else own


def _match(module: nn.Module, stored: Container[str], snapshot: _native.Snapshot) -> Binding:
    binding, tables = Binding(), snapshot.tables()
    found: dict[int, tuple[str, list[Place]]] = {}
    for name, place in _modules.places(module):
        if (tensor := place.holder[place.key]) is not None and type(tensor) is not Weight:
            found.setdefault(id(tensor), (name, []))[1].append(place)
    for name, places in found.values():
        (holder, key, is_buffer), numbered = places[0], f"{name}#2"
        tensor = holder[key]
        assert tensor is not None
        # A trainer numbers a name that a table or another of its models has taken.
        if name in tables:
            name = numbered
        elif numbered in stored:
            binding.lacking[name] = "is ambiguous, since several of the trainer's models had one"
            continue
        if name not in stored:
            if not is_buffer and (is_lazy(tensor) or tensor.numel()):
                binding.lacking[name] = "is not stored"
            continue
        shape = tuple(snapshot.describe(name)[1])
        if is_buffer or is_lazy(tensor) or shape == tensor.shape:
            binding.bound.append((name, places))
        else:
            binding.lacking[name] = (
                f"has the shape {tuple(tensor.shape)}, and was trained with {shape}"
            )
    return binding


def load(snapshot: _native.Snapshot, name: str, places: list[Place]) -> None:
    tensor: Any = places[0].holder[places[0].key]
    # What is made here outlives the request, whatever mode that is in.
    with torch.inference_mode(not is_lazy(tensor) and tensor.is_inference()):
        values = torch.from_numpy(elements(snapshot, name))
        if is_lazy(tensor):
            tensor.materialize(values.shape)
        elif tensor.shape != values.shape:
            # A buffer can have grown in training.
            tensor = tensor.new_empty(values.shape)
            for place in places:
                place.holder[place.key] = tensor
        fill(tensor, places, values)
