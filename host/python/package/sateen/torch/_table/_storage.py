"""Where an embedding's rows are: in a job, in a read-only model, or in a copy."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sateen import _arguments, _native
from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen.torch._tensors import Ids

MAX_COPY_BYTES = 1 << 30
"""The most that is copied of one table's ids and rows, or of its optimizer's state."""


class Storage(ABC):
    """A table's stored rows, and the initial values that all other ids have."""

    def __init__(self, name: str, dim: int, initial: str) -> None:
        self.name, self.dim, self.initial = name, dim, initial

    @abstractmethod
    def read(self, ids: Ids) -> Floats:
        """A row for each id, in a new array."""

    @abstractmethod
    def stored_ids(self) -> Ids:
        """The ids that have a row, in ascending order."""

    @abstractmethod
    def stored(self) -> tuple[Ids, Floats]:
        """All stored rows, in the order of `stored_ids`. Only a `Copy` gives its own memory."""

    @abstractmethod
    def write(self, ids: Ids, rows: Floats, *, replaces: bool) -> None:
        """Stores the rows. If it `replaces`, all others are removed."""

    def look_up(self, ids: _arguments.Ids) -> tuple[_arguments.Ids, NDArray[np.uint32], Floats]:
        """The distinct ids, the place of each id among them, and their rows, flat."""
        distinct, places = _native.distinct(ids)
        return distinct, places, self.read(distinct.view(np.int64)).ravel()

    def initial_rows(self, ids: Ids) -> Floats:
        rows = np.empty((len(ids), self.dim), np.float32)
        _native.initial_rows(self.initial, np.ascontiguousarray(ids).view(np.uint64), rows.ravel())
        return rows

    def check_copy(self, rows: int, columns: int = 1) -> None:
        """Refuses to copy so many rows, each with `columns` times the table's width."""
        if (size := rows * (8 + 4 * self.dim * columns)) > MAX_COPY_BYTES:
            raise InvalidError(
                f"{self}: a copy of its {rows} rows would take {size >> 20} MiB, and the limit is "
                f"{MAX_COPY_BYTES >> 20} MiB; keep the model with `job.save()`, and read it with "
                "`table.scan()`"
            )

    def __repr__(self) -> str:
        return f"table `{self.name}`"


class Copy(Storage):
    """Rows that need no job, and that no step changes."""

    def __init__(self, of: Storage, ids: Ids, rows: Floats) -> None:
        super().__init__(of.name, of.dim, of.initial)
        self.write(ids, rows, replaces=True)

    def read(self, ids: Ids) -> Floats:
        places, is_stored = find(self._ids, ids)
        rows = np.empty((len(ids), self.dim), np.float32)
        rows[is_stored] = self._rows[places[is_stored]]
        rows[~is_stored] = self.initial_rows(ids[~is_stored])
        return rows

    def stored_ids(self) -> Ids:
        return self._ids

    def stored(self) -> tuple[Ids, Floats]:
        return self._ids.copy(), self._rows

    def write(self, ids: Ids, rows: Floats, *, replaces: bool) -> None:
        older = [] if replaces else [(self._ids, self._rows)]
        self._ids: Ids
        self._rows: Floats
        self._ids, self._rows = joined([(ids, rows), *older], self.dim)

    def __repr__(self) -> str:
        return f"the copy of table `{self.name}`"


def find(known: Ids, ids: Ids) -> tuple[Ids, NDArray[np.bool_]]:
    """Where each of `ids` is among the ascending ids `known`, and whether it is there at all."""
    places = np.searchsorted(known, ids)
    is_known = places < len(known)
    is_known[is_known] = known[places[is_known]] == ids[is_known]
    return places, is_known


def joined(batches: Iterable[tuple[Ids, Floats]], dim: int) -> tuple[Ids, Floats]:
    """The batches' rows in the order of their ids. An id that comes twice has its first row."""
    none = np.empty(0, np.int64), np.empty((0, dim), np.float32)
    ids, rows = (np.concatenate(column) for column in zip(none, *batches, strict=True))
    ids, firsts = np.unique(ids, return_index=True)
    return ids, rows[firsts]
