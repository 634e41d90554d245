"""What ties a process's PyTorch models to its job, for trainers and for readers."""

import os
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sateen import _native
from sateen._arguments import Floats
from sateen._connecting import SEVERAL_RANKS
from sateen._job import Job
from sateen._parameters import Table
from sateen.torch._sessions import _modules, _optimizers
from sateen.torch._sessions._models import Models
from sateen.torch._sessions._tuning import Tuner
from sateen.torch._table._storage import Storage
from sateen.torch._table._weight import Weight
from sateen.torch._tensors import Ids

Read = TypeVar("Read")


class Session(ABC):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.models = Models(job)
        self.tuner = Tuner(job._native)
        self.tables: weakref.WeakKeyDictionary[Storage, Table] = weakref.WeakKeyDictionary()
        """Each embedding has a storage of its own, also where several share a table."""
        self.given: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """The modules of each `sateen.torch.Optimizer`."""
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        """Those that train a part of the job's model, and whether `owns` tells so."""
        self.freshness = 0
        """It rises when rows that were prefetched must no longer be used."""
        self.ahead: list[_native.Lookups] = []
        """Those of later batches, which each step brings up to date."""
        self._owned: tuple[object, set[int]] = None, set()
        self._forward_hook: RemovableHandle | None = None
        _sessions[id(self)] = self

    @property
    def is_open(self) -> bool:
        return not self.job._closed and self.job._process == os.getpid()

    @property
    def structure(self) -> object:
        """It changes when the process has other modules or optimizers."""
        return _modules.revision, _optimizers.revision

    def why_no_trainer(self) -> str:
        """What a reader that tries to train should do."""
        if self.job._place:
            return f"this process is a child of the one that is connected, and {SEVERAL_RANKS}"
        return "set `trainer = true` in its group"

    def open(self, storage: Storage, table: Table) -> None:
        self.tables[storage] = table

    @abstractmethod
    def catch_up(self, *, is_early: bool = False) -> None:
        """Gives the model what the job has of it, where this process has not computed it.

        If it `is_early`, the program may still be building the model or an optimizer.
        """

    @abstractmethod
    def read(self, rows: Callable[[], Read]) -> Read:
        """Has `rows` fetch rows that agree with the rest of the model."""

    @abstractmethod
    def write(self, table: Table, ids: Ids, rows: Floats, *, replaces: bool) -> None:
        """As `Storage.write`."""

    @abstractmethod
    def note_gradient(self, weight: Weight) -> None: ...

    @abstractmethod
    def pull(self) -> None: ...

    def roots(self, counts: Callable[[Weight], bool] = lambda _: True) -> list[nn.Module]:
        """The outermost modules with a table that `counts`, or with an optimizer's parameters."""
        optimized = {id(it) for own in self.optimizers for it in _optimizers.parameters(own)}

        def is_of_job(parameter: torch.Tensor) -> bool:
            if type(parameter) is Weight:
                return parameter.home in self.tables and counts(parameter)
            return id(parameter) in optimized

        found = (it for it in _modules.roots() if any(map(is_of_job, it.parameters())))
        return [*self.given.values(), *found]

    def owns(self, optimizer: Optimizer) -> bool:
        """Whether it has a table of the job, or a parameter of a module that has one."""
        if self._owned[0] != self.structure:
            with_tables = (it for it in _modules.roots() if self.has_table(it))
            roots = [*self.given.values(), *with_tables]
            self._owned = self.structure, {id(it) for root in roots for it in root.parameters()}
        return any(id(it) in self._owned[1] for it in _optimizers.parameters(optimizer))

    def has_table(self, module: nn.Module) -> bool:
        return any(type(it) is Weight and it.home in self.tables for it in module.parameters())

    def before_forward(self) -> None:
        self.catch_up()

    def watch_forward(self, *, is_on: bool) -> None:
        """While it is on, any module's call begins with `before_forward`."""
        if self._forward_hook and not is_on:
            self._forward_hook.remove()
            self._forward_hook = None
        elif is_on and not self._forward_hook:
            self._forward_hook = register_module_forward_pre_hook(self._before_forward)

    def _before_forward(self, module: nn.Module, arguments: object) -> None:
        if torch.compiler.is_compiling():
            return
        if self.is_open:
            self.before_forward()
        else:
            self.watch_forward(is_on=False)


_sessions: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()


def warm_start(table: Table, ids: Ids, rows: Floats) -> None:
    """Warns if stored rows win over these, as far as a sample shows."""
    table.warm_start(ids, rows)
    sample = slice(None, None, len(ids) // 4096 + 1)
    # The table may keep its rows in 16 bits.
    if not np.allclose(table.pull(ids[sample]), rows[sample], rtol=2**-7, atol=1e-7):
        warnings.warn(
            f"{table} has other rows for these ids already, which win before a model's first step; "
            "to begin anew, call `job.drop` before making the model",
            stacklevel=2,
        )


def open_sessions() -> list[Session]:
    return [it for it in _sessions.values() if it.is_open]
