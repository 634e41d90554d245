"""Plain data and tensors as bytes. Reading them runs no code that the bytes name."""

import io
import pickle
from collections import Counter, OrderedDict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sateen.torch import _devices


def _tensor(data: bytearray, dtype: str, shape: tuple[int, ...]) -> Tensor:
    kind = getattr(torch, dtype)
    if not data:
        return torch.empty(shape, dtype=kind, device="cpu")
    return torch.frombuffer(data, dtype=kind).view(shape)


def _sparse(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


def _missing() -> object:
    return ...


_CALLABLES: tuple[Any, ...] = (_tensor, _sparse, _missing, Counter, OrderedDict, deque, int, float)
_NAMED = {it.__name__: it for it in _CALLABLES}
"""Checkpoints hold these names, so they must stay. Their modules do not matter."""


class _Writer(pickle.Pickler):
    hosts: dict[int, Tensor]
    """The copies of a device's tensors, by the `id` of those."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _CALLABLES or any(value is it for it in _CALLABLES):
            return NotImplemented
        if isinstance(value, np.integer | np.floating):
            return int if isinstance(value, np.integer) else float, (value.item(),)
        if type(value) not in (Tensor, torch.nn.Parameter):
            return _missing, ()
        if value.layout != torch.strided:
            sparse = value.detach().to_sparse().coalesce()
            return _sparse, (sparse.indices(), sparse.values(), tuple(value.shape))
        data = (
            self.hosts.get(id(value), value)
            .detach()
            .cpu()
            .contiguous()
            .view(-1)
            .view(torch.uint8)
            .numpy()
        )
        dtype = str(value.dtype).removeprefix("torch.")
        return _tensor, (pickle.PickleBuffer(data), dtype, tuple(value.shape))


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _NAMED:
            raise pickle.UnpicklingError(f"a trainer's state cannot hold `{module}.{name}`")
        return _NAMED[name]


def pack(value: object) -> memoryview:
    """Any other object, such as a function, comes back as `...`."""
    file = io.BytesIO()
    plain = (it for it in tree_leaves(value) if type(it) in (Tensor, torch.nn.Parameter))
    afar = [it for it in plain if not it.is_cpu and it.layout == torch.strided]
    writer = _Writer(file, protocol=5)
    writer.hosts = dict(zip(map(id, afar), _devices.fetch(afar), strict=True))
    writer.dump(value)
    return file.getbuffer()


def unpack(data: Any) -> Any:
    return _Reader(io.BytesIO(data)).load()


def whole_items(unpacked: dict[str, Any]) -> dict[str, Any]:
    """Those that lack nothing."""
    return {key: it for key, it in unpacked.items() if all(x is not ... for x in tree_leaves(it))}
