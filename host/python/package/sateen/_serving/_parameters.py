"""A read-only model's tables and dense tensors."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sateen import _arguments, _native
from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen._parameters import Remote
from sateen._serving._requests import Requests

SCANNED_VALUES = 1 << 19


class ModelTable(Remote):
    """Rows in this process, from `Model.table`. Each call reads one step."""

    def __init__(self, requests: Requests, name: str, dim: int, transfer: str = "float32") -> None:
        self._requests, self._name, self._dim, self._transfer = requests, name, dim, transfer

    @property
    def name(self) -> str:
        return self._name

    @property
    def dim(self) -> int:
        """The values in a row."""
        return self._dim

    def pull(self, ids: ArrayLike, *, out: Floats | None = None) -> Floats:
        """A row for each id. One that is not stored has the same initial values as in the job."""
        return self._pull(self._requests.snapshot(), ids, out)

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Whether each id has a stored row."""
        return self._requests.snapshot().contains(self._name, _arguments.ids(ids, self))

    def scan(self) -> Iterator[tuple[NDArray[np.int64], Floats]]:
        """The ids and the values of all stored rows, in batches of up to 2 MiB and in no order."""
        snapshot, size = self._requests.snapshot(), max(SCANNED_VALUES // self._dim, 1)
        shards = snapshot.ids(self._name)

        def batches() -> Iterator[tuple[NDArray[np.int64], Floats]]:
            while (stored := shards.next()) is not None:
                for ids in (stored[it : it + size] for it in range(0, len(stored), size)):
                    yield ids.view(np.int64), self._pull(snapshot, ids, None)

        return batches()

    def _pull(self, snapshot: _native.Snapshot, ids: ArrayLike, out: Floats | None) -> Floats:
        ids = _arguments.ids(ids, self, self._dim)
        out = _arguments.output(out, (len(ids), self._dim), self)
        try:
            snapshot.pull(self._name, ids, out.ravel(), self._transfer)
        except InvalidError:
            check_dim(snapshot, self._name, self._dim)
            raise
        return out

    def __len__(self) -> int:
        """The rows that are stored."""
        return self._requests.snapshot().rows(self._name)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"table `{self._name}`"


class ModelDense(Remote):
    """A dense tensor or a buffer in this process, from `Model.dense`."""

    def __init__(self, requests: Requests, name: str) -> None:
        self._requests, self._name = requests, name

    @property
    def name(self) -> str:
        return self._name

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._requests.snapshot().describe(self._name)[1])

    def pull(self, *, out: Floats | None = None) -> NDArray[Any]:
        """A copy of the values. A buffer keeps its type."""
        values = elements(self._requests.snapshot(), self._name)
        if out is None:
            return values
        _arguments.output(out, values.shape, self)[...] = values
        return out

    def __repr__(self) -> str:
        return f"dense tensor `{self._name}`"


def check_dim(snapshot: _native.Snapshot, name: str, dim: int) -> None:
    if (own := snapshot.dim(name)) != dim:
        where = f"at step {snapshot.step()}"
        raise InvalidError(
            f"table `{name}` has rows of {own} values {where}, not of {dim}"
        ) from None


def elements(snapshot: _native.Snapshot, name: str) -> NDArray[Any]:
    element, shape = snapshot.describe(name)
    size = math.prod(shape) * np.dtype(element).itemsize
    return snapshot.dense(name).view(np.uint8)[:size].view(element).reshape(shape)
