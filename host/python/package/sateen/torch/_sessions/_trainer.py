"""A trainer's session: what goes with each step, and what comes back after it."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from sateen import _arguments, _native
from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen._job import Job
from sateen._parameters import Table
from sateen._steps import DenseGradients, RowGradients
from sateen.torch import _devices
from sateen.torch._sessions import _mirror, _optimizers
from sateen.torch._sessions._memory import Memory
from sateen.torch._sessions._mirror import Change, Mirror, Role
from sateen.torch._sessions._outbox import Outbox
from sateen.torch._sessions._parallel import Parallel
from sateen.torch._sessions._restart import Restart
from sateen.torch._sessions._session import Read, Session, warm_start
from sateen.torch._table._weight import Weight
from sateen.torch._tensors import Ids

THOROUGH_STEPS = 100
"""How often a large tensor that gets no gradient is compared with what was sent."""


@dataclass
class Ending:
    """A step that has begun, so that an interrupted one can be taken up anywhere."""

    rows: RowGradients = field(default_factory=list)
    dense: DenseGradients = field(default_factory=list)
    edits: list[_native.Edits] = field(default_factory=list)
    """The native step takes what these three hold, so nothing is sent twice."""
    pulled: list[Mirror] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    step: int = 0
    progress: int = 0


class _PerThread(threading.local):
    ending: Ending | None = None


class Trainer(Session):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.outbox = Outbox(self.tables)
        self.memory = Memory(job)
        self.restart = Restart(self, self.memory) if job._joined_at else None
        self.steps_taken = 0
        self.edits: list[_native.Edits] = []
        """They go with the next step or amendment."""
        self._thread = _PerThread()
        self._parallel = Parallel(job._native.note_wait_for_others)
        self.progress = 0
        """It rises with each gradient and local step, which no earlier `Ending` has."""
        self._followed: object = None
        self.is_mid_step = False
        """Whether a batch has been run for the step that is open."""
        self._backward: int | None = None
        self._stepped: dict[Optimizer, int] = {}
        """The local optimizers whose step the job lacks, each with the thread that took it."""
        self._ends_steps = False
        """Whether the program has been seen to end steps itself."""
        self._is_ahead = False
        """Whether the last step was ended for the program, which may yet ask for that."""
        self.watch_forward(is_on=self.restart is not None)
        job._steps.companion = self

    def catch_up(self, *, is_early: bool = False) -> None:
        if self.restart:
            self.restart.catch_up(is_early=is_early)

    def before_forward(self) -> None:
        self.catch_up()
        if threading.get_ident() in self._stepped.values():
            self.settle()

    def read(self, rows: Callable[[], Read]) -> Read:
        self.catch_up()
        self.settle()
        return rows()

    def write(self, table: Table, ids: Ids, rows: Floats, *, replaces: bool) -> None:
        # Outside sync mode, others can have trained while this one built its model.
        is_late = not (self.steps_taken or self.job._native.is_sync() or self.job.instances == 1)
        if self.restart or is_late:
            warm_start(table, ids, rows)
            return
        self.settle()
        edit = table._native.replacement if replaces else table._native.assignment
        self.edits.append(edit(_arguments.ids(ids, table, table.dim), np.ravel(rows)))
        self._amend([])

    def note_gradient(self, weight: Weight) -> None:
        self.progress += 1
        self.is_mid_step = True
        self.outbox.note(weight)
        if weight.gradient:
            weight.gradient.ranks = self._parallel.ranks_of(weight)
        if self._backward != (backward := torch._C._current_graph_task_id()):
            self._backward = backward
            for optimizer in _optimizers.in_this_backward():
                self.optimizers.setdefault(optimizer, self.owns(optimizer))

    def before_optimizer(self, optimizer: Optimizer) -> None:
        """Call it when any optimizer of the model begins its step."""
        self.catch_up()
        self.end_restart()
        if optimizer in self._stepped:
            self.settle()
        _optimizers.schedule_of(optimizer).before_step(optimizer)

    def after_local(self, optimizer: Optimizer) -> None:
        self.progress += 1
        self.outbox.hold_loose()
        self._stepped[optimizer] = threading.get_ident()
        # The step must end before the next batch changes any buffer.
        self.watch_forward(is_on=self._is_overdue)

    def step(self) -> None:
        self._ends_steps = True
        if (ending := self.interrupted()) is None:
            self.outbox.hold_loose(also_served=True)
            steps, was_ahead, self._is_ahead = self.job._steps, self._is_ahead, False
            has_news = self._stepped or self.outbox.lists() or steps.has_pushed or steps.has_edited
            if was_ahead and not has_news:
                return
            ending = self._begin(Ending())
        self._end(ending)

    def step_with(self, gather: Callable[[], Ending]) -> None:
        """The step of a `sateen.torch.Optimizer`, whose gradients `gather` gives."""
        self._ends_steps = True
        if (ending := self.interrupted()) is None:
            ending = gather()
            self.outbox.hold_loose()
            self._end(self._begin(ending))
        elif ending.step == self.job._native.current_step():
            self._end(ending)
        else:
            self._finish(ending)

    @property
    def _is_overdue(self) -> bool:
        """A program that ends its steps may look at the model first. Only its rows cannot wait."""
        return bool(self._stepped and (not self._ends_steps or self.outbox.lists()))

    def settle(self) -> None:
        if self._is_overdue:
            self._end(self.interrupted() or self._begin(Ending()))
            self._is_ahead = True

    def before_read(self) -> None:
        if not self._ends_steps and threading.get_ident() in self._stepped.values():
            self.settle()

    def interrupted(self) -> Ending | None:
        ending = self._thread.ending
        if ending and ending.progress != self.progress:
            self.abandon()
        return self._thread.ending

    def abandon(self) -> None:
        """Gives up what an interrupted step has not sent."""
        if (ending := self._thread.ending) and ending.step < self.job._native.current_step():
            self._note_sent(ending.changes)
        self._thread.ending = None

    def pull(self) -> None:
        native = self.job._native
        if (ending := self._thread.ending) and ending.step < native.current_step():
            self._finish(ending)
        self.catch_up()
        self.freshness += 1
        if not self.steps_taken and native.current_step() > self.job._joined_at:
            _mirror.pull(self.models.follow(self.roots(), creates=False))
        shared = [it for it in self.models if it.role is not Role.LOCAL]
        changed = {it.mirror for it in _mirror.changes(shared)}
        _mirror.pull(it for it in shared if it not in changed)

    def flush(self) -> None:
        self.catch_up()
        self.settle()
        self.follow()
        changes = self._changes(is_thorough=True)
        # A restart repeats the batches of a step that has not ended, and would count them twice.
        self._amend(
            [it for it in changes if it.mirror.role is not Role.SHARED or not self.is_mid_step]
        )

    def commit(self, loaded: nn.Module | None = None) -> None:
        """Sends `edits` and the rest of the model together, after a state was loaded."""
        self.follow()
        if loaded is not None and not any(self.models):
            # It has no optimizer yet, but the job's tensors must go back with the rows.
            self.models.follow([loaded], creates=False)
        tensors = set(map(id, [] if loaded is None else [*loaded.parameters(), *loaded.buffers()]))
        for mirror in self.models:
            if id(mirror.tensor) in tensors and self._sends(mirror):
                mirror.expire()
        self._amend(self._changes(is_thorough=True))

    def _begin(self, ending: Ending) -> Ending:
        self.catch_up()
        self.end_restart()
        self.watch_forward(is_on=False)
        self.follow()
        self._parallel.find_models()
        self.models.check_unkept()
        for table in self.outbox.pop_loose_tables():
            self.tuner.reset(table)
        ending.step, ending.progress = self.job._native.current_step(), self.progress
        ending.changes = self._changes(is_thorough=self.steps_taken % THOROUGH_STEPS == 0)
        ending.edits += [*self.edits, *(it.assignment() for it in ending.changes)]
        ending.edits += self._state(ending.step + 1)
        small = (it for it in self.models if it.role is Role.SHARED and not it.is_large_and_still)
        ending.pulled = list(dict.fromkeys([*ending.pulled, *small, *_shared(ending.changes)]))
        self._thread.ending = ending
        return ending

    def _end(self, ending: Ending) -> None:
        _devices.wait()
        try:
            self.job._steps.end([ending.rows, *self.outbox.lists()], ending.dense, ending.edits)
        except InvalidError:
            self._thread.ending, self._stepped = None, {}
            raise
        self._finish(ending)

    def _finish(self, ending: Ending) -> None:
        self._stepped, self.edits, self.is_mid_step, self._is_ahead = {}, [], False, False
        self._note_sent(ending.changes)
        _mirror.pull(ending.pulled, meanwhile=self._refresh)
        self.models.drop_dead()
        self.steps_taken += 1
        self._thread.ending = None

    def _refresh(self) -> None:
        """The rows that the step has changed then share a round trip with the dense weights."""
        for lookups in list(self.ahead):
            # The call that needs the rows reports a refusal.
            with suppress(InvalidError):
                lookups.start()

    def _note_sent(self, changes: list[Change]) -> None:
        while changes:
            changes[-1].mirror.agree(changes[-1].checksum)
            changes.pop()

    def _amend(self, changes: list[Change]) -> None:
        if not (self.edits or changes):
            return
        edits = [*self.edits, *(it.assignment() for it in changes)]
        if not self.restart:
            edits += self._state(self.job._native.current_step())
        self.edits, pulled = [], _shared(changes)
        self.freshness += 1
        self.job._native.amend(edits)
        self._note_sent(changes)
        _mirror.pull(pulled)

    def _state(self, ended: int) -> list[_native.Edits]:
        return self.memory.assignment(ended, dict(self.optimizers), list(self.models))

    def _changes(self, *, is_thorough: bool) -> list[Change]:
        return _mirror.changes(filter(self._sends, self.models), is_thorough=is_thorough)

    def _sends(self, mirror: Mirror) -> bool:
        return mirror.role is not Role.LOCAL or not self.job.instance

    def _trained_roots(self) -> list[nn.Module]:
        """A second model on the same tables, which only evaluates, is not the job's."""
        return self.roots(lambda it: bool(it.optimizers) or it.home in self.outbox.trained)

    def follow(self) -> None:
        """Mirrors the tensors that the trained models have now."""
        now = self.structure, len(self.optimizers), len(self.outbox.trained)
        if self._followed != now or self.models.is_outdated:
            roots = self._trained_roots()
            if not self.steps_taken:
                self.models.keep_only(roots)
            self.models.follow(roots, creates=True)
            self._followed = now

    def end_restart(self) -> None:
        """From here on, what the program changes or loads wins over the job's values."""
        if self.restart:
            self.restart = None
            self.memory.forget_recalled()
            self.watch_forward(is_on=False)


def _shared(changes: Iterable[Change]) -> list[Mirror]:
    """Another trainer's values may have won for these."""
    return [it.mirror for it in changes if it.mirror.role is not Role.LOCAL]
