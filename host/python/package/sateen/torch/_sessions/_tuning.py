"""Sends the values of a group of parameters, such as its rate, with the steps."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from sateen import _native
from sateen._errors import InvalidError
from sateen._parameters import Table

Settings = dict[str, Any]
FirstSettings = tuple[Settings, Settings]
"""Those with which a group was made, and those with which its optimizer was."""

_Numbers = dict[str, list[float]]
_Group = tuple[str, _Numbers, _Numbers, _Numbers]
"""The plugin of a local optimizer's kind, a group's present and first values, and the defaults."""


class _Description(NamedTuple):
    plugin: str
    settings: Settings
    defaulted: set[str]
    """The settings that neither the job file nor a swap has given."""
    slots: list[str]
    swaps: int


def numbers(value: object) -> list[float] | None:
    """A setting as it travels, or None if it is no number, flag or list of numbers."""
    if isinstance(value, float | int):
        return [float(value)]
    items: Any = value if isinstance(value, list | tuple) else [value]
    try:
        if any(isinstance(it, str) for it in items):
            return None
        return [float(it.detach() if isinstance(it, Tensor) else it) for it in items]
    except (TypeError, ValueError, RuntimeError):
        return None


def _is_same(value: object, other: object) -> bool:
    if value is other:
        return True
    ours, theirs = numbers(value), numbers(other)
    return value == other if ours is None and theirs is None else ours == theirs


def changes(before: Settings, now: Mapping[str, Any]) -> Settings:
    """The values that `now` has for keys of `before`, where they differ."""
    return {
        key: now[key] for key, it in before.items() if key in now and not _is_same(it, now[key])
    }


def _is_close(value: object, other: object) -> bool:
    ours, theirs = numbers(value), numbers(other)
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    return all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(ours, theirs, strict=True))


def algorithm(local: Optimizer) -> str:
    """The name of the plugin that is of the same kind, if there is one."""
    return type(local).__name__.lower().removeprefix("sparse")


def _numeric(group: Settings, known: _Numbers | None = None) -> _Numbers:
    """A group's numbers and flags, but for those that are `known` already."""
    values = ((key, it) for key, it in group.items() if key != "params" and it is not None)
    return {
        key: found
        for key, it in values
        if (found := numbers(it)) and found != (known or {}).get(key)
    }


class Tuner:
    def __init__(self, native: _native.Job) -> None:
        self._native = native
        self._known: dict[str, _Description] = {}
        self._sent: dict[str, tuple[_Numbers, _Group | None, Settings]] = {}
        """By the names of tables and tensors, with the settings of the plugin that checked them."""
        self._warned: set[str] = set()

    def settings(self, optimizer: str) -> Settings:
        """Those of the job file or the last swap. The same object stands for the same version."""
        return self._describe(optimizer).settings

    def slots(self, optimizer: str) -> list[str]:
        return self._describe(optimizer).slots

    def send(
        self,
        optimizer: str,
        names: Sequence[str],
        values: Mapping[str, Any],
        local: _Group | None = None,
    ) -> Settings | None:
        """From now on, `values` replace those of any plugin that has such parameters.

        If that is a change, it returns what the running plugin then has.
        """
        tuning, settings = {}, self.settings(optimizer)
        for key, value in values.items():
            own, new = settings.get(key, value), numbers(value)
            if new is not None and numbers(own) is not None:
                tuning[key] = new
            elif not _is_same(own, value):
                raise InvalidError(
                    f"optimizer `{optimizer}`: `{key}` cannot go from {own!r} to "
                    f"{value!r} with a step, which carries only numbers; use `sateen swap`"
                )
        sent, tuned = (tuning, local, settings), None
        if outdated := [it for it in names if self._sent.get(it, ({}, None, settings)) != sent]:
            tuned = json.loads(self._native.tune(optimizer, outdated, tuning, local))
            self._sent.update(dict.fromkeys(outdated, sent))
        return tuned

    def reset(self, table: Table) -> None:
        """From now on, the table has the job's own values."""
        if self._sent.pop(table.name, None):
            self._native.tune(table._native.optimizer(), [table.name], {}, None)

    def follow(
        self, optimizer: str, table: str, local: Optimizer, first: FirstSettings, group: Settings
    ) -> None:
        """Has a table follow its group in a `local` optimizer, and warns of what it does not get.

        The servers decide which values it takes. A `maximize` that is set always follows, or the
        rows would pull against the dense weights.
        """
        plugin, settings, defaulted, *_ = self._describe(optimizer)
        values = {"maximize": True} if group.get("maximize") else {}
        if values and "maximize" not in settings:
            raise InvalidError(
                f"the job's optimizer `{optimizer}` updates the rows of table `{table}`, and "
                "has no `maximize`; minimize the negated objective instead"
            )
        kind, alike = type(local).__name__, algorithm(local)
        if "lr" in defaulted and plugin != alike:
            self._warn_once(
                f"the job's optimizer `{optimizer}` trains the rows with `{plugin}`, not with this "
                f"`{kind}`, and has been given no rate; give the job `optimizers.{optimizer}` with "
                "a `plugin` and an `lr` in `params`"
            )
        now, (given, defaults) = _numeric(group), first
        described = alike, now, _numeric(given, now), _numeric(defaults, now)
        for key, own in (self.send(optimizer, [table], values, described) or {}).items():
            if key not in defaulted or key not in now or _is_close(own, group[key]):
                continue
            if plugin == alike or (key in ("weight_decay", "momentum") and not own):
                self._warn_once(
                    f"the rows of table `{table}` get no `{key}` from this `{kind}`, since the "
                    f"job's optimizer `{optimizer}` updates them; give it `{key}` in the job file"
                )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _describe(self, optimizer: str) -> _Description:
        known, swaps = self._known.get(optimizer), self._native.swaps()
        if known is None or known.swaps < swaps:
            plugin, text, defaulted, slots = self._native.optimizer(optimizer)
            settings = {
                k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()
            }
            known = self._known[optimizer] = _Description(plugin, settings, defaulted, slots, swaps)
        return known
