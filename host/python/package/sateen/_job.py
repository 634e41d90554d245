"""A connection to a running job."""

import atexit
import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, SupportsFloat, TypedDict

from numpy.typing import ArrayLike

from sateen import _arguments, _command, _exit, _native
from sateen._arguments import Floats, text
from sateen._coordination import Announcement, Candidacy, Endpoint, Leader, Lock, Watch
from sateen._errors import InvalidError, TimedOutError
from sateen._events import Events
from sateen._parameters import Dense, Remote, Table
from sateen._pieces import Pieces
from sateen._plugins._optimizer import Optimizer
from sateen._steps import Steps
from sateen._store import Store

Init = Literal["zeros", "normal", "uniform"]
Precision = Literal["float32", "float16", "bfloat16"]


class TableOptions(TypedDict, total=False):
    """What the modules of `sateen.torch` pass on to `Job.table`."""

    dtype: Precision
    transfer: Precision
    admit_after: int
    max_candidates: int | None
    evict_after: int | None
    max_rows: int | None


class Job(Remote):
    """A running job, from `connect` or `start`. Any thread can use it, and `with` closes it."""

    def __init__(
        self,
        native: _native.Job,
        name: str,
        place: tuple[int, int] | None = None,
        *,
        is_here: bool = True,
    ) -> None:
        self.name = name
        """The job's name, as commands take it."""
        self._native = native
        self._after_close: list[Callable[[BaseException | None], None]] = []
        """Each gets the exception that has ended the connection, if one has."""
        self._process = os.getpid()
        self._place = place
        self._is_here = is_here
        """Whether commands reach this job by its name. A ticket's may be another job's here."""
        self._closed = False
        self._has_finished = False
        self._steps = Steps(native)
        self._joined_at = native.current_step() if native.is_trainer() else 0
        _open.add(self)

    @property
    def instance(self) -> int:
        """This container's number in its group, from 0. It is 0 outside the job."""
        return self._place[0] if self._place else self._native.instance()

    @property
    def instances(self) -> int:
        """The size of this container's group, as `events` last told. It is 1 outside the job."""
        return self._place[1] if self._place else self._native.instances()

    @property
    def is_trainer(self) -> bool:
        """Whether this connection can push and take steps."""
        return self._native.is_trainer()

    @property
    def is_leaving(self) -> bool:
        """Whether this trainer was scaled away, and has ended its last step or piece."""
        return self._native.is_leaving()

    @property
    def current_step(self) -> int:
        """The steps that this trainer has ended. For a reader, those that all trainers have."""
        self._steps.before_read()
        return self._native.current_step()

    @property
    def first_step(self) -> int:
        """The step at which the present data began: 0, or that of the last `--warm-start`."""
        return self._native.first_step()

    def keep_instances(self, why: str = "its program splits the data by instance") -> int:
        """The group's size, below which it cannot be scaled from now on. The refusal says `why`."""
        return self._native.keep_instances(text(why, "why"))

    def table(
        self,
        name: str,
        dim: int,
        optimizer: str = "default",
        init: Init = "zeros",
        *,
        scale: float = 0.01,
        dtype: Precision = "float32",
        transfer: Precision = "float32",
        admit_after: int = 1,
        max_candidates: int | None = None,
        evict_after: int | None = None,
        max_rows: int | None = None,
    ) -> Table:
        """Opens a table. The first trainer creates it, and all must give the same arguments.

        A reader gets the table as it is, and only `dim` must agree. If there is none of that name,
        a reader in the job waits for it, and one from outside gets an error.

        `scale` is the standard deviation for "normal", and the largest magnitude for "uniform".

        The weights are stored as `dtype`. This handle's rows and gradients travel as `transfer`,
        which alone may differ between callers. An id gets its row in its update number
        `admit_after`, and at most `max_candidates` ids without one are counted. A row goes after
        `evict_after` steps without an update, or as the least recently updated beyond `max_rows`.
        """
        name, dim = text(name, "name"), _arguments.whole(dim, "dim", 1, 2**32 - 1)
        words = {"init": init, "dtype": dtype, "transfer": transfer}
        limits = dict(max_candidates=max_candidates, evict_after=evict_after, max_rows=max_rows)
        choices: dict[str, object] = {key: text(word, key) for key, word in words.items()}
        for key, limit in limits.items():
            choices[key] = None if limit is None else _arguments.whole(limit, key, 1)
        choices["scale"] = _arguments.real(scale, "scale")
        choices["admit_after"] = _arguments.whole(admit_after, "admit_after", 1, 1_000_000)
        table = self._native.table(name, dim, text(optimizer, "optimizer"), choices)
        return Table(table, name, dim, self._steps)

    def tables(self) -> dict[str, Table]:
        """Every table that the job has, by its name."""
        return {name: Table(it, name, dim, self._steps) for name, dim, it in self._native.tables()}

    def drop(self, name: str) -> None:
        """Removes a table or a dense tensor with its optimizer's state, and frees its name.

        In sync mode, it waits until each other trainer has ended the step or drops something too.
        """
        if self._steps.companion:
            self._steps.companion.settle()
        self._native.drop(text(name, "name"))

    def save(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Adds a checkpoint to `folder`, or to the job's own, and returns its path once whole.

        A sync trainer gets exactly the steps that it has ended, with what it has changed in its
        PyTorch model since. Only the buffers of a step that is under way wait for its end.
        """
        path = None if folder is None else _arguments.path(folder, "folder")
        self._flush()
        return self._native.save(path)

    def swap(
        self, name: str, plugin: Optimizer | str | os.PathLike[str], /, **params: object
    ) -> str:
        """As `sateen swap`, also with an `@sateen.optimizer`. Returns the line that tells of it.

        In sync mode, call it between two steps.
        """
        if not self._is_here:
            raise InvalidError("a ticket cannot swap plugins; swap where the job was started")
        self._flush()
        return _command.swap(self.name, text(name, "name"), plugin, params)

    def dense(self, name: str, initial: ArrayLike, optimizer: str = "default") -> Dense:
        """Opens a dense tensor. A checkpoint's values win, and then the first trainer's."""
        name, optimizer = text(name, "name"), text(optimizer, "optimizer")
        values = _arguments.floats(initial, None, f"dense tensor `{name}`", "initial values")
        native = self._native.dense(name, values.shape, values.ravel(), optimizer)
        return Dense(native, name, values.shape, self._steps)

    def pull(self, ids: Mapping[Table, ArrayLike]) -> dict[Table, Floats]:
        """The rows of many tables, in one round trip to each server."""
        if not isinstance(ids, Mapping) or not all(isinstance(table, Table) for table in ids):
            raise _arguments.unexpected("a dict from tables to their ids", ids)
        for table, wanted in ids.items():
            _arguments.check_ids(wanted, table.dim, table)
        started = {table: table.prefetch(wanted) for table, wanted in ids.items()}
        return {table: prefetch.wait() for table, prefetch in started.items()}

    def step(self) -> None:
        """Pushes the gradients of `sateen.torch` embeddings, and ends this trainer's step.

        It returns when the pushes are applied. In sync mode, that takes every other trainer's step
        too. After an interruption, call it again if `current_step` has not risen.
        """
        if self._steps.companion:
            self._steps.companion.step()
        else:
            self._steps.end()

    def pieces(self, name: str, size: int, piece: int, epochs: int = 1) -> Pieces:
        """Gives ranges of `piece` record numbers below `size`, for `epochs` passes.

        All trainers that give this `name` share them, and each takes the next when it is ready.
        That finishes the last, once a step has taken its gradients. So only `lookahead` and
        `sateen.torch.PieceLoader` may read ahead.
        The loop ends when all pieces are finished, or this trainer `is_leaving`. Steps go on while
        it waits, so `current_step` can jump.
        """
        name, size = text(name, "name"), _arguments.whole(size, "size")
        piece, epochs = _arguments.whole(piece, "piece", 1), _arguments.whole(epochs, "epochs")
        native = self._native.pieces(name, size, piece, epochs)
        return Pieces(native, (name, size, piece), epochs, self._steps)

    def wait_for_step(self, step: int) -> int:
        """Returns the job's step once it is at least `step`, or all trainers have finished."""
        self._steps.before_read()
        return self._native.wait_for_step(_arguments.whole(step, "step"))

    def finish(self) -> None:
        """Lets the other trainers go on without this one, as exiting with status 0 does."""
        self._wind_up()
        self._native.finish()
        self._has_finished = True

    def report(self, /, **metrics: SupportsFloat) -> None:
        """Merges values into the metrics of `sateen status`."""
        self._native.report(
            [(text(name, "name"), _arguments.real(value, name)) for name, value in metrics.items()]
        )

    def ready(self) -> None:
        """Says that this container is ready, for a group with `ready = "signalled"`."""
        self._native.ready()

    def give_up(self, reason: str) -> None:
        """Says that this container cannot initialize. Exit next: it fails, with no restart."""
        self._native.give_up(text(reason, "reason"))

    def stop_job(self) -> None:
        """Asks for the whole job to be stopped in order, as `sateen stop` does."""
        self._flush()
        self._native.stop_job()

    def secret(self, name: str) -> bytes | None:
        """A secret's current value."""
        return self._native.secret(text(name, "name"))

    def events(self) -> Events:
        """Starts to listen for messages and changes. From now on, `Stop` comes before SIGTERM."""
        return Events(self._native.events(), lambda: self._closed)

    @property
    def store(self) -> Store:
        """The job's coordination store."""
        return Store(self._native.store())

    def announce(self, service: str, address: str) -> Announcement:
        """Lets others discover `address` under the name `service`."""
        native = self._native.announce(text(service, "service"), text(address, "address"))
        return Announcement(native)

    def discover(self, service: str) -> Watch[list[Endpoint]]:
        """Follows the announcements of a service, in the order of their containers."""
        native = self._native.discover(text(service, "service"))
        return Watch(native, lambda endpoints: [Endpoint(*fields) for fields in endpoints])

    def campaign(self, election: str) -> Candidacy:
        """Stands in an election. Candidates lead in the order of their coming."""
        return Candidacy(self._native.campaign(text(election, "election")))

    def leader(self, election: str) -> Watch[Leader | None]:
        """Follows who leads an election, without standing in it."""
        native = self._native.leader(text(election, "election"))
        return Watch(native, lambda fields: fields and Leader(*fields))

    def lock(self, name: str, timeout: float | None = None) -> Lock:
        """Takes a lock, or raises `TimedOutError`. A thread that holds it gets it again at once."""
        native = self._native.lock(text(name, "name"), _arguments.seconds(timeout))
        if native is None:
            raise TimedOutError(f"waited {timeout} s for the lock `{name}`")
        return Lock(native)

    def close(self) -> None:
        """Delivers what is under way, and ends the connection. Exiting does the same."""
        self._close(None)

    def _flush(self) -> None:
        is_training = self.is_trainer and not (self._has_finished or self.is_leaving)
        if self._steps.companion and is_training:
            self._steps.companion.flush()

    def _wind_up(self) -> None:
        self._flush()
        if self._steps.has_edited and self._native.is_sync():
            self._steps.has_edited = False
            lost = "no step has followed the last `assign` or `delete`, so it has no effect"
            warnings.warn(f"{lost}; call `job.step()` after it", stacklevel=3)

    def _close(self, cause: BaseException | None) -> None:
        """After an exception, the model may be anywhere within a step, so none of it is sent."""
        if self._process != os.getpid():
            return
        try:
            if cause is None and not self._closed:
                self._wind_up()
        except BaseException as error:
            cause = error
            raise
        finally:
            self._disconnect(cause)

    def _disconnect(self, cause: BaseException | None) -> None:
        self._closed = True
        failure = None if cause is None else f"raised {type(cause).__name__}: {cause}".rstrip(": ")
        try:
            self._native.close(failure)
        except BaseException as error:
            cause = cause or error
            raise
        finally:
            while self._after_close:
                self._after_close.pop(0)(cause)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        self._close(_exit.failure(exception))

    def __repr__(self) -> str:
        return "a connection to a Sateen job"


_open: weakref.WeakSet[Job] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for job in list(_open):
        if _exit.is_in_doubt() and job._process == os.getpid() and not job._closed:
            job._wind_up()
        job._close(_exit.cause())
