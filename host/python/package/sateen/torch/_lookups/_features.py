"""Reads a collection's batch: a dict of features, or TorchRec's KeyedJaggedTensor."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sateen import _arguments
from sateen._errors import InvalidError
from sateen.torch import _devices, _tensors
from sateen.torch._lookups._plan import Feature
from sateen.torch._tensors import Ids

_FORMS = "a tensor of ids, `(ids, lengths)` or `(ids, lengths, weights)`"


class Batch(NamedTuple):
    names: list[str]
    features: list[Feature]
    tables: list[str]
    """In the order in which the features first name them."""
    device: torch.device
    """Of the first ids."""


def read(given: Any, tables: Mapping[str, str], *, pools: bool) -> Batch:
    """`tables` has the table of each feature."""
    if not isinstance(given, Mapping) and all(hasattr(given, it) for it in ("keys", "lengths")):
        return _read_jagged(given, tables, pools)
    if not isinstance(given, Mapping) or not given:
        raise _arguments.unexpected("a dict of features, or a KeyedJaggedTensor", given)
    names = list(given)
    if unknown := [it for it in names if it not in tables]:
        raise InvalidError(f"there is no feature `{unknown[0]}`, but {_listed(tables)}")
    parts = [_parts(name, it, pools) for name, it in given.items()]
    device = parts[0][0].device
    numbers = [it for ids, lengths, _ in parts for it in (ids, lengths) if it is not None]
    if not all(it.is_cpu for it in numbers):
        hosts = iter(_devices.fetch(numbers))
        parts = [(next(hosts), None if b is None else next(hosts), c) for _, b, c in parts]
    used: dict[str, int] = {}
    features = []
    for name, (tensor, lengths, weights) in zip(names, parts, strict=True):
        owner, table = f"feature `{name}`", used.setdefault(tables[name], len(used))
        ids, shape, bounds = _tensors.ids(tensor, owner, copy=False), tuple(tensor.shape), None
        if lengths is not None:
            bounds = _bounds(owner, shape, lengths)
        elif pools and len(shape) not in (1, 2):
            raise InvalidError(
                f"{owner}: expected ids of shape (batch,) or (batch, n), got {shape}"
            )
        if weights is not None and weights.shape != shape:
            raise InvalidError(
                f"{owner}: expected weights of shape {shape}, got {tuple(weights.shape)}"
            )
        if not pools:
            features.append(Feature(table, ids, shape, None, weights))
        else:
            size = shape[0] if bounds is None else len(bounds) - 1
            features.append(Feature(table, ids, (size,), bounds, weights))
    return Batch(names, features, list(used), device)


def _parts(name: str, given: Any, pools: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if isinstance(given, Tensor) and not given.is_nested:
        return given, None, None
    if hasattr(given, "lengths") and hasattr(given, "weights_or_none"):
        given = given.values(), given.lengths(), given.weights_or_none() if pools else None
    if isinstance(given, tuple | list) and len(given) in (2, 3) and isinstance(given[0], Tensor):
        ids, lengths, weights = (*given, None)[:3]
        if all(it is None or isinstance(it, Tensor) for it in (lengths, weights)):
            return ids, lengths, weights
    raise InvalidError(f"feature `{name}`: {_arguments.unexpected(_FORMS, given)}")


def _bounds(owner: str, shape: tuple[int, ...], lengths: Tensor) -> Ids:
    if len(shape) != 1 or lengths.dim() != 1 or lengths.is_floating_point() or lengths.is_complex():
        raise InvalidError(
            f"{owner}: expected ids of shape (n,) with whole lengths of shape (batch,), got "
            f"{shape} with {lengths.dtype} of {tuple(lengths.shape)}"
        )
    counts, bounds = lengths.numpy(), np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(counts, dtype=np.int64, out=bounds[1:])
    if bounds[-1] != shape[0] or counts.min(initial=0) < 0 or counts.max(initial=0) > shape[0]:
        raise InvalidError(
            f"{owner}: expected lengths that are not negative, and add up to the {shape[0]} ids; "
            f"they add up to {bounds[-1]}. Offsets become lengths by `diff`"
        )
    return bounds


def _read_jagged(given: Any, tables: Mapping[str, str], pools: bool) -> Batch:
    """Keys that are no feature here are left out, since collections often share one batch."""
    owner, keys, values = "the KeyedJaggedTensor", list(given.keys()), given.values()
    if not any(it in tables for it in keys):
        raise InvalidError(f"{owner} has none of the features {_listed(tables)}")
    if len(set(keys)) < len(keys):
        raise InvalidError(f"{owner} has a key twice")
    tensor, lengths = _devices.fetch([values, given.lengths().reshape(-1)])
    ids, bounds = _tensors.ids(tensor, owner, copy=False), _bounds(owner, tensor.shape, lengths)
    weights = given.weights_or_none() if hasattr(given, "weights_or_none") else None
    if weights is not None and weights.shape != tensor.shape:
        raise InvalidError(f"{owner}: expected a weight for each id, got {tuple(weights.shape)}")
    size, rest = divmod(len(lengths), len(keys))
    if rest or (hasattr(given, "variable_stride_per_key") and given.variable_stride_per_key()):
        raise InvalidError(f"{owner}: expected the same number of samples for each key")
    used: dict[str, int] = {}
    features = []
    for place, key in enumerate(keys):
        if key in tables:
            table = used.setdefault(tables[key], len(used))
            own = bounds[place * size : (place + 1) * size + 1]
            span = slice(int(own[0]), int(own[-1]))
            if pools:
                shares = None if weights is None else weights[span]
                features.append(Feature(table, ids[span], (size,), own - own[0], shares))
            else:
                features.append(Feature(table, ids[span], (span.stop - span.start,)))
    return Batch([it for it in keys if it in tables], features, list(used), values.device)


def _listed(names: Mapping[str, str]) -> str:
    return ", ".join(f"`{it}`" for it in names)
