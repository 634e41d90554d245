"""What one call looks up: its tables' distinct rows, and how its features are made of them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sateen import _arguments, _native
from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen.torch._sessions._reader import Reader
from sateen.torch._sessions._served import Served
from sateen.torch._sessions._trainer import Trainer
from sateen.torch._table._storage import Storage
from sateen.torch._table._weight import Weight
from sateen.torch._tensors import Ids

Places = NDArray[np.uint32]
Started = Callable[[list[Served], list[_arguments.Ids]], _native.Lookups | None]
"""Gives a pull of these ids that is on its way, if there is one."""


class Use(NamedTuple):
    """How a module uses its table."""

    weight: Weight
    mode: str | None
    """None if it does not pool."""
    padding: int | None
    is_training: bool


class Feature(NamedTuple):
    table: int
    """Its place among the call's tables."""
    ids: Ids
    shape: tuple[int, ...]
    """Of its result, without the last dimension."""
    bounds: Ids | None = None
    """Where each bag begins, and the last one ends. Without them, all are equally long."""
    weights: Tensor | None = None


class Bags(NamedTuple):
    """A feature, as the native module reads it."""

    table: int
    places: Places
    size: int
    bounds: Ids | None
    weights: Floats | None
    mode: str
    padding: int | None
    """The place of the row that bags leave out."""
    width: int


def ids_by_table(count: int, features: Sequence[Feature]) -> list[_arguments.Ids]:
    runs: list[list[Ids]] = [[] for _ in range(count)]
    for feature in features:
        runs[feature.table].append(feature.ids)
    return [(it[0] if len(it) == 1 else np.concatenate(it)).view(np.uint64) for it in runs]


class Plan:
    """It fetches the rows as it is made."""

    def __init__(self, uses: Sequence[Use], features: Sequence[Feature], started: Started) -> None:
        self.uses = uses
        storages = [it.weight.home for it in uses]
        found = _fetch(storages, ids_by_table(len(uses), features), started)
        self.ids = [it[0].view(np.int64) for it in found]
        """Each table's distinct ids."""
        self.rows: list[Floats | None] = [it[2] for it in found]
        """Their rows, flat."""
        self._paddings = [self._find_padding(it, own[2]) for it, own in enumerate(found)]
        self.bags: list[Bags] = []
        taken = [0] * len(uses)
        for table, ids, shape, bounds, _ in features:
            places = found[table][1][taken[table] : taken[table] + len(ids)]
            taken[table] += len(ids)
            mode, width = uses[table].mode, storages[table].dim
            padding = self._paddings[table] if mode else None
            size = math.prod(shape)
            self.bags.append(Bags(table, places, size, bounds, None, mode or "sum", padding, width))
        self.is_side_by_side = all(it.shape == features[0].shape for it in features)
        """Whether the result has a row for each bag. If not, it is flat, feature after feature."""
        self.shape: tuple[int, ...] = (*features[0].shape, sum(it.width for it in self.bags))
        if not self.is_side_by_side:
            self.shape = (sum(it.size * it.width for it in self.bags),)

    def layout(self, stride: int) -> list[tuple[int, int]]:
        """Each feature's start and stride, in a result whose rows are `stride` apart."""
        places, start = [], 0
        for bags in self.bags:
            places.append((start, stride if self.is_side_by_side else bags.width))
            start += bags.width if self.is_side_by_side else bags.size * bags.width
        return places

    def note_lookups(self, are_trained: Sequence[bool]) -> None:
        """Call it if autograd records."""
        for (weight, _, _, is_training), ids, is_trained in zip(
            self.uses, self.ids, are_trained, strict=True
        ):
            if is_trained:
                weight.recent.append(ids)
            if is_training and isinstance(session := getattr(weight.home, "session", 0), Trainer):
                session.is_mid_step = True

    def receive(self, gradients: Sequence[Floats | None], *, have_arrived: bool) -> None:
        """Gives each table its distinct rows' gradient, which a device may still be sending."""
        received = []
        for (weight, _, _, is_training), ids, values, padding in zip(
            self.uses, self.ids, gradients, self._paddings, strict=True
        ):
            if values is None:
                continue
            storage = weight.home
            if is_training and isinstance(storage, Served) and isinstance(storage.session, Reader):
                raise InvalidError(
                    f"{storage}: only a trainer can train it; set `trainer = true` in its group, "
                    "or call `eval()`"
                )
            rows = values.reshape(len(ids), storage.dim)
            if padding is None:
                batches = [(ids, rows)]
            elif have_arrived:
                batches = [(np.delete(ids, padding), np.delete(rows, padding, 0))]
            else:
                batches = [(ids[it], rows[it]) for it in (slice(padding), slice(padding + 1, None))]
            if have_arrived and isinstance(storage, Served):
                storage.table._native.offer(batches[0][0].view(np.uint64), batches[0][1].ravel())
            received.append((weight, batches))
        for weight, batches in received:
            weight.receive(batches)

    def placeholders(self, gradients: Sequence[Floats | None]) -> list[Tensor | None]:
        """For autograd, since DDP waits until that has given every parameter a gradient."""
        pairs = zip(self.uses, gradients, strict=True)
        return [None if it is None else use.weight.like for use, it in pairs]

    def _find_padding(self, table: int, rows: Floats) -> int | None:
        """The place of the padding id. Its row becomes zeros, unless it was given one."""
        weight, _, padding, _ = self.uses[table]
        if padding is None or not len(places := np.flatnonzero(self.ids[table] == padding)):
            return None
        row = rows.reshape(-1, weight.home.dim)[places[0]]
        if weight.padding and weight.padding[0] == padding:
            if np.array_equal(row, weight.padding[1]):
                row[:] = 0
        return int(places[0])


def _fetch(
    storages: list[Storage], ids: list[_arguments.Ids], started: Started
) -> list[tuple[_arguments.Ids, Places, Floats]]:
    served = [it for it in storages if isinstance(it, Served)]
    wanted = [own for it, own in zip(storages, ids, strict=True) if isinstance(it, Served)]

    def pull() -> list[tuple[_arguments.Ids, Places, Floats]]:
        tables = [it.table._native for it in served]
        return (started(served, wanted) or _native.Lookups(tables, wanted, False)).wait()

    pulled = iter(served[0].session.read(pull) if served else ())
    pairs = zip(storages, ids, strict=True)
    return [next(pulled) if isinstance(it, Served) else it.look_up(own) for it, own in pairs]


def is_awaited(node: torch.autograd.graph.Node | None) -> bool:
    """Whether this backward pass goes on to a weight. One for other inputs only does not."""
    return node is not None and torch._C._will_engine_execute_node(node)
