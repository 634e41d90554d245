"""A job's table, as one embedding reads and writes it."""

import weakref
from collections import deque
from dataclasses import dataclass

import numpy as np

from sateen import _arguments, _native
from sateen._arguments import Floats
from sateen._job import Job
from sateen._parameters import Table
from sateen.torch._sessions._reader import Reader
from sateen.torch._sessions._session import Session
from sateen.torch._sessions._trainer import Trainer
from sateen.torch._table._storage import Storage, joined
from sateen.torch._tensors import Ids

MAX_PREFETCHES = 16
"""That a module keeps unused. A further one cancels the oldest."""

_sessions: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()


def session_of(job: object) -> Session:
    if not isinstance(job, Job):
        raise _arguments.unexpected(
            "a job from `sateen.connect()`, or a model from `sateen.open()`", job
        )
    if (session := _sessions.get(id(job))) is None:
        session = _sessions[id(job)] = Trainer(job) if job.is_trainer else Reader(job)
    return session


@dataclass(eq=False)
class _Started:
    ids: Ids
    step: int
    freshness: int
    prefetch: _native.Lookups


class Served(Storage):
    def __init__(self, session: Session, table: Table) -> None:
        super().__init__(table.name, table.dim, table._native.initial())
        self.session, self.table = session, table
        self.opened_after = session.steps_taken if isinstance(session, Trainer) else 0
        """The steps that this process had taken."""
        self._prefetches: deque[_Started] = deque(maxlen=MAX_PREFETCHES)
        session.open(self, table)

    def prefetch(self, ids: Ids) -> None:
        self._settle()
        if started := self._started(ids):
            if isinstance(self.session, Trainer):
                return
            # A reader has no steps that would tell its age.
            self._prefetches.remove(started)
        prefetch = _native.Lookups([self.table._native], [ids.view(np.uint64)], False)
        self._prefetches.append(_Started(ids, self._step(), self.session.freshness, prefetch))

    def take_prefetch(self, ids: Ids) -> _native.Lookups | None:
        if self._prefetches and (started := self._started(ids)):
            self._prefetches.remove(started)
            return started.prefetch
        return None

    def read(self, ids: Ids) -> Floats:
        return self.session.read(lambda: self.table.pull(ids))

    def stored_ids(self) -> Ids:
        self._settle()
        self.check_copy(len(self.table))
        return np.sort(
            np.concatenate([np.empty(0, np.int64), *(it for it, _ in self.table.scan())])
        )

    def stored(self) -> tuple[Ids, Floats]:
        found: list[Ids] = []

        def rows() -> Floats:
            self.check_copy(len(self.table))
            ids, rows = joined(self.table.scan(), self.dim)
            found.append(ids)
            return rows

        values = self.session.read(rows)
        return found[0], values

    def write(self, ids: Ids, rows: Floats, *, replaces: bool) -> None:
        self.session.write(self.table, ids, rows, replaces=replaces)

    def _settle(self) -> None:
        if isinstance(self.session, Trainer):
            self.session.settle()

    def _step(self) -> int:
        return self.session.job._native.current_step() if isinstance(self.session, Trainer) else 0

    def _started(self, ids: Ids) -> _Started | None:
        waiting = self._prefetches
        while waiting and (
            waiting[0].step < self._step() - 1 or waiting[0].freshness != self.session.freshness
        ):
            waiting.popleft()
        return next((it for it in waiting if np.array_equal(it.ids, ids)), None)
