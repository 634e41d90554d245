"""What a trainer keeps with each step for its own restart: the state of its local optimizers, its
schedules, and the local parameters in which it differs from instance 0."""

import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from sateen import _native
from sateen._job import Job
from sateen.torch._sessions import _mirror, _optimizers, _packing
from sateen.torch._sessions._mirror import Mirror, Role
from sateen.torch._sessions._tuning import FirstSettings
from sateen.torch._table._weight import Weight

Optimizers = Mapping[Optimizer, bool]
"""Each with whether a module of the job has its parameters."""


class Memory:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._remote: _native.TrainerState | None = None
        self._recalled: dict[str, Any] = {"optimizers": [], "tensors": {}}
        self._restored: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_kept = False
        self._first_rates: dict[tuple[str, str], dict[str, Any]] = {}
        """By table and algorithm: its first local optimizer's settings, and the job's rate then."""

    def recall(self) -> None:
        """A trainer that is new to the job, or was away, goes on from where instance 0 is."""
        native = self._job._native
        found: list[tuple[int, Any]] = []
        for instance in dict.fromkeys([self._job.instance, 0]):
            found += filter(None, [native.trainer_state(instance).read()])
            if found and found[0][0] >= self._job._joined_at:
                break
        if found:
            self._recalled = _packing.unpack(max(found, key=lambda it: it[0])[1])
            self._has_kept = True
            if self._recalled["run"] == native.run_id() or self._has_schedules:
                self._first_rates = self._recalled["first_rates"]

    def first_settings(
        self, key: tuple[str, str], given: FirstSettings, optimizer: str, job_rate: object
    ) -> FirstSettings:
        """What a table's schedule is measured from, so that a successor with half the rate halves
        the rows' too. A resume that gives the job's `optimizer` another rate begins at `given`."""
        native, first = self._job._native, self._first_rates.get(key)
        if first is None or not (
            first["run"] == native.run_id()
            or first["job_rate"] == job_rate
            or native.began_swapped(optimizer)
        ):
            first = self._first_rates[key] = {"settings": given, "job_rate": job_rate}
        first["run"] = native.run_id()
        settings: FirstSettings = first["settings"]
        return settings

    def forget_recalled(self) -> None:
        self._recalled = {"optimizers": [], "tensors": {}}

    def before_swaps(self, optimizer: str) -> dict[str, Any] | None:
        """The settings of the job's `optimizer` on which this trainer's schedule was first made.

        The program can then make that schedule again. A resume from an edited job file has none.
        """
        native = self._job._native
        schedules = filter(None, (it["schedule"] for it in reversed(self._recalled["optimizers"])))
        for first in (first for schedule in schedules for first in schedule["first"]):
            if first.get("optimizer") == optimizer and self._has_schedules:
                if self._recalled["run"] == native.run_id() or native.began_swapped(optimizer):
                    return {key: it for key, it in first.items() if key != "optimizer"}
        return None

    @property
    def _has_schedules(self) -> bool:
        """New data has a new schedule."""
        return self._job._joined_at > self._job.first_step

    def restore_tensors(self, mirrors: Iterable[Mirror]) -> None:
        for mirror in mirrors:
            values = self._recalled["tensors"].get(mirror.name)
            if mirror.role is Role.LOCAL and values is not None and values.shape == mirror.shape:
                mirror.tensor.detach().copy_(values)
                for change in _mirror.changes([mirror]):
                    mirror.agree(change.checksum)

    def matches(self, candidates: Optimizers) -> list[tuple[Optimizer, dict[str, Any]]]:
        """Each recalled optimizer gets the last of `candidates` that is of its kind."""
        left, pairs = list(candidates), []
        for entry in reversed(self._recalled["optimizers"]):
            if found := [it for it in left if _kind(it, candidates[it]) == entry["kind"]]:
                left.remove(found[-1])
                pairs.append((found[-1], entry))
        return pairs[::-1]

    def restore(self, optimizer: Optimizer, entry: dict[str, Any]) -> None:
        if optimizer not in self._restored:
            self._restored.add(optimizer)
            _restore_state(optimizer, entry)
        if entry["schedule"] and self._has_schedules:
            _optimizers.schedule_of(optimizer).restore(optimizer, entry["schedule"])

    def assignment(
        self, ended: int, optimizers: Optimizers, mirrors: Sequence[Mirror]
    ) -> list[_native.Edits]:
        """The edit that keeps the state as it is now, unless there never was any."""
        mirrored = {id(it.tensor) for it in mirrors}
        entries = [entry for it in optimizers.items() if (entry := _entry(*it, mirrored))]
        tensors = {}
        if self._job.instance:
            own = (it for it in mirrors if it.role is Role.LOCAL and not it.is_large_and_still)
            tensors = {it.name: it.tensor for it in own}
        if not (entries or tensors or self._first_rates or self._has_kept):
            return []
        native, self._has_kept = self._job._native, True
        state = {"run": native.run_id(), "first_rates": self._first_rates}
        data = _packing.pack({**state, "optimizers": entries, "tensors": tensors})
        self._remote = self._remote or native.trainer_state(self._job.instance)
        return [self._remote.assignment(ended, np.frombuffer(data, np.uint8))]


def _kind(optimizer: Optimizer, is_owned: bool) -> tuple[str, bool, list[tuple[int, ...]]]:
    shapes = (it.like if type(it) is Weight else it for it in _optimizers.parameters(optimizer))
    return type(optimizer).__name__, is_owned, [tuple(it.shape) for it in shapes]


def _entry(optimizer: Optimizer, is_owned: bool, mirrored: set[int]) -> dict[str, Any] | None:
    schedule = _optimizers.schedule_of(optimizer).state(optimizer)
    states, bare = {}, {}
    if not isinstance(optimizer, _optimizers.Served):
        for place, parameter in enumerate(_optimizers.parameters(optimizer)):
            if type(parameter) is not Weight:
                states[place] = dict(optimizer.state.get(parameter, {}))
                if id(parameter) not in mirrored:
                    bare[place] = parameter
    if not (schedule or states):
        return None
    kind = _kind(optimizer, is_owned)
    return {"kind": kind, "schedule": schedule, "states": states, "bare": bare}


def _restore_state(optimizer: Optimizer, entry: dict[str, Any]) -> None:
    members = [(it, group) for group in optimizer.param_groups for it in group["params"]]
    for place, values in entry["bare"].items():
        with torch.no_grad():
            members[place][0].copy_(values)
    for place, saved in entry["states"].items():
        (parameter, group), state = members[place], _packing.whole_items(saved)
        if lost := ", ".join(saved.keys() - state.keys()):
            kind = type(optimizer).__name__
            warnings.warn(f"`{kind}` keeps objects that begin afresh here: {lost}", stacklevel=2)
        for key, value in state.items():
            # PyTorch counts steps on the CPU, unless the optimizer says otherwise.
            if key != "step" or group.get("fused") or group.get("capturable"):
                value = tree_map_only(Tensor, methodcaller("to", parameter.device), value)
            optimizer.state[parameter][key] = value
