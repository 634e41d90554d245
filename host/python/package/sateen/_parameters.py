"""Tables and dense tensors."""

from collections.abc import Iterator
from typing import NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sateen import _arguments, _native
from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen._steps import Steps

_Self = TypeVar("_Self")


class _NotPicklableError(InvalidError, TypeError):
    """Tools that leave out what cannot be pickled, as Lightning does, catch `TypeError`."""


class Remote:
    """It stands for something in the job, so a copy is the same thing."""

    def __copy__(self: _Self) -> _Self:
        return self

    def __deepcopy__(self: _Self, memo: object) -> _Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise _NotPicklableError(
            f"{self} cannot be pickled: another process calls `sateen.connect()` itself, "
            "and `sateen checkpoint` saves a model"
        )


class Prefetch:
    """A pull that is on its way. Dropping it cancels the pull."""

    def __init__(self, native: _native.Prefetch, shape: tuple[int, ...], owner: object) -> None:
        self._native, self._shape, self._owner = native, shape, owner

    def wait(self, *, out: Floats | None = None) -> Floats:
        """Waits for the values, and returns them as `pull` would have when this began."""
        out = _arguments.output(out, self._shape, self._owner)
        self._native.wait(out.ravel())
        return out


class Table(Remote):
    """Rows on the servers, from `Job.table`. Any 64-bit integer is an id."""

    def __init__(self, native: _native.Table, name: str, dim: int, steps: Steps) -> None:
        self._native, self._name, self._dim, self._steps = native, name, dim, steps

    @property
    def name(self) -> str:
        return self._name

    @property
    def dim(self) -> int:
        """The values in a row."""
        return self._dim

    def pull(self, ids: ArrayLike, *, out: Floats | None = None) -> Floats:
        """A row for each id. One that is not stored gets its initial values, and stays unstored."""
        ids = _arguments.ids(ids, self, self._dim)
        out = _arguments.output(out, (len(ids), self._dim), self)
        self._steps.before_read()
        self._native.pull(ids, out.ravel())
        return out

    def prefetch(self, ids: ArrayLike) -> Prefetch:
        """Starts a pull, and returns without waiting for it."""
        ids = _arguments.ids(ids, self, self._dim)
        self._steps.before_read()
        return Prefetch(self._native.prefetch(ids), (len(ids), self._dim), self)

    def scan(self) -> Iterator[tuple[NDArray[np.int64], Floats]]:
        """The ids and the values of all stored rows, in batches of up to 2 MiB and in no order.

        Each row that stays in the table comes exactly once, while training and scaling go on.
        """
        self._steps.before_read()
        batches = iter(self._native.scan().next, None)
        return map(lambda it: (it[0].view(np.int64), it[1].reshape(-1, self._dim)), batches)

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Whether each id has a stored row."""
        ids = _arguments.ids(ids, self)
        self._steps.before_read()
        return self._native.contains(ids)

    def push(self, ids: ArrayLike, gradients: ArrayLike) -> None:
        """Sends a row of gradients for each id. Those of equal ids are summed.

        It does not wait for the servers, and the arrays can be used again at once.
        """
        ids = _arguments.ids(ids, self, self._dim)
        gradients = _arguments.floats(gradients, (len(ids), self._dim), self, "gradients")
        self._native.push(ids, gradients.ravel())
        self._steps.has_pushed = True

    def assign(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Gives each id this row once the step has ended, whatever gradient it gets in that step.

        A stored row keeps its optimizer's state. Of several sync trainers, the first wins.
        """
        ids = _arguments.ids(ids, self, self._dim)
        rows = _arguments.floats(rows, (len(ids), self._dim), self, "rows")
        self._native.assign(ids, rows.ravel())
        self._steps.has_edited = True

    def delete(self, ids: ArrayLike) -> None:
        """Removes the ids' rows and their optimizer's state, once the step has ended.

        Such an id reads as its initial values again. One without a row is no error.
        """
        self._native.delete(_arguments.ids(ids, self))
        self._steps.has_edited = True

    def warm_start(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Stores a row for each id that has none. Stored rows win, as after a restart."""
        ids = _arguments.ids(ids, self)
        rows = _arguments.floats(rows, (len(ids), self._dim), self, "rows")
        self._native.warm_start(ids, rows.ravel())

    def __len__(self) -> int:
        """The rows that are stored."""
        self._steps.before_read()
        return self._native.rows()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"table `{self._name}`"


class Dense(Remote):
    """A tensor on the servers, from `Job.dense`."""

    def __init__(
        self, native: _native.Dense, name: str, shape: tuple[int, ...], steps: Steps
    ) -> None:
        self._native, self._name, self._shape, self._steps = native, name, shape, steps

    @property
    def name(self) -> str:
        return self._name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def pull(self, *, out: Floats | None = None) -> Floats:
        """The current values."""
        out = _arguments.output(out, self._shape, self)
        self._native.pull(out.ravel())
        return out

    def prefetch(self) -> Prefetch:
        """Starts a pull, and returns without waiting for it."""
        return Prefetch(self._native.prefetch(), self._shape, self)

    def push(self, gradient: ArrayLike) -> None:
        """Sends a gradient, in the same way as `Table.push`."""
        self._native.push(_arguments.floats(gradient, self._shape, self, "a gradient").ravel())
        self._steps.has_pushed = True

    def assign(self, values: ArrayLike) -> None:
        """Gives the tensor these values, in the same way as `Table.assign`."""
        self._native.assign(_arguments.floats(values, self._shape, self, "values").ravel())
        self._steps.has_edited = True

    def __repr__(self) -> str:
        return f"dense tensor `{self._name}`"
