"""Where an optimizer's rates and schedulers stand, for a restarted trainer to go on from."""

import copy
import warnings
import weakref
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from sateen.torch._sessions import _packing

_MOVING = {"last_epoch", "_step_count", "_last_lr", "best", "num_bad_epochs", "cooldown_counter"}
"""What PyTorch's schedulers change with each step. The rest is how they were made."""


_Beginning = tuple[str, list[str]]
"""As text: the given rates with the schedulers, and each value that the program has set."""


@dataclass
class _Rhythm:
    """How often the program steps a scheduler, in steps of its optimizer."""

    epoch: int
    moved_at: int
    period: int = 0


def values(group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings, as a copy that a change in place does not reach."""
    return {
        key: value.tolist() if isinstance(value, Tensor) else copy.copy(value)
        for key, value in group.items()
        if key not in ("params", "param_names")
    }


def _differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    return {key: it for key, it in now.items() if key not in before or before[key] != it}


class Schedule:
    """It has no reference to its optimizer, which can thus be freed."""

    def __init__(self) -> None:
        self.defaults: dict[str, Any] = {}
        """A copy of the optimizer's own, in which a scheduler moves a rate that is a tensor."""
        self.given: list[dict[str, Any]] = []
        """The settings with which each group was made, or which the job's swaps have given it."""
        self._first: list[dict[str, Any]] = []
        """Those settings as they were when the latest scheduler was made, or the group if later."""
        self.has_outlived_rate = False
        """Whether a swap has left a group with an `lr` that the job's plugin lacks."""
        self._schedulers: list[weakref.ref[LRScheduler]] = []
        self._beginning: _Beginning | None = None
        """How all was at the first step. A program that begins otherwise goes on by itself."""
        self._rhythms: list[_Rhythm] = []
        self._steps = 0
        self._is_restored = self._has_warned = False

    def note_groups(self, optimizer: Optimizer) -> None:
        if not self.given:
            self.defaults = values(getattr(optimizer, "defaults", {}))
        self.given.extend(map(values, optimizer.param_groups[len(self.given) :]))
        self._first.extend(map(dict, self.given[len(self._first) :]))

    def note_scheduler(self, scheduler: LRScheduler) -> None:
        self._schedulers = [it for it in self._schedulers if it() not in (None, scheduler)]
        self._schedulers.append(weakref.ref(scheduler))
        self._beginning, self._rhythms = None, []
        self._first = list(map(dict, self.given))

    @property
    def has_scheduler(self) -> bool:
        return any(it() is not None for it in self._schedulers)

    def before_step(self, optimizer: Optimizer) -> None:
        """A scheduler is stepped after the optimizer, so a restart can have lost that one call."""
        schedulers = self._observe(optimizer)
        if self._is_restored:
            for scheduler, rhythm in zip(schedulers, self._rhythms, strict=True):
                is_due = 0 < rhythm.period == self._steps - rhythm.moved_at
                if is_due and not isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step()
            self._is_restored = False
            self._observe(optimizer)
        self._steps += 1

    def state(self, optimizer: Optimizer) -> dict[str, Any] | None:
        """None if a fresh optimizer would be the same."""
        schedulers, changes = self._observe(optimizer), self._changes(optimizer)
        if not (schedulers or any(changes) or self.has_outlived_rate):
            return None
        return {
            "beginning": self._beginning,
            "first": self._first,
            "swapped": list(map(_differences, self._first, self.given)),
            "groups": changes,
            "schedulers": [it.state_dict() for it in schedulers],
            "rhythms": list(map(astuple, self._rhythms)),
            "steps": self._steps,
        }

    def restore(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        schedulers, rhythms = self._outermost(), [_Rhythm(*it) for it in state["rhythms"]]
        if self._is_restored or len(schedulers) != len(rhythms):
            return
        pairs = zip(schedulers, rhythms, strict=True)
        is_behind = any(_epoch(it) < rhythm.epoch for it, rhythm in pairs)
        if schedulers and not is_behind:
            return
        (made, own), (first_made, first_own) = self._describe(optimizer), state["beginning"]
        # What a program sets only in its first steps, it does not set again after a restart.
        if made != first_made or not set(own) <= set(first_own):
            if (is_behind or state["groups"] != self._changes(optimizer)) and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"the rates or schedulers of this `{type(optimizer).__name__}` differ from "
                    "those with which the job began, so they go on from what this program has set",
                    stacklevel=2,
                )
            return
        groups = optimizer.param_groups, self.given, state["swapped"], state["groups"]
        for group, given, swapped, changes in zip(*groups, strict=True):
            # Making a scheduler can change a value that has since returned to the given one.
            outdated = _differences(given, values(group)).keys() | swapped.keys() & group.keys()
            given.update(swapped)
            saved = {key: given[key] for key in outdated & given.keys()} | changes
            for key, value in _packing.whole_items(saved).items():
                if isinstance(group.get(key), Tensor):
                    group[key].fill_(value)
                else:
                    group[key] = value
        for scheduler, own in zip(schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict({**scheduler.state_dict(), **_packing.whole_items(own)})
        self._beginning, self._rhythms, self._steps = state["beginning"], rhythms, state["steps"]
        self._is_restored = True

    def _outermost(self) -> list[LRScheduler]:
        """`SequentialLR` and `ChainedScheduler` step and save the ones that they hold."""
        alive = [it for reference in self._schedulers if (it := reference()) is not None]
        held = [inner for it in alive for inner in getattr(it, "_schedulers", [])]
        return [it for it in alive if it not in held]

    def _observe(self, optimizer: Optimizer) -> list[LRScheduler]:
        schedulers = self._outermost()
        if self._beginning is None or len(schedulers) != len(self._rhythms):
            self._beginning = self._describe(optimizer)
            self._rhythms = [_Rhythm(_epoch(it), self._steps) for it in schedulers]
        for scheduler, rhythm in zip(schedulers, self._rhythms, strict=True):
            if (epoch := _epoch(scheduler)) != rhythm.epoch:
                rhythm.period = self._steps - rhythm.moved_at or rhythm.period
                rhythm.epoch, rhythm.moved_at = epoch, self._steps
        return schedulers

    def _changes(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        return list(map(_differences, self.given, map(values, optimizer.param_groups)))

    def _describe(self, optimizer: Optimizer) -> _Beginning:
        made = [_making(it) for reference in self._schedulers if (it := reference()) is not None]
        rates = [first.get("lr") for first in self._first]
        given, changes = _packing.unpack(_packing.pack([(rates, made), self._changes(optimizer)]))
        own = [(place, *it) for place, group in enumerate(changes) for it in group.items()]
        return repr(given), list(map(repr, own))


def _epoch(scheduler: LRScheduler) -> int:
    """`ChainedScheduler` does not count its own steps."""
    if hasattr(scheduler, "last_epoch"):
        return scheduler.last_epoch
    return sum(map(_epoch, getattr(scheduler, "_schedulers", [])))


def _making(scheduler: LRScheduler) -> list[object]:
    made = {key: it for key, it in vars(scheduler).items() if key not in _MOVING}
    samples = []
    # A function that adds the job's step to its argument needs no help, and gives other values.
    for function in getattr(scheduler, "lr_lambdas", []):
        with suppress(Exception):
            samples += [function(10**power) for power in range(7)]
    return [type(scheduler).__name__, made, samples]
