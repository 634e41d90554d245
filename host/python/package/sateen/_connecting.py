"""Connects to a job: as a container, by attaching, or as a reader."""

import json
import os
import socket
import threading
from dataclasses import astuple, dataclass
from typing import ClassVar

from sateen import _arguments, _exit, _native
from sateen._errors import InvalidError
from sateen._job import Job

SEVERAL_RANKS = (
    "several processes of this program would be one trainer. For DDP, either give its group "
    "`distributed = true` and an instance for each rank, or give it `attached = true` and start "
    'the ranks with torchrun or srun, where each calls `sateen.connect("JOB", group="GROUP")`'
)
_OUTSIDE = (
    "this is not a container of a Sateen job. `sateen.start()` starts a job with this process as "
    'its trainer, and `sateen.connect("JOB", group="GROUP")` attaches to one that runs'
)
BUILDING = "SATEEN_BUILDING"
"""In the environment of a Python that runs a plugin's source, to compile it."""
_OWNER = "SATEEN_CONNECTED"
"""In the environment: the `Seat` of this process, or of the one that started it."""


@dataclass(frozen=True)
class Seat:
    """An instance of a job, and the process that is connected as it."""

    name: str
    ticket: str | None
    group: str
    instance: int
    instances: int
    process: int
    launch: str | None
    """A job that a container starts inherits its environment, but has another launch."""
    local_rank: str

    @classmethod
    def of_ancestor(cls) -> "Seat | None":
        seat = cls(*json.loads(os.environ[_OWNER])) if _OWNER in os.environ else None
        is_others = seat and seat.process != os.getpid()
        return seat if seat and is_others and seat.launch == os.getenv("SATEEN_LAUNCH") else None

    def read(self) -> Job:
        """A second connection as the instance would end the first, so a child only reads."""
        native = _native.Job(_native.Address(self.name, self.ticket), None)
        return Job(native, self.name, (self.instance, self.instances), is_here=not self.ticket)


class _Process:
    """What this process is connected as."""

    lock = threading.RLock()
    own: Job | None = None
    """What `connect()` gives."""
    attached: ClassVar[set[Job]] = set()
    """Kept here, since one that is merely dropped would count as failed."""
    claim: socket.socket | None = None
    """Bound while this process is connected as its container."""

    @classmethod
    def forget(cls) -> None:
        cls.release()
        cls.lock, cls.own, cls.attached = threading.RLock(), None, set()

    @classmethod
    def release(cls) -> None:
        if cls.claim:
            cls.claim.close()
            cls.claim = None

    @classmethod
    def hold(cls, job: Job, ticket: str | None, group: str) -> Job:
        """Makes `job` this process's own connection, and tells its children so."""
        launch, rank = os.getenv("SATEEN_LAUNCH"), os.getenv("LOCAL_RANK", "0")
        seat = Seat(job.name, ticket, group, job.instance, job.instances, os.getpid(), launch, rank)

        def let_go(_: object) -> None:
            cls.attached.discard(job)
            if cls.own is job:
                cls.own = None
                cls.release()
                os.environ.pop(_OWNER, None)

        job._after_close.append(let_go)
        cls.own, os.environ[_OWNER] = job, json.dumps(astuple(seat))
        return job


os.register_at_fork(after_in_child=_Process.forget)


def check_not_building() -> None:
    if BUILDING in os.environ:
        raise RuntimeError(
            "this file is being run to find its optimizer; "
            'put its training under `if __name__ == "__main__":`'
        )


def is_in_container() -> bool:
    return "SATEEN_JOB" in os.environ and "SATEEN_GROUP" in os.environ


def _as_container() -> Job:
    claim, is_alone = socket.socket(socket.AF_UNIX), True
    try:
        # A name in Linux's abstract namespace is free again as soon as its process has died.
        claim.bind(f"\0sateen-{os.getenv('SATEEN_LAUNCH') or os.getpid()}")
    except OSError:
        is_alone = False
    _Process.release()
    _Process.claim = claim
    try:
        job = Job(_native.Job(None, None), os.environ["SATEEN_JOB"])
        if job.is_trainer and not is_alone:
            job.give_up(SEVERAL_RANKS)
            raise InvalidError(SEVERAL_RANKS)
    except BaseException:
        _Process.release()
        raise
    return _Process.hold(job, None, os.environ["SATEEN_GROUP"])


def _as_child(seat: Seat) -> Job:
    if seat.local_rank != os.getenv("LOCAL_RANK", "0"):
        raise InvalidError(SEVERAL_RANKS)
    job = _Process.own = seat.read()
    return job


def attach(name: str, ticket: str | None, group: str, place: _native.Place) -> Job:
    with _Process.lock:
        key, seat = (name, group, place.instance()), Seat.of_ancestor()
        if seat and (seat.name, seat.group, seat.instance) == key:
            return seat.read()
        job = Job(_native.Job(_native.Address(name, ticket), place), name, is_here=not ticket)
        _Process.attached.add(job)
        _exit.watch()
        return _Process.hold(job, ticket, group)


def locate(name: str | None, ticket: object) -> tuple[str | None, str | None]:
    """The job's name, and the ticket with which to reach it."""
    if ticket is None:
        ticket = os.getenv("SATEEN_TICKET") or None
        # The variable stands for one job, and hides no other.
        if ticket is None or name not in (None, _native.Address("", ticket).name()):
            return name, None
    path = os.path.abspath(_arguments.path(ticket, "ticket"))
    own = _native.Address("", path).name()
    if name not in (None, own):
        raise InvalidError(f"{path} is a ticket for the job `{own}`, not for `{name}`")
    return own, path


def connect(
    name: str | None = None,
    *,
    group: str | None = None,
    instance: int | None = None,
    ticket: str | os.PathLike[str] | None = None,
) -> Job:
    """Connects as this container, or to the job `name` under `SATEEN_HOME`, or with a `ticket`.

    With a `group`, this process attaches as its `instance`, by default `RANK`, `SLURM_PROCID` or 0,
    and replaces any other there. Without one, it is a reader. `SATEEN_TICKET` names the default
    ticket.

    All calls without arguments share the process's own connection. In a child of a connected
    process, such as a DataLoader's worker, that is a reader's.
    """
    check_not_building()
    name = None if name is None else _arguments.text(name, "name")
    if group is None and instance is not None:
        raise InvalidError("an `instance` needs its `group`")
    if name is None and group is None and ticket is None:
        with _Process.lock:
            if _Process.own and not _Process.own._closed:
                return _Process.own
            if seat := Seat.of_ancestor():
                return _as_child(seat)
            if is_in_container():
                return _as_container()
    if name is None and ticket is None and group and group == os.getenv("SATEEN_GROUP"):
        return connect()
    name, ticket = locate(name, ticket)
    if name is None:
        raise InvalidError(_OUTSIDE)
    if group is None:
        return Job(_native.Job(_native.Address(name, ticket), None), name, is_here=not ticket)
    group = _arguments.text(group, "group")
    # One script then serves a group whether it is attached or launched.
    if instance is None and (name, group) == (os.getenv("SATEEN_JOB"), os.getenv("SATEEN_GROUP")):
        return connect()
    instance = None if instance is None else _arguments.whole(instance, "instance", 0, 2**32 - 1)
    return attach(name, ticket, group, _native.Place(group, instance, False))
