"""Sends the values of a group of parameters, such as its rate, with the steps."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from sateen import _native
from sateen._errors import InvalidError

Settings = dict[str, Any]


def numbers(value: object) -> list[float] | None:
    """A setting as it travels, or None if it is no number, flag or list of numbers."""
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


class Tuner:
    def __init__(self, native: _native.Job) -> None:
        self._native = native
        self._known: dict[str, tuple[Settings, list[str], int]] = {}
        self._sent: dict[str, tuple[dict[str, list[float]], Settings]] = {}
        """By the names of tables and tensors, with the settings of the plugin that checked them."""
        self._last_rates: dict[str, Any] = {}
        """Each optimizer's `lr`, from the last of its plugins that had one."""
        self._warned: set[str] = set()

    def settings(self, optimizer: str) -> Settings:
        """Those of the job file or the last swap. The same object stands for the same version."""
        return self._describe(optimizer)[0]

    def slots(self, optimizer: str) -> list[str]:
        return self._describe(optimizer)[1]

    def send(self, optimizer: str, names: Sequence[str], values: Mapping[str, Any]) -> None:
        """From now on, `values` replace those of any plugin that has such parameters."""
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
        if outdated := [
            it for it in names if self._sent.get(it, ({}, settings)) != (tuning, settings)
        ]:
            self._native.tune(optimizer, outdated, tuning)
            self._sent.update(dict.fromkeys(outdated, (tuning, settings)))

    def follow(
        self, optimizer: str, table: str, origins: Sequence[Settings], group: Settings
    ) -> None:
        """Has a table follow its group in a local optimizer.

        `origins` are the group's first values and the optimizer's defaults. A value follows if the
        job's is one of those. Otherwise the two differ, and only the rate keeps its ratio.
        A `maximize` that is set always follows, or the rows would pull against the dense weights.
        """
        values: Settings = {}
        first, settings = origins[0], self.settings(optimizer)
        if group.get("maximize"):
            if "maximize" not in settings:
                raise InvalidError(
                    f"the job's optimizer `{optimizer}` updates the rows of table `{table}`, and "
                    "has no `maximize`; minimize the negated objective instead"
                )
            values["maximize"] = True
        if optimizer in self._last_rates:
            settings = {**settings, "lr": self._last_rates[optimizer]}
        for key, own in settings.items():
            if key not in group or key not in first:
                continue
            if any(_is_close(it.get(key), own) for it in origins) or (
                key == "lr" and not first[key]
            ):
                if not _is_close(group[key], own):
                    values[key] = group[key]
            elif key == "lr":
                if not _is_same(group[key], first[key]):
                    values[key] = own * float(group[key]) / first[key]
                if self._native.has_only_defaults(optimizer):
                    self._warn_once(
                        f"the rows are trained by the job's optimizer `{optimizer}` at its default "
                        f"rate of {own:g}, and not at this optimizer's {float(first[key]):g}; give "
                        f"the job `optimizers.{optimizer}` with a `plugin` and an `lr` in `params`"
                    )
            elif key in ("weight_decay", "momentum") and group[key] and not own:
                self._warn_once(
                    f"the rows of table `{table}` get no `{key}`, since the job's optimizer "
                    f"`{optimizer}` updates them; give it `{key}` in the job file"
                )
        self.send(optimizer, [table], values)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _describe(self, optimizer: str) -> tuple[Settings, list[str], int]:
        known = self._known.get(optimizer)
        if known is None or known[2] < self._native.swaps():
            swaps = self._native.swaps()
            text, slots, _ = self._native.optimizer(optimizer)
            settings = {
                k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()
            }
            known = self._known[optimizer] = settings, slots, swaps
            if "lr" in settings:
                self._last_rates[optimizer] = settings["lr"]
        return known
