"""Opens a checkpoint, or follows a job."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from sateen import _arguments, _native
from sateen._arguments import Floats, text
from sateen._connecting import locate
from sateen._errors import InvalidError, TimedOutError
from sateen._job import Init, Precision, TableOptions
from sateen._parameters import Remote
from sateen._serving._parameters import ModelDense, ModelTable, check_dim
from sateen._serving._requests import Requests

if TYPE_CHECKING:
    from typing_extensions import Unpack

Dtype = Literal["float32", "float16", "bfloat16", "int8"]


class Model(Remote):
    """A read-only model in this process, from `open` or `follow`. It stands where a `Job` does.

    Any thread can use it, and no lookup waits for a disk or the network. `with` closes it.
    """

    is_trainer = False
    instance = 0
    instances = 1

    def __init__(self, native: _native.Model, source: str) -> None:
        self._native, self._source, self._requests = native, source, Requests(native)

    @property
    def step(self) -> int:
        """The steps that the model has had."""
        return self._requests.snapshot().step()

    @property
    def current_step(self) -> int:
        """The same as `step`, under the name that a job has for it."""
        return self.step

    @property
    def age(self) -> float:
        """The seconds since a follower last knew that it had the latest step, or since the save."""
        return self._requests.age()

    @property
    def problem(self) -> str | None:
        """Why a follower is not fresh, such as that the job has ended. None while it is."""
        return self._native.problem()

    @property
    def checkpoint(self) -> Path | None:
        """The checkpoint that the latest step is from. None if it is from the job's servers."""
        return self._native.checkpoint()

    def table(
        self,
        name: str,
        dim: int | None = None,
        optimizer: str = "default",
        init: Init = "zeros",
        *,
        scale: float = 0.01,
        **options: "Unpack[TableOptions]",
    ) -> ModelTable:
        """The table as it was trained. It takes the arguments of `Job.table`, and checks `dim`."""
        snapshot, transfer = self._with(name), options.get("transfer", "float32")
        if transfer not in get_args(Precision):
            raise _arguments.unexpected(
                '`transfer` to be "float32", "float16" or "bfloat16"', transfer
            )
        if dim is not None:
            check_dim(snapshot, name, _arguments.whole(dim, "dim"))
        return ModelTable(self._requests, name, snapshot.dim(name), transfer)

    def tables(self) -> dict[str, ModelTable]:
        """Every table that is kept, by its name."""
        snapshot = self._requests.snapshot()
        names = sorted(snapshot.tables())
        return {it: ModelTable(self._requests, it, snapshot.dim(it)) for it in names}

    def dense(
        self, name: str, initial: ArrayLike | None = None, optimizer: str = "default"
    ) -> ModelDense:
        """A dense tensor or a buffer. Of the arguments of `Job.dense`, it checks the shape."""
        shape = tuple(self._with(name).describe(name)[1])
        if initial is not None and np.shape(initial) != shape:
            raise InvalidError(f"`{name}` has the shape {shape}, not {np.shape(initial)}")
        return ModelDense(self._requests, name)

    def pull(self, ids: Mapping[ModelTable, ArrayLike]) -> dict[ModelTable, Floats]:
        """The rows of many tables, all of one step."""
        if not isinstance(ids, Mapping) or not all(isinstance(it, ModelTable) for it in ids):
            raise _arguments.unexpected("a dict from tables to their ids", ids)
        snapshot = self._requests.snapshot()
        if foreign := [it for it in ids if it._requests is not self._requests]:
            raise InvalidError(f"{foreign[0]} is of another model")
        return {table: table._pull(snapshot, wanted, None) for table, wanted in ids.items()}

    @contextmanager
    def hold(self) -> Iterator[int]:
        """Within the block, all that this thread or task reads is of one step, which it gives."""
        request = None if self._requests.held() else self._requests.begin()
        try:
            self._requests.share(self._requests.snapshot())
            yield self.step
        finally:
            if request:
                self._requests.end(request)

    def refresh(self) -> bool:
        """Takes up the folder's newest checkpoint, and returns whether the model has changed.

        It reads only the increments that it lacks, and lookups go on meanwhile. A damaged
        checkpoint raises, and the model stays as it was. A follower instead waits, for five seconds
        at most, until it has all that the job had done before this call.
        """
        return self._native.refresh()

    def wait_for_step(self, step: int, timeout: float | None = None) -> int:
        """Returns a follower's step once it is at least `step`, or raises `TimedOutError`."""
        step, seconds = _arguments.whole(step, "step"), _arguments.seconds(timeout)
        if (reached := self._native.wait_for_step(step, seconds)) < step:
            why = f": {self.problem}" if self.problem else ""
            raise TimedOutError(f"{self} is at step {reached}, not at {step}{why}")
        return reached

    def close(self) -> None:
        """Stops following, and frees the rows once the requests under way have ended."""
        self._native.close()

    def _with(self, name: str) -> _native.Snapshot:
        return self._requests.held() or self._native.snapshot_with(text(name, "name"))

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"the model of {self._source}"


def _choice(tables: Iterable[str] | None, dtype: object) -> tuple[list[str] | None, str | None]:
    if isinstance(tables, str) or not isinstance(tables, Iterable | None):
        raise _arguments.unexpected("`tables` to be a list of names", tables)
    names = None if tables is None else [text(it, "tables") for it in tables]
    return names, None if dtype is None else text(dtype, "dtype")


def open(
    dir: str | os.PathLike[str],
    *,
    tables: Iterable[str] | None = None,
    dtype: Dtype | None = None,
) -> Model:
    """Reads the weights of a checkpoint, or of the newest in a folder. It needs no job.

    It keeps only `tables`, if they are given. It keeps the rows as `dtype`, or else as the job did.
    """
    path = _arguments.path(dir, "dir")
    return Model(_native.Model(None, path, *_choice(tables, dtype)), path)


def follow(
    name: str | None = None,
    *,
    ticket: str | os.PathLike[str] | None = None,
    tables: Iterable[str] | None = None,
    dtype: Dtype | None = None,
) -> Model:
    """As `open`, and kept fresh from the job `name` under `SATEEN_HOME`, or that of a `ticket`.

    It returns once it has a whole step. When the job ends or cannot be reached, the model goes on
    answering, and it takes up the next run of that name. In a container, the default is its job.
    """
    if name is None and ticket is None:
        name = os.getenv("SATEEN_JOB")
    name, path = locate(None if name is None else text(name, "name"), ticket)
    if name is None:
        raise InvalidError("`follow` needs the name of a job, or a ticket")
    native = _native.Model(_native.Address(name, path), "", *_choice(tables, dtype))
    return Model(native, f"the job `{name}`")
