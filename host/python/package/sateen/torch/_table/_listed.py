"""The values of a tensor that has a row for every 64-bit id, of which few are listed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen.torch._table._storage import Storage, find
from sateen.torch._tensors import Ids

NO_IDS: Ids = np.empty(0, np.int64)


@dataclass
class Listed:
    ids: Ids
    """In ascending order."""
    values: Tensor
    """A row for each id, and a last one that stands for all other ids."""
    others: Callable[[Ids], Floats] | None = None
    """Gives the rows of other ids, where those differ. The last of `values` is then a filler."""

    def widened(self, ids: Ids) -> "Listed":
        """The same tensor, with the ascending `ids` listed too."""
        if ids is self.ids or len(ids := np.union1d(self.ids, ids)) == len(self.ids):
            return self
        places, is_listed = find(self.ids, ids)
        places = np.append(np.where(is_listed, places, len(self.ids)), len(self.ids))
        values = self.values[torch.from_numpy(places)]
        if self.others:
            new = torch.from_numpy(self.others(ids[~is_listed])).to(values)
            values[torch.from_numpy(np.flatnonzero(~is_listed))] = new
        return Listed(ids, values, self.others)


class Source(ABC):
    """Where a `RowTensor` has its values."""

    is_fetched = False
    """Whether `read` gives a copy, so that a change to it counts only with `write`."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    @abstractmethod
    def ids(self) -> Ids:
        """Those whose rows can differ from the others'."""

    @abstractmethod
    def read(self, ids: Ids) -> Listed:
        """It lists at least the ascending `ids`. If they include `self.ids()`, it lists no more."""

    @abstractmethod
    def write(self, listed: Listed) -> None:
        """Keeps a change to what `read` gave."""

    @abstractmethod
    def replace(self, listed: Listed) -> None:
        """Takes these values in place of all its own."""

    @abstractmethod
    def detached(self) -> "Source":
        """The same values, outside autograd."""

    def shortcut(self, name: str, *operands: object) -> bool:
        """Does the operation `name` in place, if it has a way of its own, or refuses it."""
        return False

    def unknown_rows(self, ids: Ids) -> Floats:
        """The `others` of a tensor that was computed from a table's weight."""
        raise InvalidError(
            f"{self.storage}: this tensor was computed from the weight before id {ids[0]} had a "
            "row; to average weights, use `torch.optim.swa_utils.AveragedModel`"
        )


class Held(Source):
    """Values in this process."""

    def __init__(self, storage: Storage, listed: Listed) -> None:
        super().__init__(storage)
        self._listed = listed

    def ids(self) -> Ids:
        return self._listed.ids

    def read(self, ids: Ids) -> Listed:
        self._listed = self._listed.widened(ids)
        return self._listed

    def write(self, listed: Listed) -> None:
        self._listed = listed

    def replace(self, listed: Listed) -> None:
        self.write(listed)

    def detached(self) -> Source:
        if not (listed := self._listed).values.requires_grad:
            return self
        return Held(self.storage, Listed(listed.ids, listed.values.detach(), listed.others))
