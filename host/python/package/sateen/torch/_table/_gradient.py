"""What backward passes have given a table's rows."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen.torch import _devices, _tensors
from sateen.torch._table._listed import NO_IDS, Listed, Source
from sateen.torch._table._storage import Storage
from sateen.torch._tensors import Ids

MAX_UNSUMMED_VALUES = 1 << 24
"""Beyond these, and beyond the size of their sum, batches are summed to bound their memory."""

lock = threading.RLock()
"""Threads can share a table, and a step must take each batch exactly once."""


class Gradient(Source):
    """The batches stay as autograd made them until something reads their sum."""

    def __init__(self, storage: Storage, like: Tensor) -> None:
        super().__init__(storage)
        self._like = like
        self._batches: list[tuple[Ids, Floats]] = []
        self._unsummed_values = 0
        self._sum: Listed | None = None
        self._looked_up = NO_IDS
        """The ids of the summed batches. Any other row is pushed only if it is not zero."""
        self.lookups = 0
        """Since a step last took the gradient."""
        self.taken_by: int | None = None
        """The `id` of the optimizer that has applied it, until a backward pass adds to it."""
        self.ranks: Any = None
        """Under DDP, the process group, while each of its ranks has a gradient of its own."""
        self._share: tuple[int, int] | None = None
        """This rank's number and the group's size, while all ranks have the same gradient."""

    def add(self, batches: Sequence[tuple[Ids, Floats]]) -> None:
        """The arrays must never change again. The rows may still be on their way from a device."""
        with lock:
            self._batches += batches
            self._unsummed_values += sum(rows.size for _, rows in batches)
            self.lookups, self._share = self.lookups + 1, None
            is_kept_on, self.taken_by = self.taken_by is not None, None
            most = max(MAX_UNSUMMED_VALUES, len(self._looked_up) * self.storage.dim)
            if is_kept_on or (self._unsummed_values > most and len(self._batches) > len(batches)):
                self._summed()

    def batches(self) -> list[tuple[Ids, Floats]]:
        """What a step pushes. Later changes to the gradient do not reach these arrays."""
        with lock:
            if self._sum is None:
                return list(self._batches)
            listed = self._summed()
            if listed.values[-1].any():
                listed = listed.widened(self.storage.stored_ids())
            ids, rows = listed.ids, _tensors.floats(listed.values[:-1], copy=True)
            if len(ids) != len(self._looked_up):
                is_pushed = np.isin(ids, self._looked_up) | rows.any(1)
                ids, rows = ids[is_pushed], rows[is_pushed]
            if self._share:
                # Each rank pushes a part of the rows, and the servers take the mean over all ranks.
                rank, count = self._share
                ids, rows = ids[rank::count].copy(), rows[rank::count] * np.float32(count)
            return [(ids, rows)]

    def ids(self) -> Ids:
        self._average_over_ranks()
        return self._summed().ids

    def read(self, ids: Ids) -> Listed:
        if len(ids):
            self._average_over_ranks()
        with lock:
            self._sum = self._summed().widened(ids)
            return self._sum

    def write(self, listed: Listed) -> None:
        self._sum = Listed(listed.ids, listed.values)

    def replace(self, listed: Listed) -> None:
        with lock:
            self._looked_up = np.intersect1d(self.looked_up(), listed.ids)
            self.write(listed)

    def looked_up(self) -> Ids:
        self._summed()
        return self._looked_up

    def detached(self) -> Source:
        return self

    def shortcut(self, name: str, *operands: object) -> bool:
        if name == "zero":
            with lock:
                self._batches, self._sum, self._looked_up = [], None, NO_IDS
                self._unsummed_values, self.lookups, self.taken_by = 0, 0, None
                self.ranks = self._share = None
            return True
        # Scaling needs nothing of the other ranks.
        factor: Any = operands[-1]
        is_number = not isinstance(factor, Tensor) or not factor.dim()
        if name in ("mul", "div") and len(operands) == 2 and is_number:
            getattr(self._summed().values, f"{name}_")(factor)
            return True
        return False

    def follow(self, like: Tensor) -> None:
        """Takes the type and the device that the weight has now."""
        self._like = like
        if self._sum is not None:
            self._sum.values = self._sum.values.to(like)

    def _average_over_ranks(self) -> None:
        """As DDP does, but only for a caller that is known to run on every rank."""
        if (group := self.ranks) is None:
            return
        if not _tensors.callers("torch.nn.utils.clip_grad", "torch.amp.grad_scaler"):
            raise InvalidError(
                f"{self.storage}: under DDP, each rank has its own rows' gradient until "
                "`clip_grad_norm_` has averaged them; call that first, with `math.inf` if nothing "
                "is to be clipped"
            )
        gathered: list[Any] = [None] * group.size()
        _devices.wait()
        distributed.all_gather_object(gathered, self.batches(), group)
        with lock:
            self.shortcut("zero")
            for ids, rows in (batch for batches in gathered for batch in batches):
                self.add([(ids, rows / np.float32(len(gathered)))])
            self._summed()
            self._share = distributed.get_rank(group), len(gathered)

    def _summed(self) -> Listed:
        # What is made under `inference_mode` could not be changed after it.
        with lock, torch.inference_mode(False), torch.no_grad():
            total = self._sum or Listed(NO_IDS, self._like.new_zeros(1, self.storage.dim))
            if self._batches:
                _devices.wait()
                ids, rows = (np.concatenate(it) for it in zip(*self._batches, strict=True))
                ids, places = np.unique(ids, return_inverse=True)
                new = torch.zeros(len(ids) + 1, self.storage.dim, dtype=torch.float32, device="cpu")
                new.index_add_(0, torch.from_numpy(places), torch.from_numpy(rows))
                added = Listed(ids, new.to(self._like))
                if self._sum is not None:
                    total, ids = total.widened(ids), np.union1d(self._looked_up, ids)
                    added = Listed(total.ids, total.values + added.widened(total.ids).values)
                self._sum, self._batches, self._looked_up, self._unsummed_values = added, [], ids, 0
                return added
            self._sum = total
            return total
